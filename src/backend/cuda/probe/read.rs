//! Drives `readers.cu`: the bandwidth of L2 and DRAM.

use anyhow::Result;

use super::Prober;
use crate::backend::cuda::driver::{Buffer, Function, Grid};
use crate::record::Clock;
use crate::stats::median;

/// The bytes that a launch reads: enough that its ramp-up and its tail hardly count.
const TRAFFIC: usize = 2 << 30;

const THREADS: usize = 256;
const SAMPLES: usize = 3;

/// A kernel of `readers.cu`.
#[derive(Clone, Copy)]
pub struct Reader {
    pub policy: &'static str,
    /// The bytes of one load.
    pub width: usize,
    /// The loads that a thread has in flight.
    pub loads: usize,
}

impl Reader {
    /// The reader with the most bytes in flight.
    const DEEPEST: Self = Self::vectors(8);

    /// A reader with 16-byte loads that bypass L1.
    pub const fn vectors(loads: usize) -> Self {
        Self {
            policy: "cg",
            width: 16,
            loads,
        }
    }

    /// The bytes that a warp has in flight.
    pub fn tile(self) -> usize {
        32 * self.width * self.loads
    }
}

/// Random data, far larger than L2.
pub struct ReadBuffer<'a> {
    prober: &'a Prober,
    data: Buffer,
}

/// A launch that reads the buffer.
struct Pass {
    kernel: Function,
    grid: Grid,
    tiles: u32,
    rounds: u32,
    bytes: usize,
}

impl Prober {
    pub fn buffer(&self) -> Result<ReadBuffer<'_>> {
        let least = self.gpu.cold_bytes();
        self.require_room(least)?;
        let len = TRAFFIC.min(self.spare_bytes()?).max(least);
        let data = self.gpu.random(len)?;
        Ok(ReadBuffer { prober: self, data })
    }
}

impl ReadBuffer<'_> {
    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    /// The GB/s of reading the first `footprint` bytes over and over.
    pub fn reread(&self, footprint: usize) -> Result<f64> {
        let pass = self.laps(footprint)?;
        self.median_gbps(&pass, || self.launch(&pass))
    }

    /// The GB/s of reading the whole buffer once, cold. Each SM runs `warps` warps (at most 32), or
    /// with `None` as many as it can hold.
    pub fn stream(&self, reader: Reader, warps: Option<usize>) -> Result<f64> {
        let (kernel, sms) = (self.kernel(reader)?, self.prober.info().units);
        let (blocks, threads) = match warps {
            Some(warps) => (sms, 32 * warps),
            None => (
                sms * kernel.resident_blocks(Grid::plain(1, THREADS))?,
                THREADS,
            ),
        };
        let tiles = blocks * threads / 32;
        let rounds = self.bytes() / (tiles * reader.tile());
        let pass = Pass {
            kernel,
            grid: Grid::plain(blocks, threads),
            tiles: tiles as u32,
            rounds: rounds as u32,
            bytes: rounds * tiles * reader.tile(),
        };
        self.median_gbps(&pass, || self.prober.gpu.evict())
    }

    /// Keeps the device reading at full speed, and calls `observe` meanwhile. Returns the GB/s
    /// measured right afterwards, and the result of `observe`.
    pub fn under_load<T>(&self, observe: impl FnOnce() -> T) -> Result<(f64, T)> {
        const BURST: usize = 64;
        let pass = self.laps(self.bytes())?;
        (0..BURST).try_for_each(|_| self.launch(&pass))?;
        let seen = observe();
        self.launch(&pass)?;
        Ok((self.gbps(&pass, BURST)?, seen))
    }

    /// A launch that reads the first `footprint` bytes repeatedly. Each warp reads one tile and
    /// exits. Blocks start in order, so the whole footprint is read between two reads of a line.
    /// Persistent blocks that looped would drift into each other's lines.
    fn laps(&self, footprint: usize) -> Result<Pass> {
        assert!(footprint <= self.bytes());
        let (tile, warps) = (Reader::DEEPEST.tile(), THREADS / 32);
        let tiles = footprint / tile;
        let blocks = TRAFFIC.next_multiple_of(tiles * tile) / tile / warps;
        Ok(Pass {
            kernel: self.kernel(Reader::DEEPEST)?,
            grid: Grid::plain(blocks, THREADS),
            tiles: tiles as u32,
            rounds: 1,
            bytes: blocks * warps * tile,
        })
    }

    fn kernel(&self, reader: Reader) -> Result<Function> {
        let name = format!("{}_{}x{}", reader.policy, reader.width, reader.loads);
        self.prober.function("readers.cu", &name)
    }

    fn launch(&self, pass: &Pass) -> Result<()> {
        let (data, rare) = (self.data.at(0), 0x9e37_79b9_u32);
        // SAFETY: these are every reader's parameters, a pass stays within the buffer, and a buffer
        // waits for the stream before it is freed.
        unsafe {
            pass.kernel
                .launch(pass.grid, &[&data, &pass.tiles, &pass.rounds, &rare, &data])
        }
    }

    /// The median GB/s of a pass. `before` queues work that sets up the caches and hides launch overhead.
    fn median_gbps(&self, pass: &Pass, before: impl Fn() -> Result<()>) -> Result<f64> {
        let samples = (0..SAMPLES).map(|_| before().and_then(|()| self.gbps(pass, 1)));
        Ok(median(&samples.collect::<Result<Vec<_>>>()?))
    }

    fn gbps(&self, pass: &Pass, count: usize) -> Result<f64> {
        let launches = || (0..count).try_for_each(|_| self.launch(pass));
        let time = self.prober.gpu.context.time(Clock::Event, launches)?;
        Ok((count * pass.bytes) as f64 / time.as_secs_f64() / 1e9)
    }
}
