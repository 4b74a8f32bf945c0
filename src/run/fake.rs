//! A device with virtual time, whose kernels have the classic faults.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};

use super::{Filter, Harness, Setup};
use crate::backend::{
    Assignment, Backend, Clocks, Device, Job, Memory, Output, POISON, Precision, Stream, Target,
    Timed, Unsupported, Workload,
};
use crate::quant::Q4_0;
use crate::record::{Clock, DeviceInfo, DeviceKind, Kernel, Origin, Variant};
use crate::step::{Fusion, Product, Shape};
use crate::verify::Reference;
use crate::verify::tests::compute;

pub const ROOF_GBPS: f64 = 1000.0;

const KERNELS: [&str; 18] = [
    "half-roof",
    "q4-only",
    "cached",
    "nan",
    "nothing",
    "last-row",
    "nibbles",
    "overrun",
    "decays",
    "early",
    "hasty",
    "patient",
    "uncompiled",
    "crashes",
    "starved",
    "fusing",
    "forgetful",
    "read",
];

const FUSIONS: [Fusion; 3] = [Fusion::Addends, Fusion::Gate, Fusion::Norm];

/// Whether a kernel declares [`FUSIONS`]. Of the two that do, `forgetful` leaves out the residual.
fn fuses(kernel: &str) -> bool {
    ["fusing", "forgetful"].contains(&kernel)
}

/// Maps the number of runs so far to how many times longer than usual the next run takes: first for
/// a reader of the roof, and then for a kernel.
pub type Slowness = fn(usize) -> [f64; 2];

/// The device's speed over time. It is steady without a [`Slowness`].
#[derive(Clone, Default)]
pub struct Drift {
    pub slowness: Option<Slowness>,
    /// Whether another program takes turns on the core, which triples a reader's longer samples.
    pub shares_core: bool,
    pub runs: Rc<Cell<usize>>,
}

impl Drift {
    fn next(&self) -> [f64; 2] {
        let run = self.runs.replace(self.runs.get() + 1);
        self.slowness.map_or([1.0; 2], |slowness| slowness(run))
    }
}

#[derive(Clone)]
struct Fake {
    drift: Drift,
    free_bytes: usize,
}

impl Backend for Fake {
    fn kernels(&self) -> Vec<Kernel> {
        let kernel = |name: &str| {
            let origin = match name {
                "read" => Origin::ReadOnly,
                "early" | "hasty" | "patient" | "uncompiled" => Origin::User,
                _ => Origin::Ladder,
            };
            let variant = if fuses(name) {
                Variant::Fused
            } else {
                Variant::Plain
            };
            Kernel::new(name, "", origin, variant)
        };
        KERNELS.map(kernel).into()
    }

    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision> {
        if ["q4-only", "forgetful"].contains(&KERNELS[kernel]) && shape.format != &Q4_0 {
            bail!(Unsupported("only for q4_0".into()));
        }
        if KERNELS[kernel] == "uncompiled" && shape.format != &Q4_0 {
            bail!("syntax error");
        }
        Ok(Precision::Int8)
    }

    fn fusions(&self, kernel: usize) -> Result<Vec<Fusion>> {
        Ok(FUSIONS
            .into_iter()
            .filter(|_| fuses(KERNELS[kernel]))
            .collect())
    }

    fn repacks(&self, kernel: usize) -> bool {
        KERNELS[kernel] == "half-roof"
    }

    fn prepare(&self, job: &Job, assignments: &[Assignment]) -> Vec<Result<Box<dyn Workload>>> {
        let prepare = |assignment: &Assignment| {
            Ok(Box::new(FakeWorkload {
                drift: self.drift.clone(),
                job: job.clone(),
                kernels: assignment.iter().map(|&kernel| KERNELS[kernel]).collect(),
                x: Vec::new(),
                passes: 1,
                runs_since_load: 0,
                late: false,
            }) as Box<dyn Workload>)
        };
        assignments.iter().map(prepare).collect()
    }
}

impl Device for Fake {
    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            kind: (self.drift.slowness).map_or(DeviceKind::Cuda, |_| DeviceKind::Cpu),
            name: "fake".into(),
            arch: String::new(),
            units: 1,
            cache_bytes: 1,
            memory_bytes: self.free_bytes,
            pin_gbps: None,
            driver: None,
            compiler: None,
        }
    }

    fn readers(&self, clock: Clock) -> Result<Vec<Stream>> {
        let mut slower = self.copier(clock)?;
        slower.bytes /= 2;
        Ok(vec![slower, self.copier(clock)?])
    }

    fn copier(&self, _: Clock) -> Result<Stream> {
        let (name, bytes) = ("stream".into(), ROOF_GBPS as usize * 1_000_000);
        let timed = Box::new(Milliseconds(1, self.drift.clone()));
        Ok(Stream { name, bytes, timed })
    }

    fn clocks(&self) -> Clocks {
        const { &[(Clock::Event, Duration::from_micros(600))] }
    }

    fn ladder(&self) -> Option<Box<dyn Backend>> {
        Some(Box::new(self.clone()))
    }
}

impl Memory for Fake {
    fn cache_bytes(&self) -> usize {
        1
    }

    fn evict(&self) -> Result<()> {
        Ok(())
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.free_bytes)
    }
}

/// A stream that takes one millisecond for each pass.
struct Milliseconds(usize, Drift);

impl Timed for Milliseconds {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.0 = wanted;
        Ok(wanted)
    }

    fn run(&mut self) -> Result<Duration> {
        let turns = if self.1.shares_core && self.0 > 1 {
            3
        } else {
            1
        };
        Ok(Duration::from_millis(turns * self.0 as u64).mul_f64(self.1.next()[0]))
    }
}

struct FakeWorkload {
    drift: Drift,
    job: Job,
    kernels: Vec<&'static str>,
    x: Vec<f32>,
    passes: usize,
    runs_since_load: usize,
    /// Whether the last run came from `run_late`.
    late: bool,
}

impl Timed for FakeWorkload {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.passes = wanted;
        Ok(wanted)
    }

    fn run(&mut self) -> Result<Duration> {
        self.runs_since_load += 1;
        self.late = false;
        let mut seconds = 0.0;
        for (&kernel, shape) in self.kernels.iter().zip(self.job.shapes()) {
            let share_of_roof = match kernel {
                "crashes" => bail!("illegal address"),
                "half-roof" | "starved" => 0.5,
                "q4-only" | "read" => 0.8,
                _ => 2.0,
            };
            seconds += shape.read_bytes() as f64 / (share_of_roof * ROOF_GBPS * 1e9);
        }
        seconds *= self.drift.next()[1];
        Ok(Duration::from_secs_f64(seconds * self.passes as f64))
    }
}

impl Workload for FakeWorkload {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        (self.x, self.runs_since_load) = (x.to_vec(), 0);
        Ok(())
    }

    /// `early` stands for a build, which does not say that it overlaps.
    fn run_late(&mut self) -> Result<bool> {
        self.late = ["hasty", "patient"].contains(&self.kernels[0]);
        Ok(self.late)
    }

    fn output(&mut self) -> Result<Output> {
        if fuses(self.kernels[0]) {
            let fusions = &FUSIONS[usize::from(self.kernels[0] == "forgetful")..];
            return Ok(compute(
                &self.job.products,
                &self.job.steps(fusions),
                &self.x,
            ));
        }
        let mut ys: Vec<Vec<f32>> = Vec::new();
        for (&kernel, product) in self.kernels.iter().zip(&self.job.products) {
            let previous = ys.last().filter(|_| self.job.chained && kernel != "early");
            let x = previous.unwrap_or(&self.x);
            let mut y = match kernel {
                "nibbles" => multiply(&with_nibbles_swapped(product), x),
                _ => multiply(product, x),
            };
            let last = y.len() - 1;
            match kernel {
                "nan" => y[last / 2] = f32::NAN,
                "nothing" => y.fill(f32::from_bits(POISON)),
                "last-row" => y[last] = f32::from_bits(POISON),
                "hasty" if self.late && product.shape.rows > product.shape.cols => y.fill(0.0),
                "decays" if self.runs_since_load > 3 => y[0] += 1.0,
                _ => {}
            }
            ys.push(y);
        }
        let overrun = self.kernels.iter().position(|&kernel| kernel == "overrun");
        Ok(Output { y: ys, overrun })
    }

    fn idle_starts(&mut self) -> Result<f64> {
        Ok(if self.kernels[0] == "starved" {
            0.5
        } else {
            0.1
        })
    }
}

fn multiply(product: &Product, x: &[f32]) -> Vec<f32> {
    let reference = Reference::of(product, &[x]).remove(0);
    reference.y.iter().map(|row| row.value as f32).collect()
}

fn with_nibbles_swapped(product: &Product) -> Product {
    let mut bytes = product.weights.to_vec();
    for block in bytes.chunks_mut(product.shape.format.block_bytes) {
        block[2..]
            .iter_mut()
            .for_each(|byte| *byte = byte.rotate_left(4));
    }
    let weights = bytes.into();
    Product {
        weights,
        ..product.clone()
    }
}

pub fn harness(kernels: &[&str], free_bytes: usize) -> Harness {
    drifting(kernels, free_bytes, Drift::default())
}

pub fn drifting(kernels: &[&str], free_bytes: usize, drift: Drift) -> Harness {
    let kernels: Vec<String> = kernels.iter().map(|name| name.to_string()).collect();
    let setup = Setup {
        target: Target::Cuda {
            ordinal: 0,
            arch: None,
        },
        externals: Vec::new(),
        kernels: Filter::new(&kernels).unwrap(),
        clock: None,
    };
    Harness::new(Box::new(Fake { drift, free_bytes }), Vec::new(), &setup).unwrap()
}
