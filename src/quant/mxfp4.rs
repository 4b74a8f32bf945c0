//! mxfp4: a byte of exponent, then four-bit floats (E2M1) in the order of q4_0.

use super::Format;
use super::block::{Draws, block_format, look_up};

pub static MXFP4: Format = block_format!("mxfp4", 39, decode, set_scales);

/// Twice the floats' values, which makes them whole.
pub const VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

fn decode(block: &[u8; 17], weights: &mut [f32; 32]) {
    // 2^(exponent - 128), which is subnormal for the first two.
    let scale = f32::from_bits(match u32::from(block[0]) {
        exponent @ 0..2 => 1 << (21 + exponent),
        exponent => (exponent - 1) << 23,
    });
    look_up(&VALUES, scale, &block[1..], weights);
}

/// Five neighbouring exponents, which give the spread to within a factor of the root of two.
fn set_scales(rng: &mut Draws, block: &mut [u8; 17]) {
    let middle = (rng.spread * 0.117).to_bits() >> 23;
    block[0] = middle as u8 + rng.u8(..5) - 1;
}
