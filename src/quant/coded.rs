//! Formats whose weights are a scale times a small integer, and their reference decoder. No product
//! of the factors is rounded, so their order does not matter.

use super::Format;
use super::block::{Draws, half_at};

/// 32 neighbouring weights.
pub struct Stretch {
    /// For each 16 weights, the factor beside the block's scale.
    pub sub_scales: [f32; 2],
    /// A signed byte for each weight, the first in the low bits.
    pub codes: [u64; 4],
}

pub trait Coded: 'static {
    /// Weights in a block.
    const LEN: usize = 256;
    const BYTES: usize;

    #[inline(always)]
    fn scale(block: &[u8]) -> f32 {
        half_at(block)
    }

    fn stretch(block: &[u8], index: usize) -> Stretch;

    /// Sizes a block of random bytes.
    fn set_scales(rng: &mut Draws, block: &mut [u8]);
}

pub const fn format<C: Coded>(name: &'static str, id: u32) -> Format {
    Format {
        name,
        id,
        block_len: C::LEN,
        block_bytes: C::BYTES,
        decode: &decode::<C>,
        generate: &|rng, blocks| {
            rng.fill(blocks);
            for block in blocks.chunks_exact_mut(C::BYTES) {
                C::set_scales(rng, block);
            }
        },
        quantize: None,
    }
}

fn decode<C: Coded>(blocks: &[u8], weights: &mut [f32]) {
    let weights = weights.chunks_exact_mut(C::LEN);
    for (block, weights) in blocks.chunks_exact(C::BYTES).zip(weights) {
        let scale = C::scale(block);
        for (index, weights) in weights.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let Stretch { sub_scales, codes } = C::stretch(block, index);
            let codes = bytemuck::cast(codes.map(u64::to_le_bytes));
            widen(sub_scales.map(|own| scale * own), &codes, weights);
        }
    }
}

/// Inlined, this would take each code from a register by itself, in twice the time.
#[inline(never)]
fn widen(scales: [f32; 2], codes: &[[i8; 16]; 2], weights: &mut [f32; 32]) {
    for ((weights, codes), scale) in weights.as_chunks_mut().0.iter_mut().zip(codes).zip(scales) {
        *weights = codes.map(|code| scale * f32::from(code));
    }
}

/// A 1 in each byte.
pub const ONES: u64 = 0x0101_0101_0101_0101;

/// The little-endian number in the `N` bytes at `offset`.
#[inline(always)]
pub fn number<const N: usize>(block: &[u8], offset: usize) -> u64 {
    let mut bytes = [0; 8];
    bytes[..N].copy_from_slice(&block[offset..offset + N]);
    u64::from_le_bytes(bytes)
}

/// `eight(0)` to `eight(3)`.
#[inline(always)]
pub fn four(eight: impl Fn(usize) -> u64) -> [u64; 4] {
    [eight(0), eight(1), eight(2), eight(3)]
}

/// Takes `offset` from each byte, which is under 128, with no borrow from the next.
#[inline(always)]
pub fn less(bytes: u64, offset: u64) -> u64 {
    (bytes + (128 - offset) * ONES) ^ (128 * ONES)
}

/// Each of the low eight bits as a byte.
#[inline(always)]
pub fn bits_as_bytes(bits: u64) -> u64 {
    let in_place = ((bits & 255) * ONES) & 0x8040_2010_0804_0201;
    (in_place + 127 * ONES) >> 7 & ONES
}

/// Negates the bytes, none of them zero, whose bits are set in `signs`.
#[inline(always)]
pub fn with_signs(bytes: u64, signs: u64) -> u64 {
    let negative = bits_as_bytes(signs);
    (bytes ^ (255 * negative)) + negative
}
