//! Devices and back ends. A [`Device`] says what a processor and its memory can do, and a
//! [`Backend`] runs a set of kernels on a device. All back ends keep weights out of the caches as
//! `cold` describes, and lay out their vectors with `guards`.
//!
//! A *pass* runs all the work of a job once, and a timing sample is a run of one or more passes. A
//! *mixer* is a layer's attention or recurrent update.

pub mod carried;
pub mod cold;
pub mod cpu;
pub mod cuda;
mod device_name;
pub mod guards;
pub mod placement;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::quant::Format;
use crate::record::{Cache, Clock, DeviceInfo, DeviceState, Kernel, Peer, Resources};
pub use crate::stats::{Sustained, Timed};
use crate::step::{self, Fusion, Node, Product, Shape, Step};
pub use crate::support::Unsupported;
pub use device_name::DeviceName;
pub use guards::POISON;

/// The work of one pass: the matrix-vector products of one tensor or of a whole token, in order.
///
/// All products share one x and read its first `x_len` floats. NaN follows the longest of those
/// inputs. Each product has a y of its own, which every pass overwrites.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub products: Vec<Product>,
    pub cache: Cache,
    pub clock: Clock,
    /// Whether each product after the first reads the previous product's y in place of x.
    pub chained: bool,
    /// Fused steps that every kernel must run exactly as given, or refuse. If this is empty, each
    /// kernel applies its own [`Backend::fusions`].
    pub required: Vec<Step>,
    /// Whether a build of ggml lets its graph allocator place the nodes, reusing memory as in decode.
    pub reuses_memory: bool,
    /// The timed mixers, in launch order. Their results are numbered after those of the products.
    pub mixers: Vec<TimedMixer>,
    /// Whether the job is prepared many times for a few samples each, so that preparing must be quick.
    pub is_brief: bool,
}

/// A mixer whose inputs are all given values, and whose caches or states are kept cold like weights.
#[derive(Clone, Serialize, Deserialize)]
pub struct TimedMixer {
    pub step: Step,
    /// How many of the job's products are launched before this mixer.
    pub after: usize,
    pub read_bytes: usize,
}

impl Job {
    pub fn cold(products: Vec<Product>, clock: Clock) -> Self {
        Self {
            products,
            cache: Cache::Cold,
            clock,
            chained: false,
            required: Vec::new(),
            reuses_memory: false,
            mixers: Vec::new(),
            is_brief: false,
        }
    }

    /// A job of one mixer and no product.
    pub fn of_mixer(step: &Step, cache: Cache, clock: Clock) -> Self {
        let mut job = Self::cold(Vec::new(), clock);
        job.add_mixer(step, 0);
        Self { cache, ..job }
    }

    /// Appends a mixer that runs after `after` products. Mixers with equal steps share one y, as
    /// layers do under ggml's allocator.
    pub fn add_mixer(&mut self, step: &Step, after: usize) {
        let form = step.form();
        let first = self.mixers.iter().position(|own| own.step.form() == form);
        self.mixers.push(TimedMixer {
            step: (step.clone()).numbered(self.products.len() + first.unwrap_or(self.mixers.len())),
            after,
            read_bytes: step.read_bytes(),
        });
    }

    /// Merges a kernel's `steps` and the mixers into launch order. Each mixer is paired with its index.
    pub fn launch_order<'a>(&'a self, steps: &'a [Step]) -> Vec<(&'a Step, Option<usize>)> {
        let mut mixers = self.mixers.iter().enumerate().peekable();
        let mut all = Vec::new();
        for next in steps.iter().map(Some).chain([None]) {
            let first = next.map_or(usize::MAX, |step| step.own_products().start);
            while let Some((number, mixer)) = mixers.next_if(|(_, own)| own.after <= first) {
                all.push((&mixer.step, Some(number)));
            }
            all.extend(next.map(|step| (step, None)));
        }
        all
    }

    /// The number of launches in one pass, for a kernel that fuses nothing.
    pub fn launches(&self) -> usize {
        self.products.len() + self.mixers.len()
    }

    /// The steps that a kernel with these fusions runs, not counting the mixers.
    pub fn steps(&self, fusions: &[Fusion]) -> Vec<Step> {
        let mut steps = match self.required.is_empty() {
            true => step::fuse(&self.products, fusions, self.chained),
            false => self.required.clone(),
        };
        step::mark_early(&mut steps);
        steps
    }

    /// The bytes of weights, caches and states that one pass reads.
    pub fn read_bytes(&self) -> usize {
        let of_mixers = self.mixers.iter().map(|mixer| mixer.read_bytes);
        (self
            .steps(&[])
            .iter()
            .map(Step::read_bytes)
            .chain(of_mixers))
        .sum()
    }

    /// The bytes of recurrent states that a pass stores. They displace older bytes from the caches
    /// as those that it reads do, so a [cold] ring needs fewer copies.
    pub fn stored_state_bytes(&self) -> usize {
        let stored = |mixer: &TimedMixer| mixer.step.recurrence.kept as usize * mixer.read_bytes;
        self.mixers.iter().map(stored).sum()
    }

    pub fn x_len(&self) -> usize {
        self.shapes().map(|shape| shape.x_len()).max().unwrap_or(0)
    }

    pub fn shapes(&self) -> impl Iterator<Item = Shape> {
        self.products.iter().map(|product| product.shape)
    }
}

/// For each product of a job, the index in [`Backend::kernels`] of the kernel that runs it. The back end
/// picks the kernels for mixers, unless the job is a single mixer: then the only entry is its kernel.
pub type Assignment = Vec<usize>;

/// The arithmetic that a kernel uses, which sets the error that it is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Precision {
    /// f32 throughout.
    F32,
    /// x is rounded to int8 blocks; the rest is integer or f32.
    Int8,
    /// Some product or sum is rounded to a 16-bit float.
    Half,
    /// As `Half`, and x may also be rounded in blocks of any length, so no input counts as exact.
    Unknown,
    /// x is rounded to 8-bit floats.
    Fp8,
}

/// Fails as unsupported if `shape` has more than one token. For kernels that take no batch.
pub fn require_one_token(shape: Shape) -> Result<()> {
    ensure!(shape.batch == 1, Unsupported("it takes no batch".into()));
    Ok(())
}

/// Waits for the workloads of [`Backend::begin`].
pub type Preparing<'a> = Box<dyn FnOnce() -> Vec<Result<Box<dyn Workload>>> + 'a>;

/// A set of kernels on one device.
pub trait Backend {
    fn kernels(&self) -> Vec<Kernel>;

    /// Announces which kernels will run on which formats, so that they can be compiled in parallel.
    /// Each entry of `launches` lists the formats of the matrices in one launch.
    fn expect(&self, _kernels: &[usize], _launches: &[Vec<&'static Format>]) {}

    /// Returns the kernel's precision on this shape, or fails as [`Unsupported`] with the reason.
    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision>;

    /// The fusions that the kernel applies wherever a job allows them.
    fn fusions(&self, _kernel: usize) -> Result<Vec<Fusion>> {
        Ok(Vec::new())
    }

    /// The shape of the tensor that this back end really reads for a product of `shape`. The two
    /// differ if the kernels work on a copy in another type.
    fn reads(&self, shape: Shape) -> Shape {
        shape
    }

    /// Whether the kernel may need the weights in a second layout, beside the one in the file.
    fn repacks(&self, _kernel: usize) -> bool {
        true
    }

    /// Prepares a workload for each assignment. Every assigned kernel must support its product. The
    /// workloads may share their weights, and hold no device memory once all are dropped.
    fn prepare(&self, job: &Job, assignments: &[Assignment]) -> Vec<Result<Box<dyn Workload>>>;

    /// Like `prepare`, but a back end in a worker returns at once, so that several can work side by side.
    /// With `passes` it also rehearses a run of so many, which leaves less for the first real run to
    /// set up. Call the result before any other use of this back end.
    fn begin<'a>(
        &'a self,
        job: &'a Job,
        assignments: Vec<Assignment>,
        _passes: Option<usize>,
    ) -> Preparing<'a> {
        Box::new(move || self.prepare(job, &assignments))
    }

    /// Computes a lone node of a ggml graph.
    fn compute(&self, _kernel: usize, _node: &Node) -> Result<Output> {
        bail!(Unsupported("only for builds of llama.cpp".into()))
    }

    /// Restarts the back end's worker process, if any, so that its code and buffers move in memory.
    fn restart(&self) {}

    /// Describes the external code that this back end runs. `None` if the code is qgemv's own.
    fn peer(&self) -> Option<Peer> {
        None
    }
}

/// A job made ready for one assignment. The object that is timed is the one that is checked.
pub trait Workload: Timed {
    /// Sets x, of [`Job::x_len`] floats, and fills every y and guard zone with [`POISON`].
    fn load(&mut self, x: &[f32]) -> Result<()>;

    /// Runs the passes only for their output. The run is not timed, so it needs no warm-up.
    fn compute(&mut self) -> Result<()> {
        self.run().map(drop)
    }

    /// Tests that overlapping launches wait for their inputs: runs one untimed pass in which each gets
    /// its operands long after it may start. Returns false, and runs nothing, if no launch overlaps.
    fn run_late(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// Reads back the results of the last run.
    fn output(&mut self) -> Result<Output>;

    /// The share of the runs since [`Self::load`] in which the device stood idle waiting for the
    /// host, so that the measured time includes host work.
    fn idle_starts(&mut self) -> Result<f64> {
        Ok(0.0)
    }

    /// The SM resources, such as registers and shared memory, that the first launch uses.
    fn resources(&self) -> Option<Resources> {
        None
    }
}

pub struct Output {
    /// The values of each result, as its step defines them. A gate's result is empty, and a result
    /// for which [`step::is_internal`] holds may be empty.
    pub y: Vec<Vec<f32>>,
    /// The first product whose guard zone no longer holds [`POISON`], or whose operand was overwritten.
    pub overrun: Option<usize>,
}

/// A timed read or copy of a buffer that is far larger than the last-level cache.
pub struct Stream {
    pub name: String,
    /// Bytes that one pass moves; for a copy, those read and those written.
    pub bytes: usize,
    pub timed: Box<dyn Timed>,
}

/// Reads the joules that a device has used so far. The counter advances in discrete ticks.
pub type EnergyCounter = Box<dyn Fn() -> Option<f64> + Sync>;

/// What a back end must know of a device's memory to keep its weights cold.
pub trait Memory {
    /// The size of the last-level cache.
    fn cache_bytes(&self) -> usize;

    /// Bytes that workloads may take now.
    fn free_bytes(&self) -> Result<usize>;

    /// Empties the caches by reading other memory, and waits until that is done.
    fn evict(&self) -> Result<()>;
}

/// The clocks that can time a device, the finest first. Each comes with a sample duration that is
/// about a hundred times the cost of reading that clock.
pub type Clocks = &'static [(Clock, Duration)];

/// A CPU or GPU with its memory: its clocks, its roof and its built-in kernels.
pub trait Device: Memory {
    fn info(&self) -> DeviceInfo;

    fn clocks(&self) -> Clocks;

    /// qgemv's own kernels, if it has any for this device.
    fn ladder(&self) -> Option<Box<dyn Backend>> {
        None
    }

    /// The vendor's own GEMV, as a second opinion on the roof.
    fn vendor_kernels(&self) -> Option<Box<dyn Backend>> {
        None
    }

    /// Kernels that only read memory. The fastest one sets the roof, the device's peak read bandwidth.
    fn readers(&self, clock: Clock) -> Result<Vec<Stream>>;

    fn copier(&self, clock: Clock) -> Result<Stream>;

    /// A roof that the user gave, in GB/s, where the readers can only bound it from below.
    fn given_roof(&self) -> Option<f64> {
        None
    }

    /// Clocks, throttling and other users of the device, as far as they can be read.
    fn state(&self) -> Option<DeviceState> {
        None
    }

    /// Returns the device's energy counter, or fails with the reason why there is none.
    fn energy_counter(&self) -> Result<EnergyCounter> {
        bail!("only a GPU's energy can be read, through CUDA")
    }
}

/// Which device to open.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Target {
    Cuda {
        ordinal: usize,
        arch: Option<cuda::LesserGpu>,
    },
    Cpu {
        threads: usize,
    },
    /// A device that only a build of ggml can drive, such as a Vulkan GPU.
    Ggml {
        name: DeviceName,
        roof_gbps: Option<f64>,
    },
}

impl Target {
    /// How many of the host's threads run the kernels; `None` for a device that runs them itself.
    pub fn threads(self) -> Option<usize> {
        match self {
            Self::Cpu { threads } => Some(threads),
            Self::Cuda { .. } | Self::Ggml { .. } => None,
        }
    }

    pub fn in_ggml(self) -> DeviceName {
        let (backend, ordinal) = match self {
            Self::Cuda { ordinal, .. } => ("cuda", ordinal),
            Self::Cpu { .. } => ("cpu", 0),
            Self::Ggml { name, .. } => return name,
        };
        DeviceName { backend, ordinal }
    }
}

/// qgemv's own kernels, listed by the `--device` that they run on.
pub fn ladders() -> [(&'static str, Vec<Kernel>); 2] {
    [("cuda", cuda::kernels()), ("cpu", cpu::kernels())]
}
