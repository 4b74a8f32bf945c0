//! The name and size of every ggml type, whether or not it can be decoded.

use anyhow::{Result, anyhow};

use super::foreign::{BuildCodec, TypeEntry};
use super::{FORMATS, Format, Quantizer};
use crate::support::nearest;

/// Id, name, weights in a block and its bytes. The ids that are missing were withdrawn from ggml.
const UNDECODED: &[(u32, &str, usize, usize)] = &[
    (9, "q8_1", 32, 36),
    (15, "q8_K", 256, 292),
    (24, "i8", 1, 1),
    (25, "i16", 1, 2),
    (26, "i32", 1, 4),
    (27, "i64", 1, 8),
    (28, "f64", 1, 8),
];

/// A value of `enum ggml_type`.
#[derive(Clone, Copy)]
pub struct Type {
    pub name: &'static str,
    pub id: u32,
    pub block_len: usize,
    pub block_bytes: usize,
    /// `None` if there is no decoder.
    pub format: Option<&'static Format>,
}

/// The types that a command knows: by default ggml's, and then those of the user's builds.
pub struct Types {
    types: Vec<Type>,
    builds: Vec<&'static BuildCodec>,
}

impl Default for Types {
    fn default() -> Self {
        let undecoded = |&(id, name, block_len, block_bytes)| Type {
            name,
            id,
            block_len,
            block_bytes,
            format: None,
        };
        let decoded = FORMATS.iter().map(|format| format.kind());
        Self {
            types: decoded.chain(UNDECODED.iter().map(undecoded)).collect(),
            builds: Vec::new(),
        }
    }
}

impl Types {
    /// Adds the types of a build that are not yet known, and its quantizer to each format that has
    /// none. Returns a warning for each known id that stands for something else in that build.
    pub fn add_build(&mut self, build: BuildCodec, entries: &[TypeEntry]) -> Vec<String> {
        let (build, mut warnings) = (&*Box::leak(Box::new(build)), Vec::new());
        self.builds.push(build);
        for entry in entries {
            let Some(kind) = self.types.iter_mut().find(|kind| kind.id == entry.id) else {
                self.types.push(entry.to_type(Some(build)));
                continue;
            };
            let Some(format) = kind.format else { continue };
            if let Some(difference) = entry.difference(*kind) {
                warnings.push(format!(
                    "{} {difference}, so it skips {}",
                    build.label, kind.name
                ));
            } else if format.quantize.is_none() {
                let quantize = Some(Quantizer::Build(build));
                kind.format = Some(Box::leak(Box::new(Format {
                    quantize,
                    ..*format
                })));
            }
        }
        warnings
    }

    /// Fails if a build's decoder has failed. Every reference since then has been NaN.
    pub fn check_decoders(&self) -> Result<()> {
        self.builds.iter().try_for_each(|build| build.check())
    }

    pub fn iter(&self) -> impl Iterator<Item = Type> {
        self.types.iter().copied()
    }

    pub fn by_id(&self, id: u32) -> Option<Type> {
        self.iter().find(|kind| kind.id == id)
    }

    pub(super) fn named(&self, name: &str) -> Option<Type> {
        self.iter()
            .find(|kind| kind.name.eq_ignore_ascii_case(name))
    }

    /// The types that can be decoded.
    pub fn formats(&self) -> impl Iterator<Item = &'static Format> {
        self.iter().filter_map(|kind| kind.format)
    }

    /// The formats that weights can be quantized to.
    pub fn quantizable(&self) -> impl Iterator<Item = &'static Format> {
        self.formats().filter(|format| format.quantize.is_some())
    }

    /// Finds a format by its name, in any letter case.
    pub fn format(&self, name: &str) -> Result<&'static Format> {
        let kind = self.named(name);
        kind.and_then(|kind| kind.format).ok_or_else(|| {
            let names: Vec<_> = self.formats().map(|format| format.name).collect();
            let hint = nearest(name, names.iter().copied());
            let cause = match kind {
                Some(_) => format!("qgemv can count the bytes of {name}, but not decode it"),
                None => format!("unknown type {name:?}{hint}"),
            };
            anyhow!("{cause}\nThe types are {}", names.join(", "))
        })
    }

    pub fn formats_named(&self, names: &[String]) -> Result<Vec<&'static Format>> {
        names.iter().map(|name| self.format(name)).collect()
    }
}

impl Format {
    pub fn kind(&'static self) -> Type {
        Type {
            name: self.name,
            id: self.id,
            block_len: self.block_len,
            block_bytes: self.block_bytes,
            format: Some(self),
        }
    }
}
