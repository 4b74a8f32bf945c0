//! A model's tensors, and which of them decoding a token multiplies.

mod address;
mod architecture;
mod catalogue;
mod derived;
mod fetch;
mod file;
mod gguf;
mod layout;
mod mix;
mod mixers;
mod open;
mod plan;
mod role;
mod synth;
#[cfg(test)]
mod tests;
mod values;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use itertools::Itertools;

use crate::files::Bytes;
use crate::quant::Format;
use crate::record::Weights;
use crate::step::{Link, Product, Shape};
use crate::support::substream;

pub use address::Address;
pub use catalogue::Catalogue;
pub use fetch::{WeightSource, headers};
pub use mix::Mix;
pub use mixers::{Form, MixerLayer};
pub use plan::Plan;
pub use role::HEAD;
pub use synth::synth;

/// The metadata key and value of a file whose weights are generated.
const GENERATED_MARK: (&str, &str) = ("qgemv.weights", "generated");

#[derive(Clone)]
pub struct Model {
    pub name: String,
    pub weights: Weights,
    /// The files that hold the model: a single file, a split model's shards, or none if it is generated.
    pub files: Vec<PathBuf>,
    /// In file order.
    pub tensors: Vec<Tensor>,
    /// Each layer's attention and recurrent update, in the order of the layers.
    pub mixers: Vec<MixerLayer>,
    /// The norm and the sum that end a layer, in each layer that has a norm after its last block.
    pub vector_runs: Vec<MixerLayer>,
    /// For a file that names no tokenizer, what llama.cpp needs in its place: the architecture, and
    /// the size of the vocabulary.
    pub bare_vocabulary: Option<(String, usize)>,
    /// A warning, if the list of tensors that a token multiplies is only a guess.
    pub guess: Option<String>,
}

impl Model {
    /// The tensors that a token multiplies, each listed once, in the order of their first use.
    pub fn gemvs(&self) -> Vec<&Tensor> {
        let mut gemvs: Vec<_> = self.tensors.iter().filter(|t| t.uses() > 0).collect();
        gemvs.sort_by_cached_key(|t| role::decode_order(t.passes[0], t.layer, &t.role));
        gemvs
    }

    /// Makes sure that the model's files can be mapped, and have not changed since it was opened.
    pub fn check_files(&self) -> anyhow::Result<()> {
        let extents = self.tensors.iter().flat_map(|tensor| &tensor.data);
        for (file, _) in extents.unique_by(|(file, _)| Arc::as_ptr(file)) {
            file.check().map_err(anyhow::Error::msg)?;
        }
        Ok(())
    }

    /// How many tensors a token multiplies whose size is not in [`Self::token_bytes`].
    pub fn unsized_tensors(&self) -> usize {
        let gemvs = self.gemvs().into_iter();
        gemvs.filter(|tensor| tensor.read_bytes().is_none()).count()
    }

    /// Weight bytes that one token reads, without experts of which it reads an unknown number.
    pub fn token_bytes(&self) -> u64 {
        self.tensors.iter().filter_map(Tensor::token_bytes).sum()
    }
}

/// `tensors` in the order that a token multiplies them, with a tensor repeated for each of its uses.
pub fn in_token_order<'a>(tensors: &[&'a Tensor]) -> Vec<&'a Tensor> {
    let uses = |&tensor: &&'a Tensor| tensor.passes.iter().map(move |&pass| (pass, tensor));
    let mut uses: Vec<_> = tensors.iter().flat_map(uses).collect();
    uses.sort_by_cached_key(|(pass, t)| role::decode_order(*pass, t.layer, &t.role));
    uses.into_iter().map(|(_, tensor)| tensor).collect()
}

/// The type name for a token that multiplies `tensors`: their common type, or else `mixed`.
pub fn type_name(tensors: &[&Tensor]) -> String {
    let name = tensors.iter().map(|t| &*t.type_name).all_equal_value();
    name.unwrap_or("mixed").into()
}

/// Where a tensor's bytes are.
type Extent = (Arc<file::ModelFile>, Range<usize>);

#[derive(Clone)]
pub struct Tensor {
    /// The name in the file, which may be any text.
    pub name: String,
    pub layer: Option<u32>,
    /// `ffn_up` for `blk.3.ffn_up.weight`; `output` for the head, tied or not.
    pub role: String,
    /// A name such as `q4_0`, whether or not the type can be measured.
    pub type_name: String,
    pub rows: usize,
    pub cols: usize,
    /// Matrices in the tensor: 1 when dense.
    pub experts: usize,
    /// How many of the matrices a token reads; 0 if the file does not say.
    pub experts_used: usize,
    /// The size of the whole tensor; `None` for an unknown type.
    pub bytes: Option<u64>,
    /// The passes through the layers in which a token multiplies the tensor: `[0]` in most models,
    /// and empty if the tensor is not a GEMV weight.
    passes: Vec<usize>,
    /// The shape of `data`, or why it cannot be measured.
    shape: Result<Shape, String>,
    /// `None` for weights that are generated when they are used.
    data: Option<Extent>,
    /// The format to requantize to, and a cache of the result, which is used if a build's quantizer
    /// made it.
    requantized: Option<(&'static Format, Arc<OnceLock<Bytes>>)>,
}

impl Tensor {
    /// How many times a token multiplies it.
    pub fn uses(&self) -> usize {
        self.passes.len()
    }

    /// Weight bytes that one product reads; `None` for an unknown number of experts. A tensor of an
    /// unknown type is taken to fill the space that it has in its file.
    pub fn read_bytes(&self) -> Option<u64> {
        let in_file = self.data.as_ref().map(|(_, range)| range.len() as u64);
        let matrix_bytes = self.bytes.or(in_file)? / self.experts as u64;
        (self.experts_used > 0).then_some(matrix_bytes * self.experts_used as u64)
    }

    /// [`Self::read_bytes`] over all of a token's uses.
    pub fn token_bytes(&self) -> Option<u64> {
        Some(self.read_bytes()? * self.uses() as u64)
    }

    /// The shape of the tensor's product with a token, or why it cannot be measured.
    pub fn shape(&self) -> Result<Shape, String> {
        let shape = self.shape.clone()?;
        let format = self.requantized.as_ref().map_or(shape.format, |own| own.0);
        derived::retyped(shape, format).map_err(|error| error.to_string())
    }

    /// Whether [`Self::product`] generates or requantizes the weights, instead of mapping them.
    pub fn is_made(&self) -> bool {
        self.data.is_none() || self.shape != self.shape()
    }

    /// The tensor's product, with its weights. Generated weights, and weights that qgemv itself
    /// requantizes, are made anew by each call.
    pub fn product(&self, seed: u64) -> Result<Product, String> {
        let shape = self.shape.clone()?;
        // A layer's tensors share a seed, and so their choice of experts.
        let seed = substream(seed, self.layer.unwrap_or_default().into());
        let mut product = match &self.data {
            Some((file, range)) => Product::new(shape, file.bytes(range.clone())?, seed),
            None => Product::generated(shape, seed),
        };
        product.place = role::place(&self.role);
        let Some((format, kept)) = &self.requantized else {
            return Ok(product);
        };
        if let Some(weights) = kept.get() {
            (product.shape, product.weights) = (self.shape()?, weights.clone());
            return Ok(product);
        }
        product = (product.converted(format)).map_err(|error| format!("{error:#}"))?;
        if format.build().is_some() {
            _ = kept.set(product.weights.clone());
        }
        Ok(product)
    }

    /// Whether this product shares its input with `previous`, which a token runs just before it.
    pub fn link(&self, previous: &Tensor) -> Link {
        if previous.layer == self.layer {
            role::link(&previous.role, &self.role)
        } else {
            Link::Follows
        }
    }
}
