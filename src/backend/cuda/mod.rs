//! The CUDA back end: the ladder, or a user's kernels, compiled for the device at run time.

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

use anyhow::{Context as _, Result, bail};

use super::{
    Assignment, Backend, Clocks, Device, EnergyCounter, Job, Memory, Precision, Stream,
    Unsupported, Workload,
};
use crate::quant::Format;
use crate::record::{Clock, DeviceInfo, DeviceState, Kernel};
use crate::step::{Fusion, Kind, NO_EXPERT, Op, Shape, Step};
use gpu::Gpu;
pub use gpu::LesserGpu;
use monitor::Monitor;
use programs::{ProgramKey, Programs, program_key};
use resident::Resident;
pub use source::{KernelFile, attention, top_rungs};
pub use user::{Sweep, UserKernels};
use vendor::CublasBackend;
use workload::CudaWorkload;

const CLOCKS: Clocks = &[
    (Clock::Event, Duration::from_micros(600)),
    (Clock::Host, Duration::from_millis(4)),
];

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

/// Fails with the compiler's log if no variant compiles for the file's first type.
pub fn open_user_kernels(
    ordinal: usize,
    arch: Option<LesserGpu>,
    user: &UserKernels,
) -> Result<Box<dyn Backend>> {
    let gpu = Gpu::open(ordinal, arch)?;
    super::placement::shift(|bytes| driver::Buffer::new(&gpu.context, bytes));
    let programs = Programs::new(&gpu, user.sources.clone());
    if let Some(format) = user.sources[0].formats().next() {
        let variants = (0..user.sources.len()).map(|kernel| programs.require(kernel, format));
        let any = variants.reduce(|first, next| next.or(first));
        if let Some(Err(error)) =
            any.filter(|any| any.as_ref().is_err_and(|e| !e.is::<Unsupported>()))
        {
            return Err(error);
        }
    }
    Ok(Box::new(CudaBackend { programs, gpu }))
}

/// Kernel files on a GPU: the ladder, or a user's.
struct CudaBackend {
    programs: Programs,
    gpu: Rc<Gpu>,
}

impl CudaBackend {
    /// What a kernel computes of `job`, or why it cannot.
    fn steps(&self, job: &Job, kernel: usize) -> Result<Vec<Step>> {
        let source = &self.programs.sources[kernel];
        let fusions = source.fusions();
        let steps = job.steps(&fusions);
        for step in &steps {
            let is_possible = match step.kind {
                Kind::Products => {
                    let over_x = *step.y() == step.x && step.find(Op::Add).is_none();
                    let chosen = &job.products[step.own_products().start].chosen;
                    !over_x && !chosen.contains(&NO_EXPERT)
                }
                Kind::Attention => source.goes_with_attention(),
                Kind::Recurrence => false,
            };
            let refusal = match step.fusions().find(|fusion| !fusions.contains(fusion)) {
                _ if !is_possible => "only for builds of llama.cpp".into(),
                Some(lacking) => format!("needs the feature {}", lacking.feature()),
                None => continue,
            };
            bail!(Unsupported(refusal));
        }
        Ok(steps)
    }
}

impl Backend for CudaBackend {
    fn kernels(&self) -> Vec<Kernel> {
        let sources = self.programs.sources.iter();
        let multiplying = sources.filter(|source| source.takes == Kind::Products);
        multiplying.map(|source| source.kernel.clone()).collect()
    }

    fn expect(&self, kernels: &[usize], launches: &[Vec<&'static Format>]) {
        let each = |&kernel: &usize| {
            let keys = launches.iter();
            keys.map(move |formats| program_key(kernel, formats.iter().copied()))
        };
        let mixes =
            |kernel: usize| (self.programs.sources[kernel].fusions()).contains(&Fusion::Mixed);
        let is_needed = |(kernel, formats): &ProgramKey| formats.len() == 1 || mixes(*kernel);
        (self.programs).compile(kernels.iter().flat_map(each).filter(is_needed));
    }

    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision> {
        self.programs.plan_alone(kernel, shape)?;
        Ok(self.programs.sources[kernel].precision(shape.format))
    }

    fn fusions(&self, kernel: usize) -> Result<Vec<Fusion>> {
        Ok(self.programs.sources[kernel].fusions())
    }

    fn repacks(&self, kernel: usize) -> bool {
        self.programs.sources[kernel].features.planar
    }

    fn prepare(&self, job: &Job, assignments: &[Assignment]) -> Vec<Result<Box<dyn Workload>>> {
        let (mut native, mut planar) = (None, None);
        let mut weights = |kernel: usize| {
            let native = once(&mut native, || Resident::upload(&self.gpu, job))?;
            match self.repacks(kernel) {
                true => once(&mut planar, || native.planar(&self.gpu, job)),
                false => Ok(native),
            }
        };
        let kernel = |assignment: &Assignment, step: &Step| assignment[step.own_products().start];
        let program = |assignment, step: &Step| {
            self.programs
                .program_for(kernel(assignment, step), job, step)
        };
        let steps = Vec::from_iter(assignments.iter().map(|each| self.steps(job, each[0])));
        // Only a job says which types share a launch. Their programs are compiled together.
        let launches = (assignments.iter().zip(&steps))
            .flat_map(|(own, steps)| steps.iter().flatten().map(move |step| program(own, step)));
        self.programs.compile(launches);
        let prepare = |(assignment, steps): (_, Result<Vec<Step>>)| {
            let workload = CudaWorkload::new(&self.gpu, job, &steps?, |step| {
                let plan = self.programs.plan(program(assignment, step), step)?;
                Ok((plan, weights(kernel(assignment, step))?))
            });
            Ok(Box::new(workload?) as _)
        };
        assignments.iter().zip(steps).map(prepare).collect()
    }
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
        Some(Box::new(CudaBackend {
            programs: Programs::new(&self.gpu, [source::ladder(), attention()].concat()),
            gpu: Rc::clone(&self.gpu),
        }))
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
