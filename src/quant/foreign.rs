//! What a user's build of ggml lends: the types that only it knows, and its quantizers.
//!
//! Formats are static and found by name or id wherever a file or a flag is read, so what is lent
//! is kept for the whole process.

use std::sync::{OnceLock, RwLock};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::block::{Draws, SPREAD};
use super::{Format, Type};
use crate::support::normal;

/// A line of a build's table of types.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub id: u32,
    pub name: String,
    pub block_len: usize,
    pub block_bytes: usize,
    pub has_decoder: bool,
}

impl Listed {
    /// Its name, unless that is taken or would not do as a flag's value or in a macro.
    fn usable_name(&self) -> String {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let is_taken = Type::built_in()
            .any(|kind| kind.id != self.id && kind.name.eq_ignore_ascii_case(&self.name));
        match self.name.is_empty() || is_taken || !self.name.chars().all(is_plain) {
            true => format!("type_{}", self.id),
            false => self.name.clone(),
        }
    }

    /// How it differs from `kind`, which has its id, to follow the name of the build.
    pub fn difference(&self, kind: Type) -> Option<String> {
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
}

/// A build's decoders and quantizers.
pub trait Codec: Send + Sync {
    fn decode(&self, id: u32, blocks: &[u8], weights: &mut [f32]) -> Result<()>;

    /// `weights` are whole rows of `cols`.
    fn quantize(&self, id: u32, cols: usize, weights: &[f32]) -> Result<Vec<u8>>;
}

pub struct Lender {
    /// As in `--ggml LABEL=DIR`.
    pub label: String,
    /// Differs once the build has changed.
    pub identity: String,
    pub types: Vec<Listed>,
    pub codec: Box<dyn Codec>,
}

static LENDERS: RwLock<Vec<&'static Lender>> = RwLock::new(Vec::new());
static TYPES: RwLock<Vec<Type>> = RwLock::new(Vec::new());
static FAILURE: OnceLock<String> = OnceLock::new();

const UNPOISONED: &str = "no holder of the lock panics";

/// Takes on the types of a build that are not yet known. Returns a warning for each known id that
/// stands for something else in it.
pub fn borrow(lender: Lender) -> Vec<String> {
    let lender = &*Box::leak(Box::new(lender));
    LENDERS.write().expect(UNPOISONED).push(lender);
    let difference = |listed: &Listed| {
        let kind = adopt(listed);
        let difference = listed.difference(kind).filter(|_| kind.format.is_some())?;
        let (label, name) = (&lender.label, kind.name);
        Some(format!("{label} {difference}, so it skips {name}"))
    };
    lender.types.iter().filter_map(difference).collect()
}

/// The type of that id, which becomes the listed one if there is none yet.
pub(super) fn adopt(listed: &Listed) -> Type {
    Type::by_id(listed.id).unwrap_or_else(|| {
        let (id, name) = (listed.id, &*listed.usable_name().leak());
        let format = || Format {
            name,
            id,
            block_len: listed.block_len,
            block_bytes: listed.block_bytes,
            decode: Box::leak(Box::new(move |blocks: &[u8], weights: &mut [f32]| {
                decode(id, blocks, weights);
            })),
            generate: Box::leak(Box::new(generator(id))),
            quantize: None,
        };
        let kind = Type {
            name,
            id,
            block_len: listed.block_len,
            block_bytes: listed.block_bytes,
            format: (listed.has_decoder).then(|| &*Box::leak(Box::new(format()))),
        };
        TYPES.write().expect(UNPOISONED).push(kind);
        kind
    })
}

impl Type {
    /// ggml's, and then those that only a user's build knows.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::built_in().chain(TYPES.read().expect(UNPOISONED).clone())
    }

    pub fn by_id(id: u32) -> Option<Self> {
        Self::all().find(|kind| kind.id == id)
    }
}

/// The first build that has type `id` as it is known here.
pub(super) fn lender(id: u32) -> Option<&'static Lender> {
    let kind = Type::by_id(id)?;
    let has = |listed: &Listed| listed.id == id && listed.difference(kind).is_none();
    let lenders = LENDERS.read().expect(UNPOISONED);
    (lenders.iter().copied()).find(|lender| lender.types.iter().any(has))
}

/// Fails if a build's decoder has. All references since then have been NaN.
pub fn check_decoders() -> Result<()> {
    FAILURE.get().map_or(Ok(()), |why| anyhow::bail!("{why}"))
}

fn decode(id: u32, blocks: &[u8], weights: &mut [f32]) {
    let decoded = check_decoders().and_then(|()| {
        let Lender { label, codec, .. } = lender(id).context("no build has this type")?;
        let name = Type::by_id(id).map_or("", |kind| kind.name);
        (codec.decode(id, blocks, weights)).with_context(|| format!("{label} cannot decode {name}"))
    });
    if let Err(error) = decoded {
        FAILURE.get_or_init(|| format!("{error:#}"));
        weights.fill(f32::NAN);
    }
}

/// Blocks that the build has made of normal weights. Random bytes might hold codes that the type
/// does not allow, on which its decoder and a right kernel need not agree.
pub(super) fn sample_blocks(format: &Format) -> Result<Vec<u8>> {
    const ROWS: usize = 16;
    let cols = 4096_usize.next_multiple_of(format.block_len);
    let mut rng = Rng::with_seed(0);
    let mut weights = Vec::from_iter((0..ROWS * cols).map(|_| SPREAD * normal(&mut rng)));
    let blocks = format.convert(&super::F32, bytemuck::cast_slice(&weights), cols)?;
    format.decode(&blocks, &mut weights);
    check_decoders()?;
    ensure!(
        weights.iter().all(|weight| weight.is_finite()) && weights.iter().any(|&w| w != 0.0),
        "the build's quantizer and decoder of {} give only zeros, or weights that are not finite",
        format.name
    );
    Ok(blocks)
}

/// Draws from [`sample_blocks`], whatever the spread. Quantizing all could take minutes.
fn generator(id: u32) -> impl Fn(&mut Draws, &mut [u8]) + Sync {
    let samples = OnceLock::new();
    move |rng, blocks| {
        let format = Type::by_id(id).and_then(|kind| kind.format);
        let format = format.expect("it has been adopted");
        let len = format.block_bytes;
        let samples = samples.get_or_init(|| {
            sample_blocks(format).unwrap_or_else(|error| {
                FAILURE.get_or_init(|| format!("{error:#}"));
                vec![0; len]
            })
        });
        for block in blocks.chunks_exact_mut(len) {
            block.copy_from_slice(&samples[rng.usize(..samples.len() / len) * len..][..len]);
        }
    }
}
