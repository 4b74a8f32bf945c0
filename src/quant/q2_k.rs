//! q2_K: 16 groups of 16 weights. A byte for each group, with its scale in the low nibble and its
//! minimum in the high one; 64 bytes of two-bit quants; an f16 for the scales and one for the minima.

use super::Format;
use super::block::{Draws, block_format, half_at, jitter, put_half, scale, unpack};

pub static Q2_K: Format = block_format!("q2_K", 10, decode, set_scales);

fn decode(block: &[u8; 84], weights: &mut [f32; 256]) {
    let (d, dmin) = (half_at(&block[80..]), half_at(&block[82..]));
    let quants = unpack::<2, 32>(&block[16..80]);
    for (group, weights) in weights.chunks_exact_mut(16).enumerate() {
        let scale = d * f32::from(block[group] & 15);
        let min = dmin * f32::from(block[group] >> 4);
        for (weight, &quant) in weights.iter_mut().zip(&quants[16 * group..]) {
            *weight = scale * f32::from(quant) - min;
        }
    }
}

fn set_scales(rng: &mut Draws, block: &mut [u8; 84]) {
    let d = scale(rng, 14.5);
    put_half(&mut block[80..], d);
    put_half(&mut block[82..], 1.5 * d * jitter(rng));
}
