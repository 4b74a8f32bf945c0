//! Times ggml where a compute only queues its work, as on CUDA. A sample replays one captured
//! graph, the body, after an untimed graph, the lead-in.
//!
//! The lead-in absorbs the context switch, and keeps the device busy while ggml does its host work
//! for the first timed replay. The host's clock runs from the lead-in's end to the last replay's end.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::backend::cold::Ring;
use crate::backend::{Job, Sustained, Timed, Unsupported};

/// A graph with this many products, or this many bytes, dwarfs the gap between two replays.
const LONG_PRODUCTS: usize = 200;
const LONG_BYTES: usize = 2 << 30;

/// A graph idle for longer than this is captured again, since ggml drops it after ten seconds.
const KEPT_FOR: Duration = Duration::from_secs(8);

/// How often a sample is taken again if the build was seen to capture during it. A build may
/// capture later than ggml 1.0 does, or drop its graph sooner.
const MOST_RETAKES: usize = 2;

/// A wait that is shorter than this may have been for an event that had already passed.
const REAL_WAIT: Duration = Duration::from_micros(20);

/// A wait is also in doubt if the host's work before it took this many times as long.
const HOST_OVER_WAIT: u32 = 8;

/// What the timing needs of ggml and of the host.
pub trait AsyncDevice {
    type Graph;

    /// Builds a graph with one pass over each of these copies of the weights.
    fn graph(&self, copies: Vec<usize>) -> Result<Self::Graph>;

    /// Queues the graph.
    fn compute(&self, graph: &Self::Graph) -> Result<()>;

    /// Waits until all queued computes of `graph` are done.
    fn finish(&self, graph: &Self::Graph);

    /// Records an event after the queued computes of `first`, and makes `second` wait for that
    /// event. Returns `false` if no event can be used.
    fn mark(&self, first: &Self::Graph, second: &Self::Graph) -> bool;

    fn wait_for_mark(&self);

    fn evict(&self) -> Result<()>;

    /// Called before a sample that has no lead-in, and whose time therefore includes the host's work.
    fn start_from_idle(&self) -> Result<()>;

    /// How many graphs have been seen to be captured so far.
    fn captures(&self) -> usize;

    fn now(&self) -> Instant;
}

pub struct Queued<D: AsyncDevice> {
    body: D::Graph,
    /// A separate lead-in for a short ring, where running the body first would leave its weights cached.
    lead_in: Option<D::Graph>,
    /// When the graphs were last computed.
    used: Option<Instant>,
    /// Passes in the body, and its replays in a sample.
    passes: usize,
    replays: usize,
    /// The number of passes at which a graph reaches `LONG_PRODUCTS` or `LONG_BYTES`.
    long: usize,
    ring: Ring,
    device: D,
}

impl<D: AsyncDevice> Queued<D> {
    pub fn new(device: D, ring: Ring, job: &Job) -> Result<Self> {
        let passes = if ring.short { 1 } else { ring.copies };
        let (body, lead_in) = graphs(&device, ring, passes)?;
        let long = LONG_PRODUCTS
            .div_ceil(job.launches())
            .min(LONG_BYTES.div_ceil(job.read_bytes().max(1)));
        Ok(Self {
            body,
            lead_in,
            used: None,
            passes,
            replays: 1,
            long,
            ring,
            device,
        })
    }

    /// Makes sure that the next compute is a replay: ggml launches a new graph node by node the
    /// first time, and captures it the second.
    fn capture(&mut self) -> Result<()> {
        if self
            .used
            .is_none_or(|used| self.device.now() - used > KEPT_FOR)
        {
            for graph in self.lead_in.iter().chain([&self.body]) {
                self.replay(graph, 2)?;
            }
        }
        self.used = Some(self.device.now());
        Ok(())
    }

    fn sample(&self) -> Result<Duration> {
        if let Some(time) = self.time_behind_lead_in()? {
            return Ok(time);
        }
        self.device.start_from_idle()?;
        self.time_from_idle(self.replays)
    }

    /// Times the body from the end of the lead-in. Returns `None` if the host missed that moment,
    /// as it does when it cannot keep ahead of the device.
    fn time_behind_lead_in(&self) -> Result<Option<Duration>> {
        let (device, lead_in) = (&self.device, self.lead_in.as_ref().unwrap_or(&self.body));
        self.evict_if_short()?;
        device.compute(lead_in)?;
        if !device.mark(lead_in, &self.body) {
            device.finish(lead_in);
            return Ok(None);
        }
        let queueing = device.now();
        device.compute(&self.body)?;
        let waiting = device.now();
        device.wait_for_mark();
        let start = device.now();
        if start - waiting < REAL_WAIT.max((waiting - queueing) / HOST_OVER_WAIT) {
            device.finish(&self.body);
            return Ok(None);
        }
        self.replay(&self.body, self.replays - 1)?;
        Ok(Some(device.now() - start))
    }

    fn time_from_idle(&self, replays: usize) -> Result<Duration> {
        self.evict_if_short()?;
        let start = self.device.now();
        self.replay(&self.body, replays)?;
        Ok(self.device.now() - start)
    }

    fn replay(&self, graph: &D::Graph, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| self.device.compute(graph))?;
        self.device.finish(graph);
        Ok(())
    }

    fn evict_if_short(&self) -> Result<()> {
        if self.ring.short {
            self.device.evict()?;
        }
        Ok(())
    }
}

impl<D: AsyncDevice> Timed for Queued<D> {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        let Ring { copies, short } = self.ring;
        let (passes, replays) = if short {
            (wanted.min(copies - 1).max(1), 1)
        } else {
            // Each replay starts at the first copy, so only whole laps of the ring stay cold.
            let passes = self.long.min(wanted).max(1).next_multiple_of(copies);
            (passes, ((wanted + passes / 2) / passes).max(1))
        };
        if passes != self.passes {
            (self.body, self.lead_in) = graphs(&self.device, self.ring, passes)?;
            self.used = None;
        }
        (self.passes, self.replays) = (passes, replays);
        Ok(passes * replays)
    }

    fn run(&mut self) -> Result<Duration> {
        self.capture()?;
        for _ in 0..MOST_RETAKES {
            let (captures, time) = (self.device.captures(), self.sample()?);
            if self.device.captures() == captures {
                return Ok(time);
            }
        }
        // A build that captures every time does so in decode too.
        self.sample()
    }

    fn sustain(&mut self, least: Duration) -> Result<Sustained> {
        ensure!(
            !self.ring.short,
            Unsupported("too few copies to stay cold without eviction".into())
        );
        self.capture()?;
        Sustained::lasting(least, self.passes, |count| self.time_from_idle(count))
    }
}

/// Builds the body, and for a short ring a lead-in. Only the lead-in then reads the first copy.
fn graphs<D: AsyncDevice>(
    device: &D,
    ring: Ring,
    passes: usize,
) -> Result<(D::Graph, Option<D::Graph>)> {
    if !ring.short {
        return Ok((device.graph((0..passes).collect())?, None));
    }
    let lead_in = device.graph(vec![0; passes.div_ceil(2)])?;
    Ok((device.graph((1..=passes).collect())?, Some(lead_in)))
}
