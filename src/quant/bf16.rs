//! bf16: the upper half of an f32.

use half::bf16;

use super::block::generate_floats;
use super::{Format, Quantizer};

pub static BF16: Format = Format {
    name: "bf16",
    id: 30,
    block_len: 1,
    block_bytes: 2,
    decode: &decode,
    generate: &|rng, blocks| generate_floats(rng, blocks, 2, quantize),
    quantize: Some(Quantizer::Own(quantize)),
};

fn decode(blocks: &[u8], weights: &mut [f32]) {
    for (weight, &bytes) in weights.iter_mut().zip(blocks.as_chunks().0) {
        *weight = f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
    }
}

fn quantize(weights: &[f32], blocks: &mut [u8]) {
    for (bytes, &weight) in blocks.as_chunks_mut().0.iter_mut().zip(weights) {
        *bytes = bf16::from_f32(weight).to_le_bytes();
    }
}
