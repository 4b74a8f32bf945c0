//! q8_0: an f16 scale, then 32 signed bytes.

use super::Format;
use super::block::{Draws, block_format, half_at, largest_magnitude, put_half, reciprocal, scale};

pub static Q8_0: Format = block_format!("q8_0", 8, decode, set_scales, quantize);

fn decode(block: &[u8; 34], weights: &mut [f32; 32]) {
    let scale = half_at(block);
    for (weight, &quant) in weights.iter_mut().zip(&block[2..]) {
        *weight = scale * f32::from(quant as i8);
    }
}

fn set_scales(rng: &mut Draws, block: &mut [u8; 34]) {
    put_half(block, scale(rng, 74.0));
    // -128 has no opposite and would shift the mean, so few blocks keep it.
    if rng.u8(..) >= 16 {
        for quant in &mut block[2..] {
            *quant = if *quant == 0x80 { 0 } else { *quant };
        }
    }
}

/// The largest magnitude becomes 127. The quants come from the scale before it is rounded to f16,
/// and ties go away from zero.
fn quantize(weights: &[f32; 32], block: &mut [u8; 34]) {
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
