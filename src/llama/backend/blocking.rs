//! Times ggml where it replays no captured graph, as on the CPU and with Vulkan. A short lead-in
//! graph wakes the device. Then one graph of all the passes is timed, until the wait for it returns.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::graph::Graph;
use super::prepared::PreparedJob;
use crate::backend::{Memory, Timed};
use crate::llama::ggml::engine::Queue;
use crate::record::Cache;

/// Bounds the memory that a graph takes.
const MOST_TENSORS: usize = 1 << 18;

/// If the device needs less than this share of a sample after the last node is queued, it has been
/// waiting for the host.
const LEAST_BACKLOG: f64 = 0.15;

pub struct Blocking {
    queue: Queue,
    /// A separate queue, since Vulkan sizes a queue's submissions by the last graph that it ran.
    lead_in_queue: Queue,
    prepared: Rc<PreparedJob>,
    passes: usize,
}

impl Blocking {
    pub fn new(prepared: &Rc<PreparedJob>) -> Result<Self> {
        Ok(Self {
            queue: prepared.shared.queue()?,
            lead_in_queue: prepared.shared.queue()?,
            prepared: Rc::clone(prepared),
            passes: 1,
        })
    }
}

impl Timed for Blocking {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        let ring = self.prepared.weights.ring;
        let most = match ring.short {
            true => (ring.copies - 1).max(1),
            false => (MOST_TENSORS / Graph::most_tensors(&self.prepared.steps)).max(1),
        };
        self.passes = wanted.clamp(1, most);
        Ok(self.passes)
    }

    fn run(&mut self) -> Result<Duration> {
        let weights = &self.prepared.weights;
        let before = weights.advance(1);
        let lead_in = match self.prepared.cache {
            Cache::Hot => Graph::passes(&self.prepared, before)?,
            // Only the last step, on the previous copy of the weights. That wakes the threads, and
            // caches nothing that is timed.
            Cache::Cold | Cache::Decode => Graph::ending(&self.prepared, before.start)?,
        };
        let passes = weights.advance(self.passes);
        let timed = Graph::passes(&self.prepared, passes.clone())?;
        match weights.ring.short {
            true if weights.is_flushed => weights.flush(passes),
            true => self.prepared.shared.evict()?,
            false => {}
        }
        lead_in.compute(&self.lead_in_queue)?;
        self.lead_in_queue.finish();
        if self.prepared.vectors.starts_afresh {
            self.prepared.vectors.reset()?;
        }
        let start = Instant::now();
        timed.compute(&self.queue)?;
        let queued = start.elapsed();
        self.queue.finish();
        let time = start.elapsed();
        self.prepared.shared.rest();
        if self.prepared.shared.engine.is_other() && time - queued < time.mul_f64(LEAST_BACKLOG) {
            self.prepared.idle_starts.update(|count| count + 1);
        }
        Ok(time)
    }
}
