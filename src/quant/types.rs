//! The name and size of every ggml type, whether or not it can be decoded.

use super::{FORMATS, Format};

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

impl Type {
    pub(super) fn built_in() -> impl Iterator<Item = Self> {
        let undecoded = |&(id, name, block_len, block_bytes)| Self {
            name,
            id,
            block_len,
            block_bytes,
            format: None,
        };
        let decoded = FORMATS.iter().map(|format| format.kind());
        decoded.chain(UNDECODED.iter().map(undecoded))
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
