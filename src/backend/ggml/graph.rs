//! Passes of a job as a ggml graph.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Result, ensure};

use super::api::{Handle, STATUS_SUCCESS};
use super::engine::{Engine, Queue};
use super::peer::Seen;
use super::tensor::{Context, Tensor};
use super::vectors::{Operands, Vectors};
use super::weights::Weights;
use crate::backend::Memory;
use crate::record::Cache;

/// What the back end shares with its workloads.
pub struct Shared {
    pub engine: Engine,
    pub memory: Box<dyn Memory>,
    pub seen: RefCell<Seen>,
}

/// All that a workload's graphs read and write.
pub struct Staged {
    pub weights: Rc<Weights>,
    pub vectors: Vectors,
    pub shared: Rc<Shared>,
    pub cache: Cache,
    /// Whether each y is the next x. The ys of an untimed pass would then hide a product that reads
    /// its x too early, so they are poisoned again.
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
    raw: Handle,
    _context: Context,
    staged: Rc<Staged>,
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

    /// On CUDA this returns once the work is queued; on the CPU, once it is done.
    pub fn compute(&self, queue: &Queue) -> Result<()> {
        let api = self.staged.shared.engine.api;
        // SAFETY: a graph keeps its tensors and their memory alive, and freeing device memory
        // waits for the work that uses it.
        let status = unsafe { (api.backend_graph_compute_async)(queue.raw, self.raw) };
        ensure!(
            status == STATUS_SUCCESS,
            "ggml's compute ended with status {status}"
        );
        Ok(())
    }

    fn new(
        staged: &Rc<Staged>,
        passes: impl ExactSizeIterator<Item = usize>,
        products: Range<usize>,
    ) -> Result<Self> {
        // A product brings at most two nodes, and three leaves.
        let size = 3 * passes.len() * products.len();
        let context = Context::new(staged.shared.engine.api, size, size)?;
        let vectors = &staged.vectors;
        let mut nodes: Vec<Tensor> = Vec::new();
        for pass in passes {
            for index in products.clone() {
                let Operands { x, ids, y, up } = &vectors.operands[index];
                let mut node = context.product(staged.weights.of_pass(pass)[index], *x, *ids);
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
            staged: Rc::clone(staged),
        })
    }
}
