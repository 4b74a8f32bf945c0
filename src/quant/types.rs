//! The name and size of every ggml type, whether or not it can be decoded.

use anyhow::{Result, anyhow};

use super::foreign::{BuildCodec, TypeEntry};
use super::{FORMATS, Format, Quantizer};
use crate::support::nearest;

/// The types with no decoder: id, name, and a block's weights and bytes. Ids that are neither here
/// nor in `FORMATS` were withdrawn from ggml.
const UNDECODED: &[(u32, &str, usize, usize)] = &[
    (9, "q8_1", 32, 36),
    (15, "q8_K", 256, 292),
    (24, "i8", 1, 1),
    (25, "i16", 1, 2),
    (26, "i32", 1, 4),
    (27, "i64", 1, 8),
    (28, "f64", 1, 8),
];

/// The types that a command knows: by default ggml's, and then those of the user's builds.
pub struct Types {
    entries: Vec<TypeEntry>,
    /// The formats of the entries that can be decoded.
    formats: Vec<&'static Format>,
    builds: Vec<&'static BuildCodec>,
}

impl Default for Types {
    fn default() -> Self {
        let undecoded = |&(id, name, block_len, block_bytes): &(_, &str, _, _)| TypeEntry {
            id,
            name: name.into(),
            block_len,
            block_bytes,
            has_decoder: false,
        };
        let decoded = FORMATS.iter().map(|format| format.entry());
        Self {
            entries: decoded.chain(UNDECODED.iter().map(undecoded)).collect(),
            formats: FORMATS.to_vec(),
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
            if self.by_id(entry.id).is_none() {
                let (name, own) = (entry.usable_name(), entry.clone());
                self.formats.extend(entry.to_format(Some(build)));
                self.entries.push(TypeEntry { name, ..own });
            } else if let Some(format) = self.formats.iter_mut().find(|f| f.id == entry.id) {
                if let Some(difference) = entry.difference(format) {
                    let (label, name) = (&build.label, format.name);
                    warnings.push(format!("{label} {difference}, so it skips {name}"));
                } else if format.quantize.is_none() {
                    let (quantize, own) = (Some(Quantizer::Build(build)), *format);
                    *format = Box::leak(Box::new(Format { quantize, ..*own }));
                }
            }
        }
        warnings
    }

    /// Fails if a build's decoder has failed. Every reference since then has been NaN.
    pub fn check_decoders(&self) -> Result<()> {
        self.builds.iter().try_for_each(|build| build.check())
    }

    pub fn by_id(&self, id: u32) -> Option<&TypeEntry> {
        self.entries.iter().find(|entry| entry.id == id)
    }

    pub(super) fn named(&self, name: &str) -> Option<&TypeEntry> {
        (self.entries.iter()).find(|entry| entry.name.eq_ignore_ascii_case(name))
    }

    pub fn undecoded(&self) -> impl Iterator<Item = &TypeEntry> {
        self.entries.iter().filter(|entry| !entry.has_decoder)
    }

    /// The types that can be decoded.
    pub fn formats(&self) -> impl Iterator<Item = &'static Format> {
        self.formats.iter().copied()
    }

    /// The formats that weights can be quantized to.
    pub fn quantizable(&self) -> impl Iterator<Item = &'static Format> {
        self.formats().filter(|format| format.quantize.is_some())
    }

    /// Finds a format by its name, in any letter case.
    pub fn format(&self, name: &str) -> Result<&'static Format> {
        let found = self.formats().find(|f| f.name.eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            let names: Vec<_> = self.formats().map(|format| format.name).collect();
            let hint = nearest(name, names.iter().copied());
            let cause = match self.named(name) {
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
    pub(super) fn entry(&self) -> TypeEntry {
        TypeEntry {
            id: self.id,
            name: self.name.into(),
            block_len: self.block_len,
            block_bytes: self.block_bytes,
            has_decoder: true,
        }
    }
}
