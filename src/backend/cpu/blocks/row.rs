//! Blocks in ggml's own layout, which is all that a format needs if it is never repacked.

use super::{Block, InRow, STRETCH};
use crate::backend::cpu::simd::Narrow;

/// A format as the rungs on rows see it. What is not explained here is as in [`Block`].
pub trait RowBlock: Copy + 'static {
    /// Weights in a block: one, two, four or eight stretches.
    const LEN: usize = 256;
    const BYTES: usize;
    /// Weights that share a sub-scale: the whole block if it has none.
    const SPAN: usize = Self::LEN;
    const LARGEST: Option<i32>;
    const OFFSET: i32;
    const HAS_MIN: bool = false;
    const SCALE_AT: usize = 0;
    /// What a code of one is worth under a scale of one.
    const UNIT: f32 = 1.0;

    const STRETCHES: usize = Self::LEN / STRETCH;
    const HAS_SUB_SCALES: bool = Self::SPAN < Self::LEN;

    /// The codes of each stretch, a byte each.
    fn unpack<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 8];

    /// The scale and the min.
    #[inline(always)]
    fn scales<S: Narrow>(s: S, block: &[u8]) -> [S::Floats; 2] {
        scale_at(s, block, Self::SCALE_AT, Self::UNIT)
    }

    /// The sub-scales and sub-mins: for each 16 weights, a 16-bit value.
    #[inline(always)]
    fn subs<S: Narrow>(s: S, _block: &[u8]) -> [S::Ints; 2] {
        [s.splat(0); 2]
    }

    /// Sub-scales that are not integers, in a block of two stretches with signed codes.
    #[inline(always)]
    fn float_subs(_block: &[u8]) -> Option<[[f32; 2]; 2]> {
        None
    }
}

impl<B: Block> RowBlock for B {
    const LEN: usize = B::LEN;
    const BYTES: usize = B::BYTES;
    const SPAN: usize = B::SPAN;
    const LARGEST: Option<i32> = B::LARGEST;
    const OFFSET: i32 = B::OFFSET;
    const HAS_MIN: bool = B::MIN_AT.is_some();

    #[inline(always)]
    fn unpack<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 8] {
        stretches!(s, stretch => B::codes(s, InRow(s, block), stretch))
    }

    #[inline(always)]
    fn scales<S: Narrow>(s: S, block: &[u8]) -> [S::Floats; 2] {
        [B::scale(s, InRow(s, block)), B::min(s, InRow(s, block))]
    }

    #[inline(always)]
    fn subs<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 2] {
        B::row_subs(s, block)
    }
}

/// The f16 at `offset` times `unit`, and no min.
#[inline(always)]
pub fn scale_at<S: Narrow>(s: S, block: &[u8], offset: usize, unit: f32) -> [S::Floats; 2] {
    let scale = s.splat_f16(bytemuck::pod_read_unaligned(&block[offset..][..2]));
    [s.times(scale, s.splat_float(unit)), s.splat_float(0.0)]
}
