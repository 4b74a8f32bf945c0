//! q4_1: an f16 scale, an f16 that is added to every weight, then nibbles in the order of q4_0.

use super::Format;
use super::block::{Draws, block_format, half_at, jitter, nibbles, put_half, signed_scale};

pub static Q4_1: Format = block_format!("q4_1", 3, decode, set_scales);

fn decode(block: &[u8; 20], weights: &mut [f32; 32]) {
    let (scale, min) = (half_at(block), half_at(&block[2..]));
    for (weight, quant) in weights.iter_mut().zip(nibbles(&block[4..])) {
        *weight = scale * f32::from(quant) + min;
    }
}

/// Of either sign, unlike a quantizer's. With offsets of one sign, an error in the sum of x would
/// fall alike on every row, and make the NMSE of a right kernel a matter of luck.
fn set_scales(rng: &mut Draws, block: &mut [u8; 20]) {
    let scale = signed_scale(rng, 5.1);
    put_half(block, scale);
    put_half(&mut block[2..], -7.5 * scale * jitter(rng));
}
