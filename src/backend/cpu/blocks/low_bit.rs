//! The binary and ternary types, and nvfp4. Their reference decoders say how each is laid out.

use std::array::from_fn;

use bytemuck::pod_read_unaligned;

use super::RowBlock;
use crate::backend::cpu::simd::Narrow;
use crate::quant::{FP4_VALUES, NVFP4_SCALES};

#[derive(Clone, Copy)]
pub struct Q1_0;

impl RowBlock for Q1_0 {
    const LEN: usize = 128;
    const BYTES: usize = 18;
    const LARGEST: Option<i32> = Some(16);
    const OFFSET: i32 = 8;
    const UNIT: f32 = 0.125;

    #[inline(always)]
    fn unpack<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 8] {
        stretches!(s, stretch => s.spread_bits(pod_read_unaligned(&block[2 + 4 * stretch..][..4])))
    }
}

#[derive(Clone, Copy)]
pub struct Q2_0;

impl RowBlock for Q2_0 {
    const LEN: usize = 64;
    const BYTES: usize = 18;
    const LARGEST: Option<i32> = Some(3);
    const OFFSET: i32 = 1;

    #[inline(always)]
    fn unpack<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 8] {
        stretches!(s, stretch => {
            let fours = s.load_u8(&block[2 + 8 * stretch..]);
            let twos = s.or(fours, s.shl(fours, 12));
            s.byte_bits(s.or(twos, s.shl(twos, 6)), 0, 2, 0)
        })
    }
}

#[derive(Clone, Copy)]
pub struct Tq1_0;

impl RowBlock for Tq1_0 {
    const BYTES: usize = 54;
    const LARGEST: Option<i32> = Some(2);
    const OFFSET: i32 = 1;
    const SCALE_AT: usize = 52;

    #[inline(always)]
    fn unpack<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 8] {
        let words: [u32; 5] = pod_read_unaligned(&block[32..52]);
        let middle = s.join_words(from_fn(|lane| words[lane % 4]));
        let last = s.join_words(from_fn(|lane| words[lane.min(4)]));
        stretches!(s, stretch => match stretch {
            0..5 => digits(s, s.load(block), [3u32.pow(stretch as u32); 8]),
            5 => digits(s, middle, [1, 1, 1, 1, 3, 3, 3, 3]),
            6 => digits(s, middle, [9, 9, 9, 9, 27, 27, 27, 27]),
            _ => digits(s, last, [81, 81, 81, 81, 1, 3, 9, 27]),
        })
    }
}

/// Of each byte, the ternary digit that its lane's power of three moves to the top. Even and odd
/// bytes are taken apart, to leave room for the carries.
#[inline(always)]
fn digits<S: Narrow>(s: S, bytes: S::Ints, powers: [u32; 8]) -> S::Ints {
    let even = s.splat(0x00ff_00ff);
    let mut halves = [bytes, s.shr(bytes, 8)];
    for half in &mut halves {
        let moved = s.and(s.mul(s.and(*half, even), s.join_words(powers)), even);
        *half = s.and(s.mul(moved, s.splat(3)), s.splat(0x0300_0300));
    }
    s.or(s.shr(halves[0], 8), halves[1])
}

#[derive(Clone, Copy)]
pub struct Tq2_0;

impl RowBlock for Tq2_0 {
    const BYTES: usize = 66;
    const LARGEST: Option<i32> = Some(3);
    const OFFSET: i32 = 1;
    const SCALE_AT: usize = 64;

    #[inline(always)]
    fn unpack<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 8] {
        stretches!(s, at => s.byte_bits(s.load(&block[at / 4 * 32..]), at % 4 * 2, 2, 0))
    }
}

#[derive(Clone, Copy)]
pub struct Nvfp4;

impl RowBlock for Nvfp4 {
    const LEN: usize = 64;
    const BYTES: usize = 36;
    const LARGEST: Option<i32> = None;
    const OFFSET: i32 = 0;

    #[inline(always)]
    fn unpack<S: Narrow>(s: S, block: &[u8]) -> [S::Ints; 8] {
        stretches!(s, stretch => {
            let [a, b, c, d, e, f, g, h] = s.words(s.load_nibbles(&block[4 + 16 * stretch..]));
            s.lookup(&FP4_VALUES, s.join_words([a, b, e, f, c, d, g, h]))
        })
    }

    /// Undoes the doubling of the values.
    #[inline(always)]
    fn scales<S: Narrow>(s: S, _: &[u8]) -> [S::Floats; 2] {
        [s.splat_float(0.5), s.splat_float(0.0)]
    }

    #[inline(always)]
    fn float_subs(block: &[u8]) -> Option<[[f32; 2]; 2]> {
        let sub = |span: usize| NVFP4_SCALES[usize::from(block[span])];
        Some([[sub(0), sub(1)], [sub(2), sub(3)]])
    }
}
