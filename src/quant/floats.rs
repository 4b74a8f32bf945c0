//! f32, f16 and bf16, whose blocks are single weights.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::block::{decode_each, generate_floats, quantize_each};
use super::{Format, Quantizer};

macro_rules! float_format {
    ($name:literal, $id:literal, $bytes:literal, $decode:ident, $quantize:ident) => {
        Format {
            name: $name,
            id: $id,
            block_len: 1,
            block_bytes: $bytes,
            decode: &$decode,
            generate: &|draws, blocks| generate_floats(draws, blocks, $bytes, $quantize),
            quantize: Some(Quantizer::Own($quantize)),
        }
    };
}

pub static F32: Format = float_format!("f32", 0, 4, decode_f32, quantize_f32);
pub static F16: Format = float_format!("f16", 1, 2, decode_f16, quantize_f16);
pub static BF16: Format = float_format!("bf16", 30, 2, decode_bf16, quantize_bf16);

fn decode_f32(blocks: &[u8], weights: &mut [f32]) {
    bytemuck::cast_slice_mut(weights).copy_from_slice(blocks);
}

fn quantize_f32(weights: &[f32], blocks: &mut [u8]) {
    blocks.copy_from_slice(bytemuck::cast_slice(weights));
}

/// The vector conversions of f16 take aligned values, so bytes pass through a buffer of this many.
const BATCH: usize = 256;

fn decode_f16(blocks: &[u8], weights: &mut [f32]) {
    let mut halves = [f16::ZERO; BATCH];
    for (blocks, weights) in blocks.chunks(2 * BATCH).zip(weights.chunks_mut(BATCH)) {
        let halves = &mut halves[..weights.len()];
        bytemuck::cast_slice_mut(halves.reinterpret_cast_mut()).copy_from_slice(blocks);
        halves.convert_to_f32_slice(weights);
    }
}

fn quantize_f16(weights: &[f32], blocks: &mut [u8]) {
    let mut halves = [f16::ZERO; BATCH];
    for (blocks, weights) in blocks.chunks_mut(2 * BATCH).zip(weights.chunks(BATCH)) {
        let halves = &mut halves[..weights.len()];
        halves.convert_from_f32_slice(weights);
        blocks.copy_from_slice(bytemuck::cast_slice(halves.reinterpret_cast()));
    }
}

/// A bf16 is the upper half of an f32.
fn decode_bf16(blocks: &[u8], weights: &mut [f32]) {
    decode_each(blocks, weights, |&bytes, [weight]| {
        *weight = f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
    });
}

fn quantize_bf16(weights: &[f32], blocks: &mut [u8]) {
    quantize_each(weights, blocks, |&[weight], bytes| {
        *bytes = bf16::from_f32(weight).to_le_bytes();
    });
}
