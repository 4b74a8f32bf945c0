//! A job that ggml has prepared.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::graph::Graph;
use super::prepared::PreparedJob;
use super::queued::AsyncDevice;
use crate::backend::carried::Writes;
use crate::backend::{Memory, Output, Sustained, Timed, Workload};
use crate::llama::ggml::engine::{Event, Queue};
use crate::llama::ggml::replays;
use crate::record::Cache;

pub struct GgmlWorkload {
    /// The device's way of making and timing passes.
    pub timed: Box<dyn Timed>,
    pub prepared: Rc<PreparedJob>,
    pub writes: Writes,
    /// The number of runs since x was loaded.
    pub runs: u32,
}

impl Timed for GgmlWorkload {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.timed.set_passes(wanted)
    }

    fn run(&mut self) -> Result<Duration> {
        self.prepared.shared.seen.borrow_mut().computed = true;
        // The first run after x is loaded is only checked, so the clocks do not matter.
        if self.runs > 0 {
            self.prepared.shared.raise_clocks()?;
        }
        self.runs += 1;
        self.timed.run()
    }

    fn sustain(&mut self, least: Duration) -> Result<Sustained> {
        self.timed.sustain(least)
    }
}

impl Workload for GgmlWorkload {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        self.runs = 0;
        self.prepared.idle_starts.set(0);
        let PreparedJob {
            steps,
            weights,
            vectors,
            ..
        } = &*self.prepared;
        if steps.iter().any(|(_, mixer)| mixer.is_some()) {
            weights.rewind();
            self.writes.reset(&weights.carried)?;
        }
        vectors.load(x)
    }

    fn idle_starts(&mut self) -> Result<f64> {
        Ok(f64::from(self.prepared.idle_starts.get()) / f64::from(self.runs.max(1)))
    }

    fn output(&mut self) -> Result<Output> {
        let (mut output, unfused) = self.prepared.vectors.output()?;
        self.writes
            .report(&self.prepared.weights.carried, &mut output)?;
        // Only a cold job's unfused gate counts. `check` also has gates in forms that no build fuses.
        self.prepared.shared.seen.borrow_mut().unfused |=
            unfused && self.prepared.cache == Cache::Cold;
        Ok(output)
    }
}

/// The build's own queues, for [`super::queued`] to time.
pub struct Queues {
    event: Option<Event>,
    prepared: Rc<PreparedJob>,
}

impl Queues {
    pub fn new(prepared: &Rc<PreparedJob>) -> Self {
        // With `starts_afresh` the host must reset the vectors after the lead-in, so no event is used.
        let event = prepared
            .shared
            .engine
            .event()
            .filter(|_| !prepared.vectors.starts_afresh);
        Self {
            event,
            prepared: Rc::clone(prepared),
        }
    }
}

impl AsyncDevice for Queues {
    /// Each graph has a queue of its own, so that no other graph can displace its capture.
    type Graph = (Queue, Graph);

    fn graph(&self, copies: Vec<usize>) -> Result<Self::Graph> {
        Ok((
            self.prepared.shared.engine.queue()?,
            Graph::passes(&self.prepared, copies.into_iter())?,
        ))
    }

    fn compute(&self, (queue, graph): &Self::Graph) -> Result<()> {
        graph.compute(queue)
    }

    fn finish(&self, (queue, _): &Self::Graph) {
        queue.finish();
    }

    fn mark(&self, first: &Self::Graph, second: &Self::Graph) -> bool {
        let event = self.event.as_ref();
        event
            .inspect(|event| event.join(&first.0, &second.0))
            .is_some()
    }

    fn wait_for_mark(&self) {
        self.event.iter().for_each(Event::wait);
    }

    fn evict(&self) -> Result<()> {
        self.prepared.shared.evict()
    }

    fn start_from_idle(&self) -> Result<()> {
        self.prepared.idle_starts.update(|count| count + 1);
        if self.prepared.vectors.starts_afresh {
            self.prepared.vectors.reset()?;
        }
        Ok(())
    }

    fn captures(&self) -> usize {
        replays::captures()
    }

    fn now(&self) -> Instant {
        Instant::now()
    }
}
