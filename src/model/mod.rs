//! A model's tensors, and which of them decoding a token multiplies.

use std::path::PathBuf;

use crate::bytes::Bytes;
use crate::matrix::{Link, Product, Shape};
use crate::random::substream;
use crate::record::Weights;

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
        self.tensors.iter().filter(|tensor| tensor.gemv).collect()
    }

    /// Weight bytes that one token reads, as far as the types are known.
    pub fn token_bytes(&self) -> u64 {
        let gemvs = self.gemvs();
        gemvs.iter().filter_map(|tensor| tensor.read_bytes()).sum()
    }
}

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
    /// How many of them a token reads.
    pub experts_used: usize,
    /// Of the whole tensor; `None` for an unknown type.
    pub bytes: Option<u64>,
    /// Whether decoding a token multiplies it by a vector.
    pub gemv: bool,
    shape: Result<Shape, String>,
    data: Option<Bytes>,
}

impl Tensor {
    /// Weight bytes that one token reads; `None` for an unknown type.
    pub fn read_bytes(&self) -> Option<u64> {
        Some(self.bytes? / self.experts as u64 * self.experts_used as u64)
    }

    /// The tensor's product with a token, or why it cannot be measured.
    pub fn shape(&self) -> Result<Shape, String> {
        self.shape.clone()
    }

    /// The product itself. Generated and requantized weights are made anew by each call.
    pub fn product(&self, seed: u64) -> Result<Product, String> {
        let shape = self.shape()?;
        let seed = substream(seed, self.layer.unwrap_or_default().into());
        Ok(match &self.data {
            Some(data) => Product::new(shape, data.clone(), seed),
            None => Product::generated(shape, seed),
        })
    }

    /// How this tensor's product stands to that of `previous`, which a token runs just before it.
    pub fn link(&self, previous: &Tensor) -> Link {
        match (previous.role.as_str(), self.role.as_str()) {
            _ if previous.layer != self.layer => Link::Follows,
            ("attn_q", "attn_k") | ("attn_k", "attn_v") => Link::SharesX,
            ("ffn_gate", "ffn_up") => Link::Gated,
            _ => Link::Follows,
        }
    }
}

impl Model {
    /// One tensor of generated weights for each `(rows, cols)` and format, named `ROWSxCOLS`.
    pub fn generated(
        _shapes: &[(usize, usize)],
        _formats: &[&'static crate::quant::Format],
    ) -> anyhow::Result<Self> {
        anyhow::bail!("not built yet")
    }

    /// This model with each GEMV weight decoded and quantized to `format` when it is used.
    pub fn requantized(&self, _format: &'static crate::quant::Format) -> anyhow::Result<Self> {
        anyhow::bail!("not built yet")
    }
}
