//! q4_0: an f16 scale, then 16 bytes. Byte j holds weight j in its low nibble and weight j + 16 in
//! its high one, both offset by 8.

use super::{Format, half_at, random_half};

pub static Q4_0: Format = Format {
    name: "q4_0",
    id: 2,
    block_len: 32,
    block_bytes: 18,
    decode,
    generate,
};

fn decode(blocks: &[u8], weights: &mut [f32]) {
    for (block, weights) in blocks.chunks_exact(18).zip(weights.chunks_exact_mut(32)) {
        let scale = half_at(block);
        for (j, &pair) in block[2..].iter().enumerate() {
            weights[j] = scale * f32::from((pair & 15) as i8 - 8);
            weights[j + 16] = scale * f32::from((pair >> 4) as i8 - 8);
        }
    }
}

fn generate(rng: &mut fastrand::Rng, blocks: &mut [u8]) {
    rng.fill(blocks);
    for block in blocks.chunks_exact_mut(18) {
        random_half(rng, block, 5e-3);
    }
}
