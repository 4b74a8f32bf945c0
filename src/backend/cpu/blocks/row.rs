//! Blocks in ggml's own layout, which is all that a format needs if it is not repacked.

use super::{Block, InRow, STRETCH};
use crate::backend::cpu::simd::Narrow;

/// A format as the rungs that read ggml's rows see it. Undocumented items mean the same as in [`Block`].
pub trait RowBlock {
    /// Weights in a block: one, two, four or eight stretches.
    const LEN: usize = 256;
    const BYTES: usize;
    /// Weights that share a sub-scale: the whole block if it has none.
    const SPAN: usize = Self::LEN;
    const LARGEST: Option<i32>;
    const OFFSET: i32;
    const HAS_MIN: bool = false;
    /// Whether a block is two stretches of signed codes, with sub-scales that are not integers.
    const HAS_FLOAT_SUBS: bool = false;
    const SCALE_AT: usize = 0;
    /// A constant factor that is applied to the block's scale.
    const UNIT: f32 = 1.0;

    const STRETCHES: usize = Self::LEN / STRETCH;
    const HAS_SUB_SCALES: bool = Self::SPAN < Self::LEN;

    /// The indices and signs that a format unpacks before it reads its codebook, or `()` if it has none.
    type Keys: Copy + Default;

    #[inline(always)]
    fn make_keys<S: Narrow>(_: S, _block: &[u8], _keys: &mut Self::Keys) {}

    /// Returns the keys of one block.
    #[inline(always)]
    fn keys<S: Narrow>(s: S, block: &[u8]) -> Self::Keys {
        let mut keys = Default::default();
        Self::make_keys(s, block, &mut keys);
        // Keep the keys in memory, since a load costs less than extracting a lane from a register.
        if size_of::<Self::Keys>() > 0 {
            std::hint::black_box(&mut keys);
        }
        keys
    }

    /// The codes of each stretch, a byte each.
    fn unpack<S: Narrow>(s: S, block: &[u8], keys: &Self::Keys) -> [S::Ints; 8];

    /// The scale and the min.
    #[inline(always)]
    fn scales<S: Narrow>(s: S, block: &[u8]) -> [S::Floats; 2] {
        scale_at(s, block, Self::SCALE_AT, Self::UNIT)
    }

    /// The sub-scales and sub-mins: for each 16 weights, a 16-bit value.
    #[inline(always)]
    fn subs<S: Narrow>(s: S, _block: &[u8], _: &Self::Keys) -> [S::Ints; 2] {
        [s.splat(0); 2]
    }

    /// With [`Self::HAS_FLOAT_SUBS`], the sub-scale of each half of each stretch.
    #[inline(always)]
    fn float_subs(_block: &[u8]) -> [[f32; 2]; 2] {
        [[1.0; 2]; 2]
    }
}

impl<B: Block> RowBlock for B {
    const LEN: usize = B::LEN;
    const BYTES: usize = B::BYTES;
    const SPAN: usize = B::SPAN;
    const LARGEST: Option<i32> = B::LARGEST;
    const OFFSET: i32 = B::OFFSET;
    const HAS_MIN: bool = B::MIN_AT.is_some();
    type Keys = ();

    #[inline(always)]
    fn unpack<S: Narrow>(s: S, block: &[u8], _: &()) -> [S::Ints; 8] {
        stretches!(s, stretch => B::codes(s, InRow(s, block), stretch))
    }

    #[inline(always)]
    fn scales<S: Narrow>(s: S, block: &[u8]) -> [S::Floats; 2] {
        [B::scale(s, InRow(s, block)), B::min(s, InRow(s, block))]
    }

    #[inline(always)]
    fn subs<S: Narrow>(s: S, block: &[u8], _: &()) -> [S::Ints; 2] {
        B::row_subs(s, block)
    }
}

/// Returns the scale and the min of a block with no min. The scale is the f16 at `offset` times `unit`.
#[inline(always)]
pub fn scale_at<S: Narrow>(s: S, block: &[u8], offset: usize, unit: f32) -> [S::Floats; 2] {
    let scale = s.splat_f16(bytemuck::pod_read_unaligned(&block[offset..][..2]));
    [s.times(scale, s.splat_float(unit)), s.splat_float(0.0)]
}
