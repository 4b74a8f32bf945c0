//! Drives `chase.cu`: the latency of dependent loads.

use anyhow::Result;

use super::Prober;
use crate::backend::cuda::driver::{Buffer, FunctionAttribute::*, Grid};

pub const LINE: usize = 128;
pub const PAGE: usize = 2 << 20;

/// The number of loads that are timed in a warm chain.
const STEPS: u32 = 8192;

/// Untimed laps of the chain. A replacement policy that is not LRU takes a few laps to settle.
const WARMUPS: u32 = 4;

/// The number of pointers in a strided chain, which is small enough for any L2.
const STRIDED_NODES: usize = 2048;

/// The fewest lines in a chain over pages, so that it reaches every slice of L2 even with few pages.
const PAGED_NODES: usize = 2048;

/// Where a cycle of pointers lies.
#[derive(Clone, Copy)]
pub enum Chain {
    /// One pointer in every cache line of a buffer of this many bytes.
    Lines(usize),
    /// Pointers in address order, this many bytes apart.
    Strided(usize),
    /// Pointers spread over this many pages, with each load on the next page.
    Pages(usize),
}

#[derive(Clone, Copy)]
pub enum Load {
    /// `ld.ca`, which caches in L1.
    ThroughL1,
    /// `ld.cg`, which does not.
    FromL2,
}

/// What the caches hold when the clock starts.
#[derive(Clone, Copy)]
pub enum Start {
    /// Whatever laps of the chain leave in them.
    Warm,
    /// The chain in L2, but not in L1. One lap is timed.
    InL2,
    /// None of the chain. One lap is timed.
    Cold,
}

impl Chain {
    fn bytes(self) -> usize {
        match self {
            Self::Lines(bytes) => bytes,
            Self::Strided(stride) => stride * STRIDED_NODES,
            Self::Pages(pages) => pages * PAGE,
        }
    }

    /// Returns the `Chain` struct of `chase.cu` for a chain at the address `base`.
    fn at(self, base: u64) -> [u64; 4] {
        let (count, order, spacing) = match self {
            Self::Lines(bytes) => (bytes / LINE, 0, 0),
            Self::Strided(stride) => (STRIDED_NODES, 1, stride),
            Self::Pages(pages) => (PAGED_NODES.next_multiple_of(pages), 2, pages),
        };
        [base, count as u64, order, spacing as u64]
    }
}

impl Prober {
    /// Returns the mean latency of a load, in cycles, for each of `chains`.
    pub fn chase(&self, chains: &[Chain], load: Load, start: Start) -> Result<Vec<f64>> {
        let bytes = PAGE + chains.iter().map(|chain| chain.bytes()).fold(0, usize::max);
        self.require_room(bytes)?;
        let buffer = Buffer::new(&self.gpu.context, bytes)?;
        let base = buffer.at(0).next_multiple_of(PAGE as u64);
        let link = self.function("chase.cu", "link")?;

        let latency = |chain: &Chain| {
            let chain = chain.at(base);
            let count = chain[1] as usize;
            // SAFETY: this is `link`'s parameter, and the chain lies within the buffer.
            unsafe { link.launch(Grid::plain(count.div_ceil(256), 256), &[&chain])? };
            // Other SMs wrote the chain, and left it dirty in their own part of L2.
            self.gpu.evict()?;
            match start {
                Start::Warm => self.walk(chain, load, WARMUPS, STEPS),
                Start::Cold => self.walk(chain, load, 0, count as u32),
                Start::InL2 => {
                    self.walk(chain, Load::FromL2, WARMUPS, count as u32)?;
                    self.walk(chain, load, 0, count as u32)
                }
            }
        };
        chains.iter().map(latency).collect()
    }

    fn walk(&self, chain: [u64; 4], load: Load, warmups: u32, steps: u32) -> Result<f64> {
        let kernel = match load {
            Load::ThroughL1 => "chase_ca",
            Load::FromL2 => "chase_cg",
        };
        let kernel = self.function("chase.cu", kernel)?;
        // Give L1 all of the storage that it shares with shared memory.
        kernel.set_attribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 0)?;
        let grid = Grid::plain(1, 1024);
        // SAFETY: these are the kernel's parameters, and the chain is linked and outlives the wait.
        let launch = |lap| unsafe { kernel.launch(grid, &[&chain, &warmups, &steps, &lap]) };
        Ok(self.cycles(1, launch)? / f64::from(steps))
    }
}
