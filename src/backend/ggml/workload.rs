//! A job that ggml has staged.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;

use super::graph::Staged;
use crate::backend::{Output, Stint, Timed, Workload};

pub struct Replay {
    /// The device's way of making and timing passes.
    pub timed: Box<dyn Timed>,
    pub staged: Rc<Staged>,
    /// Since x was loaded.
    pub runs: u32,
}

impl Timed for Replay {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.timed.set_passes(wanted)
    }

    fn run(&mut self) -> Result<Duration> {
        self.staged.host.seen.borrow_mut().computed = true;
        self.runs += 1;
        self.timed.run()
    }

    fn sustain(&mut self, least: Duration) -> Result<Stint> {
        self.timed.sustain(least)
    }
}

impl Workload for Replay {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        self.runs = 0;
        self.staged.idle_starts.set(0);
        self.staged.vectors.load(x)
    }

    fn idle_starts(&mut self) -> Result<f64> {
        Ok(f64::from(self.staged.idle_starts.get()) / f64::from(self.runs.max(1)))
    }

    fn output(&mut self) -> Result<Output> {
        let (output, unfused) = self.staged.vectors.output()?;
        self.staged.host.seen.borrow_mut().unfused |= unfused;
        Ok(output)
    }
}
