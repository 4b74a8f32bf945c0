//! `qgemv model`, `token`, `shape` and `roof`.

use anyhow::{Context, Result, bail, ensure};

use super::depth::StepArgs;
use super::device::{DeviceArgs, KernelArgs, ggml_build};
use super::effort::EffortArgs;
use super::export::{ExportArgs, Exports};
use super::source::{ModelArgs, add_build_types};
use super::{Status, Ui};
use crate::external::External;
use crate::model::Model;
use crate::output::Table;
use crate::quant::Types;
use crate::record::{Exclusion, Outcome, Run, UNTOLD};
use crate::run::{self, Batches, Filter, Harness, Layers, Plan, Setup, Unfinished};
use crate::support::{UNCONFIRMED, distinct};
use crate::system::signals::survive_lost_pages;

/// Find the slow layers of a model: check and time every kernel on every weight matrix
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qgemv model smollm2-135m
  qgemv model llama-7b.q4_0.gguf --ggml llama.cpp/build --html report.html
  qgemv model llama-7b.f16.gguf --as q4_0,q8_0 --layers 0-3 --csv rows.csv
  qgemv model qwen.gguf --tensor attention --depth 4096,32768 --cache-type f16,q8_0")]
pub struct ModelCommand {
    #[command(flatten)]
    flags: TokenCommand,
    /// Do not end with the token replay, which times all of a token's products in order
    #[arg(long, help_heading = "Tensors")]
    no_token: bool,
}

/// Check and time every kernel on generated weights of the given shapes
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qgemv shape 11008x4096 --type q4_0,q8_0
  qgemv shape 4096x1024 4096x4096 4096x16384 --kernel 'soa*' --csv -")]
pub struct ShapeCommand {
    /// The number of rows, and the length of a row (K)
    #[arg(required = true, value_name = "ROWSxCOLS", value_parser = dimensions)]
    shapes: Vec<(usize, usize)>,
    /// The weight types, such as q4_0,q6_K
    #[arg(
        long = "type",
        value_name = "T",
        value_delimiter = ',',
        default_value = "q4_0"
    )]
    types: Vec<String>,
    /// For a profiler: launch each kernel once, cold, and neither check nor time it
    #[arg(long, conflicts_with_all = ["hot", "energy", "ggml", "triton", "csv", "json", "markdown", "html", "svg"])]
    once: bool,
    #[command(flatten)]
    flags: RunFlags,
}

/// Measure the roof: the highest rate at which the device reads its memory
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qgemv roof
  qgemv roof --threads 1,2,4,8 --json roof.json")]
pub struct RoofCommand {
    /// The build of llama.cpp that drives a device other than cuda and cpu
    #[arg(long, value_name = "DIR", requires = "device")]
    ggml: Option<String>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    exports: ExportArgs,
}

/// Time only the token replay: all of a token's products in order. This is quicker than model
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qgemv token llama-7b.q4_0.gguf --ggml master=master/build --ggml mine=build
  qgemv token llama-7b.q4_0.gguf --kernel dp4a --cu mine.cu -D WARPS=4,8,16")]
pub struct TokenCommand {
    #[command(flatten)]
    model: ModelArgs,
    /// Measure only the tensors whose name or role, such as ffn_up, matches; repeatable
    #[arg(long, value_name = "GLOB", help_heading = "Tensors")]
    tensor: Vec<String>,
    /// Measure only these layers, such as 0-3,31. This leaves out the output head
    #[arg(long, value_name = "LIST", help_heading = "Tensors")]
    layers: Option<Layers>,
    /// Requantize each tensor to these types, to compare them on the same weights
    #[arg(
        long = "as",
        value_name = "T",
        value_delimiter = ',',
        help_heading = "Tensors"
    )]
    requantize: Vec<String>,
    #[command(flatten, next_help_heading = "Attention and recurrent state")]
    step: StepArgs,
    #[command(flatten, next_help_heading = "Tensors")]
    run: RunFlags,
}

/// The flags that `model`, `token` and `shape` share.
#[derive(clap::Args)]
struct RunFlags {
    /// The number of tokens to multiply at once, such as 1,2,4,8 or 1-8. llama.cpp's kernels take up to 32
    #[arg(long, value_name = "LIST", default_value = "1")]
    batch: Batches,
    /// Also time each kernel with its weights in the cache
    #[arg(long)]
    hot: bool,
    /// Also measure power and energy, which takes 3 s for each shape and kernel
    #[arg(long)]
    energy: bool,
    #[command(flatten)]
    kernels: KernelArgs,
    #[command(flatten)]
    effort: EffortArgs,
    #[command(flatten)]
    exports: ExportArgs,
}

impl RunFlags {
    fn plan(&self, command: &'static str, models: Vec<Model>) -> Plan {
        Plan {
            command,
            models,
            each_tensor: command != "token",
            batches: self.batch.clone(),
            hot: self.hot,
            energy: self.energy,
            effort: self.effort.effort(),
            seed: self.kernels.seed,
            ..Plan::default()
        }
    }
}

fn dimensions(text: &str) -> Result<(usize, usize)> {
    let parts = text.split_once(['x', 'X', '×']);
    let numbers = parts.and_then(|(rows, cols)| rows.parse().ok().zip(cols.parse().ok()));
    numbers.context("expected ROWSxCOLS, such as 11008x4096")
}

impl ModelCommand {
    pub(super) fn run(self, types: &mut Types, ui: &Ui) -> Result<Status> {
        self.flags.measure("model", !self.no_token, types, ui)
    }
}

impl ShapeCommand {
    pub(super) fn run(self, types: &mut Types, ui: &Ui) -> Result<Status> {
        let (kernels, exports) = (&self.flags.kernels, &self.flags.exports);
        add_build_types(types, kernels.builds(), ui)?;
        let formats = types.formats_named(&self.types)?;
        let model = Model::generated(&self.shapes, &formats)?;
        let plan = self.flags.plan("shape", vec![model]);
        let setups = kernels.setups(types, ui)?;
        if self.once {
            return launch_once(&plan, &setups, ui);
        }
        let exports = exports.check(kernels.files())?;
        measure_into(exports, ui, || run::measure(&plan, &setups, ui))
    }
}

impl RoofCommand {
    pub(super) fn run(self, ui: &Ui) -> Result<Status> {
        let plan = Plan {
            command: "roof",
            ..Plan::default()
        };
        let build = self.ggml.map(|text| External::Ggml(ggml_build(&text)));
        let setups = self.device.setups(Vec::from_iter(build), ui)?;
        let exports = self.exports.check(&[])?;
        measure_into(exports, ui, || run::measure(&plan, &setups, ui))
    }
}

impl TokenCommand {
    pub(super) fn measure(
        self,
        name: &'static str,
        token: bool,
        types: &mut Types,
        ui: &Ui,
    ) -> Result<Status> {
        let (kernels, exports) = (&self.run.kernels, &self.run.exports);
        let tensors = Filter::new(&self.tensor)?;
        let (caches, drafts) = (self.step.depth.given()?, self.step.draft);
        let largest = |list: &Batches| list.iter().max().unwrap_or(1);
        ensure!(
            largest(&drafts) == 1 || !caches.is_empty(),
            "--draft needs a --depth"
        );
        ensure!(
            largest(&self.run.batch) * largest(&drafts) <= 32,
            "--batch times --draft may be at most 32"
        );
        // Check the output paths before any download too, so that a bad path does not waste a download.
        exports.check(&[])?;
        add_build_types(types, kernels.builds(), ui)?;
        let formats = distinct(types.formats_named(&self.requantize)?);
        let model = self.model.open(types, ui)?;
        let inputs = [&model.files, kernels.files(), self.model.catalogue_files()].concat();
        let models = match formats.as_slice() {
            [] => vec![model],
            formats => formats
                .iter()
                .map(|f| model.requantized(f))
                .collect::<Result<_>>()?,
        };
        let plan = Plan {
            token,
            requantized: formats.iter().map(|f| f.name.to_owned()).collect(),
            tensors,
            caches,
            drafts,
            layers: self.layers,
            ..self.run.plan(name, models)
        };
        let (setups, exports) = (kernels.setups(types, ui)?, exports.check(&inputs)?);
        measure_into(exports, ui, || run::measure(&plan, &setups, ui))
    }
}

pub(super) fn measure_into(
    exports: Exports,
    ui: &Ui,
    measure: impl FnOnce() -> Result<Run>,
) -> Result<Status> {
    status(&export(exports, ui, measure)?)
}

/// Calls `measure` and writes the run to `exports`. If an error stops the run, writes the finished part.
pub(super) fn export(
    exports: Exports,
    ui: &Ui,
    measure: impl FnOnce() -> Result<Run>,
) -> Result<Run> {
    survive_lost_pages();
    let result = measure();
    ui.clear();
    match &result {
        Ok(run) => exports.write(run, ui)?,
        Err(error) => {
            if let Some(Unfinished(run)) = error.downcast_ref() {
                exports.write(run, ui)?;
            }
        }
    }
    result
}

/// Launches each kernel once, and prints the launches in order, to be matched with a profiler's results.
fn launch_once(plan: &Plan, setups: &[Setup], ui: &Ui) -> Result<Status> {
    for setup in setups {
        let harness = Harness::open(setup)?;
        let launches = run::launch_each(&harness, plan)?;
        ensure!(!launches.is_empty(), "no kernel takes any of these shapes");
        let table = Table::of(launches)
            .left("type", |(shape, _)| Some(shape.format.name))
            .left("shape", |(own, _)| {
                Some(format!("{}x{}", own.rows, own.cols))
            })
            .left("kernel", |(_, kernel)| Some(kernel));
        ui.print(table.lines())?;
    }
    Ok(Status::Fine)
}

fn status(run: &Run) -> Result<Status> {
    let mut exclusions = run.paired_lines().flat_map(|line| &line.exclusion);
    if run.rows.iter().any(|row| row.outcome.is_fault()) || exclusions.any(Exclusion::is_fault) {
        return Ok(Status::Fault);
    }
    if let Some(row) = (run.rows.iter()).find(|row| row.outcome.note().starts_with(UNCONFIRMED)) {
        bail!("{}: {}", row.kernel_name(), row.outcome.note());
    }
    if (run.rows.iter())
        .any(|row| matches!(&row.outcome, Outcome::Skipped(why) if why.starts_with(UNTOLD)))
    {
        return Ok(Status::Unclear);
    }
    if run.model.is_some() && !run.interrupted && run.rows.iter().all(|row| row.timing().is_none())
    {
        let reason = run.rows.first().map(|row| row.outcome.note());
        let reason = reason.unwrap_or("the chosen kernels only replay tokens");
        bail!("nothing could be measured: {reason}");
    }
    Ok(Status::Fine)
}
