//! q5_1: an f16 scale, an f16 that is added to every weight, then quants in the order of q5_0.

use super::Format;
use super::block::{Draws, decode_each, generate_each, half_at, jitter, put_half, signed_scale};
use super::q5_0::quants;

pub static Q5_1: Format = Format {
    name: "q5_1",
    id: 7,
    block_len: 32,
    block_bytes: 24,
    decode: &|blocks, weights| decode_each(blocks, weights, decode),
    generate: &|rng, blocks| generate_each(rng, blocks, set_scales),
    quantize: None,
};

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
