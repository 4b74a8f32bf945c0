//! f8_e4m3: a sign, four bits of exponent and three of mantissa, with no infinity.
//!
//! Its range is too narrow for trained weights. So a model stores the weights multiplied up to fill
//! that range, and has a separate tensor with the scale that undoes this.

use super::block::{Draws, generate_floats};
use super::{Format, Quantizer};

pub static F8_E4M3: Format = Format {
    name: "f8_e4m3",
    id: 43,
    block_len: 1,
    block_bytes: 1,
    decode: &decode,
    generate: &generate,
    quantize: Some(Quantizer::Own(quantize)),
};

pub const LARGEST: f32 = 448.0;

/// The standard deviation of weights that fill the range. It is also that of all finite codes.
pub const SPREAD: f32 = 100.0;

const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;
const LEAST_NORMAL: f32 = 1.0 / 64.0;

/// The difference between f32's exponent bias and this type's, shifted to the exponent's place in a code.
const REBIAS: u32 = (127 - 7) << 3;

fn value(code: u8) -> f32 {
    let magnitude = match code & !SIGN {
        NAN => f32::NAN,
        subnormal @ ..8 => f32::from(subnormal) * LEAST_NORMAL / 8.0,
        normal => f32::from_bits((u32::from(normal) + REBIAS) << 20),
    };
    magnitude.copysign(f32::from(code as i8))
}

/// The nearest code, and the even one on a tie. An infinity becomes NaN, so that it is not hidden.
fn code(weight: f32) -> u8 {
    /// Adding this rounds to a subnormal code: f32s of this size are as far apart as those codes.
    const ROUNDER: f32 = 16384.0;
    let magnitude = weight.abs().min(LARGEST);
    let bits = magnitude.to_bits();
    let code = if !weight.is_finite() {
        NAN
    } else if magnitude < LEAST_NORMAL {
        (magnitude + ROUNDER).to_bits() as u8
    } else {
        (((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - REBIAS) as u8
    };
    code | (weight.to_bits() >> 24) as u8 & SIGN
}

fn decode(codes: &[u8], weights: &mut [f32]) {
    for (weight, &code) in weights.iter_mut().zip(codes) {
        *weight = value(code);
    }
}

fn quantize(weights: &[f32], codes: &mut [u8]) {
    for (to, &weight) in codes.iter_mut().zip(weights) {
        *to = code(weight);
    }
}

/// Generates weights. Rounded floats would seldom have the smallest codes, and never the largest.
/// So one weight in eight gets a random code of up to 4.5 times the spread, which at [`SPREAD`] is
/// any finite code.
fn generate(draws: &mut Draws, codes: &mut [u8]) {
    generate_floats(draws, codes, 1, quantize);
    let count = u32::from(code(4.5 * draws.spread)) + 1;
    for eight in codes.chunks_mut(8) {
        let [place, sign, low, high] = draws.rng.u32(..).to_le_bytes();
        let magnitude = (u32::from(u16::from_le_bytes([low, high])) * count) >> 16;
        if let Some(code) = eight.get_mut(usize::from(place % 8)) {
            *code = magnitude as u8 | sign & SIGN;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn weights_round_to_the_nearest_code_and_ties_to_the_even_one() {
        for low in 0..NAN - 1 {
            let middle = (value(low) + value(low + 1)) / 2.0;
            let weights = [value(low), middle.next_down(), middle, middle.next_up()];
            let codes = [low, low, low + low % 2, low + 1];
            assert_eq!(weights.map(code), codes);
            assert_eq!(weights.map(|w| code(-w)), codes.map(|code| code | SIGN));
        }
        let beyond = [LARGEST, 1e9, f32::INFINITY, f32::NAN];
        assert_eq!(beyond.map(code), [0x7e, 0x7e, NAN, NAN]);
    }

    #[test]
    fn generated_weights_have_every_finite_code_and_no_other() {
        let seen = HashSet::<u8>::from_iter(F8_E4M3.generate(1 << 16, 1));
        assert_eq!(seen.len(), 254);
        assert!(seen.iter().all(|&code| value(code).is_finite()));
    }
}
