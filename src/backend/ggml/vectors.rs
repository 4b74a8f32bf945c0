//! A workload's x, expert lists and guarded ys, laid out in one buffer.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use super::api::Api;
use super::tensor::{Buffer, Context, Storage, Tensor};
use crate::backend::guards::{VectorLayout, is_written};
use crate::backend::{Job, Output, POISON};
use crate::matrix::{Link, Product};

/// What one product reads and writes. Ranges count the buffer's 32-bit words.
pub struct Operands {
    pub x: Tensor,
    pub ids: Option<Tensor>,
    pub y: Range<usize>,
    /// For an up product that feeds swiglu, where it goes before that. y is then swiglu's.
    pub up: Option<Range<usize>>,
}

pub struct Vectors {
    pub operands: Vec<Operands>,
    /// The buffer before a run: x, the expert lists, and poison everywhere else.
    image: RefCell<Vec<u32>>,
    layout: VectorLayout,
    buffer: Buffer,
    _context: Context,
}

impl Vectors {
    /// With `fuse`, each gate and its up product feed swiglu.
    pub fn new(api: &'static Api, storage: Storage, job: &Job, fuse: bool) -> Result<Self> {
        let context = Context::new(api, 2 * job.products.len(), 0)?;
        let mut layout = VectorLayout::new(job)?;
        // ggml fuses only products whose inputs are the very same tensors.
        let (mut inputs, mut lists) = (HashMap::new(), HashMap::new());
        let mut operands: Vec<Operands> = Vec::new();
        for (index, Product { shape, chosen, .. }) in job.products.iter().enumerate() {
            let start = layout.inputs[index].start;
            let input = inputs.entry((start, shape.cols, shape.x_len()));
            let x = input.or_insert_with(|| (context.input(*shape), start)).0;
            let ids = context.ids(*shape).map(|ids| {
                let list = || (ids, layout.reserve(index, chosen.len()).start);
                lists.entry(chosen).or_insert_with(list).0
            });
            let gate_is_free = operands.last().is_some_and(|gate| gate.up.is_none());
            let gated = fuse && gate_is_free && is_gated(job, index);
            let up = gated.then(|| layout.reserve(index, shape.y_len()));
            let y = layout.ys[index].clone();
            operands.push(Operands { x, ids, y, up });
        }
        let mut image = vec![POISON; layout.len];
        for (chosen, &(_, start)) in &lists {
            image[start..][..chosen.len()].copy_from_slice(chosen);
        }
        let buffer = Buffer::new(api, storage, size_of_val(&image[..]))?;
        for &(tensor, word) in inputs.values().chain(lists.values()) {
            buffer.place(tensor, 4 * word);
        }
        buffer.write(&image)?;
        Ok(Self {
            operands,
            image: RefCell::new(image),
            layout,
            buffer,
            _context: context,
        })
    }

    /// Has a node write its result to `words`.
    pub fn place(&self, node: Tensor, words: &Range<usize>) -> Tensor {
        self.buffer.place(node, 4 * words.start)
    }

    pub fn load(&self, x: &[f32]) -> Result<()> {
        self.image.borrow_mut()[self.layout.x.clone()].copy_from_slice(bytemuck::cast_slice(x));
        self.poison()
    }

    /// Undoes all that runs have written.
    pub fn poison(&self) -> Result<()> {
        self.buffer.write(&self.image.borrow())
    }

    /// The ys, and whether any gate that feeds swiglu was written out on its own.
    pub fn output(&self) -> Result<(Output, bool)> {
        let words = self.buffer.read()?;
        let (mut output, mut unfused) = (self.layout.output(&words), false);
        for (gate, pair) in self.operands.windows(2).enumerate() {
            if pair[1].up.is_some() {
                unfused |= is_written(&words[pair[0].y.clone()]);
                output.y[gate].clear();
            }
        }
        Ok((output, unfused))
    }
}

/// Whether product `index` is the up to a gate before it.
fn is_gated(job: &Job, index: usize) -> bool {
    let (gate, up) = (job.products[index - 1].shape, job.products[index].shape);
    !job.chained
        && job.products[index].link == Link::Gated
        && (gate.rows, gate.used()) == (up.rows, up.used())
}
