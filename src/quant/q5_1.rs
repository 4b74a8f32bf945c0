//! q5_1: an f16 scale, an f16 that is added to every weight, then quants in the order of q5_0.

use super::Format;
use super::block::{Draws, block_format, half_at, jitter, put_half, signed_scale};
use super::q5_0::quants;

pub static Q5_1: Format = block_format!("q5_1", 7, decode, set_scales);

fn decode(block: &[u8; 24], weights: &mut [f32; 32]) {
    let (scale, min) = (half_at(block), half_at(&block[2..]));
    for (weight, quant) in weights.iter_mut().zip(quants(&block[4..])) {
        *weight = scale * f32::from(quant) + min;
    }
}

/// Of either sign, for the reason given in q4_1.
fn set_scales(rng: &mut Draws, block: &mut [u8; 24]) {
    let scale = signed_scale(rng, 10.3);
    put_half(block, scale);
    put_half(&mut block[2..], -15.5 * scale * jitter(rng));
}
