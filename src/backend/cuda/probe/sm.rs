//! Drives `sm.cu`, `instructions.cu` and `code.cu`: one block, on one SM, timed in that SM's cycles.

use anyhow::{Result, ensure};

use super::Prober;
use crate::backend::Unsupported;
use crate::backend::cuda::driver::Grid;

/// The operations of each warp: a multiple of every loop's unrolling.
const COUNT: u32 = 16384;

/// A 16-byte vector for each thread of the largest block.
const DATA_BYTES: usize = 1024 * 16;

impl Prober {
    /// The cycles of a shared-memory load in which `ways` lanes meet on one bank.
    pub fn bank_latency(&self, ways: u32) -> Result<f64> {
        self.cycles_each("sm.cu", "banks", 1, ways)
    }

    /// The bytes a clock that an SM reads from `memory`, which is `shared` or `l1`.
    pub fn sm_bandwidth(&self, memory: &str) -> Result<f64> {
        let cycles = self.cycles_each("sm.cu", &format!("reread_{memory}"), 32, 32)?;
        Ok(DATA_BYTES as f64 / cycles)
    }

    /// The cycles from one instruction to the next that needs its result.
    pub fn instruction_latency(&self, name: &str) -> Result<f64> {
        self.cycles_each("instructions.cu", &format!("{name}_latency"), 1, 0)
    }

    /// The warp instructions a clock that an SM retires when it runs `warps` warps.
    pub fn instruction_rate(&self, name: &str, warps: usize) -> Result<f64> {
        let cycles =
            self.cycles_each("instructions.cu", &format!("{name}_throughput"), warps, 0)?;
        Ok(warps as f64 / cycles)
    }

    /// The cycles per instruction in a loop with `bytes` of code. `bytes` must be a multiple of 1 KiB.
    pub fn code_cycles(&self, bytes: usize) -> Result<f64> {
        const IN_A_KIB: f64 = 64.0;
        ensure!(self.gpu.arch.real >= 70, Unsupported("needs sm_70".into()));
        let kib = (bytes >> 10) as u32;
        let whole_laps = f64::from(COUNT.next_multiple_of(kib)) / f64::from(COUNT);
        Ok(self.cycles_each("code.cu", "code", 1, kib)? / whole_laps / IN_A_KIB)
    }

    /// The cycles that it takes for all `warps` warps to do one operation each. Another process
    /// that uses the GPU can only add cycles, so this is the minimum over a few launches.
    fn cycles_each(&self, file: &str, kernel: &str, warps: usize, setting: u32) -> Result<f64> {
        let (kernel, data) = (self.function(file, kernel)?, self.gpu.random(DATA_BYTES)?);
        let (grid, data) = (Grid::plain(1, 32 * warps), data.at(0));
        // SAFETY: every kernel of these files has these parameters, and reads within DATA_BYTES.
        let launch = |laps| unsafe { kernel.launch(grid, &[&COUNT, &setting, &data, &laps]) };
        (0..3).try_fold(f64::INFINITY, |least, _| {
            Ok(least.min(self.cycles(warps, launch)? / f64::from(COUNT)))
        })
    }
}
