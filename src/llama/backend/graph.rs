//! Passes of a job as a ggml graph.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;

use super::nodes::Nodes;
use super::staged::Staged;
use crate::backend::Output;
use crate::llama::ggml::api::Handle;
use crate::llama::ggml::engine::Queue;
use crate::llama::ggml::tensor::Context;

pub struct Graph {
    raw: Handle,
    _context: Context,
    _staged: Rc<Staged>,
}

impl Graph {
    /// A whole pass for each of these places in the ring.
    pub fn passes(
        staged: &Rc<Staged>,
        passes: impl ExactSizeIterator<Item = usize>,
    ) -> Result<Self> {
        Self::new(staged, passes, 0..staged.steps.len())
    }

    /// The last step of one pass.
    pub fn ending(staged: &Rc<Staged>, pass: usize) -> Result<Self> {
        let steps = staged.steps.len();
        Self::new(staged, pass..pass + 1, steps - 1..steps)
    }

    /// Computes one untimed pass on `x`, and returns what it left.
    pub fn once(staged: &Rc<Staged>, queue: &Queue, x: &[f32]) -> Result<Output> {
        staged.vectors.load(x)?;
        let graph = Self::passes(staged, 0..1)?;
        graph.compute(queue)?;
        queue.finish();
        Ok(staged.vectors.output()?.0)
    }

    pub fn compute(&self, queue: &Queue) -> Result<()> {
        queue.compute(self.raw)
    }

    fn new(
        staged: &Rc<Staged>,
        passes: impl ExactSizeIterator<Item = usize>,
        steps: Range<usize>,
    ) -> Result<Self> {
        let tensors = staged.steps[steps.clone()].iter().map(Nodes::most_tensors);
        let size = passes.len() * tensors.sum::<usize>();
        let context = Context::new(staged.shared.engine.api, size, size)?;
        let mut nodes = Nodes::new(&context, staged);
        for pass in passes {
            nodes.add_pass(pass, steps.clone())?;
        }
        Ok(Self {
            raw: nodes.into_graph(size)?,
            _context: context,
            _staged: Rc::clone(staged),
        })
    }
}
