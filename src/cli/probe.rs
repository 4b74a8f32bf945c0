//! `qgemv probe`.

use anyhow::{Result, ensure};

use super::device::DeviceArgs;
use super::export::ExportArgs;
use super::{Status, Ui};
use crate::probe;
use crate::run::{self, Filter, Plan};

/// Measure the device's caches, bandwidths, instructions and launches with microbenchmarks
#[derive(clap::Args)]
#[command(
    after_help = "A GPU has the probes latency, granularity, tlb, banks, bandwidth, loads, in-flight,
instructions, icache, launch and sustained. A CPU has latency and bandwidth.

Examples:
  qgemv probe --html probes.html
  qgemv probe --probe latency --probe 'ban*' --json probes.json
  qgemv probe --threads 4,8"
)]
pub struct Args {
    /// Run only the probes whose name matches; repeatable
    #[arg(long, value_name = "GLOB")]
    probe: Vec<String>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    exports: ExportArgs,
}

pub(super) fn run(args: Args, ui: &Ui) -> Result<Status> {
    let filter = Filter::new(&args.probe)?;
    let setups = args.device.setups(Vec::new(), ui)?;
    let target = setups[0].target;
    let mut chosen = probe::names(target);
    ensure!(!chosen.is_empty(), "the probes run only on cuda and cpu");
    filter.require_matches("probe of this device", &chosen)?;
    chosen.retain(|name| filter.passes(name));
    let exports = args.exports.check(&[])?;

    let plan = Plan {
        command: "probe",
        ..Plan::default()
    };
    let mut run = run::measure(&plan, &setups, ui)?;
    probe::add(&mut run, target, &chosen, ui)?;
    ui.clear();
    exports.write(&run, ui)?;
    ensure!(run.has_results() || run.interrupted, "no probe could run");
    Ok(Status::Fine)
}
