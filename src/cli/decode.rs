//! `qgemv decode`.

use anyhow::Result;
use clap::builder::RangedU64ValueParser;

use super::depth::StepArgs;
use super::device::{TargetArgs, ggml_build};
use super::effort::EffortArgs;
use super::export::ExportArgs;
use super::measure::measure_into;
use super::source::{ModelArgs, add_build_types};
use super::{Status, Ui};
use crate::quant::Types;
use crate::run::{self, Batches, DecodePlan};

/// Decode with llama.cpp itself, check its logits, and show where each token's time goes
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qgemv decode smollm2-135m --ggml llama.cpp/build
  qgemv decode llama-7b.q4_0.gguf --ggml master=master/build --ggml mine=build --html report.html
  qgemv decode llama-7b.q4_0.gguf --ggml build --batch 1,4 --depth 4096 --csv parts.csv
  qgemv decode llama-7b.q4_0.gguf --ggml build --depth 0,32768 --cache-type f16,q8_0
  qgemv decode llama-7b.q4_0.gguf --ggml build --draft 2,4,8")]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// A llama.cpp build with shared libraries; repeatable. Later builds are compared with the first
    #[arg(long, value_name = "[LABEL=]DIR", required = true)]
    ggml: Vec<String>,
    /// The number of steps to generate for each sample
    #[arg(long, value_name = "N", default_value_t = 128)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1 << 16))]
    tokens: usize,
    #[command(flatten)]
    step: StepArgs,
    /// The number of sequences to decode side by side, such as 4, 1,2,4,8 or 1-8
    #[arg(long, value_name = "LIST", default_value = "1")]
    batch: Batches,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    effort: EffortArgs,
    #[command(flatten)]
    exports: ExportArgs,
}

pub(super) fn run(args: Args, types: &mut Types, ui: &Ui) -> Result<Status> {
    // Check the output paths before any download too, so that a bad path does not waste a download.
    args.exports.check(&[])?;
    let builds = Vec::from_iter(args.ggml.iter().map(|text| ggml_build(text)));
    add_build_types(types, builds.clone(), ui)?;
    let model = args.model.open(types, ui)?;
    let inputs = [&model.files, args.model.catalogue_files()].concat();
    let exports = args.exports.check(&inputs)?;
    let plan = DecodePlan {
        model,
        target: args.target.choose(&builds[0], ui)?,
        builds,
        tokens: args.tokens,
        caches: args.step.depth.of_decode(),
        batches: args.batch,
        drafts: args.step.draft.with_one(),
        prompt: None,
        effort: args.effort.effort(),
    };
    measure_into(exports, ui, || run::decode(&plan, ui))
}
