//! llama.cpp's MUL_MAT, from the ggml libraries of a user's build.

mod blocking;
mod device;
mod graph;
mod nodes;
mod precision;
mod prepared;
mod queued;
mod scan;
mod shared;
mod unused;
mod vectors;
mod warm_up;
mod weights;
mod workload;

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use anyhow::{Result, ensure};

use self::blocking::Blocking;
use self::prepared::PreparedJob;
use self::queued::Queued;
use self::weights::{Upload, Weights};
use self::workload::{GgmlWorkload, Queues};
use crate::backend::carried::Writes;
use crate::backend::{
    Assignment, Backend, Job, Output, Precision, Target, Timed, Unsupported, Workload,
};
use crate::llama::Build;
use crate::llama::ggml::release::Release;
use crate::llama::ggml::tensor::Storage;
use crate::llama::ggml::{Engine, peer};
use crate::record::{Kernel, Peer, Variant};
use crate::step::{Fusion, NO_EXPERT, Node, Operand, Shape, Step};

pub use device::{Streams, describe as describe_device, other_backends};
pub use shared::Shared;

/// Loads a build into this process. `cache_bytes` is the size of `target`'s last-level cache.
pub fn open(build: Build, target: Target, cache_bytes: usize) -> Result<Box<dyn Backend>> {
    let engine = Engine::open(&build.folder, target)?;
    Ok(Box::new(Ggml {
        label: build.label,
        shared: Rc::new(Shared::new(engine, target.threads(), cache_bytes)?),
        uploaded: RefCell::default(),
    }))
}

struct Ggml {
    label: String,
    shared: Rc<Shared>,
    /// The weights that live workloads hold, so that other workloads can share them.
    uploaded: RefCell<Vec<(Upload, Weak<Weights>)>>,
}

impl Ggml {
    fn variants(&self) -> &'static [Variant] {
        // Only ggml's CPU back end repacks.
        match self.shared.engine.plain.on_host {
            true => &[Variant::Plain, Variant::Repacked, Variant::Fused],
            false => &[Variant::Plain, Variant::Fused],
        }
    }

    /// The buffer type in which `kernel` keeps weights of this shape. Fails if it cannot multiply them.
    fn storage(&self, kernel: usize, shape: Shape) -> Result<Storage> {
        let (engine, variant) = (&self.shared.engine, self.variants()[kernel]);
        let (name, rows) = (shape.format.name, shape.rows);
        engine.knows(shape.format)?;
        if variant == Variant::Fused && engine.api.swiglu_split.is_none() {
            return Err(Release::V0_26.lacks(engine.api, "ggml_swiglu_split"));
        }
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

    fn weights(&self, job: &Job, assignment: &Assignment) -> Result<Rc<Weights>> {
        let storage = |(&kernel, shape)| self.storage(kernel, shape);
        let storages = assignment.iter().zip(job.shapes()).map(storage);
        let storages: Vec<_> = storages.collect::<Result<_>>()?;
        let (wanted, mut uploaded) = (Upload::of(job, &storages), self.uploaded.borrow_mut());
        uploaded.retain(|(_, weights)| weights.strong_count() > 0);
        let known = uploaded.iter().find(|(known, _)| *known == wanted);
        if let Some(weights) = known.and_then(|(_, weights)| weights.upgrade()) {
            return Ok(weights);
        }
        let weights = Weights::new(&self.shared, job, &storages)?;
        let weights = Rc::new(weights);
        uploaded.push((wanted, Rc::downgrade(&weights)));
        Ok(weights)
    }

    fn workload(&self, job: &Job, assignment: &Assignment) -> Result<Box<dyn Workload>> {
        let engine = &self.shared.engine;
        let fusions = self.fusions(assignment[0])?;
        // A fused replay builds decode's graph for one token. A case of `check` brings its own steps.
        if !fusions.is_empty() && job.required.is_empty() {
            crate::backend::require_one_token(job.products[0].shape)?;
        }
        let steps = job.steps(&fusions);
        let tied = |step: &Step| matches!(step.experts.logits, Operand::Logits { tied: true, .. });
        ensure!(
            !steps.iter().any(tied),
            Unsupported("ggml does not say which of two equal logits wins".into())
        );
        if let Some(product) = (job.products.iter()).find(|p| p.chosen.contains(&NO_EXPERT)) {
            unused::require_known(product.shape, &self.shared)?;
        }
        let prepared = PreparedJob::new(&self.shared, job, steps, self.weights(job, assignment)?)?;
        let timed: Box<dyn Timed> = match engine.is_cuda() {
            true => Box::new(Queued::new(
                Queues::new(&prepared),
                prepared.weights.ring,
                job,
            )?),
            false => Box::new(Blocking::new(&prepared)?),
        };
        Ok(Box::new(GgmlWorkload {
            timed,
            prepared,
            // Cache writes are checked in pass 1, since pass 0 may be only an untimed lead-in.
            writes: Writes::of_pass(1),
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
                Variant::Fused if self.shared.threads.is_some() => {
                    "llama.cpp as in decode: gate and up feed SWIGLU, and it repacks what it can"
                }
                Variant::Fused if self.shared.engine.is_other() => {
                    "llama.cpp as in decode: products that share an x may run side by side"
                }
                Variant::Fused => "llama.cpp with gate, up and SWIGLU in one launch",
            };
            Kernel::of_build(&self.label, about, variant)
        };
        self.variants().iter().map(kernel).collect()
    }

    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision> {
        self.storage(kernel, shape)?;
        precision::of(shape, &self.shared)
    }

    /// The fused variant gets decode's gate, and q, k and v on one x, for a build that merges
    /// those. Addends and norms are left out, since they would only add to a build's time.
    fn fusions(&self, kernel: usize) -> Result<Vec<Fusion>> {
        Ok(match self.variants()[kernel] {
            Variant::Fused => vec![Fusion::Groups, Fusion::Gate, Fusion::Mixed],
            _ => Vec::new(),
        })
    }

    /// The fused graph stands for real decode, which repacks whatever it can.
    fn repacks(&self, kernel: usize) -> bool {
        self.variants()[kernel] != Variant::Plain && self.shared.engine.plain.on_host
    }

    fn prepare(&self, job: &Job, assignments: &[Assignment]) -> Vec<Result<Box<dyn Workload>>> {
        let workload = |assignment| self.workload(job, assignment);
        let workloads = assignments.iter().map(workload).collect();
        // Weights that are not from a file are identified by their address, which the next job may reuse.
        self.uploaded
            .borrow_mut()
            .retain(|(known, _)| known.is_of_files());
        workloads
    }

    fn compute(&self, kernel: usize, node: &Node) -> Result<Output> {
        let weights = node.weights.map(|shape| self.storage(kernel, shape));
        nodes::lone::compute(&self.shared, node, weights.transpose()?)
    }

    fn peer(&self) -> Option<Peer> {
        Some(peer::describe(
            &self.label,
            &self.shared.engine,
            *self.shared.seen.borrow(),
        ))
    }
}
