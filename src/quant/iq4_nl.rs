//! iq4_nl: the layout of q4_0, with each nibble an index into a table of uneven steps.

use super::Format;
use super::block::{Draws, decode_each, generate_each, half_at, look_up, put_half, signed_scale};

pub static IQ4_NL: Format = Format {
    name: "iq4_nl",
    id: 20,
    block_len: 32,
    block_bytes: 18,
    decode: &|blocks, weights| decode_each(blocks, weights, decode),
    generate: &|rng, blocks| generate_each(rng, blocks, set_scales),
    quantize: None,
};

pub(super) const VALUES: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];

fn decode(block: &[u8; 18], weights: &mut [f32; 32]) {
    look_up(&VALUES, half_at(block), &block[2..], weights);
}

fn set_scales(rng: &mut Draws, block: &mut [u8; 18]) {
    put_half(block, signed_scale(rng, 67.0));
}
