//! q3_K: 16 groups of 16 weights. 32 bytes of high bits and 64 of low bit pairs, for quants offset
//! by 4; 12 bytes of six-bit group scales, offset by 32; an f16 for the scales.

use super::Format;
use super::block::{Draws, block_format, half_at, put_half, signed_scale, unpack};

pub static Q3_K: Format = block_format!("q3_K", 11, decode, set_scales);

fn decode(block: &[u8; 110], weights: &mut [f32; 256]) {
    let d = half_at(&block[108..]);
    let (high, low) = (
        unpack::<1, 32>(&block[..32]),
        unpack::<2, 32>(&block[32..96]),
    );
    for (group, weights) in weights.chunks_exact_mut(16).enumerate() {
        let scale = d * f32::from(group_scale(&block[96..108], group));
        for (weight, j) in weights.iter_mut().zip(16 * group..) {
            *weight = scale * f32::from((low[j] | high[j] << 2) as i8 - 4);
        }
    }
}

fn group_scale(packed: &[u8], group: usize) -> i8 {
    let low = packed[group % 8] >> (4 * (group / 8)) & 15;
    let high = packed[8 + group % 4] >> (2 * (group / 4)) & 3;
    (low | high << 4) as i8 - 32
}

fn set_scales(rng: &mut Draws, block: &mut [u8; 110]) {
    put_half(&mut block[108..], signed_scale(rng, 43.0));
}
