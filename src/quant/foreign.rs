//! What a user's build of ggml adds to qgemv's formats: the types that only that build knows, and
//! its quantizers.

use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::block::{Draws, SPREAD};
use super::{Format, Quantizer, Types};
use crate::support::normal;

/// The name and size of a value of `enum ggml_type`, as in a build's table of types.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TypeEntry {
    pub id: u32,
    pub name: String,
    pub block_len: usize,
    pub block_bytes: usize,
    pub has_decoder: bool,
}

impl TypeEntry {
    /// The type's name, or `type_ID` if the name is taken or would not do as a flag's value or in a macro.
    pub(super) fn usable_name(&self) -> String {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let is_taken = Types::default()
            .named(&self.name)
            .is_some_and(|known| known.id != self.id);
        match self.name.is_empty() || is_taken || !self.name.chars().all(is_plain) {
            true => format!("type_{}", self.id),
            false => self.name.clone(),
        }
    }

    /// How this type differs from `kind`, which has the same id, as words to follow the build's name.
    pub fn difference(&self, kind: &Format) -> Option<String> {
        let is_same = self.usable_name().eq_ignore_ascii_case(kind.name)
            && (self.block_len, self.block_bytes) == (kind.block_len, kind.block_bytes);
        (!is_same).then(|| {
            format!(
                "has type {} as {} of {} weights in {} bytes, not {} of {} in {}",
                self.id,
                self.name,
                self.block_len,
                self.block_bytes,
                kind.name,
                kind.block_len,
                kind.block_bytes
            )
        })
    }

    /// Makes a format that `build` decodes and generates. `None` if the type has no decoder. A worker
    /// passes no build, since it needs only the sizes, and there every weight decodes as NaN.
    ///
    /// The format is never freed, since shapes are copied freely and each refers to its format.
    pub(super) fn to_format(&self, build: Option<&'static BuildCodec>) -> Option<&'static Format> {
        let name = self.has_decoder.then(|| self.usable_name())?;
        let kind: &Self = Box::leak(Box::new(Self { name, ..*self }));
        let decode = move |blocks: &[u8], weights: &mut [f32]| {
            if build.is_none_or(|build| build.decode(kind, blocks, weights).is_err()) {
                weights.fill(f32::NAN);
            }
        };
        // Quantizing every block could take minutes, so blocks are drawn from a few sample rows.
        // Each doubling of the spread has its own sample, made on first use.
        let (samples, len) = ([const { OnceLock::new() }; 64], kind.block_bytes);
        let generate = move |draws: &mut Draws, blocks: &mut [u8]| {
            let power = (draws.spread / SPREAD).log2().round().clamp(-32.0, 31.0);
            let sample = || build?.note_failure(build?.sample_blocks(kind, power)).ok();
            let samples = samples[(power + 32.0) as usize]
                .get_or_init(|| sample().unwrap_or_else(|| vec![0; len]));
            for block in blocks.chunks_exact_mut(len) {
                let index = draws.rng.usize(..samples.len() / len);
                block.copy_from_slice(&samples[index * len..][..len]);
            }
        };
        Some(Box::leak(Box::new(Format {
            name: &kind.name,
            id: kind.id,
            block_len: kind.block_len,
            block_bytes: kind.block_bytes,
            decode: Box::leak(Box::new(decode)),
            generate: Box::leak(Box::new(generate)),
            quantize: build.map(Quantizer::Build),
        })))
    }
}

/// Calls the decoders and quantizers of a build.
pub trait Codec: Send + Sync {
    fn decode(&self, id: u32, blocks: &[u8], weights: &mut [f32]) -> Result<()>;

    /// `weights` are whole rows of `cols`.
    fn quantize(&self, id: u32, cols: usize, weights: &[f32], blocks: &mut [u8]) -> Result<()>;
}

/// The decoders and quantizers of one build.
pub struct BuildCodec {
    /// As in `--ggml LABEL=DIR`.
    pub label: String,
    /// A value that changes whenever the build does.
    pub identity: String,
    pub codec: Box<dyn Codec>,
    /// The first failure of a decoder or a generator, since neither can return an error.
    pub failure: OnceLock<String>,
}

impl BuildCodec {
    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |why| bail!("{why}"))
    }

    fn note_failure<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| _ = self.failure.set(format!("{error:#}")))
    }

    fn decode(&self, kind: &TypeEntry, blocks: &[u8], weights: &mut [f32]) -> Result<()> {
        self.check()?;
        let failed = || format!("{} cannot decode {}", self.label, kind.name);
        self.note_failure((self.codec.decode(kind.id, blocks, weights)).with_context(failed))
    }

    pub(super) fn quantize(
        &self,
        kind: &TypeEntry,
        cols: usize,
        weights: &[f32],
        blocks: &mut [u8],
    ) -> Result<()> {
        let failed = || format!("{} cannot quantize to {}", self.label, kind.name);
        (self.codec.quantize(kind.id, cols, weights, blocks)).with_context(failed)
    }

    /// Has the build quantize normally distributed weights, 2 to the `power` times as large as
    /// usual. Random bytes might hold codes that the type does not allow, on which the build's
    /// decoder and a correct kernel need not agree.
    pub(super) fn sample_blocks(&self, kind: &TypeEntry, power: f32) -> Result<Vec<u8>> {
        const ROWS: usize = 16;
        let cols = 4096_usize.next_multiple_of(kind.block_len);
        let (mut rng, spread) = (Rng::with_seed(0), SPREAD * power.exp2());
        let mut weights = Vec::from_iter((0..ROWS * cols).map(|_| spread * normal(&mut rng)));
        let mut blocks = vec![0; weights.len() / kind.block_len * kind.block_bytes];
        self.quantize(kind, cols, &weights, &mut blocks)?;
        self.decode(kind, &blocks, &mut weights)?;
        // Weights beyond the type's range may not be finite. Zeros take the place of their blocks.
        let decoded = blocks
            .chunks_mut(kind.block_bytes)
            .zip(weights.chunks(kind.block_len));
        let beyond = decoded.filter(|(_, weights)| !weights.iter().all(|w| w.is_finite()));
        beyond.for_each(|(block, _)| block.fill(0));
        ensure!(
            power != 0.0
                || weights.iter().all(|weight| weight.is_finite())
                    && weights.iter().any(|&w| w != 0.0),
            "the build's quantizer and decoder of {} give only zeros, or weights that are not finite",
            kind.name
        );
        Ok(blocks)
    }
}
