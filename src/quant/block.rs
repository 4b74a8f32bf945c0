//! What the formats share. Blocks are arrays, so that loops over them have no bounds checks and
//! vectorize.

use std::ops::{Deref, DerefMut};

use fastrand::Rng;
use half::f16;

/// The usual standard deviation of generated weights: about that of trained ones.
pub const SPREAD: f32 = 0.02;

/// Random numbers for weights of standard deviation `spread`.
pub struct Draws {
    pub rng: Rng,
    pub spread: f32,
}

impl Deref for Draws {
    type Target = Rng;

    fn deref(&self) -> &Rng {
        &self.rng
    }
}

impl DerefMut for Draws {
    fn deref_mut(&mut self) -> &mut Rng {
        &mut self.rng
    }
}

/// A [`Format`](super::Format) from its name, its id and the functions that handle one block. Its
/// sizes are those of the arrays that `decode` takes.
macro_rules! block_format {
    ($name:literal, $id:literal, $decode:ident, $set_scales:ident $(, $quantize:ident)?) => {{
        use crate::quant::block::*;
        crate::quant::Format {
            name: $name,
            id: $id,
            block_len: sizes($decode).0,
            block_bytes: sizes($decode).1,
            decode: &|blocks, weights| decode_each(blocks, weights, $decode),
            generate: &|rng, blocks| generate_each(rng, blocks, $set_scales),
            quantize: block_format!(quantizer $($quantize)?),
        }
    }};
    (quantizer) => { None };
    (quantizer $quantize:ident) => {
        Some(crate::quant::Quantizer::Own(|weights, blocks| quantize_each(weights, blocks, $quantize)))
    };
}

pub(super) use block_format;

/// The weights and the bytes of the block that a decoder takes.
pub const fn sizes<const BYTES: usize, const LEN: usize>(
    _: fn(&[u8; BYTES], &mut [f32; LEN]),
) -> (usize, usize) {
    (LEN, BYTES)
}

pub fn decode_each<const BYTES: usize, const LEN: usize>(
    blocks: &[u8],
    weights: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; LEN]),
) {
    for (block, weights) in blocks.as_chunks().0.iter().zip(weights.as_chunks_mut().0) {
        decode(block, weights);
    }
}

pub fn quantize_each<const BYTES: usize, const LEN: usize>(
    weights: &[f32],
    blocks: &mut [u8],
    quantize: impl Fn(&[f32; LEN], &mut [u8; BYTES]),
) {
    for (weights, block) in weights.as_chunks().0.iter().zip(blocks.as_chunks_mut().0) {
        quantize(weights, block);
    }
}

/// Random bytes make every quant and group scale occur; `set_scales` then sizes each block.
pub fn generate_each<const BYTES: usize>(
    rng: &mut Draws,
    blocks: &mut [u8],
    set_scales: impl Fn(&mut Draws, &mut [u8; BYTES]),
) {
    rng.fill(blocks);
    for block in blocks.as_chunks_mut().0 {
        set_scales(rng, block);
    }
}

/// Floats of `width` bytes, each the difference of two uniform draws.
pub fn generate_floats(
    rng: &mut Draws,
    blocks: &mut [u8],
    width: usize,
    quantize: impl Fn(&[f32], &mut [u8]),
) {
    const BATCH: usize = 256;
    let step = rng.spread * 6f32.sqrt() / 65536.0;
    let (mut draws, mut weights) = ([[0u16; 2]; BATCH], [0.0; BATCH]);
    for blocks in blocks.chunks_mut(BATCH * width) {
        rng.fill(bytemuck::cast_slice_mut(&mut draws));
        for (weight, &[a, b]) in weights.iter_mut().zip(&draws) {
            *weight = step * (f32::from(a) - f32::from(b));
        }
        quantize(&weights[..blocks.len() / width], blocks);
    }
}

/// A factor between 0.5 and 1.5.
#[inline]
pub fn jitter(rng: &mut Draws) -> f32 {
    0.5 + f32::from(rng.u16(..)) / 65536.0
}

/// A random scale that takes values of root mean square `unscaled` to about the spread.
#[inline]
pub fn scale(rng: &mut Draws, unscaled: f32) -> f32 {
    rng.spread / unscaled * jitter(rng)
}

/// [`scale`], of either sign.
#[inline]
pub fn signed_scale(rng: &mut Draws, unscaled: f32) -> f32 {
    scale(rng, unscaled).copysign(f32::from(rng.i8(..)))
}

/// The f16 at the start of `bytes`.
#[inline]
pub fn half_at(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Writes `value` as an f16 at the start of `bytes`.
#[inline]
pub fn put_half(bytes: &mut [u8], value: f32) {
    bytes[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

/// The low nibbles of 16 bytes, then their high ones.
#[inline]
pub fn nibbles(bytes: &[u8]) -> [u8; 32] {
    let mut quants = [0; 32];
    for (j, pair) in bytes[..16].iter().enumerate() {
        quants[j] = pair & 15;
        quants[j + 16] = pair >> 4;
    }
    quants
}

/// 256 fields of `BITS` bits. Each run of `RUN` bytes gives its lowest fields first, then the next.
#[inline]
pub fn unpack<const BITS: usize, const RUN: usize>(bytes: &[u8]) -> [u8; 256] {
    let mut fields = [0; 256];
    for (index, fields) in fields.chunks_exact_mut(RUN).enumerate() {
        let (run, shift) = (index * BITS / 8, index * BITS % 8);
        for (field, byte) in fields.iter_mut().zip(&bytes[run * RUN..][..RUN]) {
            *field = byte >> shift & ((1 << BITS) - 1);
        }
    }
    fields
}

/// Weights from 16 bytes whose [`nibbles`] index `values`.
#[inline]
pub fn look_up(values: &[i8; 16], scale: f32, bytes: &[u8], weights: &mut [f32; 32]) {
    let scaled = values.map(|value| scale * f32::from(value));
    for (j, &pair) in bytes[..16].iter().enumerate() {
        weights[j] = scaled[usize::from(pair & 15)];
        weights[j + 16] = scaled[usize::from(pair >> 4)];
    }
}

/// Compared as bits, where NaN is largest, so that quantizing cannot hide one.
#[inline]
pub fn largest_magnitude(weights: &[f32; 32]) -> f32 {
    let magnitudes = weights.iter().map(|weight| weight.abs().to_bits());
    f32::from_bits(magnitudes.fold(0, u32::max))
}

/// `1 / scale`, or 0 for a block of zeros.
#[inline]
pub fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}
