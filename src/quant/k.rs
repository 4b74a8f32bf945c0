//! The K-quants and iq4_xs. A block is 256 weights, in groups that each have a scale of their own.

use std::array::from_fn;

use super::Format;
use super::block::{Draws, block_format, half_at, look_up, put_half, signed_scale_at};
use super::small::IQ4_VALUES;

pub static Q2_K: Format = block_format!("q2_K", 10, q2_k, scale_and_min_at(80, 14.5, 1.5));
pub static Q3_K: Format = block_format!("q3_K", 11, q3_k, signed_scale_at(108, 43.0));
pub static Q4_K: Format = block_format!("q4_K", 12, q4_k, scale_and_min_at(0, 270.0, 7.5));
pub static Q5_K: Format = block_format!("q5_K", 13, q5_k, scale_and_min_at(0, 550.0, 15.5));
pub static Q6_K: Format = block_format!("q6_K", 14, q6_k, signed_scale_at(208, 1370.0));
pub static IQ4_XS: Format = block_format!("iq4_xs", 23, iq4_xs, signed_scale_at(0, 1240.0));

/// A byte for each of 16 groups, with its scale in the low nibble and its minimum in the high one;
/// 64 bytes of two-bit quants; an f16 for the scales and one for the minima.
fn q2_k(block: &[u8; 84], weights: &mut [f32; 256]) {
    let (d, dmin) = (half_at(&block[80..]), half_at(&block[82..]));
    let quants = unpack::<2, 32>(&block[16..80]);
    for (group, weights) in weights.chunks_exact_mut(16).enumerate() {
        let scale = d * f32::from(block[group] & 15);
        let min = dmin * f32::from(block[group] >> 4);
        for (weight, &quant) in weights.iter_mut().zip(&quants[16 * group..]) {
            *weight = scale * f32::from(quant) - min;
        }
    }
}

/// 32 bytes of high bits and 64 of low bit pairs, for quants offset by 4; 12 bytes of six-bit
/// scales for 16 groups, offset by 32; an f16 for the scales.
fn q3_k(block: &[u8; 110], weights: &mut [f32; 256]) {
    let d = half_at(&block[108..]);
    let high = unpack::<1, 32>(&block[..32]);
    let low = unpack::<2, 32>(&block[32..96]);
    for (group, weights) in weights.chunks_exact_mut(16).enumerate() {
        let scale_low = block[96 + group % 8] >> (4 * (group / 8)) & 15;
        let scale_high = block[104 + group % 4] >> (2 * (group / 4)) & 3;
        let scale = d * f32::from((scale_low | scale_high << 4) as i8 - 32);
        for (weight, j) in weights.iter_mut().zip(16 * group..) {
            *weight = scale * f32::from((low[j] | high[j] << 2) as i8 - 4);
        }
    }
}

/// An f16 for the scales and one for the minima; 12 bytes of six-bit scales and minima for 8
/// groups; 128 bytes of nibbles.
fn q4_k(block: &[u8; 144], weights: &mut [f32; 256]) {
    apply_scales(block, &unpack::<4, 32>(&block[16..]), weights);
}

/// q4_K with 32 bytes of fifth bits before its nibbles.
fn q5_k(block: &[u8; 176], weights: &mut [f32; 256]) {
    let high = unpack::<1, 32>(&block[16..48]);
    let low = unpack::<4, 32>(&block[48..]);
    apply_scales(block, &from_fn(|j| low[j] | high[j] << 4), weights);
}

/// 128 bytes of low nibbles and 64 of high bit pairs, for quants offset by 32; a signed byte of
/// scale for each of 16 groups; an f16 for the scales.
fn q6_k(block: &[u8; 210], weights: &mut [f32; 256]) {
    let d = half_at(&block[208..]);
    let low = unpack::<4, 64>(&block[..128]);
    let high = unpack::<2, 32>(&block[128..192]);
    for (group, weights) in weights.chunks_exact_mut(16).enumerate() {
        let scale = d * f32::from(block[192 + group] as i8);
        for (weight, j) in weights.iter_mut().zip(16 * group..) {
            *weight = scale * f32::from((low[j] | high[j] << 4) as i8 - 32);
        }
    }
}

/// An f16 for the scales; 2 bytes of high bit pairs and 4 of low nibbles, for the scales of 8
/// groups, offset by 32; 16 bytes of iq4_nl indices for each group.
fn iq4_xs(block: &[u8; 136], weights: &mut [f32; 256]) {
    let d = half_at(block);
    for (group, weights) in weights.as_chunks_mut().0.iter_mut().enumerate() {
        let high = block[2 + group / 4] >> (2 * (group % 4)) & 3;
        let low = block[4 + group / 2] >> (4 * (group % 2)) & 15;
        let scale = d * f32::from((low | high << 4) as i8 - 32);
        look_up(&IQ4_VALUES, scale, &block[8 + 16 * group..], weights);
    }
}

/// Generates the f16s for the scales and the minima, which take the `middle` quant to about zero.
fn scale_and_min_at(offset: usize, unscaled: f32, middle: f32) -> impl Fn(&mut Draws, &mut [u8]) {
    move |draws, block| {
        let d = draws.scale(unscaled);
        put_half(&mut block[offset..], d);
        put_half(&mut block[offset + 2..], middle * d * draws.jitter());
    }
}

/// Turns quants into weights by the first 16 bytes of a block of q4_K or q5_K.
#[inline(always)]
fn apply_scales(block: &[u8], quants: &[u8; 256], weights: &mut [f32; 256]) {
    let (d, dmin) = (half_at(block), half_at(&block[2..]));
    for (group, weights) in weights.chunks_exact_mut(32).enumerate() {
        let (scale, min) = scale_and_min(&block[4..16], group);
        let (scale, min) = (d * f32::from(scale), dmin * f32::from(min));
        for (weight, &quant) in weights.iter_mut().zip(&quants[32 * group..]) {
            *weight = scale * f32::from(quant) - min;
        }
    }
}

/// Unpacks a group's six-bit scale and minimum. Groups 0 to 3 take the low six bits of the first
/// eight bytes. Groups 4 to 7 take a nibble of the last four bytes, below the two bits left over in
/// the first eight.
fn scale_and_min(packed: &[u8], group: usize) -> (u8, u8) {
    let [scale, min, rest] = [0, 4, 8].map(|start| packed[start + group % 4]);
    if group < 4 {
        (scale & 63, min & 63)
    } else {
        (rest & 15 | scale >> 6 << 4, rest >> 4 | min >> 6 << 4)
    }
}

/// Unpacks 256 fields of `BITS` bits. Each run of `RUN` bytes gives the lowest field of every byte,
/// then the next field of every byte, and so on.
#[inline(always)]
fn unpack<const BITS: usize, const RUN: usize>(bytes: &[u8]) -> [u8; 256] {
    let mut fields = [0; 256];
    for (index, fields) in fields.chunks_exact_mut(RUN).enumerate() {
        let (run, shift) = (index * BITS / 8, index * BITS % 8);
        for (field, byte) in fields.iter_mut().zip(&bytes[run * RUN..][..RUN]) {
            *field = byte >> shift & ((1 << BITS) - 1);
        }
    }
    fields
}
