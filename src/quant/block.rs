//! What the formats share. Blocks are arrays, so that loops over them have no bounds checks and
//! vectorize.

use fastrand::Rng;
use half::f16;

/// The usual standard deviation of generated weights: about that of trained ones.
pub const SPREAD: f32 = 0.02;

/// Random numbers for weights of standard deviation `spread`.
pub struct Draws {
    pub rng: Rng,
    pub spread: f32,
}

impl Draws {
    /// A factor between 0.5 and 1.5.
    #[inline]
    pub fn jitter(&mut self) -> f32 {
        0.5 + f32::from(self.rng.u16(..)) / 65536.0
    }

    /// A random scale that takes values of root mean square `unscaled` to about the spread.
    #[inline]
    pub fn scale(&mut self, unscaled: f32) -> f32 {
        self.spread / unscaled * self.jitter()
    }

    /// Like `scale`, but with a random sign.
    #[inline]
    pub fn signed_scale(&mut self, unscaled: f32) -> f32 {
        self.scale(unscaled).copysign(f32::from(self.rng.i8(..)))
    }
}

/// A [`Format`](super::Format) from its name, its id and the functions that handle one block: the
/// decoder, the `set_scales` of [`generate_each`], and a quantizer if it has one. The sizes of a
/// block are those of the arrays that the decoder takes.
macro_rules! block_format {
    ($name:literal, $id:literal, $decode:ident, $set_scales:expr $(, $quantize:ident)?) => {{
        use crate::quant::block;
        const SIZES: (usize, usize) = block::sizes($decode);
        crate::quant::Format {
            name: $name,
            id: $id,
            block_len: SIZES.0,
            block_bytes: SIZES.1,
            decode: &|blocks, weights| block::decode_each(blocks, weights, $decode),
            generate: &|draws, blocks| block::generate_each(draws, blocks, SIZES.1, $set_scales),
            quantize: block_format!(quantizer $($quantize)?),
        }
    }};
    (quantizer) => { None };
    (quantizer $quantize:ident) => {
        Some(crate::quant::Quantizer::Own(|weights, blocks| block::quantize_each(weights, blocks, $quantize)))
    };
}

pub(super) use block_format;

/// The weights and the bytes of the block that a decoder takes.
pub const fn sizes<const BYTES: usize, const LEN: usize>(
    _: fn(&[u8; BYTES], &mut [f32; LEN]),
) -> (usize, usize) {
    (LEN, BYTES)
}

#[inline(always)]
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

/// Fills `blocks` with random bytes, so that every quant and group scale occurs. `set_scales` then
/// gives each block scales of the right size.
pub fn generate_each(
    draws: &mut Draws,
    blocks: &mut [u8],
    block_bytes: usize,
    set_scales: impl Fn(&mut Draws, &mut [u8]),
) {
    draws.rng.fill(blocks);
    for block in blocks.chunks_exact_mut(block_bytes) {
        set_scales(draws, block);
    }
}

/// The `set_scales` of a type whose one f16 scale, at `offset`, is positive.
pub fn scale_at(offset: usize, unscaled: f32) -> impl Fn(&mut Draws, &mut [u8]) {
    move |draws, block| put_half(&mut block[offset..], draws.scale(unscaled))
}

/// Like `scale_at`, but for a scale of either sign.
pub fn signed_scale_at(offset: usize, unscaled: f32) -> impl Fn(&mut Draws, &mut [u8]) {
    move |draws, block| put_half(&mut block[offset..], draws.signed_scale(unscaled))
}

/// Floats of `width` bytes, each the difference of two uniform draws.
pub fn generate_floats(
    draws: &mut Draws,
    blocks: &mut [u8],
    width: usize,
    quantize: impl Fn(&[f32], &mut [u8]),
) {
    const BATCH: usize = 256;
    let step = draws.spread * 6f32.sqrt() / 65536.0;
    let (mut pairs, mut weights) = ([[0u16; 2]; BATCH], [0.0; BATCH]);
    for blocks in blocks.chunks_mut(BATCH * width) {
        draws.rng.fill(bytemuck::cast_slice_mut(&mut pairs));
        for (weight, &[a, b]) in weights.iter_mut().zip(&pairs) {
            *weight = step * (f32::from(a) - f32::from(b));
        }
        quantize(&weights[..blocks.len() / width], blocks);
    }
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

/// Weights from 16 bytes whose low nibbles, and then their high ones, index `values`.
#[inline]
pub fn look_up(values: &[i8; 16], scale: f32, bytes: &[u8], weights: &mut [f32; 32]) {
    let scaled = values.map(|value| scale * f32::from(value));
    for (j, &pair) in bytes[..16].iter().enumerate() {
        weights[j] = scaled[usize::from(pair & 15)];
        weights[j + 16] = scaled[usize::from(pair >> 4)];
    }
}
