//! A weight matrix in ggml's layout, and its product with one token's activations.

use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;
use crate::quant::Format;

/// How a tensor of several matrices is used by one token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Experts {
    /// Matrices stored, one after another.
    pub stored: usize,
    /// Matrices that a token multiplies, in one launch.
    pub used: usize,
    /// Whether each has an x of its own, as `ffn_down_exps` does, or all read the same one.
    pub own_x: bool,
    /// Whether they are picked by number, as in ggml's `MUL_MAT_ID`. If not, all are used, each
    /// with its own x, as in a batched `MUL_MAT`.
    pub routed: bool,
}

/// All that decides whether a kernel can run a product, and how it is launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    #[serde(with = "crate::quant::by_name")]
    pub format: &'static Format,
    /// Rows of one matrix.
    pub rows: usize,
    /// K, a multiple of the format's block length.
    pub cols: usize,
    /// `None` for a dense matrix.
    pub experts: Option<Experts>,
}

impl Shape {
    pub fn dense(format: &'static Format, rows: usize, cols: usize) -> Self {
        Self {
            format,
            rows,
            cols,
            experts: None,
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.cols)
    }

    /// Bytes of one matrix.
    pub fn matrix_bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// Matrices that one product reads.
    pub fn used(&self) -> usize {
        self.experts.map_or(1, |experts| experts.used)
    }

    /// Matrices in the tensor.
    pub fn stored(&self) -> usize {
        self.experts.map_or(1, |experts| experts.stored)
    }

    pub fn is_routed(&self) -> bool {
        self.experts.is_some_and(|experts| experts.routed)
    }

    /// Bytes of the whole tensor.
    pub fn stored_bytes(&self) -> usize {
        self.stored() * self.matrix_bytes()
    }

    /// Weight bytes that one product reads.
    pub fn read_bytes(&self) -> usize {
        self.used() * self.matrix_bytes()
    }

    /// Distance in floats between the inputs of neighbouring experts; 0 when they share one.
    pub fn x_stride(&self) -> usize {
        match self.experts {
            Some(Experts { own_x: true, .. }) => self.cols,
            _ => 0,
        }
    }

    pub fn x_len(&self) -> usize {
        self.cols + (self.used() - 1) * self.x_stride()
    }

    pub fn y_len(&self) -> usize {
        self.used() * self.rows
    }
}

/// How a product stands to the one before it in a token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Link {
    /// Its input is computed after the previous product.
    #[default]
    Follows,
    /// Both read the same input, as k and v after q.
    SharesX,
    /// Both read the same input, and the model goes on with `silu(previous) * this`: up after gate.
    Gated,
}

/// What decode has next to a product, that a kernel could take into its launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    #[default]
    Elsewhere,
    /// Its input has just been through an RMS norm.
    AfterNorm,
    /// Its result is added to the residual, after the weighted sum if it has experts.
    BeforeResidual,
}

/// One GEMV: y = W x, or the same for each chosen expert.
#[derive(Clone)]
pub struct Product {
    pub shape: Shape,
    /// The whole tensor: `shape.stored_bytes()` long.
    pub weights: Bytes,
    /// The matrices to multiply, in the order of y: `[0]` for a dense one.
    pub chosen: Vec<u32>,
    pub link: Link,
    pub place: Place,
}

impl Product {
    /// The product of `weights`, with its experts, if it has any, chosen by `seed`.
    pub fn new(shape: Shape, weights: Bytes, seed: u64) -> Self {
        assert_eq!(weights.len(), shape.stored_bytes());
        let stored = shape.stored();
        let mut chosen: Vec<u32> = (0..stored as u32).collect();
        if shape.used() < stored {
            fastrand::Rng::with_seed(seed).shuffle(&mut chosen);
            chosen.truncate(shape.used());
        }
        Self {
            shape,
            weights,
            chosen,
            link: Link::Follows,
            place: Place::Elsewhere,
        }
    }

    /// A product on generated weights.
    pub fn generated(shape: Shape, seed: u64) -> Self {
        let weights = shape.format.generate(shape.stored_bytes(), seed);
        Self::new(shape, weights.into(), seed)
    }

    /// The blocks behind element `index` of y.
    pub fn row(&self, index: usize) -> &[u8] {
        let (slot, row) = (index / self.shape.rows, index % self.shape.rows);
        let row_bytes = self.shape.row_bytes();
        let start = self.chosen[slot] as usize * self.shape.matrix_bytes() + row * row_bytes;
        &self.weights[start..start + row_bytes]
    }
}
