//! The IQ1, IQ2 and IQ3 types. Each eight or four weights are an entry of a codebook, and a sub-scale
//! of s stands for 2s + 1. A stretch is 32 weights. Unless noted, a block begins with its f16 scale.

use std::sync::LazyLock;

use super::Format;
use super::block::{Draws, block_format, half_at, scale_at};
use super::coded::{ONES, expand, four, less, number, with_signs};

pub static IQ1_S: Format = block_format!("iq1_s", 19, iq1_s, scale_at(0, 7.2));
pub static IQ1_M: Format = block_format!("iq1_m", 29, iq1_m, iq1_m_scale);
pub static IQ2_XXS: Format = block_format!("iq2_xxs", 16, iq2_xxs, scale_at(0, 53.0));
pub static IQ2_XS: Format = block_format!("iq2_xs", 17, iq2_xs, scale_at(0, 56.0));
pub static IQ2_S: Format = block_format!("iq2_s", 22, iq2_s, scale_at(0, 56.0));
pub static IQ3_XXS: Format = block_format!("iq3_xxs", 18, iq3_xxs, scale_at(0, 142.0));
pub static IQ3_S: Format = block_format!("iq3_s", 21, iq3_s, scale_at(0, 140.0));

/// A byte for each weight of each entry.
type Codebook<const ENTRIES: usize> = LazyLock<[u64; ENTRIES]>;

/// In eighths, and offset by 8.
pub static IQ1_BOOK: Codebook<2048> = LazyLock::new(|| codebook("iq1", &[0, 8, 16]));
pub static IQ2_XXS_BOOK: Codebook<256> = LazyLock::new(|| codebook("iq2_xxs", &IQ2_LEVELS));
pub static IQ2_XS_BOOK: Codebook<512> = LazyLock::new(|| codebook("iq2_xs", &IQ2_LEVELS));
pub static IQ2_S_BOOK: Codebook<1024> = LazyLock::new(|| codebook("iq2_s", &IQ2_LEVELS));
pub static IQ3_XXS_BOOK: Codebook<256> =
    LazyLock::new(|| codebook("iq3_xxs", &[4, 12, 20, 28, 36, 44, 52, 62]));
pub static IQ3_S_BOOK: Codebook<512> =
    LazyLock::new(|| codebook("iq3_s", &[1, 3, 5, 7, 9, 11, 13, 15]));

/// In eighths.
const IQ2_LEVELS: [u64; 3] = [8, 25, 43];

/// Parses a codebook from `kernels/formats/codebooks.cuh`, which describes the encoding.
fn codebook<const ENTRIES: usize>(name: &str, levels: &[u64]) -> [u64; ENTRIES] {
    let header = include_str!("../../kernels/formats/codebooks.cuh");
    let (_, text) = (header.split_once(&format!(" {name}_codebook"))).expect("a codebook's name");
    let digits: String = text.split('"').skip(1).step_by(2).collect();
    let bits: usize = if levels.len() > 4 { 4 } else { 2 };
    std::array::from_fn(|index| {
        let entry = usize::from_str_radix(&digits[4 * index..][..4], 16).expect("hex digits");
        let weight = |j: usize| levels[entry >> (bits * j) & ((1 << bits) - 1)] << (8 * j);
        (0..16 / bits).map(weight).sum()
    })
}

/// The sub-scale in the low `bits` bits of `field`, in units of `unit`.
#[inline(always)]
fn odd(field: u64, bits: u32, unit: f32) -> f32 {
    unit * f32::from(2 * (field as u8 & ((1 << bits) - 1)) + 1)
}

/// The low seven bits, and an eighth that makes the number of minus signs even.
#[inline(always)]
fn even_signs(bits: u64) -> u64 {
    bits & 127 | u64::from((bits & 127).count_ones() & 1) << 7
}

/// Eight weights of -1, 0 or 1, all moved up by an eighth, or down if bit 0 of `down` is set.
#[inline(always)]
fn iq1_codes(low: u8, high: u64, down: u64) -> u64 {
    let entry = IQ1_BOOK[usize::from(low) | (high as usize & 7) << 8];
    less(entry + (!down & 1) * 2 * ONES, 9)
}

/// 32 low bytes of indices. Then 16 bits for each stretch: its four indices' high three bits, a
/// three-bit sub-scale, and which way its weights are moved.
fn iq1_s(block: &[u8; 50], weights: &mut [f32; 256]) {
    expand(half_at(block), weights, |index| {
        let (low, high) = (&block[2 + 4 * index..], number::<2>(block, 34 + 2 * index));
        let codes = four!(i => iq1_codes(low[i], high >> (3 * i), high >> 15));
        ([odd(high >> 12, 3, 0.125); 2], codes)
    });
}

/// 32 low bytes of indices, and for each a nibble: three high bits, and which way it is moved. Then
/// four times 16 bits, each with four three-bit sub-scales and a nibble of the f16 scale.
fn iq1_m(block: &[u8; 56], weights: &mut [f32; 256]) {
    let byte = |at: usize| block[at] >> 4 | block[at + 2] & 0xf0;
    expand(half_at(&[byte(49), byte(53)]), weights, |index| {
        let (low, high) = (&block[4 * index..], number::<2>(block, 32 + 2 * index));
        let subs = number::<2>(block, 48 + index / 2 * 2) >> (index % 2 * 6);
        let codes = four!(i => iq1_codes(low[i], high >> (4 * i), high >> (4 * i + 3)));
        ([odd(subs, 3, 0.125), odd(subs >> 3, 3, 0.125)], codes)
    });
}

fn iq1_m_scale(draws: &mut Draws, block: &mut [u8]) {
    let bits = half::f16::from_f32(draws.scale(7.2)).to_bits();
    for (i, byte) in block[49..].iter_mut().step_by(2).enumerate() {
        *byte = *byte & 15 | ((bits >> (4 * i)) as u8) << 4;
    }
}

/// For each stretch four bytes of indices, four times seven signs, and a four-bit sub-scale.
fn iq2_xxs(block: &[u8; 66], weights: &mut [f32; 256]) {
    expand(half_at(block), weights, |index| {
        let (indices, rest) = (&block[2 + 8 * index..], number::<4>(block, 6 + 8 * index));
        let entry = |i: usize| IQ2_XXS_BOOK[usize::from(indices[i])];
        let codes = four!(i => with_signs(entry(i), even_signs(rest >> (7 * i))));
        ([odd(rest >> 28, 4, 0.125); 2], codes)
    });
}

/// 32 times a nine-bit index and seven signs, then 16 four-bit sub-scales.
fn iq2_xs(block: &[u8; 74], weights: &mut [f32; 256]) {
    expand(half_at(block), weights, |index| {
        let (fields, subs) = (number::<8>(block, 2 + 8 * index), block[66 + index].into());
        let eight =
            |field: u64| with_signs(IQ2_XS_BOOK[field as usize & 511], even_signs(field >> 9));
        let codes = four!(i => eight(fields >> (16 * i)));
        ([odd(subs, 4, 0.125), odd(subs >> 4, 4, 0.125)], codes)
    });
}

/// 32 low bytes of indices, 256 signs, the indices' high two bits, then 16 four-bit sub-scales.
fn iq2_s(block: &[u8; 82], weights: &mut [f32; 256]) {
    expand(half_at(block), weights, |index| {
        let (low, signs) = (&block[2 + 4 * index..], number::<4>(block, 34 + 4 * index));
        let (high, subs) = (usize::from(block[66 + index]), block[74 + index].into());
        let entry = |i: usize| IQ2_S_BOOK[usize::from(low[i]) | (high >> (2 * i) & 3) << 8];
        let codes = four!(i => with_signs(entry(i), signs >> (8 * i)));
        ([odd(subs, 4, 0.125), odd(subs >> 4, 4, 0.125)], codes)
    });
}

/// 64 indices. Then for each stretch four times seven signs, and a four-bit sub-scale.
fn iq3_xxs(block: &[u8; 98], weights: &mut [f32; 256]) {
    expand(half_at(block), weights, |index| {
        let (indices, rest) = (&block[2 + 8 * index..], number::<4>(block, 66 + 4 * index));
        let entry = |i: usize| IQ3_XXS_BOOK[usize::from(indices[i])];
        let pair = |i: usize| entry(2 * i) | entry(2 * i + 1) << 32;
        let codes = four!(i => with_signs(pair(i), even_signs(rest >> (7 * i))));
        ([odd(rest >> 28, 4, 0.25); 2], codes)
    });
}

/// 64 low bytes of indices, their high bits, 256 signs, then eight four-bit sub-scales.
fn iq3_s(block: &[u8; 110], weights: &mut [f32; 256]) {
    expand(half_at(block), weights, |index| {
        let (low, high) = (&block[2 + 8 * index..], usize::from(block[66 + index]));
        let signs = number::<4>(block, 74 + 4 * index);
        let entry = |i: usize| IQ3_S_BOOK[usize::from(low[i]) | (high >> i & 1) << 8];
        let codes = four!(i => with_signs(entry(2 * i) | entry(2 * i + 1) << 32, signs >> (8 * i)));
        let sub_scale = odd(number::<4>(block, 106) >> (4 * index), 4, 1.0);
        ([sub_scale; 2], codes)
    });
}
