//! The library's public surface. It returns copies in types of its own, so that the rest is free to change.

use std::fmt;
use std::path::Path;

use anyhow::ensure;

use crate::backend::{Target, cpu, cuda};
use crate::model::Model;
use crate::quant::Types;
use crate::record::{Origin, Outcome, Row};
use crate::run::{self, Filter, Plan, Setup};
use crate::support::{Silent, nearest};

/// Where to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first CUDA device if there is one, and otherwise the CPU with a thread for each core.
    Auto,
    /// The CUDA device with this ordinal.
    Cuda(usize),
    /// The CPU, with this many threads.
    Cpu(usize),
}

/// One kernel on one tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Measurement {
    /// The rung's name, as `qgemv list kernels` has it.
    pub kernel: String,
    /// Only a kernel that passed its check has a time.
    pub timing: Result<Timing, Setback>,
}

/// How long one GEMV takes when its weights come from memory.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// The median, in microseconds.
    pub us: f64,
    /// The lower end of the median's 95% interval.
    pub us_low: f64,
    /// The upper end of the median's 95% interval.
    pub us_high: f64,
    /// Weight bytes over time, in 10^9 bytes a second.
    pub gbps: f64,
    /// `gbps` as a percentage of the roof; never clamped.
    pub pct_roof: f64,
}

/// Why a kernel has no time.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Setback {
    /// The kernel's output failed the check.
    #[error("wrong: {0}")]
    Wrong(String),
    /// The kernel does not take this type or shape on this device.
    #[error("skipped: {0}")]
    Skipped(String),
    /// The kernel could not be run.
    #[error("failed: {0}")]
    Failed(String),
}

/// Why nothing could be measured. Its text names the cause.
#[derive(thiserror::Error)]
#[error("{0:#}")]
pub struct Error(anyhow::Error);

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The names of the tensors that decoding a token multiplies, in the order that it does.
///
/// `model` is a GGUF file, or any shard of a split one.
pub fn gemv_tensors(model: impl AsRef<Path>) -> Result<Vec<String>, Error> {
    let model = Model::open(model.as_ref(), &Types::default()).map_err(Error)?;
    Ok(model
        .gemvs()
        .iter()
        .map(|tensor| tensor.name.clone())
        .collect())
}

/// Measures the roof, then checks and times every rung of the device's ladder on `tensor`, one of
/// the [`gemv_tensors`] of `model`.
pub fn measure_tensor(
    model: impl AsRef<Path>,
    tensor: &str,
    device: Device,
) -> Result<Vec<Measurement>, Error> {
    measure(model.as_ref(), tensor, device).map_err(Error)
}

fn measure(path: &Path, tensor: &str, device: Device) -> anyhow::Result<Vec<Measurement>> {
    let mut model = Model::open(path, &Types::default())?;
    let hint = nearest(
        tensor,
        model.gemvs().iter().map(|known| known.name.as_str()),
    );
    model
        .tensors
        .retain(|known| known.uses() > 0 && known.name == tensor);
    ensure!(
        !model.tensors.is_empty(),
        "decoding multiplies no tensor {tensor:?}{hint}"
    );
    ensure!(
        device != Device::Cpu(0),
        "the CPU needs at least one thread"
    );

    let gpu = |ordinal| Target::Cuda {
        ordinal,
        arch: None,
    };
    let target = match device {
        Device::Cuda(ordinal) => gpu(ordinal),
        Device::Auto if cuda::available().is_ok() => gpu(0),
        Device::Auto => Target::Cpu {
            threads: cpu::default_threads(),
        },
        Device::Cpu(threads) => Target::Cpu { threads },
    };
    let setup = Setup {
        target,
        externals: Vec::new(),
        kernels: Filter::default(),
        clock: None,
    };
    let plan = Plan {
        models: vec![model],
        each_tensor: true,
        ..Plan::default()
    };
    let mut run = run::measure(&plan, &[setup], &Silent)?;
    if let Some(whole) = run.rows.iter().find(|row| row.kernel.is_none()) {
        anyhow::bail!("cannot measure {tensor:?}: {}", whole.outcome.note());
    }
    let is_rung = |row: &Row| {
        run.kernels
            .iter()
            .any(|k| row.is_of(k) && k.origin == Origin::Ladder)
    };
    run.rows.retain(is_rung);
    Ok(run.rows.into_iter().map(measurement).collect())
}

fn measurement(row: Row) -> Measurement {
    let (gbps, pct_roof) = row.gbps().zip(row.pct_roof()).unwrap_or_default();
    let timing = match row.outcome {
        Outcome::Ok(timing) => Ok(Timing {
            us: timing.us,
            us_low: timing.us_low,
            us_high: timing.us_high,
            gbps,
            pct_roof,
        }),
        Outcome::Wrong(why) => Err(Setback::Wrong(why)),
        Outcome::Skipped(why) => Err(Setback::Skipped(why)),
        Outcome::Failed(why) => Err(Setback::Failed(why)),
    };
    let kernel = row.kernel.unwrap_or_default();
    Measurement { kernel, timing }
}
