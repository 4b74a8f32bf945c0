//! iq4_xs: 8 groups of 32 weights. An f16 for the scales; 2 bytes of high bit pairs and 4 of low
//! nibbles, for group scales offset by 32; 16 bytes of iq4_nl indices for each group.

use super::Format;
use super::block::{Draws, block_format, half_at, look_up, put_half, signed_scale};
use super::iq4_nl::VALUES;

pub static IQ4_XS: Format = block_format!("iq4_xs", 23, decode, set_scales);

fn decode(block: &[u8; 136], weights: &mut [f32; 256]) {
    let d = half_at(block);
    for (group, weights) in weights.as_chunks_mut().0.iter_mut().enumerate() {
        let high = block[2 + group / 4] >> (2 * (group % 4)) & 3;
        let low = block[4 + group / 2] >> (4 * (group % 2)) & 15;
        let scale = d * f32::from((low | high << 4) as i8 - 32);
        look_up(&VALUES, scale, &block[8 + 16 * group..], weights);
    }
}

fn set_scales(rng: &mut Draws, block: &mut [u8; 136]) {
    put_half(block, signed_scale(rng, 1240.0));
}
