//! What a workload's graphs are made from.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::Result;

use super::shared::Shared;
use super::vectors::Vectors;
use super::weights::Weights;
use crate::backend::Job;
use crate::record::{Cache, Clock};
use crate::step::{NO_EXPERT, Product, Shape, Step};

/// All that a workload's graphs read and write.
pub struct PreparedJob {
    pub shapes: Vec<Shape>,
    /// The steps in launch order. Each of the job's mixers comes with its index.
    pub steps: Vec<(Step, Option<usize>)>,
    pub weights: Rc<Weights>,
    pub vectors: Vectors,
    pub shared: Rc<Shared>,
    pub cache: Cache,
    pub reuses_memory: bool,
    /// Whether a list of experts has an id of -1.
    pub has_unused_slots: bool,
    /// The runs since x was loaded that had to start from an idle GPU.
    pub idle_starts: Cell<u32>,
}

impl PreparedJob {
    pub fn new(
        shared: &Rc<Shared>,
        job: &Job,
        steps: Vec<Step>,
        weights: Rc<Weights>,
    ) -> Result<Rc<Self>> {
        let launches = job.launch_order(&steps).into_iter();
        Ok(Rc::new(Self {
            weights,
            vectors: Vectors::new(shared.engine.api, shared.engine.plain, job, &steps)?,
            shapes: job.shapes().collect(),
            steps: launches
                .map(|(step, mixer)| (step.clone(), mixer))
                .collect(),
            shared: Rc::clone(shared),
            cache: job.cache,
            reuses_memory: job.reuses_memory,
            has_unused_slots: (job.products.iter()).any(|own| own.chosen.contains(&NO_EXPERT)),
            idle_starts: Cell::new(0),
        }))
    }

    /// Prepares `products` unfused, cache-hot and in ggml's own layout, to probe what the build does.
    pub fn plain(shared: &Rc<Shared>, products: Vec<Product>) -> Result<Rc<Self>> {
        let storages = vec![shared.engine.plain; products.len()];
        let job = Job {
            cache: Cache::Hot,
            ..Job::cold(products, Clock::Host)
        };
        let weights = Weights::new(shared, &job, &storages)?;
        Self::new(shared, &job, job.steps(&[]), Rc::new(weights))
    }
}
