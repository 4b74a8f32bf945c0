//! ggml's block formats: their sizes, reference decoders, quantizers and generated blocks.

mod bf16;
mod block;
mod coded;
mod f16;
mod f32;
mod iq;
mod iq4_nl;
mod iq4_xs;
mod low_bit;
mod mxfp4;
mod nvfp4;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_1;
mod q4_k;
mod q5_0;
mod q5_1;
mod q5_k;
mod q6_k;
mod q8_0;
#[cfg(test)]
mod tests;
mod types;

use std::fmt;
use std::hash::{Hash, Hasher};

use anyhow::{Result, anyhow};
use fastrand::Rng;
use rayon::prelude::*;

use self::block::Draws;
pub use self::block::SPREAD;
use crate::random::substream;
use crate::suggest;

pub use bf16::BF16;
#[cfg(test)]
pub use block::half_at;
pub use f16::F16;
pub use f32::F32;
pub use iq::{IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
pub use iq4_nl::IQ4_NL;
pub use iq4_xs::IQ4_XS;
pub use low_bit::{Q1_0, Q2_0, TQ1_0, TQ2_0};
pub use mxfp4::MXFP4;
pub use nvfp4::NVFP4;
pub use q2_k::Q2_K;
pub use q3_k::Q3_K;
pub use q4_0::Q4_0;
pub use q4_1::Q4_1;
pub use q4_k::Q4_K;
pub use q5_0::Q5_0;
pub use q5_1::Q5_1;
pub use q5_k::Q5_K;
pub use q6_k::Q6_K;
pub use q8_0::Q8_0;
pub use types::Type;

/// The formats that unpack to scales and small integers, for kernels to be built on.
pub mod unpacked {
    pub use super::coded::{Coded, Stretch};
    pub use super::iq::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs};
    pub use super::low_bit::{Q1, Q2, Tq1, Tq2};
    pub use super::nvfp4::Nvfp4;
}

/// Every format that can be decoded, and so checked and measured.
pub static FORMATS: &[&Format] = &[
    &Q4_0, &Q4_1, &Q5_0, &Q5_1, &Q8_0, &Q2_K, &Q3_K, &Q4_K, &Q5_K, &Q6_K, &IQ4_NL, &IQ4_XS, &MXFP4,
    &F16, &BF16, &F32, &IQ1_S, &IQ1_M, &IQ2_XXS, &IQ2_XS, &IQ2_S, &IQ3_XXS, &IQ3_S, &TQ1_0, &TQ2_0,
    &NVFP4, &Q1_0, &Q2_0,
];

/// The formats that weights can be quantized to.
pub fn quantizable() -> impl Iterator<Item = &'static Format> {
    FORMATS
        .iter()
        .copied()
        .filter(|format| format.quantize.is_some())
}

/// Turns weights into whole blocks.
type Quantize = fn(&[f32], &mut [u8]);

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
    generate: fn(&mut Draws, &mut [u8]),
    /// Gives the blocks that `llama-quantize` does.
    quantize: Option<Quantize>,
}

impl Format {
    /// Finds a format by its name, in any letter case.
    pub fn by_name(name: &str) -> Result<&'static Self> {
        let mut formats = FORMATS.iter().copied();
        formats
            .find(|format| format.name.eq_ignore_ascii_case(name))
            .ok_or_else(|| {
                let names: Vec<_> = FORMATS.iter().map(|format| format.name).collect();
                let hint = suggest::nearest(name, names.iter().copied());
                let cause = match types::is_undecoded(name) {
                    true => format!("qgemv can count the bytes of {name}, but not decode it"),
                    false => format!("unknown type {name:?}{hint}"),
                };
                anyhow!("{cause}\nThe types are {}", names.join(", "))
            })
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
        self.fill(&mut blocks, SPREAD, seed);
        blocks
    }

    /// Fills whole blocks with generated weights whose standard deviation is about `spread`.
    pub fn fill(&self, blocks: &mut [u8], spread: f32, seed: u64) {
        let stretches = blocks.par_chunks_mut(4096 * self.block_bytes).enumerate();
        stretches.for_each(|(index, stretch)| {
            let rng = Rng::with_seed(substream(seed, index as u64));
            (self.generate)(&mut Draws { rng, spread }, stretch);
        });
    }

    /// Makes sure that weights can be quantized to this format.
    pub fn check_quantizer(&self) -> Result<()> {
        self.quantizer().map(drop)
    }

    /// `blocks` of the format `from`, quantized to this one. They must be whole blocks of both.
    pub fn convert(&self, from: &Format, blocks: &[u8]) -> Result<Vec<u8>> {
        /// Weights that stay in the first cache between the two steps.
        const BATCH: usize = 4096;
        let quantize = self.quantizer()?;
        let count = |blocks: &[u8]| blocks.len() / from.block_bytes * from.block_len;
        assert!(count(blocks).is_multiple_of(self.block_len));
        let mut converted = vec![0; self.row_bytes(count(blocks))];
        let batches = converted
            .par_chunks_mut(self.row_bytes(BATCH))
            .zip(blocks.par_chunks(from.row_bytes(BATCH)));
        batches.for_each_init(
            || vec![0.0; BATCH],
            |weights, (converted, blocks)| {
                let weights = &mut weights[..count(blocks)];
                from.decode(blocks, weights);
                quantize(weights, converted);
            },
        );
        Ok(converted)
    }

    fn quantizer(&self) -> Result<Quantize> {
        self.quantize.ok_or_else(|| {
            let names: Vec<_> = quantizable().map(|format| format.name).collect();
            anyhow!(
                "qgemv cannot quantize to {}, only to {}",
                self.name,
                names.join(", ")
            )
        })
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
