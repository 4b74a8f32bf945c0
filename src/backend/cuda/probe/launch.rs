//! Drives `launch.cu`: the time of a kernel that does nothing.

use anyhow::Result;
use itertools::Itertools;

use super::Prober;
use crate::backend::cuda::driver::{Graph, Grid};
use crate::record::Clock;
use crate::stats::median;

/// The launches in one sample, or the number of samples for `Queueing::Alone`.
const BATCH: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queueing {
    /// The host launches one kernel and waits for it to end.
    Alone,
    /// The host queues launches on the stream back to back.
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
        let batch_graph = || Graph::capture(context, batch);
        let graph = matches!(queueing, Queueing::Graph | Queueing::Overlapped).then(batch_graph);
        let (graph, alone) = (graph.transpose()?, queueing == Queueing::Alone);
        let time = |_| match &graph {
            // The first replay hides the cost of queueing the second.
            Some(graph) => {
                (graph.launch()).and_then(|()| context.time(Clock::Event, || graph.launch()))
            }
            None if alone => context.time(Clock::Host, launch),
            None => context.time(Clock::Host, batch),
        };
        let (samples, launches) = if alone { (BATCH, 1) } else { (5, BATCH) };
        let seconds = (0..samples).map(time).map_ok(|time| time.as_secs_f64());
        Ok(1e6 * median(&seconds.collect::<Result<Vec<_>>>()?) / launches as f64)
    }
}
