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
}

impl Timed for Replay {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.timed.set_passes(wanted)
    }

    fn run(&mut self) -> Result<Duration> {
        self.staged.host.seen.borrow_mut().computed = true;
        self.timed.run()
    }

    fn sustain(&mut self, least: Duration) -> Result<Stint> {
        self.timed.sustain(least)
    }
}

impl Workload for Replay {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        self.staged.vectors.load(x)
    }

    fn output(&mut self) -> Result<Output> {
        let (output, unfused) = self.staged.vectors.output()?;
        self.staged.host.seen.borrow_mut().unfused |= unfused;
        Ok(output)
    }
}
