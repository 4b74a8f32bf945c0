//! Timing ggml on CUDA: replays of one captured graph, queued behind an untimed lead-in.
//!
//! The lead-in takes the context switch, and keeps the device busy while ggml does its host work
//! for the first timed replay. The host's clock runs from the lead-in's end to the last replay's.

use std::iter;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::engine::{Event, Queue};
use super::graph::{Graph, Staged};
use crate::backend::{Stint, Timed, Unsupported};

/// A graph with this many products, or this many bytes, dwarfs the gap between two replays.
const LONG_PRODUCTS: usize = 200;
const LONG_BYTES: usize = 2 << 30;

/// ggml drops a captured graph that has been idle for ten seconds.
const KEPT_FOR: Duration = Duration::from_secs(8);

/// A wait that is shorter than this may have been for an event that had already passed.
const REAL_WAIT: Duration = Duration::from_micros(20);

/// So may one that is this many times shorter than the host's work before it.
const HOST_OVER_WAIT: u32 = 8;

pub struct OnCuda {
    body: Lane,
    /// Where the ring is short the body cannot lead itself in, as that would leave it in the cache.
    lead_in: Option<Lane>,
    plan: Plan,
    event: Option<Event>,
    staged: Rc<Staged>,
    read_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Plan {
    /// In the graph.
    passes: usize,
    replays: usize,
}

impl Plan {
    /// About `wanted` passes, in a graph of whole laps of the ring.
    fn laps(wanted: usize, copies: usize, products: usize, read_bytes: usize) -> Self {
        let long = LONG_PRODUCTS
            .div_ceil(products)
            .min(LONG_BYTES.div_ceil(read_bytes.max(1)));
        let passes = long.min(wanted).max(1).next_multiple_of(copies);
        let replays = ((wanted + passes / 2) / passes).max(1);
        Self { passes, replays }
    }
}

/// A graph on a queue of its own, where no other can displace its capture.
struct Lane {
    queue: Queue,
    graph: Graph,
    used: Option<Instant>,
}

impl Lane {
    fn new(staged: &Rc<Staged>, passes: impl ExactSizeIterator<Item = usize>) -> Result<Self> {
        Ok(Self {
            queue: staged.host.engine.queue()?,
            graph: Graph::passes(staged, passes)?,
            used: None,
        })
    }

    fn compute(&self) -> Result<()> {
        self.queue.compute(&self.graph)
    }

    /// Makes sure that the next compute is a replay: ggml launches a new graph node by node the
    /// first time, and captures it the second.
    fn capture(&mut self) -> Result<()> {
        if self.used.is_none_or(|used| used.elapsed() > KEPT_FOR) {
            self.compute()?;
            self.compute()?;
            self.queue.finish();
        }
        self.used = Some(Instant::now());
        Ok(())
    }
}

impl OnCuda {
    pub fn new(staged: &Rc<Staged>, read_bytes: usize) -> Result<Self> {
        let plan = plan(staged, read_bytes, 1);
        let (body, lead_in) = lanes(staged, plan)?;
        Ok(Self {
            body,
            lead_in,
            plan,
            event: staged.host.engine.event(),
            staged: Rc::clone(staged),
            read_bytes,
        })
    }

    /// `None` if the moment at which the lead-in ended was missed, as it is when the host cannot
    /// keep ahead of the device.
    fn time_behind_lead_in(&self) -> Result<Option<Duration>> {
        let lead_in = self.lead_in.as_ref().unwrap_or(&self.body);
        self.evict_if_short()?;
        lead_in.compute()?;
        let Some(event) = self.event.as_ref().filter(|_| !self.staged.chained) else {
            lead_in.queue.finish();
            return Ok(None);
        };
        event.join(&lead_in.queue, &self.body.queue);
        let queueing = Instant::now();
        self.body.compute()?;
        let waiting = Instant::now();
        event.wait();
        let start = Instant::now();
        if start - waiting < REAL_WAIT.max((waiting - queueing) / HOST_OVER_WAIT) {
            self.body.queue.finish();
            return Ok(None);
        }
        self.replay(self.plan.replays - 1)?;
        Ok(Some(start.elapsed()))
    }

    fn time_from_idle(&self) -> Result<Duration> {
        self.staged.idle_starts.update(|count| count + 1);
        if self.staged.chained {
            self.staged.vectors.poison()?;
        }
        self.evict_if_short()?;
        let start = Instant::now();
        self.replay(self.plan.replays)?;
        Ok(start.elapsed())
    }

    fn replay(&self, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| self.body.compute())?;
        self.body.queue.finish();
        Ok(())
    }

    fn evict_if_short(&self) -> Result<()> {
        if self.staged.ring.extent.short {
            self.staged.host.device.evict()?;
        }
        Ok(())
    }
}

impl Timed for OnCuda {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        let plan = plan(&self.staged, self.read_bytes, wanted);
        if plan.passes != self.plan.passes {
            (self.body, self.lead_in) = lanes(&self.staged, plan)?;
        }
        self.plan = plan;
        Ok(plan.passes * plan.replays)
    }

    fn run(&mut self) -> Result<Duration> {
        (self.lead_in.iter_mut().chain([&mut self.body])).try_for_each(Lane::capture)?;
        match self.time_behind_lead_in()? {
            Some(time) => Ok(time),
            None => self.time_from_idle(),
        }
    }

    fn sustain(&mut self, least: Duration) -> Result<Stint> {
        ensure!(
            !self.staged.ring.extent.short,
            Unsupported("too few copies to stay cold without eviction".into())
        );
        self.body.capture()?;
        Stint::lasting(least, self.plan.passes, |count| {
            let start = Instant::now();
            self.replay(count)?;
            Ok(start.elapsed())
        })
    }
}

fn plan(staged: &Staged, read_bytes: usize, wanted: usize) -> Plan {
    let extent = staged.ring.extent;
    if extent.short {
        let passes = wanted.clamp(1, extent.copies - 1);
        return Plan { passes, replays: 1 };
    }
    Plan::laps(wanted, extent.copies, staged.products(), read_bytes)
}

/// The body, and any lead-in of its own: that reads the first copy, which the body leaves out.
fn lanes(staged: &Rc<Staged>, Plan { passes, .. }: Plan) -> Result<(Lane, Option<Lane>)> {
    if !staged.ring.extent.short {
        return Ok((Lane::new(staged, 0..passes)?, None));
    }
    let lead_in = Lane::new(staged, iter::repeat_n(0, passes.div_ceil(2)))?;
    Ok((Lane::new(staged, 1..passes + 1)?, Some(lead_in)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_graph_is_whole_laps_and_long_unless_little_is_wanted() {
        let plan = |wanted, copies, products, mib: usize| {
            let Plan { passes, replays } = Plan::laps(wanted, copies, products, mib << 20);
            (passes, replays)
        };
        assert_eq!(plan(4, 1, 225, 3600), (1, 4));
        assert_eq!(plan(1140, 56, 1, 9), (224, 5));
        assert_eq!(plan(63, 6, 1, 282), (12, 5));
        assert_eq!(plan(1, 56, 1, 9), (56, 1));
        assert_eq!(plan(1, 1, 1, 9), (1, 1));
    }
}
