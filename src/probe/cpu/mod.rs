//! A CPU's probes.

mod bandwidth;
mod latency;

use std::cell::OnceCell;
use std::collections::BTreeSet;

use anyhow::Result;
use memmap2::{Advice, MmapMut};

use super::Spec;
use super::curve::{self, Point};
use crate::backend::Unsupported;
use crate::record::Run;

pub const PROBES: &[Spec<Host>] = &[latency::PROBE, bandwidth::PROBE];

const LINE: usize = 64;
const SMALLEST: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;

pub struct Host {
    /// One, and each count that the roof was measured with.
    threads: BTreeSet<usize>,
    /// The largest footprint: well past the last cache that a core can use.
    largest: usize,
    cache_bytes: usize,
    free_bytes: usize,
    /// Both probes take their levels from this curve.
    latencies: OnceCell<Vec<Point>>,
}

impl Host {
    pub fn new(run: &Run, free_bytes: usize) -> Self {
        let threads = run.roofs.iter().filter_map(|roof| roof.threads);
        Self {
            threads: threads.chain([1]).collect(),
            largest: (8 * run.device.cache_bytes).clamp(256 << 20, 1 << 30),
            cache_bytes: run.device.cache_bytes,
            free_bytes,
            latencies: OnceCell::new(),
        }
    }

    fn footprints(&self) -> Vec<usize> {
        curve::sizes(SMALLEST, self.largest, 4, 4 * LINE)
    }

    /// Lends `work` the largest footprint, on huge pages so that the TLB covers it.
    fn with_memory<T>(&self, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        if self.largest > self.free_bytes {
            let (needed, free) = (self.largest >> 20, self.free_bytes >> 20);
            let reason = format!("needs {needed} MiB of memory, and {free} are free");
            return Err(Unsupported(reason).into());
        }
        let mut map = MmapMut::map_anon(self.largest + HUGE_PAGE)?;
        // A system without transparent huge pages refuses, and gives small ones.
        _ = map.advise(Advice::HugePage);
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        Ok(work(&mut map[start..][..self.largest]))
    }
}
