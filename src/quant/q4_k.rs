//! q4_K: 8 groups of 32 weights. An f16 for the scales and one for the minima; 12 bytes of six-bit
//! group scales and minima; 128 bytes of nibbles.

use super::Format;
use super::block::{Draws, block_format, half_at, jitter, put_half, scale, unpack};

pub static Q4_K: Format = block_format!("q4_K", 12, decode, set_scales);

fn decode(block: &[u8; 144], weights: &mut [f32; 256]) {
    apply_scales(block, &unpack::<4, 32>(&block[16..]), weights);
}

/// Turns quants into weights by the first 16 bytes of `block`.
#[inline]
pub(super) fn apply_scales(block: &[u8], quants: &[u8; 256], weights: &mut [f32; 256]) {
    let (d, dmin) = (half_at(block), half_at(&block[2..]));
    for (group, weights) in weights.chunks_exact_mut(32).enumerate() {
        let (scale, min) = scale_and_min(&block[4..16], group);
        let (scale, min) = (d * f32::from(scale), dmin * f32::from(min));
        for (weight, &quant) in weights.iter_mut().zip(&quants[32 * group..]) {
            *weight = scale * f32::from(quant) - min;
        }
    }
}

/// Groups 0 to 3 have the low six bits of the first eight bytes. The others have a nibble of the
/// last four, under the two bits that are left over.
fn scale_and_min(packed: &[u8], group: usize) -> (u8, u8) {
    let [scale, min, rest] = [0, 4, 8].map(|start| packed[start + group % 4]);
    if group < 4 {
        (scale & 63, min & 63)
    } else {
        (rest & 15 | scale >> 6 << 4, rest >> 4 | min >> 6 << 4)
    }
}

fn set_scales(rng: &mut Draws, block: &mut [u8; 144]) {
    let d = scale(rng, 270.0);
    put_half(block, d);
    put_half(&mut block[2..], 7.5 * d * jitter(rng));
}
