//! iq4_nl: the layout of q4_0, with each nibble an index into a table of uneven steps.

use super::Format;
use super::block::{Draws, block_format, half_at, look_up, put_half, signed_scale};

pub static IQ4_NL: Format = block_format!("iq4_nl", 20, decode, set_scales);

pub(super) const VALUES: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];

fn decode(block: &[u8; 18], weights: &mut [f32; 32]) {
    look_up(&VALUES, half_at(block), &block[2..], weights);
}

fn set_scales(rng: &mut Draws, block: &mut [u8; 18]) {
    put_half(block, signed_scale(rng, 67.0));
}
