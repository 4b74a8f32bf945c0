//! Blocks as the `repack` rung interleaves them.

use super::{Block, BlockView, InTile, RowBlock};
use crate::backend::cpu::layout::Fields;
use crate::backend::cpu::simd::Simd;

/// A format as the `repack` rung sees it. Undocumented items mean the same as in [`Block`]. A
/// format implements this trait directly if its tiles share no unpacking with its rows.
pub trait TileBlock: RowBlock {
    const FIELDS: &'static [Fields];

    fn recode(_block: &mut [u8]) {}

    /// Returns, in each row's lane, the four codes that `tile.quad` selects from this stretch.
    fn tile_codes<S: Simd>(tile: InTile<S>, stretch: usize) -> S::Ints;

    /// The scale and the min.
    #[inline(always)]
    fn tile_scales<S: Simd>(tile: InTile<S>) -> [S::Floats; 2] {
        let scale = tile.half(Self::SCALE_AT);
        let [unit, zero] = [tile.s.splat_float(Self::UNIT), tile.s.splat_float(0.0)];
        [tile.s.times(scale, unit), zero]
    }

    /// Each row's sub-scale and sub-min. With [`RowBlock::HAS_FLOAT_SUBS`], the sub-scale is a
    /// float's bits.
    #[inline(always)]
    fn tile_subs<S: Simd>(tile: InTile<S>, _span: usize) -> [S::Ints; 2] {
        [tile.s.splat(1); 2]
    }
}

impl<B: Block> TileBlock for B {
    const FIELDS: &'static [Fields] = <B as Block>::FIELDS;

    fn recode(block: &mut [u8]) {
        <B as Block>::recode(block);
    }

    #[inline(always)]
    fn tile_codes<S: Simd>(tile: InTile<S>, stretch: usize) -> S::Ints {
        B::codes(tile.s, tile, stretch)
    }

    #[inline(always)]
    fn tile_scales<S: Simd>(tile: InTile<S>) -> [S::Floats; 2] {
        [B::scale(tile.s, tile), B::min(tile.s, tile)]
    }

    #[inline(always)]
    fn tile_subs<S: Simd>(tile: InTile<S>, span: usize) -> [S::Ints; 2] {
        <B as Block>::tile_subs(tile.s, tile, span)
    }
}
