//! q5_K: q4_K with 32 bytes of fifth bits before its nibbles.

use super::Format;
use super::block::{Draws, block_format, jitter, put_half, scale, unpack};
use super::q4_k::apply_scales;

pub static Q5_K: Format = block_format!("q5_K", 13, decode, set_scales);

fn decode(block: &[u8; 176], weights: &mut [f32; 256]) {
    let (high, low) = (
        unpack::<1, 32>(&block[16..48]),
        unpack::<4, 32>(&block[48..]),
    );
    apply_scales(
        block,
        &std::array::from_fn(|j| low[j] | high[j] << 4),
        weights,
    );
}

fn set_scales(rng: &mut Draws, block: &mut [u8; 176]) {
    let d = scale(rng, 550.0);
    put_half(block, d);
    put_half(&mut block[2..], 15.5 * d * jitter(rng));
}
