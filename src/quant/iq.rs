//! The IQ1, IQ2 and IQ3 types. Each eight or four weights are an entry of a codebook, and a
//! sub-scale of s stands for 2s + 1. Unless said otherwise a block begins with its f16 scale.

use std::sync::LazyLock;

use super::Format;
use super::block::{Draws, half_at, put_half, scale};
use super::coded::{Coded, ONES, Stretch, format, four, less, number, with_signs};

pub static IQ1_S: Format = format::<Iq1S>("iq1_s", 19);
pub static IQ1_M: Format = format::<Iq1M>("iq1_m", 29);
pub static IQ2_XXS: Format = format::<Iq2Xxs>("iq2_xxs", 16);
pub static IQ2_XS: Format = format::<Iq2Xs>("iq2_xs", 17);
pub static IQ2_S: Format = format::<Iq2S>("iq2_s", 22);
pub static IQ3_XXS: Format = format::<Iq3Xxs>("iq3_xxs", 18);
pub static IQ3_S: Format = format::<Iq3S>("iq3_s", 21);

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

/// Reads a codebook from the kernels' header, which says how it is written.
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
struct Iq1S;

impl Coded for Iq1S {
    const BYTES: usize = 50;

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        let (low, high) = (&block[2 + 4 * index..], number::<2>(block, 34 + 2 * index));
        Stretch {
            sub_scales: [odd(high >> 12, 3, 0.125); 2],
            codes: four(|i| iq1_codes(low[i], high >> (3 * i), high >> 15)),
        }
    }

    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        put_half(block, scale(rng, 7.2));
    }
}

/// 32 low bytes of indices, and for each a nibble: three high bits, and which way it is moved. Then
/// four times 16 bits, each with four three-bit sub-scales and a nibble of the f16 scale.
struct Iq1M;

impl Coded for Iq1M {
    const BYTES: usize = 56;

    #[inline(always)]
    fn scale(block: &[u8]) -> f32 {
        let byte = |at: usize| block[at] >> 4 | block[at + 2] & 0xf0;
        half_at(&[byte(49), byte(53)])
    }

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        let (low, high) = (&block[4 * index..], number::<2>(block, 32 + 2 * index));
        let subs = number::<2>(block, 48 + index / 2 * 2) >> (index % 2 * 6);
        Stretch {
            sub_scales: [odd(subs, 3, 0.125), odd(subs >> 3, 3, 0.125)],
            codes: four(|i| iq1_codes(low[i], high >> (4 * i), high >> (4 * i + 3))),
        }
    }

    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        let bits = half::f16::from_f32(scale(rng, 7.2)).to_bits();
        for (i, byte) in block[49..].iter_mut().step_by(2).enumerate() {
            *byte = *byte & 15 | ((bits >> (4 * i)) as u8) << 4;
        }
    }
}

/// For each stretch four bytes of indices, four times seven signs, and a four-bit sub-scale.
struct Iq2Xxs;

impl Coded for Iq2Xxs {
    const BYTES: usize = 66;

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        let (indices, rest) = (&block[2 + 8 * index..], number::<4>(block, 6 + 8 * index));
        let entry = |i: usize| IQ2_XXS_BOOK[usize::from(indices[i])];
        Stretch {
            sub_scales: [odd(rest >> 28, 4, 0.125); 2],
            codes: four(|i| with_signs(entry(i), even_signs(rest >> (7 * i)))),
        }
    }

    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        put_half(block, scale(rng, 53.0));
    }
}

/// 32 times a nine-bit index and seven signs, then 16 four-bit sub-scales.
struct Iq2Xs;

impl Coded for Iq2Xs {
    const BYTES: usize = 74;

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        let (fields, subs) = (number::<8>(block, 2 + 8 * index), block[66 + index].into());
        let eight =
            |field: u64| with_signs(IQ2_XS_BOOK[field as usize & 511], even_signs(field >> 9));
        Stretch {
            sub_scales: [odd(subs, 4, 0.125), odd(subs >> 4, 4, 0.125)],
            codes: four(|i| eight(fields >> (16 * i))),
        }
    }

    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        put_half(block, scale(rng, 56.0));
    }
}

/// 32 low bytes of indices, 256 signs, the indices' high two bits, then 16 four-bit sub-scales.
struct Iq2S;

impl Coded for Iq2S {
    const BYTES: usize = 82;

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        let (low, signs) = (&block[2 + 4 * index..], number::<4>(block, 34 + 4 * index));
        let (high, subs) = (usize::from(block[66 + index]), block[74 + index].into());
        let entry = |i: usize| IQ2_S_BOOK[usize::from(low[i]) | (high >> (2 * i) & 3) << 8];
        Stretch {
            sub_scales: [odd(subs, 4, 0.125), odd(subs >> 4, 4, 0.125)],
            codes: four(|i| with_signs(entry(i), signs >> (8 * i))),
        }
    }

    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        put_half(block, scale(rng, 56.0));
    }
}

/// 64 indices. Then for each stretch four times seven signs, and a four-bit sub-scale.
struct Iq3Xxs;

impl Coded for Iq3Xxs {
    const BYTES: usize = 98;

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        let (indices, rest) = (&block[2 + 8 * index..], number::<4>(block, 66 + 4 * index));
        let entry = |i: usize| IQ3_XXS_BOOK[usize::from(indices[i])];
        let pair = |i: usize| entry(2 * i) | entry(2 * i + 1) << 32;
        Stretch {
            sub_scales: [odd(rest >> 28, 4, 0.25); 2],
            codes: four(|i| with_signs(pair(i), even_signs(rest >> (7 * i)))),
        }
    }

    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        put_half(block, scale(rng, 142.0));
    }
}

/// 64 low bytes of indices, their high bits, 256 signs, then eight four-bit sub-scales.
struct Iq3S;

impl Coded for Iq3S {
    const BYTES: usize = 110;

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        let (low, high) = (&block[2 + 8 * index..], usize::from(block[66 + index]));
        let signs = number::<4>(block, 74 + 4 * index);
        let entry = |i: usize| IQ3_S_BOOK[usize::from(low[i]) | (high >> i & 1) << 8];
        Stretch {
            sub_scales: [odd(number::<4>(block, 106) >> (4 * index), 4, 1.0); 2],
            codes: four(|i| with_signs(entry(2 * i) | entry(2 * i + 1) << 32, signs >> (8 * i))),
        }
    }

    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        put_half(block, scale(rng, 140.0));
    }
}
