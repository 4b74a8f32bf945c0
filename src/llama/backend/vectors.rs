//! A workload's vectors in ggml's buffers.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;

use crate::backend::guards::{VectorLayout, Words, is_written};
use crate::backend::{Job, Output};
use crate::llama::ggml::api::{Api, Tensor};
use crate::llama::ggml::tensor::{Buffer, Storage};
use crate::step::{Step, is_internal};

pub struct Vectors {
    pub layout: VectorLayout,
    /// Where each gate product's result goes if the build does not fuse it, by the product's index.
    pub gates: HashMap<usize, Words>,
    /// Whether steps read each other's results. Values left by an untimed pass would then hide a step
    /// that reads too early, or spoil an operand, so [`Self::reset`] must come before the timed pass.
    pub starts_afresh: bool,
    /// The products whose y is not reported.
    internal: Vec<usize>,
    /// The contents that `buffer` must have before a run.
    image: RefCell<Vec<u32>>,
    buffer: Buffer,
    /// A copy of `buffer` that is marked as weights, for vectors that would be a model's tensors.
    marked: Option<Buffer>,
    /// The memory of intermediate nodes, by the index of the step and of the node within it.
    temporaries: RefCell<HashMap<(usize, usize), Buffer>>,
    api: &'static Api,
    storage: Storage,
}

impl Vectors {
    pub fn new(api: &'static Api, storage: Storage, job: &Job, steps: &[Step]) -> Result<Self> {
        let mut layout = VectorLayout::of_steps(job, steps)?;
        let mut gates = HashMap::new();
        for (index, product) in job.products.iter().enumerate() {
            if layout.ys[index].is_empty() {
                gates.insert(index, layout.reserve(index, product.shape.y_len()));
            }
        }
        let image = layout.image(&vec![0.0; job.x_len()]);
        let (bytes, required) = (size_of_val(&image[..]), !job.required.is_empty());
        let buffer = Buffer::new(api, storage, bytes)?;
        let has_weights = required || !job.mixers.is_empty();
        let marked = (has_weights.then(|| Buffer::for_weights(api, storage, bytes))).transpose()?;
        for buffer in marked.iter().chain([&buffer]) {
            buffer.write(&image)?;
        }
        Ok(Self {
            layout,
            gates,
            starts_afresh: job.chained || required,
            internal: (0..job.products.len())
                .filter(|&p| is_internal(steps, p))
                .collect(),
            image: RefCell::new(image),
            buffer,
            marked,
            temporaries: RefCell::default(),
            api,
            storage,
        })
    }

    /// Gives a new tensor the memory of `words`.
    pub fn place(&self, tensor: Tensor, words: &Words) -> Tensor {
        self.buffer.place(tensor, 4 * words.start)
    }

    /// Gives a new tensor the memory of `words` in the buffer that is marked as weights, if there is one.
    pub fn place_weights(&self, tensor: Tensor, words: &Words) -> Tensor {
        (self.marked.as_ref().unwrap_or(&self.buffer)).place(tensor, 4 * words.start)
    }

    /// Gives `node` memory of its own. The same `key` gets the same memory in every graph.
    pub fn place_temporary(&self, node: Tensor, key: (usize, usize)) -> Result<Tensor> {
        let mut temporaries = self.temporaries.borrow_mut();
        let buffer = match temporaries.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let bytes = self.storage.bytes_of(self.api, node);
                new.insert(Buffer::new(self.api, self.storage, bytes)?)
            }
        };
        Ok(buffer.place(node, 0))
    }

    /// Sets x. With `starts_afresh` the new x is written only by the reset before the timed pass.
    /// Untimed passes keep the old x, and so leave nothing useful in a kernel's scratch memory either.
    pub fn load(&self, x: &[f32]) -> Result<()> {
        self.image.replace(self.layout.image(x));
        match self.starts_afresh {
            true => Ok(()),
            false => self.reset(),
        }
    }

    /// Undoes all that runs have written.
    pub fn reset(&self) -> Result<()> {
        self.buffer.write(&self.image.borrow())
    }

    /// Returns the results, and whether any gate's own result was stored, which shows it was not fused.
    pub fn output(&self) -> Result<(Output, bool)> {
        let words = self.buffer.read()?;
        let mut output = self.layout.output(&words);
        for &product in &self.internal {
            output.y[product].clear();
        }
        let unfused = self
            .gates
            .values()
            .any(|gate| is_written(&words[gate.clone()]));
        Ok((output, unfused))
    }
}
