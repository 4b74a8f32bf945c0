//! One node of a ggml graph with the values of its sources, which may lie in memory in any order.
//!
//! A step says what is computed. A node also says exactly how llama.cpp asks for it, so only a build
//! of ggml can run one.

use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::Shape;

#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    /// The operation, as `ggml_op_desc` names it.
    pub op: String,
    /// The start of ggml's `op_params`.
    pub parameters: [i32; 5],
    /// In ggml's order. A source that is left out has no values.
    pub sources: [Source; 6],
    /// The first source's shape for one token, if that source is among a model's weights.
    pub weights: Option<Shape>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Source {
    pub type_id: u32,
    /// ggml's `ne` and `nb`.
    pub lengths: [usize; 4],
    pub strides: [usize; 4],
    pub row_bytes: usize,
    /// The lengths of the tensor that this source is a view of. `None` shares the previous source's
    /// tensor.
    pub whole: Option<[usize; 3]>,
    /// The bytes of the viewed tensor. They are sent separately from a serialized node.
    #[serde(skip)]
    pub bytes: Vec<u8>,
}

impl Node {
    /// Reads parameter `index` as a float.
    pub fn number(&self, index: usize) -> f32 {
        f32::from_bits(self.parameters[index] as u32)
    }
}

impl Source {
    /// The row at these indices in dimensions 1, 2 and 3.
    pub fn row(&self, indices: [usize; 3]) -> &[u8] {
        let offsets = indices.iter().zip(&self.strides[1..]);
        &self.bytes[offsets.map(|(index, stride)| index * stride).sum()..][..self.row_bytes]
    }

    /// All rows, packed with no gaps. With `exchanged`, dimension 2 runs faster than dimension 1.
    pub fn rows(&self, exchanged: bool) -> Vec<u8> {
        let [_, mut inner, mut middle, outer] = self.lengths;
        if exchanged {
            (inner, middle) = (middle, inner);
        }
        let row = |(k, j, i)| self.row(if exchanged { [j, i, k] } else { [i, j, k] });
        Vec::from_iter(iproduct!(0..outer, 0..middle, 0..inner).map(row)).concat()
    }
}
