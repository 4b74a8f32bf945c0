//! The CPU ladder and its DRAM roof.

/// A loop of up to eight iterations that is always unrolled, however large its body. Every offset
/// and shift in the body is then a constant, even inside a closure.
macro_rules! unrolled {
    ($turn:ident in $turns:expr => $body:block) => {
        unrolled!($turn, $turns, $body, 0 1 2 3 4 5 6 7)
    };
    ($turn:ident, $turns:expr, $body:block, $($index:literal)*) => {{$(
        if const { $turns > $index } {
            #[allow(non_upper_case_globals)]
            const $turn: usize = $index;
            $body
        }
    )*}};
}

mod activations;
mod blocks;
mod cache;
mod chunks;
mod image;
mod ladder;
mod layout;
mod machine;
mod pages;
mod pool;
pub mod probe;
mod roof;
mod rungs;
mod simd;
#[cfg(test)]
mod tests;
mod workload;

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

pub use self::cache::{CAN_FLUSH, flush};
use self::image::Image;
use self::ladder::{LADDER, Routine};
use self::machine::Machine;
pub use self::pages::Pages;
pub use self::pool::Pool;
use self::rungs::batch::MOST_COLUMNS;
use self::simd::Isa;
use self::workload::CpuWorkload;
use super::{
    Assignment, Backend, Clocks, Device, Job, Memory, Precision, Stream, Unsupported, Workload,
    cold, require_one_token,
};
use crate::record::{Clock, DeviceInfo, DeviceKind, Kernel};
use crate::step::Shape;
use crate::system::{self, Processors};

const MOST_THREADS: usize = 1024;

/// Opens the CPU as a device, with a pool of `threads` threads.
pub fn open(threads: usize) -> Result<Box<dyn Device>> {
    Ok(Box::new(Cpu::new(threads, Isa::chosen()?)?))
}

/// The ladder, for `qgemv list kernels`.
pub fn kernels() -> Vec<Kernel> {
    LADDER.iter().map(ladder::Rung::describe).collect()
}

/// A thread for each physical core that the affinity mask and the quota allow. SMT siblings share
/// their core's path to memory, and llama.cpp leaves them out too.
pub fn default_threads() -> usize {
    let cores = Processors::allowed().map_or(usize::MAX, |processors| processors.cores());
    cores.min(system::parallelism())
}

/// Warnings about what this system cannot do or does not report, where the CPU's results depend on it.
pub fn caveats() -> Result<Vec<String>> {
    let (mut caveats, processors) = (Vec::new(), Processors::allowed()?);
    if !system::has_extras() {
        caveats.push(
            "threads are not pinned and get no huge pages on this system, so they may move to \
             efficiency cores, and times vary more"
                .to_owned(),
        );
    }
    if processors.cache_is_hidden() && cold::given_cache_bytes()?.is_none() {
        caveats.push(format!(
            "this system does not show the size of its last cache, which is assumed to be {} MiB; if \
             it is much larger, give it in QGEMV_LLC_MIB, or cold rows may be read from it",
            processors.cache_bytes() >> 20
        ));
    }
    Ok(caveats)
}

#[derive(Clone)]
struct Cpu {
    machine: Rc<Machine>,
    info: DeviceInfo,
}

impl Cpu {
    fn new(threads: usize, isa: Isa) -> Result<Self> {
        ensure!(
            (1..=MOST_THREADS).contains(&threads),
            "the CPU runs 1 to {MOST_THREADS} threads, not {threads}"
        );
        let machine = Rc::new(Machine::new(threads, isa)?);
        let info = DeviceInfo {
            kind: DeviceKind::Cpu,
            name: system::processor_name(),
            arch: isa.to_string(),
            units: system::parallelism(),
            cache_bytes: machine.cache_bytes,
            memory_bytes: system::Memory::now()?.total,
            pin_gbps: None,
            driver: None,
            compiler: None,
        };
        Ok(Self { machine, info })
    }

    fn routine(&self, kernel: usize, shape: Shape) -> Result<Routine> {
        let routine = LADDER[kernel]
            .routine(self.machine.isa, shape.format)
            .ok_or_else(|| Unsupported(format!("no code for {}", shape.format.name)))?;
        if routine.run_batch.is_none() {
            require_one_token(shape)?;
        }
        ensure!(
            shape.batch <= MOST_COLUMNS,
            Unsupported(format!("it takes batches up to {MOST_COLUMNS}"))
        );
        Ok(routine)
    }

    /// Copies the weights that `plans` need into memory: the repacked ones, or those in ggml's layout.
    fn stage(
        &self,
        job: &Job,
        plans: &[Result<Vec<Routine>>],
        repacked: bool,
    ) -> Result<Rc<Image>> {
        let layout = |product: usize| {
            let mut layouts = plans.iter().flatten().map(|plan| plan[product].layout);
            layouts.find(|layout| layout.is_repacked() == repacked)
        };
        let layouts: Vec<_> = (0..job.products.len()).map(layout).collect();
        Image::new(&self.machine, &job.products, &layouts).map(Rc::new)
    }
}

impl Backend for Cpu {
    fn kernels(&self) -> Vec<Kernel> {
        kernels()
    }

    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision> {
        Ok(self.routine(kernel, shape)?.precision)
    }

    fn repacks(&self, kernel: usize) -> bool {
        LADDER[kernel] == ladder::Rung::Repack
    }

    fn prepare(&self, job: &Job, assignments: &[Assignment]) -> Vec<Result<Box<dyn Workload>>> {
        let plan = |assignment: &Assignment| -> Result<Vec<Routine>> {
            let products = assignment.iter().zip(job.shapes());
            products
                .map(|(&kernel, shape)| self.routine(kernel, shape))
                .collect()
        };
        let plans: Vec<_> = assignments.iter().map(plan).collect();
        // Stage ggml's layout first, so that if memory runs out only the repacked copy is lost.
        let images = [false, true].map(|repacked| self.stage(job, &plans, repacked));
        let image = |routine: &Routine| {
            let image = &images[usize::from(routine.layout.is_repacked())];
            image.as_ref().map(Rc::clone).map_err(repeat)
        };
        let workload = |plan: Result<Vec<Routine>>| -> Result<Box<dyn Workload>> {
            let plan = plan?;
            let images = plan.iter().map(image).collect::<Result<_>>()?;
            let workload = CpuWorkload::new(&self.machine, job, &plan, images)?;
            Ok(Box::new(workload))
        };
        plans.into_iter().map(workload).collect()
    }
}

impl Device for Cpu {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn readers(&self, _: Clock) -> Result<Vec<Stream>> {
        roof::readers(&self.machine)
    }

    fn copier(&self, _: Clock) -> Result<Stream> {
        roof::copier(&self.machine)
    }

    fn clocks(&self) -> Clocks {
        const { &[(Clock::Host, Duration::from_millis(1))] }
    }

    fn ladder(&self) -> Option<Box<dyn Backend>> {
        Some(Box::new(self.clone()))
    }
}

impl Memory for Cpu {
    fn cache_bytes(&self) -> usize {
        self.machine.cache_bytes
    }

    fn free_bytes(&self) -> Result<usize> {
        system::free_bytes()
    }

    fn evict(&self) -> Result<()> {
        self.machine.evict()
    }
}

/// Copies an error for another assignment, keeping an `Unsupported` error's type.
fn repeat(error: &anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Unsupported(reason)) => Unsupported(reason.clone()).into(),
        None => anyhow!("{error:#}"),
    }
}
