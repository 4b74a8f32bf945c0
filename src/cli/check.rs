//! `qgemv check`.

mod report;

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::json;

use super::device::KernelArgs;
use super::export::Sink;
use super::source::add_build_types;
use super::{Status, Ui};
use crate::model::Model;
use crate::output::json;
use crate::output::units;
use crate::quant::Types;
use crate::record::{DeviceInfo, Weights};
use crate::run::check::{self, CaseResult};
use crate::run::{Batches, Filter, Harness};
use crate::support::{Observer, printable};
use crate::system::require_memory;
use crate::system::signals::survive_lost_pages;
use crate::verify::cases::{Case, at_batches, cases};
use report::{LeftOut, Omission, Untaken};

/// Check every kernel against an f64 reference on awkward shapes and values, without timing
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qgemv check
  qgemv check --ggml llama.cpp/build --kernel 'ggml*' --type q4_0,q6_K
  qgemv check --cu mine.cu --kernel mine --case 'one-hot-*'")]
pub struct Args {
    /// Check only these weight types [default: all]
    #[arg(long = "type", value_name = "T", value_delimiter = ',')]
    types: Vec<String>,
    /// Run only the cases whose name matches; repeatable
    #[arg(long, value_name = "GLOB")]
    case: Vec<String>,
    /// Run every case at these batches, such as 2,4 or 1-8 [default: all at 1, and some at 2 to 8, 16 and 32]
    #[arg(long, value_name = "LIST")]
    batch: Option<Batches>,
    /// Use the tensors of this GGUF file as the cases
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Leave out the cases that take gigabytes, and the largest caches, such as those of 128k cells
    #[arg(long)]
    quick: bool,
    /// Write every result as JSON; - for standard output
    #[arg(long, value_name = "PATH")]
    json: Option<PathBuf>,
    #[command(flatten)]
    kernels: KernelArgs,
}

pub(super) fn run(args: Args, types: &mut Types, ui: &Ui) -> Result<Status> {
    add_build_types(types, args.kernels.builds(), ui)?;
    let model = args
        .model
        .as_deref()
        .map(|path| Model::open(path, types))
        .transpose()?;
    let weights = model.as_ref().map_or(Weights::Generated, |m| m.weights);
    survive_lost_pages();
    model.iter().try_for_each(Model::check_files)?;
    let files = model.as_ref().map_or(&[][..], |model| &model.files);
    let inputs = [files, args.kernels.files()].concat();
    let sink = Sink::optional(&args.json, &inputs)?;
    let (cases, mut left_out) = args.cases(model.as_ref(), types)?;
    let (mut status, mut ran) = (Status::Fine, false);
    let mut unbuilt = None;
    let (mut device_info, mut peers, mut all) = (None, Vec::new(), Vec::new());
    for setup in args.kernels.setups(types, ui)? {
        let harness = Harness::open(&setup)?;
        let kernels = Vec::from_iter(harness.competing().chain(&harness.mixers));
        let threads = units::threads(", ", harness.threads);
        let device = printable(&format!(
            "{} ({}{threads})",
            harness.info.name, harness.info.arch
        ));
        let is_told = sink != Some(Sink::Stdout);
        if is_told {
            let whose = units::whose_weights(weights);
            ui.print(format!("{device}; {whose} weights\n\n"))?;
        }
        let results = check::check(&harness, &kernels, &cases, args.kernels.seed, ui);
        if !ui.interrupted() {
            let untaken = check::untaken(&kernels, &cases, &results).into_iter();
            left_out.untaken = untaken.map(Untaken::from).collect();
        }
        model.iter().try_for_each(Model::check_files)?;
        let model = args.model.iter().map(|path| path.display().to_string());
        let model = model.flat_map(|path| ["--model".into(), path]);
        let flags = Vec::from_iter(model.chain(args.kernels.repeat_flags(&setup)));
        if is_told {
            ui.print(report::text(&results, &left_out, &flags, !ui.interrupted()))?;
        }
        ran |= (results.iter()).any(|result| result.outcome.is_none() || result.is_fault());
        if results.iter().any(CaseResult::is_fatal) {
            status = Status::Fault;
        }
        unbuilt = unbuilt.or(report::unbuilt(&results));
        all.extend(
            (results.iter()).map(|result| report::result_json(result, harness.threads, &flags)),
        );
        (device_info, peers) = (Some(harness.info.clone()), harness.peers());
    }
    if let Some(sink) = sink {
        let found = json!({
            "check_schema": 1, "version": env!("CARGO_PKG_VERSION"),
            "passed": ran && unbuilt.is_none() && matches!(status, Status::Fine) && !ui.interrupted(),
            "interrupted": ui.interrupted(), "device": device_info,
            "backend": device_info.as_ref().map(DeviceInfo::backend), "peers": peers,
            "weights": weights, "seed": args.kernels.seed,
            "left_out_types": left_out.types, "left_out_cases": left_out.cases,
            "untaken_cases": left_out.untaken, "results": all,
        });
        sink.write(&json::render(&found)?, ui)?;
    }
    if let (Status::Fine, Some(unbuilt)) = (&status, unbuilt.filter(|_| !ui.interrupted())) {
        bail!(unbuilt);
    }
    match &left_out.cases[..] {
        _ if ran || ui.interrupted() => {}
        [first, ..] if cases.is_empty() => bail!("every case is left out: {}", first.reason),
        _ => bail!("no kernel takes any of these cases"),
    }
    Ok(status)
}

/// The types that a model's weights may have, and that have no decoder here.
fn undecoded_types(known: &Types) -> Vec<String> {
    const OF_ACTIVATIONS: [&str; 2] = ["q8_1", "q8_K"];
    let quantized = known.undecoded().filter(|kind| kind.block_len > 1);
    let of_weights = quantized.filter(|kind| !OF_ACTIVATIONS.contains(&&*kind.name));
    of_weights.map(|kind| kind.name.clone()).collect()
}

impl Args {
    fn cases(&self, model: Option<&Model>, known: &Types) -> Result<(Vec<Case>, LeftOut)> {
        let (mut all, mut left_out) = (Vec::new(), LeftOut::default());
        let (filter, types) = (Filter::new(&self.case)?, known.formats_named(&self.types)?);
        let mut omit = |type_name: &str, case: &str, reason: String| {
            if filter.passes(case) {
                let (type_name, case) = (type_name.to_owned(), case.to_owned());
                left_out.cases.push(Omission {
                    type_name,
                    case,
                    reason,
                });
            }
        };
        let is_asked = |name: &str| types.is_empty() || types.iter().any(|own| own.name == name);
        let mut names = Vec::new();
        match model {
            Some(model) => {
                for tensor in model.gemvs() {
                    let product = tensor.product(self.kernels.seed);
                    match product.and_then(|product| Case::of_tensor(&tensor.name, product)) {
                        Ok(case) => all.push(case),
                        Err(_) if !is_asked(&tensor.type_name) => {}
                        Err(why) => {
                            omit(&tensor.type_name, &tensor.name, why);
                            names.push(&*tensor.name);
                        }
                    }
                }
            }
            None => {
                for format in known.formats() {
                    match format.check_generator() {
                        Ok(()) => all.extend(cases(format)),
                        Err(error) if types.contains(&format) => return Err(error),
                        Err(_) if !is_asked(format.name) => {}
                        Err(error) => omit(format.name, "all", format!("{error:#}")),
                    }
                }
            }
        }
        all.retain(|case| is_asked(case.format.name) || case.is_mixer());
        names.extend(all.iter().map(|case| case.name.as_str()));
        filter.require_matches("case", &names)?;
        all.retain(|case| {
            let lack = match (case.large, self.quick) {
                (false, _) => None,
                (true, true) => Some("too large for --quick".into()),
                (true, false) => require_memory(case.shape.stored_bytes())
                    .err()
                    .map(|e| e.to_string()),
            };
            let omitted = lack.map(|why| omit(case.format.name, &case.name, why));
            omitted.is_none() && filter.passes(&case.name)
        });
        if model.is_none() && self.types.is_empty() {
            left_out.types = undecoded_types(known);
        }
        let cases = match &self.batch {
            None => at_batches(&all, &[1, 2, 3, 4, 5, 6, 7, 8, 16, 32]),
            Some(batches) => (all.iter())
                .flat_map(|case| batches.iter().filter_map(|batch| case.in_batch(batch)))
                .collect(),
        };
        Ok((cases, left_out))
    }
}
