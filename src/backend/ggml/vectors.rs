//! A workload's x, expert lists and guarded ys, laid out in one buffer.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::api::Api;
use super::tensor::{ALIGNMENT, Buffer, Context, Storage, Tensor};
use crate::backend::{GUARD_FLOATS, Job, Output, POISON};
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
    x_len: usize,
    buffer: Buffer,
    _context: Context,
}

impl Vectors {
    /// With `fuse`, each gate and its up product feed swiglu.
    pub fn new(api: &'static Api, storage: Storage, job: &Job, fuse: bool) -> Result<Self> {
        let context = Context::new(api, 2 * job.products.len(), 0)?;
        let mut image = vec![POISON; job.x_len() + GUARD_FLOATS];
        // ggml fuses only products whose inputs are the very same tensors.
        let (mut inputs, mut lists) = (HashMap::new(), HashMap::new());
        let mut operands: Vec<Operands> = Vec::new();
        for (index, Product { shape, chosen, .. }) in job.products.iter().enumerate() {
            let source = match operands.last() {
                Some(last) if job.chained => last.y.clone(),
                _ => 0..job.x_len(),
            };
            ensure!(
                shape.x_len() <= source.len(),
                "a chained product needs a longer y before it"
            );
            let input = inputs.entry((source.start, shape.cols, shape.x_len()));
            let x = input
                .or_insert_with(|| (context.input(*shape), source.start))
                .0;
            let ids = context.ids(*shape).map(|ids| {
                let list = || {
                    let place = reserve(&mut image, chosen.len());
                    image[place.clone()].copy_from_slice(chosen);
                    (ids, place.start)
                };
                lists.entry(chosen).or_insert_with(list).0
            });
            let gate_is_free = operands.last().is_some_and(|gate| gate.up.is_none());
            let gated = fuse && gate_is_free && is_gated(job, index);
            let up = gated.then(|| reserve(&mut image, shape.y_len()));
            let y = reserve(&mut image, shape.y_len());
            operands.push(Operands { x, ids, y, up });
        }
        let buffer = Buffer::new(api, storage, size_of_val(&image[..]))?;
        for &(tensor, word) in inputs.values().chain(lists.values()) {
            buffer.place(tensor, 4 * word);
        }
        buffer.write(&image)?;
        Ok(Self {
            operands,
            image: RefCell::new(image),
            x_len: job.x_len(),
            buffer,
            _context: context,
        })
    }

    /// Has a node write its result to `words`.
    pub fn place(&self, node: Tensor, words: &Range<usize>) -> Tensor {
        self.buffer.place(node, 4 * words.start)
    }

    pub fn load(&self, x: &[f32]) -> Result<()> {
        ensure!(
            x.len() == self.x_len,
            "x has {} floats, not {}",
            x.len(),
            self.x_len
        );
        self.image.borrow_mut()[..x.len()].copy_from_slice(bytemuck::cast_slice(x));
        self.poison()
    }

    /// Undoes all that runs have written.
    pub fn poison(&self) -> Result<()> {
        self.buffer.write(&self.image.borrow())
    }

    /// The ys, and whether any gate that feeds swiglu was written out on its own.
    pub fn output(&self) -> Result<(Output, bool)> {
        let words = self.buffer.read()?;
        let written = |zone: Range<usize>| words[zone].iter().any(|&word| word != POISON);
        let overran = |y: &Range<usize>| {
            written(y.start - GUARD_FLOATS..y.start) || written(y.end..y.end + GUARD_FLOATS)
        };
        let overrun = (self.operands.iter())
            .position(|product| overran(&product.y) || product.up.as_ref().is_some_and(overran));
        let (mut y, mut unfused) = (Vec::new(), false);
        for (index, product) in self.operands.iter().enumerate() {
            if self
                .operands
                .get(index + 1)
                .is_some_and(|next| next.up.is_some())
            {
                unfused |= written(product.y.clone());
                y.push(Vec::new());
            } else {
                y.push(bytemuck::cast_slice(&words[product.y.clone()]).to_vec());
            }
        }
        Ok((Output { y, overrun }, unfused))
    }
}

/// Whether product `index` is the up to a gate before it.
fn is_gated(job: &Job, index: usize) -> bool {
    let (gate, up) = (job.products[index - 1].shape, job.products[index].shape);
    !job.chained
        && job.products[index].link == Link::Gated
        && (gate.rows, gate.used()) == (up.rows, up.used())
}

/// Appends `len` aligned words between guard zones of their own.
fn reserve(image: &mut Vec<u32>, len: usize) -> Range<usize> {
    let start = (image.len() + GUARD_FLOATS).next_multiple_of(ALIGNMENT / 4);
    image.resize(start + len + GUARD_FLOATS, POISON);
    start..start + len
}
