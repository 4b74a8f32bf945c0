//! Drives `launch.cu`: the time of a kernel that does nothing.

use anyhow::Result;

use super::Prober;
use crate::backend::cuda::driver::{Graph, Grid};
use crate::record::Clock;
use crate::stats::median;

/// The launches of one sample, unless each goes alone.
const BATCH: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queueing {
    /// The host launches it, and waits for it.
    Alone,
    /// The host queues one after another.
    Stream,
    Graph,
    /// In a graph, with programmatic dependent launch. Needs sm_90.
    Overlapped,
}

impl Prober {
    /// The microseconds of a launch of `blocks` blocks.
    pub fn launch_us(&self, queueing: Queueing, blocks: usize) -> Result<f64> {
        let (context, overlap) = (&self.gpu.context, queueing == Queueing::Overlapped);
        let kernel = if overlap {
            "nothing_overlapped"
        } else {
            "nothing"
        };
        let kernel = self.function("launch.cu", kernel)?;
        let grid = Grid {
            overlap,
            ..Grid::plain(blocks, 256)
        };
        // SAFETY: the kernels have no parameters.
        let launch = || unsafe { kernel.launch(grid, &[]) };
        let batch = || (0..BATCH).try_for_each(|_| launch());
        let (times, launches): (Result<Vec<_>>, _) = match queueing {
            Queueing::Alone => (
                (0..BATCH)
                    .map(|_| context.time(Clock::Host, launch))
                    .collect(),
                1,
            ),
            Queueing::Stream => (
                (0..5).map(|_| context.time(Clock::Host, batch)).collect(),
                BATCH,
            ),
            Queueing::Graph | Queueing::Overlapped => {
                let graph = Graph::capture(context, batch)?;
                let replay = |_| {
                    // The first replay hides the cost of queueing the second.
                    graph.launch()?;
                    context.time(Clock::Event, || graph.launch())
                };
                ((0..5).map(replay).collect(), BATCH)
            }
        };
        let seconds: Vec<_> = times?.iter().map(|time| time.as_secs_f64()).collect();
        Ok(1e6 * median(&seconds) / launches as f64)
    }
}
