//! `qgemv check`.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::device::KernelArgs;
use super::{Status, Ui};
use crate::group::distinct;
use crate::linux::require_memory;
use crate::linux::signals::survive_lost_pages;
use crate::model::Model;
use crate::observer::Observer;
use crate::output::Table;
use crate::output::units::{self, counted};
use crate::quant::{FORMATS, Format};
use crate::record::{Outcome, Weights};
use crate::run::check::{self, CaseResult};
use crate::run::{Batches, Filter, Harness, Setup};
use crate::text::{printable, printable_lines};
use crate::verify::cases::{Case, at_batches, cases};

/// The faults that are spelt out for one kernel; more of them seldom say more.
const FAULTS_SHOWN: usize = 5;

/// Check every kernel on awkward shapes and values, without timing
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qgemv check
  qgemv check --ggml llama.cpp/build --kernel ggml --type q4_0,q6_K
  qgemv check --cu mine.cu --kernel mine --case 'one-hot-*'")]
pub struct Args {
    /// Weight types [default: all]
    #[arg(long = "type", value_name = "T", value_delimiter = ',', value_parser = Format::by_name)]
    types: Vec<&'static Format>,
    /// Only cases whose name matches; repeatable
    #[arg(long, value_name = "GLOB")]
    case: Vec<String>,
    /// Run every case at these batches, such as 2,4 or 1-8 [default: all at 1, and some at 2 to 8]
    #[arg(long, value_name = "LIST")]
    batch: Option<Batches>,
    /// Check on this GGUF file's tensors, each a case, in place of the built-in ones
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Leave out the cases that take gigabytes
    #[arg(long)]
    quick: bool,
    #[command(flatten)]
    kernels: KernelArgs,
}

pub(super) fn run(args: Args, ui: &Ui) -> Result<Status> {
    let model = args.model.as_deref().map(Model::open).transpose()?;
    let weights = units::weights(model.as_ref().map_or(Weights::Generated, |m| m.weights));
    survive_lost_pages();
    model.iter().try_for_each(Model::check_files)?;
    let cases = args.cases(model.as_ref(), ui)?;
    let mut status = Status::Fine;
    for setup in args.kernels.setups(ui)? {
        let harness = Harness::open(&setup)?;
        let results = check::check(&harness, &cases, args.kernels.seed, ui);
        model.iter().try_for_each(Model::check_files)?;
        let threads = harness
            .threads
            .map_or(String::new(), |n| format!(", {}", counted(n, "thread")));
        let device = printable(&format!(
            "{} ({}{threads})",
            harness.info.name, harness.info.arch
        ));
        let (tally, faults) = (
            tally(&results),
            faults(&results, &args.repeat_flags(&setup)),
        );
        ui.print(format!("{device}; {weights} weights\n\n{tally}{faults}"))?;

        let ran = |result: &CaseResult| result.outcome.is_none() || result.is_fault();
        ensure!(
            results.iter().any(ran) || ui.interrupted(),
            "no kernel takes any of these cases"
        );
        if results.iter().any(CaseResult::is_fatal) {
            status = Status::Fault;
        }
    }
    Ok(status)
}

impl Args {
    fn cases(&self, model: Option<&Model>, ui: &Ui) -> Result<Vec<Case>> {
        let mut all: Vec<Case> = match model {
            Some(model) => {
                let cases = model.gemvs().into_iter().filter_map(|tensor| {
                    let product = tensor.product(self.kernels.seed);
                    let case = product.and_then(|product| Case::of_tensor(&tensor.name, product));
                    let skip =
                        |why| ui.warn(&printable(&format!("skipped {}: {why}", tensor.name)));
                    case.map_err(skip).ok()
                });
                cases.collect()
            }
            None => FORMATS.iter().flat_map(|format| cases(format)).collect(),
        };
        all.retain(|case| self.types.is_empty() || self.types.contains(&case.format));
        let filter = Filter::new(&self.case)?;
        let names: Vec<&str> = all.iter().map(|case| case.name.as_str()).collect();
        filter.require_matches("case", &names)?;
        all.retain(|case| filter.passes(&case.name) && !(self.quick && case.large));
        all.retain(|case| {
            let skip = |why: &_| {
                ui.warn(&format!(
                    "skipped {} {}: {why}",
                    case.format.name, case.name
                ))
            };
            !case.large
                || require_memory(case.weight_bytes())
                    .inspect_err(skip)
                    .is_ok()
        });
        Ok(match &self.batch {
            None => at_batches(&all, &[1, 2, 3, 4, 5, 6, 7, 8]),
            Some(batches) => (all.iter())
                .flat_map(|case| batches.iter().filter_map(|batch| case.in_batch(batch)))
                .collect(),
        })
    }

    /// The flags that repeat this command, but for the choice of kernel, type and case.
    fn repeat_flags(&self, setup: &Setup) -> Vec<String> {
        let model = self
            .model
            .iter()
            .flat_map(|path| ["--model".into(), path.display().to_string()]);
        model.chain(self.kernels.repeat_flags(setup)).collect()
    }
}

/// Each kernel's first faults, the fatal ones before the others.
fn faults(results: &[CaseResult], flags: &[String]) -> String {
    let faults = || results.iter().filter(|result| result.is_fault());
    let mut text = String::new();
    for name in distinct(faults().map(|fault| &fault.kernel.name)) {
        let mut own: Vec<_> = faults()
            .filter(|fault| fault.kernel.name == *name)
            .collect();
        own.sort_by_key(|fault| !fault.is_fatal());
        // One type is enough to show what an extreme case does.
        let mut shown = HashSet::new();
        own.retain(|fault| fault.is_fatal() || shown.insert(&fault.case));
        text.extend(
            own.iter()
                .take(FAULTS_SHOWN)
                .map(|fault| describe(fault, flags)),
        );
        if let Some(more @ 1..) = own.len().checked_sub(FAULTS_SHOWN) {
            text += &format!(
                "\n{}: {more} more; --type and --case choose which\n",
                printable(name)
            );
        }
    }
    if !text.is_empty() && !results.iter().any(CaseResult::is_fatal) {
        text += "\nPassed: only extreme cases failed.\n";
    }
    text
}

/// A line for each kernel, with how many cases ended each way.
fn tally(results: &[CaseResult]) -> String {
    let table = Table::default().left(["kernel", "status"]);
    let mut table = table
        .right(["types", "ok", "wrong", "failed", "skipped"])
        .left(["extreme"]);
    for name in distinct(results.iter().map(|v| &v.kernel.name)) {
        let own = || results.iter().filter(|v| v.kernel.name == *name);
        let ran = || own().filter(|result| status(result) != "skipped");
        let ordinary = |wanted| own().filter(|v| !v.extreme && status(v) == wanted).count();
        let extreme = ran().filter(|result| result.extreme);
        let beyond = extreme.clone().filter(|result| result.is_fault()).count();
        let overall = own()
            .find(|result| result.is_fatal())
            .or(ran().find(|v| !v.is_fault()));

        let mut cells = vec![name.clone(), overall.map_or("skipped", status).to_owned()];
        cells.push(
            distinct(ran().map(|result| result.format))
                .len()
                .to_string(),
        );
        cells.extend(["ok", "wrong", "failed", "skipped"].map(|s| ordinary(s).to_string()));
        cells.push(match extreme.count() {
            0 => String::new(),
            count => format!("{} of {count} ok", count - beyond),
        });
        table.push(cells);
    }
    table.lines()
}

fn status(result: &CaseResult) -> &'static str {
    result.outcome.as_ref().map_or("ok", Outcome::status)
}

fn describe(fault: &CaseResult, flags: &[String]) -> String {
    let (kernel, format, case) = (&fault.kernel.name, fault.format.name, &fault.case);
    let note = fault.outcome.as_ref().map_or("", Outcome::note);
    let mark = match (fault.extreme, fault.is_fatal()) {
        (false, _) => "",
        (true, true) => " (extreme)",
        (true, false) => " (extreme, not fatal)",
    };
    let batch = &fault.batch.to_string();
    let at = if fault.batch > 1 {
        &format!(" at batch {batch}")
    } else {
        ""
    };
    let words = [
        "qgemv", "check", "--kernel", kernel, "--type", format, "--case", case, "--batch", batch,
    ];
    let words = words.into_iter().chain(flags.iter().map(String::as_str));
    let command = words.map(shell_word).collect::<Vec<_>>().join(" ");
    let text = format!(
        "{kernel}, {format}, case {case}{at}{mark}: {}\n  {note}\n  {command}",
        status(fault)
    );
    format!("\n{}\n", printable_lines(&text))
}

fn shell_word(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_./=,:".contains(c);
    match word.chars().all(plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
