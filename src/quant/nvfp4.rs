//! nvfp4: four groups of 16 weights. An unsigned eight-bit float (E4M3) for each, then eight bytes
//! for each, with the four-bit floats of mxfp4: weight j in a low nibble, and j + 8 in the high one.

use half::f16;

use super::Format;
use super::block::{Draws, scale};
use super::coded::{Coded, Stretch, format, four, number};
use super::mxfp4::VALUES;

pub static NVFP4: Format = format::<Nvfp4>("nvfp4", 40);

struct Nvfp4;

/// Each byte's value, which is 256 times that of the f16 with the same exponent and fraction. ggml
/// ignores the top bit, but takes 0x7f, a NaN, for zero.
pub static SCALES: [f32; 256] = {
    let (mut scales, mut byte) = ([0.0; 256], 0);
    while byte < 256 {
        scales[byte] = 256.0 * f16::from_bits((byte as u16 & 0x7f) << 7).to_f32_const();
        byte += 1;
    }
    scales[0x7f] = 0.0;
    scales
};

impl Coded for Nvfp4 {
    const LEN: usize = 64;
    const BYTES: usize = 36;

    /// Undoes the doubling of the values.
    #[inline(always)]
    fn scale(_: &[u8]) -> f32 {
        0.5
    }

    #[inline(always)]
    fn stretch(block: &[u8], index: usize) -> Stretch {
        let sub_scale = |half: usize| SCALES[usize::from(block[2 * index + half])];
        Stretch {
            sub_scales: [sub_scale(0), sub_scale(1)],
            codes: four(|i| {
                let nibbles = number::<8>(block, 4 + 16 * index + i / 2 * 8) >> (i % 2 * 4);
                let code = |j: usize| VALUES[(nibbles >> (8 * j)) as usize & 15] as u8;
                u64::from_le_bytes(std::array::from_fn(code))
            }),
        }
    }

    /// The scales of trained weights are subnormal, so one in 64 is eight times as large.
    fn set_scales(rng: &mut Draws, block: &mut [u8]) {
        for byte in &mut block[..4] {
            let value = scale(rng, 4.2) * if *byte < 4 { 8.0 } else { 1.0 };
            *byte = ((f16::from_f32(value / 256.0).to_bits() + 64) >> 7).clamp(1, 0x7e) as u8;
        }
    }
}
