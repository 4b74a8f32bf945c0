//! Passes of a job as a ggml graph.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;

use super::nodes::Nodes;
use super::prepared::PreparedJob;
use crate::backend::Output;
use crate::llama::ggml::api::Handle;
use crate::llama::ggml::engine::Queue;
use crate::llama::ggml::tensor::Context;
use crate::step::Step;

pub struct Graph {
    raw: Handle,
    _context: Context,
    _prepared: Rc<PreparedJob>,
}

impl Graph {
    /// A graph of whole passes. Each number in `passes` selects a copy of the weights in the ring.
    pub fn passes(
        prepared: &Rc<PreparedJob>,
        passes: impl ExactSizeIterator<Item = usize>,
    ) -> Result<Self> {
        Self::new(prepared, passes, 0..prepared.steps.len())
    }

    /// A graph of only the last step of one pass.
    pub fn ending(prepared: &Rc<PreparedJob>, pass: usize) -> Result<Self> {
        let steps = prepared.steps.len();
        Self::new(prepared, pass..pass + 1, steps - 1..steps)
    }

    /// Computes one untimed pass on `x`, and returns its results.
    pub fn once(prepared: &Rc<PreparedJob>, queue: &Queue, x: &[f32]) -> Result<Output> {
        prepared.vectors.load(x)?;
        let graph = Self::passes(prepared, 0..1)?;
        graph.compute(queue)?;
        queue.finish();
        Ok(prepared.vectors.output()?.0)
    }

    /// An upper bound on the nodes and leaves in one pass of these steps.
    pub fn most_tensors(steps: &[(Step, Option<usize>)]) -> usize {
        steps
            .iter()
            .map(|(step, _)| Nodes::most_tensors(step))
            .sum()
    }

    pub fn compute(&self, queue: &Queue) -> Result<()> {
        queue.compute(self.raw)
    }

    fn new(
        prepared: &Rc<PreparedJob>,
        passes: impl ExactSizeIterator<Item = usize>,
        steps: Range<usize>,
    ) -> Result<Self> {
        let size = passes.len() * Self::most_tensors(&prepared.steps[steps.clone()]);
        let context = Context::new(prepared.shared.engine.api, size, size)?;
        let mut nodes = Nodes::new(&context, prepared);
        for pass in passes {
            nodes.add_pass(pass, steps.clone())?;
        }
        Ok(Self {
            raw: nodes.into_graph(size)?,
            _context: context,
            _prepared: Rc::clone(prepared),
        })
    }
}
