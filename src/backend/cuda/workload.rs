//! A job as a CUDA graph of launches in stream order.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};

use super::driver::Graph;
use super::gpu::Gpu;
use super::late::Late;
use super::resident::Resident;
use super::vectors::Vectors;
use crate::backend::{Job, Output, Sustained, Timed, Unsupported, Workload};
use crate::record::{Cache, Clock, Resources};

/// A graph this long dwarfs the gap between two of its replays.
const LONG_GRAPH: Duration = Duration::from_millis(10);

/// A way to launch a job's products.
pub trait Passes {
    /// Every layout of the weights that a pass reads.
    fn weights(&self) -> Vec<&Resident>;

    /// Queues that many passes, from the first copy of the weights on.
    fn queue(&self, passes: usize) -> Result<()>;

    fn resources(&self) -> Option<Resources>;

    /// Whether a launch may start before the previous one has ended.
    fn overlaps(&self) -> bool {
        false
    }

    /// Queues one pass, in which each such launch gets its operands from `late`.
    fn queue_late(&self, _late: &Late) -> Result<()> {
        self.queue(1)
    }
}

pub struct CudaWorkload<P> {
    graph: Option<Graph>,
    passes: P,
    vectors: Vectors,
    gpu: Rc<Gpu>,
    cache: Cache,
    clock: Clock,
}

impl<P: Passes + 'static> CudaWorkload<P> {
    /// `passes` read and write `vectors`.
    pub fn boxed(gpu: &Rc<Gpu>, job: &Job, vectors: Vectors, passes: P) -> Box<dyn Workload> {
        Box::new(Self {
            graph: None,
            passes,
            vectors,
            gpu: Rc::clone(gpu),
            cache: job.cache,
            clock: job.clock,
        })
    }
}

impl<P: Passes> CudaWorkload<P> {
    fn capture(&self, passes: usize) -> Result<Graph> {
        Graph::capture(&self.gpu.context, || self.passes.queue(passes))
    }

    fn most_passes(&self) -> usize {
        let limits = self
            .passes
            .weights()
            .into_iter()
            .map(|weights| weights.most_passes);
        limits.min().unwrap_or(1)
    }

    fn time_replays(&self, graph: &Graph, count: usize) -> Result<Duration> {
        let replays = || (0..count).try_for_each(|_| graph.launch());
        self.gpu.context.time(self.clock, replays)
    }
}

impl<P: Passes> Timed for CudaWorkload<P> {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        let passes = wanted.min(self.most_passes());
        self.graph = Some(self.capture(passes)?);
        Ok(passes)
    }

    fn run(&mut self) -> Result<Duration> {
        let graph = self.graph.as_ref().expect("the passes were set");
        match self.cache {
            Cache::Cold | Cache::Decode => self.gpu.evict()?,
            Cache::Hot => {
                graph.launch()?;
                // What is checked must come from the launches that are timed.
                self.vectors.reset()?;
            }
        }
        self.time_replays(graph, 1)
    }

    fn sustain(&mut self, least: Duration) -> Result<Sustained> {
        // Each replay starts at the first copy, so only a graph of whole laps stays cold. Whole
        // rings of one job are equally long.
        let laps = self.passes.weights().into_iter().map(Resident::lap);
        let Some(lap) = laps.min().flatten() else {
            bail!(Unsupported(
                "too few copies to stay cold without eviction".into()
            ));
        };
        let one_lap = self.capture(lap)?;
        one_lap.launch()?;
        let laps = LONG_GRAPH.div_duration_f64(self.time_replays(&one_lap, 1)?);
        let passes = lap * (laps as usize).min(self.most_passes() / lap).max(1);
        let graph = self.capture(passes)?;
        self.vectors.reset()?;
        Sustained::lasting(least, passes, |count| self.time_replays(&graph, count))
    }
}

impl<P: Passes> Workload for CudaWorkload<P> {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        self.vectors.load(x)
    }

    fn run_late(&mut self) -> Result<bool> {
        if !self.passes.overlaps() {
            return Ok(false);
        }
        let context = &self.gpu.context;
        let late = Late::new(context, &self.gpu.late()?, &self.vectors.buffer)?;
        let graph = Graph::capture(context, || self.passes.queue_late(&late))?;
        self.vectors.reset()?;
        graph.launch()?;
        context.synchronize().map(|()| true)
    }

    fn output(&mut self) -> Result<Output> {
        self.vectors.output()
    }

    fn resources(&self) -> Option<Resources> {
        self.passes.resources()
    }
}
