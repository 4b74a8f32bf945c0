//! The binary and ternary types, and nvfp4. Their reference decoders say how each is laid out.

use std::array::from_fn;

use bytemuck::pod_read_unaligned;

use super::{Block, BlockView, InTile, RowBlock, TileBlock, halves, words};
use crate::backend::cpu::layout::Fields;
use crate::backend::cpu::simd::{Narrow, Simd};
use crate::quant::{FP4_VALUES, NVFP4_SCALES};

pub struct Q1_0;

impl RowBlock for Q1_0 {
    const LEN: usize = 128;
    const BYTES: usize = 18;
    const LARGEST: Option<i32> = Some(16);
    const OFFSET: i32 = 8;
    const UNIT: f32 = 0.125;
    type Keys = ();

    #[inline(always)]
    fn unpack<S: Narrow>(s: S, block: &[u8], _: &()) -> [S::Ints; 8] {
        stretches!(s, stretch => s.spread_bits(pod_read_unaligned(&block[2 + 4 * stretch..][..4])))
    }
}

impl TileBlock for Q1_0 {
    const FIELDS: &'static [Fields] = &[halves(1), words(4)];

    fn recode(block: &mut [u8]) {
        deal_to_bytes::<1>(&mut block[2..]);
    }

    #[inline(always)]
    fn tile_codes<S: Simd>(tile: InTile<S>, stretch: usize) -> S::Ints {
        (tile.s).byte_bits(tile.word(2 + 4 * stretch), tile.quad, 1, 4)
    }
}

/// Reorders each word's `BITS`-bit codes round-robin over its four bytes, so that one shift and
/// mask extracts four consecutive codes.
fn deal_to_bytes<const BITS: usize>(codes: &mut [u8]) {
    for word in codes.as_chunks_mut().0 {
        let code = |index| u32::from_le_bytes(*word) >> (BITS * index) & ((1 << BITS) - 1);
        let dealt = (0..32 / BITS).map(|index| code(index) << (index % 4 * 8 + index / 4 * BITS));
        *word = dealt.sum::<u32>().to_le_bytes();
    }
}

pub struct Q2_0;

impl RowBlock for Q2_0 {
    const LEN: usize = 64;
    const BYTES: usize = 18;
    const LARGEST: Option<i32> = Some(3);
    const OFFSET: i32 = 1;
    type Keys = ();

    #[inline(always)]
    fn unpack<S: Narrow>(s: S, block: &[u8], _: &()) -> [S::Ints; 8] {
        stretches!(s, stretch => {
            let fours = s.load_u8(&block[2 + 8 * stretch..]);
            let twos = s.or(fours, s.shl(fours, 12));
            s.byte_bits(s.or(twos, s.shl(twos, 6)), 0, 2, 0)
        })
    }
}

impl TileBlock for Q2_0 {
    const FIELDS: &'static [Fields] = &[halves(1), words(4)];

    fn recode(block: &mut [u8]) {
        deal_to_bytes::<2>(&mut block[2..]);
    }

    #[inline(always)]
    fn tile_codes<S: Simd>(tile: InTile<S>, stretch: usize) -> S::Ints {
        let word = tile.word(2 + 8 * stretch + tile.quad / 4 * 4);
        tile.s.byte_bits(word, tile.quad % 4 * 2, 2, 0)
    }
}

pub struct Tq1_0;

impl RowBlock for Tq1_0 {
    const BYTES: usize = 54;
    const LARGEST: Option<i32> = Some(2);
    const OFFSET: i32 = 1;
    const SCALE_AT: usize = 52;
    type Keys = ();

    #[inline(always)]
    fn unpack<S: Narrow>(s: S, block: &[u8], _: &()) -> [S::Ints; 8] {
        let words: [u32; 5] = pod_read_unaligned(&block[32..52]);
        let middle = s.join_words(from_fn(|lane| words[lane % 4]));
        let last = s.join_words(from_fn(|lane| words[lane.min(4)]));
        stretches!(s, stretch => match stretch {
            0..5 => digits(s, s.load(block), s.splat(3i32.pow(stretch as u32))),
            5 => digits(s, middle, s.join_words([1, 1, 1, 1, 3, 3, 3, 3])),
            6 => digits(s, middle, s.join_words([9, 9, 9, 9, 27, 27, 27, 27])),
            _ => digits(s, last, s.join_words([81, 81, 81, 81, 1, 3, 9, 27])),
        })
    }
}

impl TileBlock for Tq1_0 {
    const FIELDS: &'static [Fields] = &[words(13), halves(1)];

    #[inline(always)]
    fn tile_codes<S: Simd>(tile: InTile<S>, stretch: usize) -> S::Ints {
        let (word, place) = match 8 * stretch + tile.quad {
            quad @ 0..40 => (quad % 8, quad / 8),
            quad @ 40..60 => (8 + quad % 4, quad / 4 - 10),
            quad => (12, quad - 60),
        };
        let power = tile.s.splat([1, 3, 9, 27, 81][place]);
        digits(tile.s, tile.word(4 * word), power)
    }
}

/// Extracts from each byte the ternary digit that multiplying by its lane's power of three moves to
/// the top. Even and odd bytes are handled separately, to leave room for the carries.
#[inline(always)]
fn digits<S: Simd>(s: S, bytes: S::Ints, powers: S::Ints) -> S::Ints {
    let even = s.splat(0x00ff_00ff);
    let mut halves = [bytes, s.shr(bytes, 8)];
    for half in &mut halves {
        let moved = s.and(s.mul(s.and(*half, even), powers), even);
        *half = s.and(s.mul(moved, s.splat(3)), s.splat(0x0300_0300));
    }
    s.or(s.shr(halves[0], 8), halves[1])
}

pub struct Tq2_0;

impl Block for Tq2_0 {
    const LEN: usize = 256;
    const SPAN: usize = 256;
    const FIELDS: &'static [Fields] = &[words(16), halves(1)];
    const LARGEST: Option<i32> = Some(3);
    const OFFSET: i32 = 1;
    const SCALE_AT: usize = 64;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, stretch: usize) -> S::Ints {
        s.byte_bits(block.bytes(stretch / 4 * 32), stretch % 4 * 2, 2, 0)
    }
}

pub struct Nvfp4;

impl RowBlock for Nvfp4 {
    const LEN: usize = 64;
    const BYTES: usize = 36;
    const LARGEST: Option<i32> = None;
    const OFFSET: i32 = 0;
    const HAS_FLOAT_SUBS: bool = true;
    type Keys = ();

    #[inline(always)]
    fn unpack<S: Narrow>(s: S, block: &[u8], _: &()) -> [S::Ints; 8] {
        stretches!(s, stretch => {
            let [a, b, c, d, e, f, g, h] = s.words(s.load_nibbles(&block[4 + 16 * stretch..]));
            s.lookup(&FP4_VALUES, s.join_words([a, b, e, f, c, d, g, h]))
        })
    }

    /// A scale of one half, because `FP4_VALUES` holds twice each value.
    #[inline(always)]
    fn scales<S: Narrow>(s: S, _: &[u8]) -> [S::Floats; 2] {
        [s.splat_float(0.5), s.splat_float(0.0)]
    }

    #[inline(always)]
    fn float_subs(block: &[u8]) -> [[f32; 2]; 2] {
        let sub = |span: usize| NVFP4_SCALES[usize::from(block[span])];
        [[sub(0), sub(1)], [sub(2), sub(3)]]
    }
}

impl TileBlock for Nvfp4 {
    const FIELDS: &'static [Fields] = &[Fields { width: 1, count: 4 }, words(8)];

    /// Rewrites each sub-scale as the f8_e4m3 that has the value which ggml reads from it.
    fn recode(block: &mut [u8]) {
        for sub in &mut block[..4] {
            *sub = if *sub == 0x7f { 0 } else { *sub & 0x7f };
        }
    }

    #[inline(always)]
    fn tile_codes<S: Simd>(tile: InTile<S>, stretch: usize) -> S::Ints {
        let (s, quad) = (tile.s, tile.quad);
        let word = tile.word(4 + 16 * stretch + quad / 4 * 8 + quad % 2 * 4);
        s.lookup(&FP4_VALUES, s.byte_bits(word, quad / 2 % 2 * 4, 4, 0))
    }

    #[inline(always)]
    fn tile_scales<S: Simd>(tile: InTile<S>) -> [S::Floats; 2] {
        [tile.s.splat_float(0.5), tile.s.splat_float(0.0)]
    }

    #[inline(always)]
    fn tile_subs<S: Simd>(tile: InTile<S>, span: usize) -> [S::Ints; 2] {
        let (s, sub) = (tile.s, tile.s.load_f8(&tile.tile[span * S::LANES..]));
        [s.bits(s.times(sub, s.splat_float(256.0))), s.splat(0)]
    }
}
