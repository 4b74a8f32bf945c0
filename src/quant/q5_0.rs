//! q5_0: an f16 scale, a word whose bit j is the fifth bit of weight j, then nibbles in the order
//! of q4_0. The quants are offset by 16.

use super::Format;
use super::block::{Draws, block_format, half_at, nibbles, put_half, signed_scale};

pub static Q5_0: Format = block_format!("q5_0", 6, decode, set_scales);

fn decode(block: &[u8; 22], weights: &mut [f32; 32]) {
    let scale = half_at(block);
    for (weight, quant) in weights.iter_mut().zip(quants(&block[2..])) {
        *weight = scale * f32::from(quant as i8 - 16);
    }
}

/// The five-bit quants of a word of high bits and the 16 bytes after it.
#[inline]
pub(super) fn quants(bytes: &[u8]) -> [u8; 32] {
    let low = nibbles(&bytes[4..]);
    std::array::from_fn(|j| {
        low[j]
            | if bytes[j / 8] & 1 << (j % 8) == 0 {
                0
            } else {
                16
            }
    })
}

fn set_scales(rng: &mut Draws, block: &mut [u8; 22]) {
    put_half(block, signed_scale(rng, 9.2));
}
