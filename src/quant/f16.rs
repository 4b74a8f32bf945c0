//! f16: IEEE half precision.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::block::generate_floats;
use super::{Format, Quantizer};

pub static F16: Format = Format {
    name: "f16",
    id: 1,
    block_len: 1,
    block_bytes: 2,
    decode: &decode,
    generate: &|rng, blocks| generate_floats(rng, blocks, 2, quantize),
    quantize: Some(Quantizer::Own(quantize)),
};

/// The vector conversions take aligned halves, so the bytes pass through a buffer of this many.
const BATCH: usize = 256;

fn decode(blocks: &[u8], weights: &mut [f32]) {
    let mut halves = [f16::ZERO; BATCH];
    for (blocks, weights) in blocks.chunks(2 * BATCH).zip(weights.chunks_mut(BATCH)) {
        for (half, &bytes) in halves.iter_mut().zip(blocks.as_chunks().0) {
            *half = f16::from_le_bytes(bytes);
        }
        halves[..weights.len()].convert_to_f32_slice(weights);
    }
}

fn quantize(weights: &[f32], blocks: &mut [u8]) {
    let mut halves = [f16::ZERO; BATCH];
    for (blocks, weights) in blocks.chunks_mut(2 * BATCH).zip(weights.chunks(BATCH)) {
        halves[..weights.len()].convert_from_f32_slice(weights);
        for (bytes, half) in blocks.as_chunks_mut().0.iter_mut().zip(&halves) {
            *bytes = half.to_le_bytes();
        }
    }
}
