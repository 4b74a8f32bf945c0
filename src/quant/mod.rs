//! ggml's block formats: their sizes, reference decoders, and generated blocks.

mod q4_0;
mod q8_0;

use std::fmt;
use std::hash::{Hash, Hasher};

use anyhow::{Result, anyhow};
use fastrand::Rng;
use half::f16;
use rayon::prelude::*;

use crate::random::substream;

pub use q4_0::Q4_0;
pub use q8_0::Q8_0;

/// Every format that can be decoded, and so checked and measured.
pub static FORMATS: &[&Format] = &[&Q4_0, &Q8_0];

/// One of ggml's tensor types.
pub struct Format {
    /// As ggml spells it: `q4_0`, `q4_K`.
    pub name: &'static str,
    /// The value of `enum ggml_type`.
    pub id: u32,
    /// Weights in a block.
    pub block_len: usize,
    pub block_bytes: usize,
    /// Decodes whole blocks into their weights.
    decode: fn(&[u8], &mut [f32]),
    /// Fills whole blocks with weights that resemble trained ones.
    generate: fn(&mut Rng, &mut [u8]),
}

impl Format {
    /// Finds a format by its name, in any letter case.
    pub fn by_name(name: &str) -> Result<&'static Self> {
        let mut formats = FORMATS.iter().copied();
        formats
            .find(|format| format.name.eq_ignore_ascii_case(name))
            .ok_or_else(|| anyhow!("unknown type {name:?}"))
    }

    /// Bytes of `cols` weights, which must be whole blocks.
    pub fn row_bytes(&self, cols: usize) -> usize {
        cols / self.block_len * self.block_bytes
    }

    pub fn decode(&self, blocks: &[u8], weights: &mut [f32]) {
        assert_eq!(blocks.len(), self.row_bytes(weights.len()));
        (self.decode)(blocks, weights);
    }

    /// `bytes` bytes of generated blocks, the same for the same seed on any number of threads.
    pub fn generate(&self, bytes: usize, seed: u64) -> Vec<u8> {
        let mut blocks = vec![0; bytes];
        let stretches = blocks.par_chunks_mut(4096 * self.block_bytes).enumerate();
        stretches.for_each(|(index, stretch)| {
            (self.generate)(&mut Rng::with_seed(substream(seed, index as u64)), stretch);
        });
        blocks
    }
}

impl PartialEq for Format {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Format {}

impl Hash for Format {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl fmt::Debug for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Serializes a format as its name.
pub mod by_name {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use super::Format;

    pub fn serialize<S: Serializer>(format: &Format, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(format.name)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<&'static Format, D::Error> {
        Format::by_name(&String::deserialize(from)?).map_err(D::Error::custom)
    }
}

/// The f16 at the start of `bytes`.
fn half_at(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Writes an f16 within half of `typical` either way at the start of `bytes`.
fn random_half(rng: &mut Rng, bytes: &mut [u8], typical: f32) {
    bytes[..2].copy_from_slice(&f16::from_f32(typical * (0.5 + rng.f32())).to_le_bytes());
}
