//! A weight matrix in ggml's layout, and its product with the activations of a batch of tokens.

use serde::{Deserialize, Serialize};

use crate::files::Bytes;
use crate::quant::Format;
use crate::support::{distinct, grouped};

/// How a tensor of several matrices is used by one token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExpertUse {
    /// Matrices stored, one after another.
    pub stored: usize,
    /// Matrices that a token multiplies, in one launch.
    pub used: usize,
    /// Whether each matrix has an x of its own, as in `ffn_down_exps`, or all read the same x.
    pub own_x: bool,
    /// Whether the matrices are picked by number, as in ggml's `MUL_MAT_ID`. If not, all are used,
    /// each with its own x, as in a batched `MUL_MAT`.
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
    pub experts: Option<ExpertUse>,
    /// Tokens that are multiplied at once.
    pub batch: usize,
}

impl Shape {
    pub fn dense(format: &'static Format, rows: usize, cols: usize) -> Self {
        Self {
            format,
            rows,
            cols,
            experts: None,
            batch: 1,
        }
    }

    pub fn in_batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.cols)
    }

    /// Bytes of one matrix.
    pub fn matrix_bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// Matrices that one token multiplies.
    pub fn used(&self) -> usize {
        self.experts.map_or(1, |experts| experts.used)
    }

    /// The number of *slots*: the GEMVs in a product, each with its own part of y. As in ggml,
    /// slots go token by token, or head by head where all matrices are used without routing.
    pub fn slots(&self) -> usize {
        self.batch * self.used()
    }

    /// Matrices that one product reads.
    pub fn matrices_read(&self) -> usize {
        matrices_read(self.stored(), self.used(), self.batch)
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
        self.matrices_read() * self.matrix_bytes()
    }

    /// Where in x the input of a slot starts.
    pub fn x_start(&self, slot: usize) -> usize {
        match self.experts {
            Some(ExpertUse { own_x: false, .. }) => slot / self.used() * self.cols,
            _ => slot * self.cols,
        }
    }

    pub fn x_len(&self) -> usize {
        self.x_start(self.slots() - 1) + self.cols
    }

    pub fn y_len(&self) -> usize {
        self.slots() * self.rows
    }
}

/// How many of the `stored` experts `tokens` tokens hit on average, if each chooses `used` at random.
pub(super) fn matrices_read(stored: usize, used: usize, tokens: usize) -> usize {
    let missed = (1.0 - used as f64 / stored as f64).powi(tokens as i32);
    (stored as f64 * (1.0 - missed)).round() as usize
}

/// How a product's input relates to the previous product in a token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Link {
    /// Its input is computed after the previous product.
    #[default]
    Follows,
    /// Both read the same input, as k and v after q.
    SharesX,
    /// Both read the same input, and the model then computes `silu(previous) * this`, as for up
    /// after gate.
    Gated,
}

/// The operation next to a product in decode, which a kernel could fuse into the product's launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    #[default]
    Elsewhere,
    /// Its input has just been through an RMS norm.
    AfterNorm,
    /// Its result is added to the residual, after the weighted sum if it has experts.
    BeforeResidual,
}

/// One GEMV: y = W x, or the same for each token and each of its chosen experts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Product {
    pub shape: Shape,
    /// The whole tensor: `shape.stored_bytes()` long.
    #[serde(skip)]
    pub weights: Bytes,
    /// The index of the matrix that each slot multiplies. All are 0 for a dense matrix.
    pub chosen: Vec<u32>,
    pub link: Link,
    pub place: Place,
}

impl Product {
    /// The product of `weights`, with its experts, if it has any, chosen by `seed`.
    pub fn new(shape: Shape, weights: Bytes, seed: u64) -> Self {
        assert_eq!(weights.len(), shape.stored_bytes());
        Self {
            shape,
            weights,
            chosen: choose(shape, seed),
            link: Link::Follows,
            place: Place::Elsewhere,
        }
    }

    /// A product on generated weights.
    pub fn generated(shape: Shape, seed: u64) -> Self {
        Self::spread(shape, shape.format.spread(), seed)
    }

    /// A product on generated weights whose standard deviation is `spread`.
    pub fn spread(shape: Shape, spread: f32, seed: u64) -> Self {
        let mut weights = vec![0; shape.stored_bytes()];
        shape.format.fill(&mut weights, spread, seed);
        Self::new(shape, weights.into(), seed)
    }

    /// The same weights for a batch of tokens, whose experts are chosen by `seed`.
    pub fn in_batch(self, batch: usize, seed: u64) -> Self {
        let shape = self.shape.in_batch(batch);
        match shape == self.shape {
            true => self,
            false => Self {
                shape,
                chosen: choose(shape, seed),
                ..self
            },
        }
    }

    /// Each matrix that is read, with the slots that multiply it.
    pub fn matrices(&self) -> Vec<(u32, Vec<usize>)> {
        let used = (0..self.chosen.len()).filter(|&slot| self.chosen[slot] != NO_EXPERT);
        grouped(used, |&slot| self.chosen[slot])
    }

    pub fn repeats_an_expert(&self) -> bool {
        let mut tokens = self.chosen.chunks(self.shape.used());
        self.shape.is_routed() && tokens.any(|own| distinct(own).len() < own.len())
    }

    /// The blocks of one row of one matrix.
    pub fn row_of(&self, matrix: u32, row: usize) -> &[u8] {
        let row_bytes = self.shape.row_bytes();
        let start = matrix as usize * self.shape.matrix_bytes() + row * row_bytes;
        &self.weights[start..start + row_bytes]
    }

    /// The blocks behind element `index` of y.
    #[cfg(test)]
    pub fn row(&self, index: usize) -> &[u8] {
        let rows = self.shape.rows;
        self.row_of(self.chosen[index / rows], index % rows)
    }
}

/// In [`Product::chosen`], ggml's id of -1: the slot is unused, and its y is zero, with no bias.
pub const NO_EXPERT: u32 = u32::MAX;

/// Chooses each slot's matrix. The tokens draw experts again and again until together they hit exactly
/// [`Shape::matrices_read`] of them, so a shape reads the same number of bytes under every seed.
fn choose(shape: Shape, seed: u64) -> Vec<u32> {
    let (stored, used) = (shape.stored(), shape.used());
    if !shape.is_routed() {
        return Vec::from_iter((0..shape.slots()).map(|slot| (slot / shape.batch) as u32));
    }
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut of_token = || {
        let mut experts: Vec<u32> = (0..stored as u32).collect();
        if used < stored {
            rng.shuffle(&mut experts);
        }
        experts.into_iter().take(used)
    };
    loop {
        let chosen = Vec::from_iter((0..shape.batch).flat_map(|_| of_token()));
        if distinct(&chosen).len() == shape.matrices_read() {
            return chosen;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::Q8_0;

    #[test]
    fn a_batch_reads_each_expert_once_however_many_tokens_choose_it() {
        let experts = Some(ExpertUse {
            stored: 128,
            used: 8,
            own_x: false,
            routed: true,
        });
        let one = Shape {
            experts,
            ..Shape::dense(&Q8_0, 1, 32)
        };
        for (batch, read) in [(1, 8), (2, 16), (4, 29), (8, 52), (32, 112)] {
            let product = Product::generated(one, 1).in_batch(batch, 1);
            assert_eq!(product.matrices().len(), read);
            assert_eq!(product.shape.read_bytes(), read * 34);
            assert_eq!(product.shape.x_len(), batch * 32);
            assert!(product.chosen.chunks(8).all(|own| distinct(own).len() == 8));
        }
        assert_eq!(Shape::dense(&Q8_0, 1, 32).in_batch(8).read_bytes(), 34);
    }
}
