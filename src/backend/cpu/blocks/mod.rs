//! Each format's unpacking, written once for every instruction set and for both layouts: ggml's rows,
//! and *tiles*, in which the `repack` rung interleaves one block of as many rows as a vector has lanes.
//!
//! A quantized weight is `scale * sub_scale * (code - OFFSET) + min * sub_min`. Blocks of 32 have no
//! sub-scales or sub-mins, and no format has both an offset and a min. A *stretch* is 32 consecutive
//! weights of a row, a *quad* is four, and a *span* is the weights that share a sub-scale.

/// Evaluates `$codes` for each stretch of a block of `Self`, and returns the results as an array.
macro_rules! stretches {
    ($s:ident, $stretch:ident => $codes:expr) => {{
        let mut codes = [$s.splat(0); 8];
        unrolled!($stretch in Self::STRETCHES => { codes[$stretch] = $codes; });
        codes
    }};
}

mod floats;
mod iq;
mod k;
mod low_bit;
mod q6_k;
mod row;
mod small;
mod tile;
mod view;

pub use floats::{Bf16, F8E4m3, F16, F32, Float};
pub use iq::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs};
pub use k::{Iq4Xs, Q2K, Q3K, Q4K, Q5K};
pub use low_bit::{Nvfp4, Q1_0, Q2_0, Tq1_0, Tq2_0};
pub use q6_k::{Q6K, Q6KRecoded};
pub use row::RowBlock;
pub use small::{Iq4Nl, Mxfp4, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8Unsigned};
pub use tile::TileBlock;
pub use view::{BlockView, InRow, InTile};

use super::layout::Fields;
use super::simd::{Narrow, Simd};
use crate::quant::IQ4_VALUES;

/// The weights in a stretch. At a byte each, their codes fill a [`Narrow`] vector.
pub const STRETCH: usize = 32;

/// A format whose rows and tiles are unpacked by the same code.
pub trait Block {
    /// Weights in a block: one stretch, or eight.
    const LEN: usize = STRETCH;
    /// Weights that share a sub-scale: a stretch or half of one, or the whole block if it has no
    /// sub-scales.
    const SPAN: usize = STRETCH;
    /// All of the block's bytes, as the fields that a tile interleaves.
    const FIELDS: &'static [Fields];
    /// The largest code, or `None` where codes are signed.
    const LARGEST: Option<i32>;
    const OFFSET: i32 = 0;
    /// Where the f16 scale is.
    const SCALE_AT: usize = 0;
    /// Where the f16 min is, if there is one.
    const MIN_AT: Option<usize> = None;
    const MIN_IS_NEGATED: bool = false;

    const BYTES: usize = {
        let (mut bytes, mut index) = (0, 0);
        while index < Self::FIELDS.len() {
            bytes += Self::FIELDS[index].width * Self::FIELDS[index].count;
            index += 1;
        }
        bytes
    };

    /// Converts a block from ggml's encoding to this format's, before it goes into a tile.
    fn recode(_block: &mut [u8]) {}

    /// The codes of one stretch, a byte each.
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, stretch: usize) -> S::Ints;

    #[inline(always)]
    fn scale<S: Simd>(_: S, block: impl BlockView<S>) -> S::Floats {
        block.half(Self::SCALE_AT)
    }

    #[inline(always)]
    fn min<S: Simd>(s: S, block: impl BlockView<S>) -> S::Floats {
        match Self::MIN_AT {
            Some(at) if Self::MIN_IS_NEGATED => s.times(block.half(at), s.splat_float(-1.0)),
            Some(at) => block.half(at),
            None => s.splat_float(0.0),
        }
    }

    /// A block's sub-scales and sub-mins: for each 16 weights, a 16-bit value.
    #[inline(always)]
    fn row_subs<S: Narrow>(s: S, _block: &[u8]) -> [S::Ints; 2] {
        [s.splat(0x0001_0001); 2]
    }

    /// The sub-scale and sub-min of one span, for each row of a tile.
    #[inline(always)]
    fn tile_subs<S: Simd>(s: S, _: InTile<S>, _span: usize) -> [S::Ints; 2] {
        [s.splat(1); 2]
    }
}

const fn halves(count: usize) -> Fields {
    Fields { width: 2, count }
}

const fn words(count: usize) -> Fields {
    Fields { width: 4, count }
}
