//! f32: IEEE single precision.

use super::block::generate_floats;
use super::{Format, Quantizer};

pub static F32: Format = Format {
    name: "f32",
    id: 0,
    block_len: 1,
    block_bytes: 4,
    decode: &decode,
    generate: &|rng, blocks| generate_floats(rng, blocks, 4, quantize),
    quantize: Some(Quantizer::Own(quantize)),
};

fn decode(blocks: &[u8], weights: &mut [f32]) {
    for (weight, &bytes) in weights.iter_mut().zip(blocks.as_chunks().0) {
        *weight = f32::from_le_bytes(bytes);
    }
}

fn quantize(weights: &[f32], blocks: &mut [u8]) {
    for (bytes, weight) in blocks.as_chunks_mut().0.iter_mut().zip(weights) {
        *bytes = weight.to_le_bytes();
    }
}
