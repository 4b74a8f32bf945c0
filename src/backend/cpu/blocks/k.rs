//! Blocks of 256 weights, with sub-scales. Each type's comment lists its fields in memory order.

use bytemuck::{bytes_of, pod_read_unaligned};

use super::{Block, BlockView, IQ4_VALUES, InTile, halves, words};
use crate::backend::cpu::layout::Fields;
use crate::backend::cpu::simd::{Narrow, Simd};

/// A 1 in each byte.
const BYTES: u32 = 0x0101_0101;

/// 4-bit sub-scales and sub-mins, 2-bit codes, scale, negated min.
pub struct Q2K;

impl Block for Q2K {
    const LEN: usize = 256;
    const SPAN: usize = 16;
    const FIELDS: &'static [Fields] = &[words(20), halves(2)];
    const LARGEST: Option<i32> = Some(3);
    const SCALE_AT: usize = 80;
    const MIN_AT: Option<usize> = Some(82);
    const MIN_IS_NEGATED: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, stretch: usize) -> S::Ints {
        s.byte_bits(block.bytes(16 + stretch / 4 * 32), stretch % 4 * 2, 2, 0)
    }

    #[inline(always)]
    fn row_subs<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 2] {
        let (both, nibble) = (s.widen(block), s.splat(0x000f_000f));
        [s.and(both, nibble), s.and(s.shr(both, 4), nibble)]
    }

    #[inline(always)]
    fn tile_subs<S: Simd>(_: S, tile: InTile<S>, span: usize) -> [S::Ints; 2] {
        [tile.bits(0, span, 0, 4), tile.bits(0, span, 4, 4)]
    }
}

/// Third bits, low two bits, 6-bit sub-scales offset by 32, scale.
pub struct Q3K;

impl Block for Q3K {
    const LEN: usize = 256;
    const SPAN: usize = 16;
    const FIELDS: &'static [Fields] = &[words(27), halves(1)];
    const LARGEST: Option<i32> = Some(7);
    const OFFSET: i32 = 4;
    const SCALE_AT: usize = 108;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, stretch: usize) -> S::Ints {
        let low = s.byte_bits(block.bytes(32 + stretch / 4 * 32), stretch % 4 * 2, 2, 0);
        s.or(low, s.byte_bits(block.bytes(0), stretch, 1, 2))
    }

    #[inline(always)]
    fn row_subs<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 2] {
        let packed: [u32; 3] = pod_read_unaligned(&block[96..108]);
        let scales: [u32; 4] = std::array::from_fn(|word| {
            let low = (packed[word % 2] >> (word / 2 * 4)) & (15 * BYTES);
            less_32(low | ((packed[2] >> (2 * word)) & (3 * BYTES)) << 4)
        });
        [s.widen(bytes_of(&scales)), s.splat(0)]
    }

    #[inline(always)]
    fn tile_subs<S: Simd>(s: S, tile: InTile<S>, span: usize) -> [S::Ints; 2] {
        let low = tile.bits(96, span % 8, span / 8 * 4, 4);
        let high = tile.bits(104, span % 4, span / 4 * 2, 2);
        [s.sub(s.or(low, s.shl(high, 4)), s.splat(32)), s.splat(0)]
    }
}

/// Scale, negated min, 6-bit sub-scales and sub-mins, nibbles.
///
/// The sub-scales and sub-mins fill three words. The first four sub-scales are the low six bits of
/// the first word's bytes, and the first four sub-mins those of the second word's. The last four of
/// each have their low nibbles in the third word, and their top two bits above those six-bit values.
pub struct Q4K;

impl Block for Q4K {
    const LEN: usize = 256;
    const FIELDS: &'static [Fields] = &[halves(2), words(35)];
    const LARGEST: Option<i32> = Some(15);
    const MIN_AT: Option<usize> = Some(2);
    const MIN_IS_NEGATED: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, stretch: usize) -> S::Ints {
        s.byte_bits(block.bytes(16 + stretch / 2 * 32), stretch % 2 * 4, 4, 0)
    }

    #[inline(always)]
    fn row_subs<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 2] {
        let [scales, mins, nibbles]: [u32; 3] = pod_read_unaligned(&block[4..16]);
        let eight = |word: u32, nibbles: u32| {
            let last = (nibbles & (15 * BYTES)) | ((word >> 2) & (48 * BYTES));
            u64::from(word & (63 * BYTES)) | u64::from(last) << 32
        };
        [
            s.widen_twice(eight(scales, nibbles)),
            s.widen_twice(eight(mins, nibbles >> 4)),
        ]
    }

    #[inline(always)]
    fn tile_subs<S: Simd>(s: S, tile: InTile<S>, span: usize) -> [S::Ints; 2] {
        let mut subs = [tile.word(4), tile.word(8)];
        for (which, word) in subs.iter_mut().enumerate() {
            if span >= 4 {
                *word = s.or(
                    s.byte_bits(tile.word(12), 4 * which, 4, 0),
                    s.byte_bits(*word, 6, 2, 4),
                );
            }
            *word = s.lane_bits(*word, span % 4 * 8, 6);
        }
        subs
    }
}

/// As q4_K, with fifth bits before the nibbles.
pub struct Q5K;

impl Block for Q5K {
    const LEN: usize = 256;
    const FIELDS: &'static [Fields] = &[halves(2), words(43)];
    const LARGEST: Option<i32> = Some(31);
    const MIN_AT: Option<usize> = Some(2);
    const MIN_IS_NEGATED: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, stretch: usize) -> S::Ints {
        let low = s.byte_bits(block.bytes(48 + stretch / 2 * 32), stretch % 2 * 4, 4, 0);
        s.or(low, s.byte_bits(block.bytes(16), stretch, 1, 4))
    }

    #[inline(always)]
    fn row_subs<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 2] {
        Q4K::row_subs(s, block)
    }

    #[inline(always)]
    fn tile_subs<S: Simd>(s: S, tile: InTile<S>, span: usize) -> [S::Ints; 2] {
        Q4K::tile_subs(s, tile, span)
    }
}

/// Scale, high and low bits of 6-bit sub-scales offset by 32, nibbles that index a table.
pub struct Iq4Xs;

impl Block for Iq4Xs {
    const LEN: usize = 256;
    const FIELDS: &'static [Fields] = &[halves(2), words(33)];
    const LARGEST: Option<i32> = None;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, stretch: usize) -> S::Ints {
        s.lookup(&IQ4_VALUES, block.nibbles(8 + 16 * stretch))
    }

    #[inline(always)]
    fn row_subs<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 2] {
        let high: u16 = pod_read_unaligned(&block[2..4]);
        let scales: [u8; 8] = std::array::from_fn(|span| {
            let low = (block[4 + span / 2] >> (span % 2 * 4)) & 15;
            (low | ((high >> (2 * span)) as u8 & 3) << 4).wrapping_sub(32)
        });
        [s.widen_twice(u64::from_le_bytes(scales)), s.splat(0)]
    }

    #[inline(always)]
    fn tile_subs<S: Simd>(s: S, tile: InTile<S>, span: usize) -> [S::Ints; 2] {
        let low = s.lane_bits(tile.word(4), 4 * span, 4);
        let high = s.lane_bits(tile.short(2), 2 * span, 2);
        [s.sub(s.or(low, s.shl(high, 4)), s.splat(32)), s.splat(0)]
    }
}

/// Subtracts 32 from each byte, with no borrow between bytes. Every byte must be under 64.
#[inline(always)]
fn less_32(bytes: u32) -> u32 {
    (bytes + (128 - 32) * BYTES) ^ (128 * BYTES)
}
