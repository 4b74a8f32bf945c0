//! q6_K: 16 groups of 16 weights. 128 bytes of low nibbles and 64 of high bit pairs, for quants
//! offset by 32; a signed byte of scale for each group; an f16 for the scales.

use super::Format;
use super::block::{Draws, block_format, half_at, put_half, signed_scale, unpack};

pub static Q6_K: Format = block_format!("q6_K", 14, decode, set_scales);

fn decode(block: &[u8; 210], weights: &mut [f32; 256]) {
    let d = half_at(&block[208..]);
    let (low, high) = (
        unpack::<4, 64>(&block[..128]),
        unpack::<2, 32>(&block[128..192]),
    );
    for (group, weights) in weights.chunks_exact_mut(16).enumerate() {
        let scale = d * f32::from(block[192 + group] as i8);
        for (weight, j) in weights.iter_mut().zip(16 * group..) {
            *weight = scale * f32::from((low[j] | high[j] << 4) as i8 - 32);
        }
    }
}

fn set_scales(rng: &mut Draws, block: &mut [u8; 210]) {
    put_half(&mut block[208..], signed_scale(rng, 1370.0));
}
