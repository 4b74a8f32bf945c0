//! q6_K, as ggml stores it and as tiles do.

use super::{Block, BlockView, InTile, halves, words};
use crate::backend::cpu::layout::Fields;
use crate::backend::cpu::simd::{Narrow, Simd};

/// Nibbles, high two bits, signed bytes of sub-scales, scale.
pub struct Q6K;

impl Block for Q6K {
    const LEN: usize = 256;
    const SPAN: usize = 16;
    const FIELDS: &'static [Fields] = &[words(52), halves(1)];
    const LARGEST: Option<i32> = Some(63);
    const OFFSET: i32 = 32;
    const SCALE_AT: usize = 208;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, stretch: usize) -> S::Ints {
        let (half, quarter) = (stretch / 4, stretch % 4);
        let nibbles = block.bytes(half * 64 + quarter % 2 * 32);
        let high = s.byte_bits(block.bytes(128 + half * 32), quarter * 2, 2, 4);
        s.or(s.byte_bits(nibbles, quarter / 2 * 4, 4, 0), high)
    }

    #[inline(always)]
    fn row_subs<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 2] {
        [s.widen(&block[192..]), s.splat(0)]
    }
}

/// q6_K's 210 bytes in the order of their use, which the prefetchers need: sub-scales, codes,
/// scale. Of every four stretches, three have each code whole in the low six bits of a byte. The
/// codes of the fourth are spread over the top two bits of those bytes.
pub struct Q6KRecoded;

impl Block for Q6KRecoded {
    const LEN: usize = Q6K::LEN;
    const SPAN: usize = Q6K::SPAN;
    const FIELDS: &'static [Fields] = Q6K::FIELDS;
    const LARGEST: Option<i32> = Q6K::LARGEST;
    const OFFSET: i32 = Q6K::OFFSET;
    const SCALE_AT: usize = Q6K::SCALE_AT;

    fn recode(block: &mut [u8]) {
        let old: [u8; Self::BYTES] = block.try_into().expect("one block");
        block[..16].copy_from_slice(&old[192..208]);
        for (half, planes) in block[16..208].chunks_exact_mut(96).enumerate() {
            for index in 0..32 {
                let code = |quarter: usize| {
                    let low = old[half * 64 + quarter % 2 * 32 + index] >> (quarter / 2 * 4);
                    (low & 15) | ((old[128 + half * 32 + index] >> (quarter * 2)) & 3) << 4
                };
                for plane in 0..3 {
                    planes[32 * plane + index] = code(plane) | (code(3) >> (2 * plane)) << 6;
                }
            }
        }
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, stretch: usize) -> S::Ints {
        let (planes, quarter) = (16 + stretch / 4 * 96, stretch % 4);
        if quarter < 3 {
            return s.byte_bits(block.bytes(planes + 32 * quarter), 0, 6, 0);
        }
        let low = s.byte_bits(block.bytes(planes), 6, 2, 0);
        let middle = s.byte_bits(block.bytes(planes + 32), 6, 2, 2);
        s.or(
            s.or(low, middle),
            s.byte_bits(block.bytes(planes + 64), 6, 2, 4),
        )
    }

    #[inline(always)]
    fn tile_subs<S: Simd>(s: S, tile: InTile<S>, span: usize) -> [S::Ints; 2] {
        let topmost = s.shl(tile.word(span / 4 * 4), 24 - span % 4 * 8);
        [s.sar(topmost, 24), s.splat(0)]
    }
}
