//! The CUDA back end: the ladder, or a user's kernels, compiled for the device at run time.

mod backend;
mod cublas;
pub mod cupti;
mod driver;
pub mod files;
mod gpu;
mod late;
mod libraries;
mod monitor;
mod nvrtc;
pub mod probe;
mod programs;
mod resident;
mod roof;
mod source;
pub mod triton;
mod user;
mod vendor;
mod workload;

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context as _, Result};

use super::{Backend, Clocks, Device, EnergyCounter, Memory, Stream, Unsupported};
use crate::record::{Clock, DeviceInfo, DeviceState, Kernel};
use backend::CudaBackend;
use gpu::Gpu;
pub use gpu::LesserGpu;
use monitor::Monitor;
pub use source::{KernelFile, mixer_rungs, top_rungs};
pub use user::{Sweep, UserKernels};
use vendor::CublasBackend;

const CLOCKS: Clocks = &[
    (Clock::Event, Duration::from_micros(600)),
    (Clock::Host, Duration::from_millis(4)),
];

/// Succeeds if there is a CUDA device, and otherwise fails with the reason.
pub fn available() -> Result<()> {
    driver::device_count().map(drop)
}

pub fn devices() -> Result<Vec<DeviceInfo>> {
    let describe = |ordinal| gpu::describe(&*driver::Context::new(ordinal)?);
    (0..driver::device_count()?).map(describe).collect()
}

/// The ladder and cuBLAS, for `qgemv list kernels`.
pub fn kernels() -> Vec<Kernel> {
    source::ladder()
        .into_iter()
        .chain(mixer_rungs())
        .chain(vendor::sources())
        .map(|source| source.kernel)
        .collect()
}

pub fn open(ordinal: usize, arch: Option<LesserGpu>) -> Result<Box<dyn Device>> {
    let gpu = Gpu::open(ordinal, arch)?;
    Ok(Box::new(Cuda {
        monitor: Monitor::open(&gpu.context),
        gpu,
    }))
}

/// Opens a user's kernels. Fails with the compiler's log if no variant compiles for the file's
/// first type.
pub fn open_user_kernels(
    ordinal: usize,
    arch: Option<LesserGpu>,
    user: &UserKernels,
) -> Result<Box<dyn Backend>> {
    let gpu = Gpu::open(ordinal, arch)?;
    super::placement::shift(|bytes| driver::Buffer::new(&gpu.context, bytes));
    let backend = CudaBackend::new(&gpu, user.sources.clone());
    if let Some(format) = user.sources[0].formats().next() {
        let variants =
            (0..user.sources.len()).map(|kernel| backend.programs.require(kernel, format));
        let any = variants.reduce(|first, next| next.or(first));
        if let Some(Err(error)) =
            any.filter(|any| any.as_ref().is_err_and(|e| !e.is::<Unsupported>()))
        {
            return Err(error);
        }
    }
    Ok(Box::new(backend))
}

fn once<T>(slot: &mut Option<Rc<T>>, make: impl FnOnce() -> Result<T>) -> Result<Rc<T>> {
    let value = slot.take().map_or_else(|| make().map(Rc::new), Ok)?;
    Ok(Rc::clone(slot.insert(value)))
}

struct Cuda {
    monitor: Option<Monitor>,
    gpu: Rc<Gpu>,
}

impl Memory for Cuda {
    fn cache_bytes(&self) -> usize {
        self.gpu.info.cache_bytes
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.gpu.context.memory()?.0)
    }

    fn evict(&self) -> Result<()> {
        self.gpu.evict()?;
        self.gpu.context.synchronize()
    }
}

impl Device for Cuda {
    fn clocks(&self) -> Clocks {
        CLOCKS
    }

    fn ladder(&self) -> Option<Box<dyn Backend>> {
        Some(Box::new(CudaBackend::new(&self.gpu, Vec::new())))
    }

    fn info(&self) -> DeviceInfo {
        let mut info = self.gpu.info.clone();
        let version = self.monitor.as_ref().and_then(Monitor::driver_version);
        if let Some((version, cuda)) = version.zip(info.driver.as_ref()) {
            info.driver = Some(format!("{version}, {cuda}"));
        }
        info
    }

    fn readers(&self, clock: Clock) -> Result<Vec<Stream>> {
        roof::readers(&self.gpu, clock)
    }

    fn copier(&self, clock: Clock) -> Result<Stream> {
        roof::copier(&self.gpu, clock)
    }

    fn state(&self) -> Option<DeviceState> {
        self.monitor.as_ref()?.state()
    }

    fn vendor_kernels(&self) -> Option<Box<dyn Backend>> {
        Some(Box::new(CublasBackend::new(&self.gpu)))
    }

    fn energy_counter(&self) -> Result<EnergyCounter> {
        let monitor = Monitor::open(&self.gpu.context).context("NVML does not find the device")?;
        monitor.joules().context("the card has no energy counter")?;
        Ok(Box::new(move || monitor.joules()))
    }
}
