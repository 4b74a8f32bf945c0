//! The types with blocks of 32 weights.

use super::Format;
use super::block::{Draws, block_format, half_at, look_up, put_half, scale_at, signed_scale_at};

pub static Q4_0: Format = block_format!("q4_0", 2, q4_0, signed_scale_at(0, 4.6), quantize_q4_0);
pub static Q4_1: Format = block_format!("q4_1", 3, q4_1, scale_and_offset(5.1, 7.5));
pub static Q5_0: Format = block_format!("q5_0", 6, q5_0, signed_scale_at(0, 9.2));
pub static Q5_1: Format = block_format!("q5_1", 7, q5_1, scale_and_offset(10.3, 15.5));
pub static Q8_0: Format = block_format!("q8_0", 8, q8_0, q8_0_scale, quantize_q8_0);
pub static IQ4_NL: Format = block_format!("iq4_nl", 20, iq4_nl, signed_scale_at(0, 67.0));
pub static MXFP4: Format = block_format!("mxfp4", 39, mxfp4, mxfp4_exponent);

/// What the nibbles of iq4_nl and iq4_xs stand for.
pub const IQ4_VALUES: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];

/// Twice the value of each four-bit float (E2M1), which makes them all integers.
pub const FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// An f16 scale, then the [`nibbles`] of quants that are offset by 8.
fn q4_0(block: &[u8; 18], weights: &mut [f32; 32]) {
    let scale = half_at(block);
    for (weight, quant) in weights.iter_mut().zip(nibbles(&block[2..])) {
        *weight = scale * f32::from(quant as i8 - 8);
    }
}

/// An f16 scale, an f16 that is added to every weight, then [`nibbles`].
fn q4_1(block: &[u8; 20], weights: &mut [f32; 32]) {
    let (scale, min) = (half_at(block), half_at(&block[2..]));
    for (weight, quant) in weights.iter_mut().zip(nibbles(&block[4..])) {
        *weight = scale * f32::from(quant) + min;
    }
}

/// An f16 scale, then [`five_bit_quants`] that are offset by 16.
fn q5_0(block: &[u8; 22], weights: &mut [f32; 32]) {
    let scale = half_at(block);
    for (weight, quant) in weights.iter_mut().zip(five_bit_quants(&block[2..])) {
        *weight = scale * f32::from(quant as i8 - 16);
    }
}

/// An f16 scale, an f16 that is added to every weight, then [`five_bit_quants`].
fn q5_1(block: &[u8; 24], weights: &mut [f32; 32]) {
    let (scale, min) = (half_at(block), half_at(&block[2..]));
    for (weight, quant) in weights.iter_mut().zip(five_bit_quants(&block[4..])) {
        *weight = scale * f32::from(quant) + min;
    }
}

/// An f16 scale, then 32 signed bytes.
fn q8_0(block: &[u8; 34], weights: &mut [f32; 32]) {
    let scale = half_at(block);
    for (weight, &quant) in weights.iter_mut().zip(&block[2..]) {
        *weight = scale * f32::from(quant as i8);
    }
}

/// The layout of q4_0, but each nibble is an index into a table of uneven steps.
fn iq4_nl(block: &[u8; 18], weights: &mut [f32; 32]) {
    look_up(&IQ4_VALUES, half_at(block), &block[2..], weights);
}

/// A byte of exponent, then four-bit floats in the order of q4_0.
fn mxfp4(block: &[u8; 17], weights: &mut [f32; 32]) {
    // 2^(exponent - 128), which is subnormal for the first two exponents.
    let scale = f32::from_bits(match u32::from(block[0]) {
        exponent @ 0..2 => 1 << (21 + exponent),
        exponent => (exponent - 1) << 23,
    });
    look_up(&FP4_VALUES, scale, &block[1..], weights);
}

/// Byte j of 16 holds quant j in its low nibble, and quant j + 16 in its high one.
#[inline]
fn nibbles(bytes: &[u8]) -> [u8; 32] {
    let mut quants = [0; 32];
    for (j, pair) in bytes[..16].iter().enumerate() {
        quants[j] = pair & 15;
        quants[j + 16] = pair >> 4;
    }
    quants
}

/// A word whose bit j is the fifth bit of quant j, then [`nibbles`].
#[inline(always)]
fn five_bit_quants(bytes: &[u8]) -> [u8; 32] {
    let low = nibbles(&bytes[4..]);
    let is_high = |j: usize| bytes[j / 8] & 1 << (j % 8) != 0;
    std::array::from_fn(|j| low[j] | if is_high(j) { 16 } else { 0 })
}

/// Generates a scale, and an offset that takes the `middle` quant to about zero.
///
/// Unlike in a quantizer's output, both take either sign. With offsets of one sign, an error in the
/// sum of x would fall alike on every row, and make the NMSE of a correct kernel a matter of luck.
fn scale_and_offset(unscaled: f32, middle: f32) -> impl Fn(&mut Draws, &mut [u8]) {
    move |draws, block| {
        let scale = draws.signed_scale(unscaled);
        put_half(block, scale);
        put_half(&mut block[2..], -middle * scale * draws.jitter());
    }
}

fn q8_0_scale(draws: &mut Draws, block: &mut [u8]) {
    scale_at(0, 74.0)(draws, block);
    // -128 has no opposite and would shift the mean, so few blocks keep it.
    if draws.rng.u8(..) >= 16 {
        for quant in &mut block[2..] {
            *quant = if *quant == 0x80 { 0 } else { *quant };
        }
    }
}

/// Picks among five neighbouring exponents, which give the spread to within a factor of √2.
fn mxfp4_exponent(draws: &mut Draws, block: &mut [u8]) {
    let middle = (draws.spread * 0.117).to_bits() >> 23;
    block[0] = middle as u8 + draws.rng.u8(..5) - 1;
}

/// The first weight of the largest magnitude becomes -8. The quants come from the scale before it
/// is rounded to f16, by a multiply and an add that round separately.
fn quantize_q4_0(weights: &[f32; 32], block: &mut [u8; 18]) {
    let largest = largest_magnitude(weights);
    let extreme = weights
        .iter()
        .find(|weight| **weight != 0.0 && weight.abs() == largest);
    let scale = extreme.unwrap_or(&largest) / -8.0;
    put_half(block, scale);
    let inverse = reciprocal(scale);
    let quant = |weight: f32| ((weight * inverse + 8.5) as u8).min(15);
    for (j, pair) in block[2..].iter_mut().enumerate() {
        *pair = quant(weights[j]) | quant(weights[j + 16]) << 4;
    }
}

/// The largest magnitude becomes 127. The quants come from the scale before it is rounded to f16,
/// and ties go away from zero.
fn quantize_q8_0(weights: &[f32; 32], block: &mut [u8; 34]) {
    let scale = largest_magnitude(weights) / 127.0;
    put_half(block, scale);
    let inverse = reciprocal(scale);
    for (quant, weight) in block[2..].iter_mut().zip(weights) {
        *quant = round(weight * inverse) as u8;
    }
}

/// `f32::round` without its library call. Just under a half is added, since a half would carry the
/// largest float below 0.5 up to 1.
fn round(value: f32) -> i32 {
    (value + 0.5f32.next_down().copysign(value)) as i32
}

/// The largest absolute weight. It compares bits, where NaN is largest, so quantizing cannot hide a NaN.
fn largest_magnitude(weights: &[f32; 32]) -> f32 {
    let magnitudes = weights.iter().map(|weight| weight.abs().to_bits());
    f32::from_bits(magnitudes.fold(0, u32::max))
}

/// `1 / scale`, or 0 for a block of zeros.
fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}
