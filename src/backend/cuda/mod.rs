//! The CUDA back end: the ladder, or a user's kernels, compiled for the device at run time.

mod abi;
mod calls;
mod cublas;
mod driver;
mod files;
mod gpu;
mod guest;
mod launches;
mod libraries;
mod monitor;
mod nvrtc;
pub mod probe;
mod programs;
mod resident;
mod roof;
mod source;
pub mod triton;
mod vectors;
mod witness;
mod workload;

use std::rc::Rc;

use anyhow::{Context as _, Result};

use super::{
    Backend, Device, EnergyCounter, Job, Lineup, Precision, Stream, Unsupported, Workload,
};
use crate::matrix::Shape;
use crate::quant::Format;
use crate::record::{Clock, DeviceInfo, DeviceState, Kernel};
use gpu::Gpu;
pub use guest::{Guest, Sweep};
use launches::Launches;
use monitor::Monitor;
use programs::Programs;
use resident::Resident;
use vectors::Vectors;
use witness::Witness;
use workload::Replay;

/// Whether there is a CUDA device; if not, why.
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
        .chain(witness::sources())
        .map(|source| source.kernel)
        .collect()
}

/// `arch` is an older architecture whose code paths to take.
pub fn open(ordinal: usize, arch: Option<u32>) -> Result<Box<dyn Device>> {
    let gpu = Gpu::open(ordinal, arch)?;
    Ok(Box::new(Cuda {
        monitor: Monitor::open(&gpu.context),
        programs: Programs::new(&gpu, source::ladder()),
        gpu,
    }))
}

/// Fails with the compiler's log if no variant compiles for the file's first type.
pub fn open_guest(ordinal: usize, arch: Option<u32>, guest: &Guest) -> Result<Box<dyn Backend>> {
    let gpu = Gpu::open(ordinal, arch)?;
    let programs = Programs::new(&gpu, guest.sources.clone());
    if let Some(format) = guest.sources[0].formats().next() {
        let variants = (0..guest.sources.len()).map(|kernel| programs.require(kernel, format));
        let any = variants.reduce(|first, next| next.or(first));
        if let Some(Err(error)) =
            any.filter(|any| any.as_ref().is_err_and(|e| !e.is::<Unsupported>()))
        {
            return Err(error);
        }
    }
    Ok(Box::new(Cuda {
        monitor: None,
        programs,
        gpu,
    }))
}

struct Cuda {
    programs: Programs,
    monitor: Option<Monitor>,
    gpu: Rc<Gpu>,
}

impl Backend for Cuda {
    fn kernels(&self) -> Vec<Kernel> {
        self.programs
            .sources
            .iter()
            .map(|source| source.kernel.clone())
            .collect()
    }

    fn expect(&self, kernels: &[usize], formats: &[&'static Format]) {
        self.programs.compile(kernels, formats);
    }

    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision> {
        self.programs.plan(kernel, &[shape])?;
        Ok(self.programs.sources[kernel].precision(shape.format))
    }

    fn repacks(&self, kernel: usize) -> bool {
        self.programs.sources[kernel].features.planar
    }

    fn overlaps(&self, kernel: usize, shape: Shape) -> bool {
        let plan = self.programs.plan(kernel, &[shape]);
        plan.is_ok_and(|plan| plan.grid.overlap)
    }

    fn prepare(&self, job: &Job, lineups: &[Lineup]) -> Vec<Result<Box<dyn Workload>>> {
        let (mut native, mut planar) = (None, None);
        let mut weights = |kernel: usize| {
            let native = once(&mut native, || Resident::upload(&self.gpu, job))?;
            match self.repacks(kernel) {
                true => once(&mut planar, || native.planar(&self.gpu, job)),
                false => Ok(native),
            }
        };
        let prepare = |lineup| {
            let vectors = Vectors::new(&self.gpu, job)?;
            let launches = Launches::new(
                &self.gpu,
                &self.programs,
                job,
                lineup,
                &vectors,
                &mut weights,
            )?;
            Ok(Replay::boxed(&self.gpu, job, vectors, launches))
        };
        lineups.iter().map(prepare).collect()
    }
}

fn once<T>(slot: &mut Option<Rc<T>>, make: impl FnOnce() -> Result<T>) -> Result<Rc<T>> {
    let value = slot.take().map_or_else(|| make().map(Rc::new), Ok)?;
    Ok(Rc::clone(slot.insert(value)))
}

impl Device for Cuda {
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

    fn evict(&self) -> Result<()> {
        self.gpu.evict()?;
        self.gpu.context.synchronize()
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.gpu.context.memory()?.0)
    }

    fn state(&self) -> Option<DeviceState> {
        self.monitor.as_ref()?.state()
    }

    fn witness(&self) -> Option<Box<dyn Backend>> {
        Some(Box::new(Witness::new(&self.gpu)))
    }

    fn energy_counter(&self) -> Result<EnergyCounter> {
        let monitor = Monitor::open(&self.gpu.context).context("NVML does not find the device")?;
        monitor.joules().context("the card has no energy counter")?;
        Ok(Box::new(move || monitor.joules()))
    }
}
