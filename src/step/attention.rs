//! One token's attention: what lies between the q, k and v products and the output projection.

use std::ops::Range;

use half::f16;
use serde::{Deserialize, Serialize};

use super::seeded::Stream;
use crate::support::normal;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attention {
    pub head_size: usize,
    /// Whether each head of q and of k has an RMS norm.
    pub head_norms: bool,
    /// Of q and k.
    pub rope: Option<Rope>,
    /// The columns of the mask, the one of the new token, and those that it ignores.
    pub positions: usize,
    pub slot: usize,
    pub masked: Vec<Range<usize>>,
    /// Without a list, position i is row i of each f16 cache.
    pub list: Option<CellList>,
    /// Whether each head has a score that joins the softmax with no value.
    pub sinks: bool,
}

/// ggml's `kv_rows`: the cache is shared with other sequences, and a list says which of its rows,
/// or cells, each position is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CellList {
    /// In the cache.
    pub cells: usize,
    /// The positions from here on are padding, which has no cell. They must be masked.
    pub used: usize,
    /// llama.cpp lists cells in rising order, but ggml allows any.
    pub shuffled: bool,
}

/// Rotary position embedding, as ggml defines it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rope {
    /// The leading values of a head that it turns.
    pub dims: usize,
    /// Value i is paired with i + dims / 2, and not with its neighbour.
    pub neox: bool,
    pub position: i32,
    pub base: f32,
    /// Whether each pair's angle has a divisor, as in Llama 3.1.
    pub factors: bool,
    pub yarn: Option<Yarn>,
}

/// Angles are divided by `stretch`, but for those of pairs that turn often in the trained context.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Yarn {
    pub stretch: f32,
    pub trained_context: i32,
    /// Whether the ramp between the two kinds of pair begins and ends at whole pairs.
    pub truncate: bool,
}

impl Yarn {
    /// The turns in the trained context from which an angle is kept, and up to which it is divided.
    pub const TURNS: [f32; 2] = [32.0, 1.0];
}

impl Rope {
    pub fn divisors(&self) -> Option<Vec<f32>> {
        let divisor = |pair: usize| 1.0 + 14.0 * pair as f32 / self.dims as f32;
        (self.factors).then(|| (0..self.dims / 2).map(divisor).collect())
    }
}

impl Attention {
    /// Of the heads' norms.
    pub const EPSILON: f32 = 0.125;

    /// The factor of every score.
    pub fn scale(&self) -> f32 {
        (self.head_size as f32).sqrt().recip()
    }

    /// The weights of q's norm for 0, and of k's for 1.
    pub fn norm_weights(&self, which: usize) -> Option<Vec<f32>> {
        let draw = || Stream::HeadNorm.draw(which, self.head_size, |rng| 0.5 + rng.f32());
        self.head_norms.then(draw)
    }

    /// The rows of each cache.
    pub fn cells(&self) -> usize {
        self.list.map_or(self.positions, |list| list.cells)
    }

    /// For each position, its row of the caches, or -1 for padding.
    pub fn cell_of_each(&self) -> Vec<i32> {
        let mut cells = Vec::from_iter(0..self.cells() as i32);
        if let Some(list) = self.list {
            fastrand::Rng::with_seed(0).shuffle(&mut cells);
            cells.truncate(list.used);
            if !list.shuffled {
                cells.sort_unstable();
            }
            cells.resize(self.positions, -1);
        }
        cells
    }

    /// The keys for 0, and the values for 1, in rows of `width`. The new token's is to be replaced.
    pub fn cache(&self, which: usize, width: usize) -> Vec<f16> {
        let values = Stream::Cache.draw(which, self.cells() * width, normal);
        values.into_iter().map(f16::from_f32).collect()
    }

    /// What is added to each position's score. The new token's is raised, or among thousands of
    /// positions a fault in it would not show.
    pub fn mask(&self) -> Vec<f16> {
        let mut mask = vec![f16::ZERO; self.positions];
        for stretch in &self.masked {
            mask[stretch.clone()].fill(f16::NEG_INFINITY);
        }
        mask[self.slot] = f16::from_f32(self.log_seen() / 2.0);
        mask
    }

    /// Each takes about as much of its head's softmax as all positions together.
    pub fn sink_scores(&self, heads: usize) -> Option<Vec<f32>> {
        let draws = Stream::Sinks.draw(0, heads, normal).into_iter();
        (self.sinks).then(|| draws.map(|draw| self.log_seen() + draw).collect())
    }

    fn log_seen(&self) -> f32 {
        let masked: usize = self.masked.iter().map(Range::len).sum();
        ((self.positions - masked) as f32).ln()
    }
}
