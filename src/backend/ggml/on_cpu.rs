//! Timing ggml on the CPU: one graph of all the passes, after a short one that wakes its threads.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::engine::Queue;
use super::graph::{Graph, Staged};
use super::threads::Threads;
use crate::backend::Timed;
use crate::record::Cache;

/// Bounds the memory that a graph takes.
const MOST_PRODUCTS: usize = 1 << 16;

pub struct OnCpu {
    queue: Queue,
    threads: Rc<Threads>,
    staged: Rc<Staged>,
    passes: usize,
}

impl OnCpu {
    pub fn new(staged: &Rc<Staged>, threads: &Rc<Threads>) -> Result<Self> {
        let queue = staged.host.engine.queue()?;
        threads.serve(&queue);
        Ok(Self {
            queue,
            threads: Rc::clone(threads),
            staged: Rc::clone(staged),
            passes: 1,
        })
    }
}

impl Timed for OnCpu {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        let extent = self.staged.ring.extent;
        let most = match extent.short {
            true => extent.copies - 1,
            false => (MOST_PRODUCTS / self.staged.products()).max(1),
        };
        self.passes = wanted.clamp(1, most);
        Ok(self.passes)
    }

    fn run(&mut self) -> Result<Duration> {
        let ring = &self.staged.ring;
        let before = ring.advance(1);
        let lead_in = match self.staged.cache {
            Cache::Hot => Graph::passes(&self.staged, before)?,
            // This is what precedes the first timed product in any long run round the ring.
            Cache::Cold => Graph::ending(&self.staged, before.start)?,
        };
        let timed = Graph::passes(&self.staged, ring.advance(self.passes))?;
        if ring.extent.short {
            self.staged.host.device.evict()?;
        }
        self.queue.compute(&lead_in)?;
        if self.staged.chained {
            self.staged.vectors.poison()?;
        }
        let start = Instant::now();
        self.queue.compute(&timed)?;
        let time = start.elapsed();
        self.threads.rest();
        Ok(time)
    }
}
