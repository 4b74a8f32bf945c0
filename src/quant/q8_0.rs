//! q8_0: an f16 scale, then 32 signed bytes.

use super::{Format, half_at, random_half};

pub static Q8_0: Format = Format {
    name: "q8_0",
    id: 8,
    block_len: 32,
    block_bytes: 34,
    decode,
    generate,
};

fn decode(blocks: &[u8], weights: &mut [f32]) {
    for (block, weights) in blocks.chunks_exact(34).zip(weights.chunks_exact_mut(32)) {
        let scale = half_at(block);
        for (weight, &quant) in weights.iter_mut().zip(&block[2..]) {
            *weight = scale * f32::from(quant as i8);
        }
    }
}

fn generate(rng: &mut fastrand::Rng, blocks: &mut [u8]) {
    rng.fill(blocks);
    for block in blocks.chunks_exact_mut(34) {
        random_half(rng, block, 3e-4);
    }
}
