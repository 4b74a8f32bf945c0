//! q4_0: an f16 scale, then 16 bytes. Byte j holds weight j in its low nibble and weight j + 16 in
//! its high one, both offset by 8.

use super::Format;
use super::block::{
    Draws, block_format, half_at, largest_magnitude, nibbles, put_half, reciprocal, signed_scale,
};

pub static Q4_0: Format = block_format!("q4_0", 2, decode, set_scales, quantize);

fn decode(block: &[u8; 18], weights: &mut [f32; 32]) {
    let scale = half_at(block);
    for (weight, quant) in weights.iter_mut().zip(nibbles(&block[2..])) {
        *weight = scale * f32::from(quant as i8 - 8);
    }
}

fn set_scales(rng: &mut Draws, block: &mut [u8; 18]) {
    put_half(block, signed_scale(rng, 4.6));
}

/// The first weight of the largest magnitude becomes -8. The quants come from the scale before it
/// is rounded to f16, by a multiply and an add that round separately.
fn quantize(weights: &[f32; 32], block: &mut [u8; 18]) {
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
