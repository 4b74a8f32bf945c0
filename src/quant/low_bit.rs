//! The binary and ternary types, which have one f16 scale for a block, and nvfp4.
//!
//! Two bits can also hold a weight of 2, which ggml's quantizers never write. Generated blocks
//! include that weight, and so have scales of either sign to keep their mean at zero.

use half::f16;

use super::Format;
use super::block::{Draws, block_format, half_at, scale_at, signed_scale_at};
use super::coded::{ONES, bits_as_bytes, expand, four, less, number};
use super::small::FP4_VALUES;

pub static Q1_0: Format = block_format!("q1_0", 41, q1_0, scale_at(0, 1.0));
pub static Q2_0: Format = block_format!("q2_0", 42, q2_0, signed_scale_at(0, 1.22));
pub static TQ1_0: Format = block_format!("tq1_0", 34, tq1_0, scale_at(52, 0.82));
pub static TQ2_0: Format = block_format!("tq2_0", 35, tq2_0, signed_scale_at(64, 1.22));
pub static NVFP4: Format = block_format!("nvfp4", 40, nvfp4, nvfp4_scales);

/// Fills `weights` from codes that are offset by 1. `eight` returns eight codes, given the index of
/// a stretch of 32 weights and the index of a quarter within that stretch.
#[inline(always)]
fn offset_by_one(scale: f32, weights: &mut [f32], eight: impl Fn(usize, usize) -> u64) {
    expand(scale, weights, |index| {
        ([1.0; 2], four!(i => less(eight(index, i), 1)))
    });
}

/// The scale, then a bit for each weight: 1 if it is set, else -1.
fn q1_0(block: &[u8; 18], weights: &mut [f32; 128]) {
    offset_by_one(half_at(block), weights, |index, i| {
        2 * bits_as_bytes(number::<4>(block, 2 + 4 * index) >> (8 * i))
    });
}

/// The scale, then two bits for each weight, in order.
fn q2_0(block: &[u8; 18], weights: &mut [f32; 64]) {
    offset_by_one(half_at(block), weights, |index, i| {
        let bits = number::<2>(block, 2 + 8 * index + 2 * i);
        let fours = (bits | bits << 24) & 0xff_0000_00ff;
        let twos = (fours | fours << 12) & 0x000f_000f_000f_000f;
        (twos | twos << 6) & (3 * ONES)
    });
}

/// Runs of 32, 16 and 4 bytes, then the scale. A byte is a fraction of 256 whose digits in base 3 are
/// weights: five, or four in the last run. A run gives the first digit of every byte, then the second.
fn tq1_0(block: &[u8; 54], weights: &mut [f32; 256]) {
    let digits = |bytes: u64, place: usize| {
        const EVEN: u64 = 0x00ff_00ff_00ff_00ff;
        let tripled = |bytes: u64| 3 * (((bytes & EVEN) * [1, 3, 9, 27, 81][place]) & EVEN);
        tripled(bytes) >> 8 & EVEN | tripled(bytes >> 8) & !EVEN
    };
    offset_by_one(half_at(&block[52..]), weights, |index, i| {
        match 4 * index + i {
            0..20 => digits(number::<8>(block, 8 * i), index),
            eight @ 20..30 => digits(number::<8>(block, 32 + i % 2 * 8), eight / 2 - 10),
            _ => {
                let (bytes, place) = (number::<4>(block, 48), i % 2 * 2);
                digits(bytes, place) | digits(bytes, place + 1) << 32
            }
        }
    });
}

/// Two bits for each weight, in the order of q2_K, then the scale.
fn tq2_0(block: &[u8; 66], weights: &mut [f32; 256]) {
    offset_by_one(half_at(&block[64..]), weights, |index, i| {
        number::<8>(block, index / 4 * 32 + 8 * i) >> (index % 4 * 2) & (3 * ONES)
    });
}

/// An unsigned eight-bit float (E4M3) for each of four groups of 16 weights. Then eight bytes for each
/// group, with the four-bit floats of mxfp4: weight j in a low nibble, and j + 8 in the high nibble.
fn nvfp4(block: &[u8; 36], weights: &mut [f32; 64]) {
    // The scale of 0.5 undoes the doubling in `FP4_VALUES`.
    expand(0.5, weights, |index| {
        let sub_scale = |half: usize| NVFP4_SCALES[usize::from(block[2 * index + half])];
        let codes = four!(i => {
            let nibbles = number::<8>(block, 4 + 16 * index + i / 2 * 8) >> (i % 2 * 4);
            let code = |j: usize| FP4_VALUES[(nibbles >> (8 * j)) as usize & 15] as u8;
            u64::from_le_bytes(std::array::from_fn(code))
        });
        ([sub_scale(0), sub_scale(1)], codes)
    });
}

/// Each byte's value, which is 256 times that of the f16 with the same exponent and fraction. ggml
/// ignores the top bit, but takes 0x7f, a NaN, for zero.
pub static NVFP4_SCALES: [f32; 256] = {
    let (mut scales, mut byte) = ([0.0; 256], 0);
    while byte < 256 {
        scales[byte] = 256.0 * f16::from_bits((byte as u16 & 0x7f) << 7).to_f32_const();
        byte += 1;
    }
    scales[0x7f] = 0.0;
    scales
};

/// Generates scales. Those of trained weights are subnormal, so one in 64 is made eight times as large.
fn nvfp4_scales(draws: &mut Draws, block: &mut [u8]) {
    for byte in &mut block[..4] {
        let value = draws.scale(4.2) * if *byte < 4 { 8.0 } else { 1.0 };
        *byte = ((f16::from_f32(value / 256.0).to_bits() + 64) >> 7).clamp(1, 0x7e) as u8;
    }
}
