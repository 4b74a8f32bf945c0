//! ggml's block formats: their sizes, reference decoders, quantizers and generated blocks.

mod block;
mod coded;
mod f8_e4m3;
mod floats;
pub mod foreign;
mod iq;
mod k;
mod low_bit;
mod small;
#[cfg(test)]
mod tests;
mod types;

use std::fmt;
use std::hash::{Hash, Hasher};

use anyhow::{Result, ensure};
use fastrand::Rng;
use rayon::prelude::*;

use self::block::Draws;
pub use self::block::SPREAD;
use self::foreign::BuildCodec;
use crate::support::substream;

#[cfg(test)]
pub use block::half_at;
pub use f8_e4m3::F8_E4M3;
pub use floats::*;
pub use iq::*;
pub use k::*;
pub use low_bit::*;
pub use small::*;
pub use types::Types;

/// Every format that qgemv decodes itself, and has kernels for.
pub static FORMATS: &[&Format] = &[
    &Q4_0, &Q4_1, &Q5_0, &Q5_1, &Q8_0, &Q2_K, &Q3_K, &Q4_K, &Q5_K, &Q6_K, &IQ4_NL, &IQ4_XS, &MXFP4,
    &F16, &BF16, &F32, &IQ1_S, &IQ1_M, &IQ2_XXS, &IQ2_XS, &IQ2_S, &IQ3_XXS, &IQ3_S, &TQ1_0, &TQ2_0,
    &NVFP4, &Q1_0, &Q2_0, &F8_E4M3,
];

type Decode = dyn Fn(&[u8], &mut [f32]) + Sync;
type Generate = dyn Fn(&mut Draws, &mut [u8]) + Sync;

/// The code that quantizes weights to the blocks that `llama-quantize` would make.
#[derive(Clone, Copy)]
enum Quantizer {
    /// Turns weights into whole blocks.
    Own(fn(&[f32], &mut [u8])),
    Build(&'static BuildCodec),
}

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
    decode: &'static Decode,
    /// Fills whole blocks with weights that resemble trained ones.
    generate: &'static Generate,
    quantize: Option<Quantizer>,
}

impl Format {
    /// Whether this type is known only to a user's build, and not to qgemv.
    pub fn is_foreign(&self) -> bool {
        !FORMATS.contains(&self)
    }

    /// The build that quantizes to this format because qgemv cannot. It also decodes a foreign format.
    pub fn build(&self) -> Option<&'static BuildCodec> {
        match self.quantize? {
            Quantizer::Own(_) => None,
            Quantizer::Build(build) => Some(build),
        }
    }

    /// A note for results whose reference comes from a build's decoder, and not from qgemv's.
    pub fn reference_note(&self) -> Option<String> {
        let label = &self.build().filter(|_| self.is_foreign())?.label;
        Some(format!(
            "the reference for {} is {label}'s own decoder",
            self.name
        ))
    }

    /// Bytes of `cols` weights, which must be whole blocks.
    pub fn row_bytes(&self, cols: usize) -> usize {
        cols / self.block_len * self.block_bytes
    }

    pub fn decode(&self, blocks: &[u8], weights: &mut [f32]) {
        assert_eq!(blocks.len(), self.row_bytes(weights.len()));
        (self.decode)(blocks, weights);
    }

    /// For a type whose matrices each come with a scale: the largest weight that it can store.
    pub fn scaled_range(&self) -> Option<f32> {
        (self == &F8_E4M3).then_some(f8_e4m3::LARGEST)
    }

    /// The standard deviation of generated weights as stored, before any per-matrix scale.
    pub fn spread(&self) -> f32 {
        self.scaled_range().map_or(SPREAD, |_| f8_e4m3::SPREAD)
    }

    /// `bytes` bytes of generated blocks, the same for the same seed on any number of threads.
    pub fn generate(&self, bytes: usize, seed: u64) -> Vec<u8> {
        let mut blocks = vec![0; bytes];
        self.fill(&mut blocks, self.spread(), seed);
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

    /// Makes sure that weights can be generated in this format.
    pub fn check_generator(&'static self) -> Result<()> {
        let build = self.build().filter(|_| self.is_foreign());
        build.map_or(Ok(()), |build| {
            build.sample_blocks(&self.entry(), 0.0).map(drop)
        })
    }

    /// Makes sure that weights can be quantized to this format.
    pub fn check_quantizer(&self) -> Result<()> {
        ensure!(
            self.quantize.is_some(),
            "qgemv cannot quantize to {}, only to {}; --ggml adds each type of that build",
            self.name,
            Vec::from_iter(Types::default().quantizable().map(|format| format.name)).join(", ")
        );
        Ok(())
    }

    /// Requantizes `blocks` from the format `from` to this format. They hold rows of `cols`
    /// weights, and a row must be whole blocks in both formats.
    pub fn convert(&'static self, from: &Format, blocks: &[u8], cols: usize) -> Result<Vec<u8>> {
        self.check_quantizer()?;
        assert!(cols.is_multiple_of(self.block_len));
        let decoded = |blocks: &[u8], weights: &mut Vec<f32>| {
            weights.resize(blocks.len() / from.block_bytes * from.block_len, 0.0);
            from.decode(blocks, weights);
        };
        let rows = blocks.len() / from.row_bytes(cols);
        let mut converted = vec![0; rows * self.row_bytes(cols)];
        if let Some(Quantizer::Own(quantize)) = self.quantize {
            let rows = converted.par_chunks_mut(self.row_bytes(cols));
            let rows = rows.zip(blocks.par_chunks(from.row_bytes(cols)));
            rows.for_each_init(Vec::new, |weights, (converted, blocks)| {
                decoded(blocks, weights);
                quantize(weights, converted);
            });
        } else if let Some(build) = self.build() {
            /// Rows in one request: enough to keep all of the worker's threads busy.
            const ROWS: usize = 256;
            let mut weights = Vec::new();
            let pieces = converted.chunks_mut(ROWS * self.row_bytes(cols));
            for (converted, blocks) in pieces.zip(blocks.chunks(ROWS * from.row_bytes(cols))) {
                decoded(blocks, &mut weights);
                build.quantize(&self.entry(), cols, &weights, converted)?;
            }
        }
        Ok(converted)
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

/// Serializes a format as its name. A format that only a build knows takes its sizes along, so that
/// a worker needs no list of types.
pub mod by_name {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    use super::foreign::TypeEntry;
    use super::{Format, Types};

    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Written {
        Name(String),
        Foreign(TypeEntry),
    }

    pub fn serialize<S: Serializer>(format: &Format, to: S) -> Result<S::Ok, S::Error> {
        match format.is_foreign() {
            false => Written::Name(format.name.into()).serialize(to),
            true => Written::Foreign(format.entry()).serialize(to),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<&'static Format, D::Error> {
        match Written::deserialize(from)? {
            Written::Name(name) => Types::default().format(&name).map_err(D::Error::custom),
            Written::Foreign(entry) => entry
                .to_format(None)
                .ok_or_else(|| D::Error::custom("no decoder")),
        }
    }
}
