//! Passes of a job as a ggml graph.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;

use super::Host;
use super::api::Handle;
use super::ring::Ring;
use super::tensor::{Context, Tensor};
use super::vectors::{Operands, Vectors};
use crate::record::Cache;

/// All that a workload's graphs read and write.
pub struct Staged {
    pub ring: Rc<Ring>,
    pub vectors: Vectors,
    pub host: Rc<Host>,
    pub cache: Cache,
    /// A lead-in's ys would hide a product that reads its x too early, so they are poisoned again.
    pub chained: bool,
    /// The runs since x was loaded that had to start from an idle GPU.
    pub idle_starts: Cell<u32>,
}

impl Staged {
    pub fn products(&self) -> usize {
        self.vectors.operands.len()
    }
}

pub struct Graph {
    pub raw: Handle,
    _context: Context,
    _staged: Rc<Staged>,
}

impl Graph {
    /// A whole pass for each of these places in the ring.
    pub fn passes(
        staged: &Rc<Staged>,
        passes: impl ExactSizeIterator<Item = usize>,
    ) -> Result<Self> {
        Self::new(staged, passes, 0..staged.products())
    }

    /// The last product of one pass.
    pub fn ending(staged: &Rc<Staged>, pass: usize) -> Result<Self> {
        let last = staged.products() - 1;
        let with_gate = usize::from(staged.vectors.operands[last].up.is_some());
        Self::new(staged, pass..pass + 1, last - with_gate..last + 1)
    }

    fn new(
        staged: &Rc<Staged>,
        passes: impl ExactSizeIterator<Item = usize>,
        products: Range<usize>,
    ) -> Result<Self> {
        // A product brings at most two nodes, and three leaves.
        let size = 3 * passes.len() * products.len();
        let context = Context::new(staged.host.engine.api, size, size)?;
        let vectors = &staged.vectors;
        let mut nodes: Vec<Tensor> = Vec::new();
        for pass in passes {
            for index in products.clone() {
                let Operands { x, ids, y, up } = &vectors.operands[index];
                let mut node = context.product(staged.ring.weights(pass)[index], *x, *ids);
                if let Some(up) = up {
                    // Gate, up, swiglu, side by side: the pattern that ggml looks for.
                    let gate = nodes.pop().expect("a gate comes before its up");
                    node = context.swiglu(gate, vectors.place(node, up))?;
                }
                nodes.push(vectors.place(node, y));
            }
        }
        Ok(Self {
            raw: context.graph(size, &nodes),
            _context: context,
            _staged: Rc::clone(staged),
        })
    }
}
