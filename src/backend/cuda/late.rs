//! Delivers a launch's operands late, to check that an overlapping launch waits for the previous one.
//!
//! x is constant during a measurement, so a kernel that skips the wait would give correct results
//! and too short a time.

use std::rc::Rc;

use anyhow::Result;

use super::driver::{Buffer, Context, Function, Grid, Module};
use crate::backend::guards::Words;

/// The word ranges that a launch must not touch until it has waited for the previous launch.
/// There is room for the most that a step can have.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Spans([[u64; 2]; 32]);

impl Spans {
    pub fn of(stretches: impl Iterator<Item = Words>) -> Self {
        let mut spans = Self::default();
        for (index, words) in stretches.enumerate() {
            spans.0[index] = [words.start as u64, words.end as u64];
        }
        spans
    }
}

/// The kernels of `late.cu`, on one buffer of vectors.
pub struct Late<'a> {
    hide: Function,
    reveal: Function,
    vectors: &'a Buffer,
    saved: Buffer,
}

impl<'a> Late<'a> {
    pub fn new(context: &Rc<Context>, module: &Rc<Module>, vectors: &'a Buffer) -> Result<Self> {
        Ok(Self {
            hide: module.function("hide")?,
            reveal: module.function("reveal")?,
            saved: Buffer::new(context, vectors.len())?,
            vectors,
        })
    }

    /// Queues a kernel that saves the words in `spans` and overwrites them with zeros.
    pub fn hide(&self, spans: &Spans) -> Result<()> {
        self.launch(&self.hide, spans)
    }

    /// Queues a kernel that lets the next launch start at once, and restores `spans` much later.
    pub fn reveal(&self, spans: &Spans) -> Result<()> {
        self.launch(&self.reveal, spans)
    }

    fn launch(&self, kernel: &Function, spans: &Spans) -> Result<()> {
        let (words, saved) = (self.vectors.at(0), self.saved.at(0));
        // SAFETY: these are both kernels' parameters, and the spans are of the vectors' layout. A
        // buffer waits for the stream before it is freed.
        unsafe { kernel.launch(Grid::plain(1, 1024), &[&words, &saved, spans]) }
    }
}
