//! A model's tensors, and which of them decoding a token multiplies.

mod address;
mod catalogue;
mod derived;
mod fetch;
mod gguf;
mod layout;
mod mix;
mod open;
mod role;
mod synth;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use crate::bytes::Bytes;
use crate::matrix::{Link, Product, Shape};
use crate::quant::Format;
use crate::random::substream;
use crate::record::Weights;

pub use address::SCHEME;
pub use catalogue::Catalogue;
pub use fetch::Source;
pub use layout::Layout;
pub use mix::Mix;
pub use role::HEAD;
pub use synth::synth;

/// The metadata key and value of a file whose weights are generated.
const GENERATED_MARK: (&str, &str) = ("qgemv.weights", "generated");

#[derive(Clone)]
pub struct Model {
    pub name: String,
    pub weights: Weights,
    /// The files that are mapped: one, a split model's shards, or none.
    pub files: Vec<PathBuf>,
    /// In file order.
    pub tensors: Vec<Tensor>,
}

impl Model {
    /// The tensors that a token multiplies, in the order that it does.
    pub fn gemvs(&self) -> Vec<&Tensor> {
        let mut gemvs: Vec<_> = self.tensors.iter().filter(|tensor| tensor.gemv).collect();
        gemvs.sort_by_cached_key(|tensor| role::decode_order(tensor.layer, &tensor.role));
        gemvs
    }

    /// Weight bytes that one token reads, as far as the types are known.
    pub fn token_bytes(&self) -> u64 {
        let gemvs = self.gemvs();
        gemvs.iter().filter_map(|tensor| tensor.read_bytes()).sum()
    }
}

#[derive(Clone)]
pub struct Tensor {
    /// As the file has it, which may be any text.
    pub name: String,
    pub layer: Option<u32>,
    /// `ffn_up` for `blk.3.ffn_up.weight`; `output` for the head, tied or not.
    pub role: String,
    /// `q4_0`, whether or not the type can be measured.
    pub type_name: String,
    pub rows: usize,
    pub cols: usize,
    /// Matrices in the tensor: 1 when dense.
    pub experts: usize,
    /// How many of them a token reads; 0 if the file does not say.
    pub experts_used: usize,
    /// The size of the whole tensor; `None` for an unknown type.
    pub bytes: Option<u64>,
    /// Whether decoding a token multiplies it by a vector.
    pub gemv: bool,
    /// The shape of `data`, or why it cannot be measured.
    shape: Result<Shape, String>,
    /// `None` for weights that are generated when they are used.
    data: Option<Bytes>,
    requantized: Option<&'static Format>,
}

impl Tensor {
    /// Weight bytes that one token reads; `None` for an unknown type or number of experts.
    pub fn read_bytes(&self) -> Option<u64> {
        let matrix_bytes = self.bytes? / self.experts as u64;
        (self.experts_used > 0).then_some(matrix_bytes * self.experts_used as u64)
    }

    /// The tensor's product with a token, or why it cannot be measured.
    pub fn shape(&self) -> Result<Shape, String> {
        let shape = self.shape.clone()?;
        let format = self.requantized.unwrap_or(shape.format);
        derived::retyped(shape, format).map_err(|error| error.to_string())
    }

    /// The product itself. Generated and requantized weights are made anew by each call.
    pub fn product(&self, seed: u64) -> Result<Product, String> {
        let shape = self.shape.clone()?;
        // A layer's tensors share a seed, and so their choice of experts.
        let seed = substream(seed, self.layer.unwrap_or_default().into());
        let product = match &self.data {
            Some(data) => Product::new(shape, data.clone(), seed),
            None => Product::generated(shape, seed),
        };
        let format = self.requantized.unwrap_or(shape.format);
        product.converted(format).map_err(|error| error.to_string())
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
