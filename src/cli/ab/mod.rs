//! `qgemv ab`.

mod repeat;
mod shapes;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use strum::VariantArray;

use self::repeat::Repeat;
use self::shapes::{layer_shapes, stand_ins};
use super::depth::StepArgs;
use super::device::TargetArgs;
use super::effort::{EffortArgs, one_of, percentage};
use super::export::DataArgs;
use super::measure::export;
use super::source::{add_build_types, open_model};
use super::{Status, Ui};
use crate::external::External;
use crate::llama::Build;
use crate::quant::{Format, Types};
use crate::record::{Answer, CacheType, Part};
use crate::run::{self, AbPlan, Batches, DecodePlan, Effort, Filter, Plan, Setup};
use crate::support::Observer;

/// The depth of the KV cache that attention is timed with, unless the user gives `--depth`.
const DEPTH: usize = 4096;
const CACHE_TYPES: [CacheType; 2] = [CacheType::F16, CacheType::Q8_0];

/// As in llama-bench's pp512.
const PROMPT_TOKENS: usize = 512;

/// The tokens in a sample of real decode. They are few, so that the builds take many turns.
const DECODED_TOKENS: usize = 32;

/// Validate a branch of llama.cpp: check its build, time it against a base, and print a table
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qgemv ab master/build build
  qgemv ab master/build build --type q4_K --batch 1 --fail-slower 3
  qgemv ab master/build build llama-7b.q4_0.gguf --json ab.json
  qgemv ab master/build build --only attention --depth 32768 --cache-type f16,q8_0
  qgemv ab build build --new-env GGML_CUDA_DISABLE_FUSION=1 llama-7b.q4_0.gguf

Without --depth and --cache-type, attention is timed at a depth of 4096 with
f16 and q8_0 caches, and real decode from an empty f16 cache.

The exit code is 0 for no regression, 1 if the new build is wrong or slower,
2 for bad input, and 3 if qgemv could not tell.")]
pub struct Args {
    /// The build folder to compare with, usually that of master
    base_dir: PathBuf,
    /// The build folder of your branch
    new_dir: PathBuf,
    /// Compare on this model's shapes, and on its real decode and prompt processing [default: Llama-3.1-8B's shapes in every type]
    model: Option<PathBuf>,
    /// Compare only these weight types
    #[arg(long = "type", value_name = "T", value_delimiter = ',')]
    types: Vec<String>,
    /// The number of tokens to multiply at once, up to 32. Real decode uses the smallest
    #[arg(long, value_name = "LIST", default_value = "1-8")]
    batch: Batches,
    #[command(flatten)]
    step: StepArgs,
    /// Compare only these parts. state is the gated delta net, and decode and prompt need a model
    #[arg(long, value_name = "PART", value_delimiter = ',', value_parser = one_of::<Part>())]
    only: Vec<Part>,
    /// Set an environment variable for the base alone; repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    base_env: Vec<(String, String)>,
    /// Set an environment variable for the new build alone; repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    new_env: Vec<(String, String)>,
    /// Count a slowdown as a regression only if it is more than this
    #[arg(long, value_name = "PCT", default_value = "0", value_parser = percentage)]
    fail_slower: f64,
    /// The seed for x and for generated weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    effort: EffortArgs,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    data: DataArgs,
}

fn variable(text: &str) -> Result<(String, String)> {
    let parts = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let (name, value) = parts.context("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

/// Variables as `NAME=VALUE`.
fn settings(env: &[(String, String)]) -> impl Iterator<Item = String> {
    env.iter().map(|(name, value)| format!("{name}={value}"))
}

pub(super) fn run(args: Args, types: &mut Types, ui: &Ui) -> Result<Status> {
    let began = Instant::now();
    let exports = args.data.alone();
    // Check the output paths before any download too, so that a bad path does not waste a download.
    exports.check(&[])?;
    let sides = [
        ("base", &args.base_dir, &args.base_env),
        ("new", &args.new_dir, &args.new_env),
    ];
    let builds = sides.map(|(label, folder, env)| Build {
        label: label.into(),
        folder: folder.clone(),
        env: env.clone(),
    });
    add_build_types(types, builds.iter().rev().cloned(), ui)?;
    let is_at_hand =
        |format: &&'static Format| args.model.is_some() || format.check_generator().is_ok();
    let formats = match args.types.is_empty() {
        true => types.formats().filter(is_at_hand).collect(),
        false => types.formats_named(&args.types)?,
    };
    let model = match &args.model {
        Some(path) => open_model(path, types, ui)?,
        None => layer_shapes(&formats)?,
    };
    let exports = exports.check(&model.files)?;
    let target = args.target.choose(&builds[0], ui)?;
    let setup = Setup {
        target,
        externals: builds.clone().map(External::Ggml).into(),
        kernels: Filter::new(&["base", "base-*", "new", "new-*"].map(String::from))?,
        clock: None,
    };
    let effort = Effort {
        fail_slower_pct: args.fail_slower,
        ..args.effort.effort()
    };
    let parts = match args.only.is_empty() {
        true => Part::VARIANTS.to_vec(),
        false => args.only.clone(),
    };
    let is_real = |part: &Part| matches!(part, Part::Decode | Part::Prompt);
    ensure!(
        args.model.is_some() || !args.only.iter().any(is_real),
        "real decode and prompt processing need a model"
    );
    let real = (args.model.is_some() && parts.iter().any(is_real)).then(|| DecodePlan {
        model: model.clone(),
        builds: builds.clone().into(),
        target,
        tokens: DECODED_TOKENS,
        caches: args.step.depth.of_decode(),
        batches: args.batch.smallest(),
        drafts: match parts.contains(&Part::Decode) {
            true => args.step.draft.clone().with_one(),
            false => Batches::NONE,
        },
        prompt: parts.contains(&Part::Prompt).then_some(PROMPT_TOKENS),
        effort,
    });
    let repeat = Repeat {
        args: &args,
        target,
    };
    let plan = AbPlan {
        stand_ins: stand_ins(&model)?,
        caches: args.step.depth.caches(&[DEPTH], &CACHE_TYPES),
        common: Plan {
            command: "ab",
            models: vec![model],
            batches: args.batch.clone(),
            effort,
            seed: args.seed,
            ..Plan::default()
        },
        formats,
        parts,
        drafts: args.step.draft.clone(),
        real,
        check_command: repeat.check(),
    };
    plan.check()?;
    let identical = args.base_env == args.new_env && builds[0].is_same_as(&builds[1])?;
    if identical {
        ui.warn("the two builds are the same bytes; was the new one built again after the change?");
    }
    let run = export(exports, ui, || {
        let mut run = run::ab(&plan, &setup, ui)?;
        for (peer, build) in run.peers.iter_mut().zip(&builds) {
            peer.env = settings(&build.env).collect();
        }
        if let Some(pairings) = &mut run.pairings {
            pairings.identical = identical;
            repeat.add_to(pairings, began.elapsed());
        }
        Ok(run)
    })?;
    match run.pairings.and_then(|pairings| pairings.answer()) {
        Some(Answer::NoRegression) => Ok(Status::Fine),
        Some(Answer::Regression) => Ok(Status::Fault),
        Some(Answer::CannotTell) => Ok(Status::Unclear),
        None => bail!("the base runs nothing that was asked for on this device"),
    }
}
