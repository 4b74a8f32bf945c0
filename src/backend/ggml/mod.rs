//! llama.cpp's MUL_MAT, from the ggml libraries of a user's build.
//!
//! ggml aborts on errors and two builds share their sonames, so this runs only in a worker.

mod api;
mod engine;
mod graph;
mod library;
mod locate;
mod log;
mod on_cpu;
mod on_cuda;
mod peer;
mod precision;
mod ring;
mod tensor;
mod threads;
mod vectors;
mod workload;

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, ensure};

use self::engine::Engine;
use self::graph::Staged;
use self::on_cpu::OnCpu;
use self::on_cuda::OnCuda;
use self::peer::Seen;
use self::ring::Ring;
use self::tensor::Storage;
use self::threads::Threads;
use self::vectors::Vectors;
use self::workload::Replay;
use super::{Backend, Device, Job, Lineup, Precision, Target, Timed, Unsupported, Workload};
use crate::matrix::Shape;
use crate::record::{Cache, Kernel, Peer, Variant};

/// Loads the build in `folder` into this process.
pub fn open(label: &str, folder: &Path, target: Target) -> Result<Box<dyn Backend>> {
    let engine = Engine::open(folder, target)?;
    let device = target.open()?;
    let threads = match target {
        Target::Cuda { .. } => None,
        Target::Cpu { threads } => {
            let libraries = &engine.libraries;
            Some(Rc::new(Threads::start(
                libraries.base,
                libraries.backend,
                threads,
            )?))
        }
    };
    let seen = RefCell::default();
    Ok(Box::new(Ggml {
        label: label.to_owned(),
        target,
        host: Rc::new(Host {
            engine,
            device,
            seen,
        }),
        threads,
    }))
}

struct Ggml {
    label: String,
    target: Target,
    host: Rc<Host>,
    /// On the CPU.
    threads: Option<Rc<Threads>>,
}

/// What the back end shares with its workloads.
struct Host {
    engine: Engine,
    /// qgemv's view of the same device, for its cache and its free memory.
    device: Box<dyn Device>,
    seen: RefCell<Seen>,
}

/// The rings of one job, by the storage of each product, for lineups to share.
type Rings = Vec<(Vec<Storage>, Rc<Ring>)>;

impl Ggml {
    fn variants(&self) -> &'static [Variant] {
        match self.target {
            Target::Cuda { .. } => &[Variant::Plain, Variant::Fused],
            Target::Cpu { .. } => &[Variant::Plain, Variant::Repacked, Variant::Fused],
        }
    }

    /// Where a kernel keeps such weights, if it can multiply them.
    fn storage(&self, kernel: usize, shape: Shape) -> Result<Storage> {
        let (engine, variant) = (&self.host.engine, self.variants()[kernel]);
        let (name, rows) = (shape.format.name, shape.rows);
        engine.knows(shape.format)?;
        ensure!(
            variant != Variant::Fused || engine.api.swiglu_split.is_some(),
            Unsupported("this ggml has no SWIGLU to fuse".into())
        );
        if self.repacks(kernel)
            && let Some(storage) = engine.repacking(shape)?
        {
            return Ok(storage);
        }
        ensure!(
            variant != Variant::Repacked,
            Unsupported(format!(
                "this ggml does not repack {name} of {rows} rows on this CPU"
            ))
        );
        ensure!(
            engine.computes(shape, engine.plain)?,
            Unsupported(format!("this ggml does not multiply {name} on this device"))
        );
        Ok(engine.plain)
    }

    fn ring(&self, job: &Job, lineup: &Lineup, rings: &mut Rings) -> Result<Rc<Ring>> {
        let storage = |(&kernel, shape)| self.storage(kernel, shape);
        let storages: Vec<_> = lineup
            .iter()
            .zip(job.shapes())
            .map(storage)
            .collect::<Result<_>>()?;
        if let Some((_, ring)) = rings.iter().find(|(known, _)| *known == storages) {
            return Ok(Rc::clone(ring));
        }
        let ring = Rc::new(Ring::new(
            self.host.engine.api,
            &*self.host.device,
            job,
            &storages,
        )?);
        rings.push((storages, Rc::clone(&ring)));
        Ok(ring)
    }

    fn workload(&self, job: &Job, lineup: &Lineup, rings: &mut Rings) -> Result<Box<dyn Workload>> {
        let engine = &self.host.engine;
        let fuse = lineup
            .iter()
            .all(|&kernel| self.variants()[kernel] == Variant::Fused);
        let staged = Rc::new(Staged {
            ring: self.ring(job, lineup, rings)?,
            vectors: Vectors::new(engine.api, engine.plain, job, fuse)?,
            host: Rc::clone(&self.host),
            cache: job.cache,
            chained: job.chained,
            idle_starts: Cell::new(0),
        });
        let timed: Box<dyn Timed> = match &self.threads {
            Some(threads) => {
                if job.cache == Cache::Cold {
                    // The copies have just been written, and the first runs would find some.
                    self.host.device.evict()?;
                }
                Box::new(OnCpu::new(&staged, threads)?)
            }
            None => Box::new(OnCuda::new(&staged, job.read_bytes())?),
        };
        Ok(Box::new(Replay {
            timed,
            staged,
            runs: 0,
        }))
    }
}

impl Backend for Ggml {
    fn kernels(&self) -> Vec<Kernel> {
        let kernel = |&variant: &Variant| {
            let about = match variant {
                Variant::Plain => "llama.cpp's MUL_MAT",
                Variant::Repacked => "llama.cpp's MUL_MAT on weights that it repacks",
                Variant::Fused if self.threads.is_some() => {
                    "llama.cpp as in decode: gate and up feed SWIGLU, and it repacks what it can"
                }
                Variant::Fused => "llama.cpp with gate, up and SWIGLU in one launch",
            };
            Kernel::of_build(&self.label, about, variant)
        };
        self.variants().iter().map(kernel).collect()
    }

    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision> {
        self.storage(kernel, shape)?;
        Ok(precision::of(self.target, shape))
    }

    /// The fused graph stands for real decode, which repacks whatever it can.
    fn repacks(&self, kernel: usize) -> bool {
        self.variants()[kernel] != Variant::Plain && self.host.engine.plain.on_host
    }

    fn prepare(&self, job: &Job, lineups: &[Lineup]) -> Vec<Result<Box<dyn Workload>>> {
        let mut rings = Rings::new();
        lineups
            .iter()
            .map(|lineup| self.workload(job, lineup, &mut rings))
            .collect()
    }

    fn peer(&self) -> Option<Peer> {
        Some(peer::describe(
            &self.label,
            &self.host.engine,
            *self.host.seen.borrow(),
        ))
    }
}
