//! The binary and ternary types: one f16 scale for a block, and no sub-scales.
//!
//! Two bits can also hold a weight of 2, which ggml's quantizers never write. Generated blocks have
//! it, and a scale of either sign to keep their mean at zero.

use super::Format;
use super::block::{Draws, half_at, put_half, scale, signed_scale};
use super::coded::{Coded, ONES, Stretch, bits_as_bytes, format, four, less, number};

pub static Q1_0: Format = format::<Q1>("q1_0", 41);
pub static Q2_0: Format = format::<Q2>("q2_0", 42);
pub static TQ1_0: Format = format::<Tq1>("tq1_0", 34);
pub static TQ2_0: Format = format::<Tq2>("tq2_0", 35);

/// From eight weights at a time, offset by 1.
#[inline(always)]
fn offset_by_one(eight: impl Fn(usize) -> u64) -> Stretch {
    Stretch {
        sub_scales: [1.0; 2],
        codes: four(|i| less(eight(i), 1)),
    }
}

/// The scale, then a bit for each weight: 1 if it is set, else -1.
struct Q1;

impl Coded for Q1 {
    const LEN: usize = 128;
    const BYTES: usize = 18;

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        let bits = number::<4>(block, 2 + 4 * index);
        offset_by_one(|i| 2 * bits_as_bytes(bits >> (8 * i)))
    }

    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        put_half(block, scale(rng, 1.0));
    }
}

/// The scale, then two bits for each weight, in order.
struct Q2;

impl Coded for Q2 {
    const LEN: usize = 64;
    const BYTES: usize = 18;

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        offset_by_one(|i| {
            let bits = number::<2>(block, 2 + 8 * index + 2 * i);
            let fours = (bits | bits << 24) & 0xff_0000_00ff;
            let twos = (fours | fours << 12) & 0x000f_000f_000f_000f;
            (twos | twos << 6) & (3 * ONES)
        })
    }

    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        put_half(block, signed_scale(rng, 1.22));
    }
}

/// Runs of 32, 16 and 4 bytes, then the scale. A byte is a fraction of 256 whose digits in base 3
/// are weights: five, or four in the last run. A run gives all its first digits, then the next.
struct Tq1;

impl Coded for Tq1 {
    const BYTES: usize = 54;

    #[inline(always)]
    fn scale(block: &[u8]) -> f32 {
        half_at(&block[52..])
    }

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        let digits = |bytes: u64, place: usize| {
            const EVEN: u64 = 0x00ff_00ff_00ff_00ff;
            let tripled = |bytes: u64| 3 * (((bytes & EVEN) * [1, 3, 9, 27, 81][place]) & EVEN);
            tripled(bytes) >> 8 & EVEN | tripled(bytes >> 8) & !EVEN
        };
        offset_by_one(|i| match 4 * index + i {
            0..20 => digits(number::<8>(block, 8 * i), index),
            eight @ 20..30 => digits(number::<8>(block, 32 + i % 2 * 8), eight / 2 - 10),
            _ => {
                let (bytes, place) = (number::<4>(block, 48), i % 2 * 2);
                digits(bytes, place) | digits(bytes, place + 1) << 32
            }
        })
    }

    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        put_half(&mut block[52..], scale(rng, 0.82));
    }
}

/// Two bits for each weight, in the order of q2_K, then the scale.
struct Tq2;

impl Coded for Tq2 {
    const BYTES: usize = 66;

    #[inline(always)]
    fn scale(block: &[u8]) -> f32 {
        half_at(&block[64..])
    }

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        offset_by_one(|i| {
            number::<8>(block, index / 4 * 32 + 8 * i) >> (index % 4 * 2) & (3 * ONES)
        })
    }

    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        put_half(&mut block[64..], signed_scale(rng, 1.22));
    }
}
