//! What runs kernels. A back end owns its memory, its clock and the cold rule; `measure` owns the
//! sampling policy, and `verify` the check.

pub mod cpu;
pub mod cuda;
mod ggml;
pub mod worker;

use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::matrix::{Product, Shape};
use crate::quant::Format;
use crate::record::{Cache, Clock, DeviceInfo, DeviceState, Kernel, Peer, Resources};

/// A cold launch's weights were last read at least this many last-level caches of traffic ago.
pub const COLD_CACHES: usize = 10;

/// Launches that overlap must not read the same copy of the weights, or they share its lines in L2.
const FEWEST_LAUNCHES_IN_RING: usize = 6;

/// Bytes between copies on the host: more than any kernel or hardware prefetcher reads ahead, so
/// that no pass fetches for the next.
const HOST_GAP: usize = 16 << 10;

const HUGE_PAGE: usize = 2 << 20;

/// Floats of guard zone on each side of a y.
pub const GUARD_FLOATS: usize = 256;

/// The bits that y and its guard zones hold before a run: a NaN that no arithmetic produces.
pub const POISON: u32 = 0xffff_ffff;

/// The products of one pass, in order: one tensor, or all of a token's.
///
/// There is one x, and each product reads its first `x_len` floats, followed by NaN after the
/// longest. Each product has a y of its own, which every pass overwrites.
#[derive(Clone)]
pub struct Job {
    pub products: Vec<Product>,
    pub cache: Cache,
    pub clock: Clock,
    /// Each product after the first reads the y of the one before it, in place of x.
    pub chained: bool,
}

impl Job {
    /// Weight bytes that one pass reads.
    pub fn read_bytes(&self) -> usize {
        self.shapes().map(|shape| shape.read_bytes()).sum()
    }

    pub fn x_len(&self) -> usize {
        self.shapes().map(|shape| shape.x_len()).max().unwrap_or(0)
    }

    pub fn shapes(&self) -> impl Iterator<Item = Shape> {
        self.products.iter().map(|product| product.shape)
    }
}

/// For each product of a job, the index in [`Backend::kernels`] of the kernel that runs it.
pub type Lineup = Vec<usize>;

/// The arithmetic that a kernel uses, which sets the error that it is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Precision {
    /// f32 throughout.
    F32,
    /// x is rounded to int8 blocks; the rest is integer or f32.
    Int8,
    /// Some product or sum is rounded to a 16-bit float.
    Half,
}

/// The error of a kernel that cannot take a job. Its row is `skipped`; any other error is `failed`.
#[derive(Debug)]
pub struct Unsupported(pub String);

impl std::fmt::Display for Unsupported {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unsupported {}

/// A set of kernels on one device.
pub trait Backend {
    fn kernels(&self) -> Vec<Kernel>;

    /// Says which kernels are about to meet which formats, so that they can be compiled together.
    fn expect(&self, _kernels: &[usize], _formats: &[&'static Format]) {}

    /// How the kernel would compute this shape, or [`Unsupported`] with the reason.
    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision>;

    /// The tensor that its kernels read for a product of `shape`: that one, or a copy in another type.
    fn reads(&self, shape: Shape) -> Shape {
        shape
    }

    /// Whether the kernel may need the weights in a second layout, beside the one in the file.
    fn repacks(&self, _kernel: usize) -> bool {
        true
    }

    /// Whether the kernel lets a launch of this shape start before the previous one has ended.
    fn overlaps(&self, _kernel: usize, _shape: Shape) -> bool {
        false
    }

    /// One workload for each lineup, whose every kernel supports its product. They may share the
    /// resident weights, and hold no device memory once all are dropped.
    fn prepare(&self, job: &Job, lineups: &[Lineup]) -> Vec<Result<Box<dyn Workload>>>;

    /// Whose code this is, when it is not qgemv's.
    fn peer(&self) -> Option<Peer> {
        None
    }
}

/// Something that can be timed.
pub trait Timed {
    /// Sets how many passes a run makes. Returns the number chosen, which is another where the
    /// cold rule or the memory needs it.
    fn set_passes(&mut self, wanted: usize) -> Result<usize>;

    /// Makes the passes, and returns the time that they took together. In a cold job none finds
    /// its weights in a cache, whatever ran before.
    fn run(&mut self) -> Result<Duration>;

    /// Keeps the device busy with cold passes and nothing else, for `least` or longer without a
    /// break, and returns as soon as they end.
    fn sustain(&mut self, _least: Duration) -> Result<Stint> {
        bail!(Unsupported("it cannot run without a break".into()))
    }
}

/// Passes made back to back.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stint {
    pub passes: usize,
    pub time: Duration,
}

impl Stint {
    /// Calls `replay`, which times a number of replays of `passes` passes, until it takes `least`.
    pub fn lasting(
        least: Duration,
        passes: usize,
        mut replay: impl FnMut(usize) -> Result<Duration>,
    ) -> Result<Self> {
        // The first replay pays for loading, and would make a poor estimate.
        replay(1)?;
        let mut replays = 1;
        loop {
            let time = replay(replays)?;
            if time >= least {
                let passes = replays * passes;
                return Ok(Self { passes, time });
            }
            // A short trial is good only for sizing a longer one.
            let aim = if time < least / 40 { 0.05 } else { 1.04 };
            let growth = aim * least.as_secs_f64() / time.as_secs_f64().max(1e-6);
            replays = (replays as f64 * growth).ceil() as usize;
        }
    }
}

/// A job made ready for one lineup. The object that is timed is the one that is checked.
pub trait Workload: Timed {
    /// Sets x, of [`Job::x_len`] floats, and fills every y and guard zone with [`POISON`].
    fn load(&mut self, x: &[f32]) -> Result<()>;

    /// What the last run left.
    fn output(&mut self) -> Result<Output>;

    /// The share of the runs since [`Self::load`] whose time includes the host's work, because the
    /// device stood idle until that was done.
    fn idle_starts(&mut self) -> Result<f64> {
        Ok(0.0)
    }

    /// What the first product's kernel takes of an SM.
    fn resources(&self) -> Option<Resources> {
        None
    }
}

pub struct Output {
    /// For each product, its y. Where a kernel fuses a gate with its up product, the gate's is
    /// empty and the up's holds `silu(gate) * up`.
    pub y: Vec<Vec<f32>>,
    /// The first product with a guard zone that no longer holds [`POISON`].
    pub overrun: Option<usize>,
}

/// A stream through memory far larger than the last cache.
pub struct Stream {
    pub name: String,
    /// Bytes that one pass moves; for a copy, those read and those written.
    pub bytes: usize,
    pub timed: Box<dyn Timed>,
}

/// Reads the joules that a device has used so far. The figure moves in ticks.
pub type EnergyCounter = Box<dyn Fn() -> Option<f64> + Sync>;

/// A processor and its memory: qgemv's own kernels, and the roof that all kernels are held to.
pub trait Device: Backend {
    fn info(&self) -> DeviceInfo;

    /// The readers whose best is the roof.
    fn readers(&self, clock: Clock) -> Result<Vec<Stream>>;

    fn copier(&self, clock: Clock) -> Result<Stream>;

    /// Empties the caches by reading other memory, and waits until that is done.
    fn evict(&self) -> Result<()>;

    /// Bytes of memory that workloads may take now.
    fn free_bytes(&self) -> Result<usize>;

    /// Clocks, throttling and other users of the device, as far as they can be read.
    fn state(&self) -> Option<DeviceState> {
        None
    }

    /// The vendor's own GEMV, as a second opinion on the roof.
    fn witness(&self) -> Option<Box<dyn Backend>> {
        None
    }

    /// Fails with the reason if there is none.
    fn energy_counter(&self) -> Result<EnergyCounter> {
        bail!("only a GPU's energy can be read")
    }
}

/// Which device to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// `arch` is an older architecture, such as 75, whose code paths to take.
    Cuda {
        ordinal: usize,
        arch: Option<u32>,
    },
    Cpu {
        threads: usize,
    },
}

impl Target {
    pub fn open(self) -> Result<Box<dyn Device>> {
        match self {
            Self::Cuda { ordinal, arch } => cuda::open(ordinal, arch),
            Self::Cpu { threads } => cpu::open(threads),
        }
    }
}
