//! A CPU's probes.

mod bandwidth;
mod latency;

use std::cell::OnceCell;
use std::collections::BTreeSet;

use anyhow::Result;

use super::Spec;
use super::curve::{self, Point};
use crate::backend::cpu::Pages;
use crate::backend::cpu::probe::LINE;
use crate::record::Run;

pub const PROBES: &[Spec<Host>] = &[latency::PROBE, bandwidth::PROBE];

const SMALLEST: usize = 4 << 10;

pub struct Host {
    /// The thread counts to probe: 1, and each count that the roof was measured with.
    threads: BTreeSet<usize>,
    /// The largest footprint: well past the last cache that a core can use.
    largest: usize,
    cache_bytes: usize,
    /// Both probes take their levels from this curve.
    latencies: OnceCell<Vec<Point>>,
}

impl Host {
    pub fn new(run: &Run) -> Self {
        let threads = run.roofs.iter().filter_map(|roof| roof.threads);
        let cache_bytes = run.device.cache_bytes;
        Self {
            threads: threads.chain([1]).collect(),
            largest: (8 * cache_bytes).clamp(256 << 20, (4 * cache_bytes).max(1 << 30)),
            cache_bytes,
            latencies: OnceCell::new(),
        }
    }

    fn footprints(&self) -> Vec<usize> {
        curve::sizes(SMALLEST, self.largest, 4, 4 * LINE)
    }

    /// Calls `work` with a buffer of the largest footprint, on huge pages so that the TLB covers it.
    fn with_memory<T>(&self, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let mut pages = Pages::with_capacity(self.largest)?;
        pages.grow(self.largest)?;
        Ok(work(&mut pages))
    }
}
