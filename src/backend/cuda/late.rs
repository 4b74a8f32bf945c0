//! Operands that arrive late. Under the constant x of a measurement, a launch that overlaps the one
//! before it and does not wait would be right, with a time that is too short.

use std::rc::Rc;

use anyhow::Result;

use super::driver::{Buffer, Context, Function, Grid, Module};
use crate::backend::guards::Words;

/// The start and end of each stretch that a launch must not touch before its wait.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Spans([[u64; 2]; 8]);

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

    /// Queues a kernel that puts zeros in place of `spans`.
    pub fn hide(&self, spans: &Spans) -> Result<()> {
        self.launch(&self.hide, spans)
    }

    /// Queues a kernel that releases the next launch at once, and much later puts `spans` back.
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
