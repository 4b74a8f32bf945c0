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

/// Whether `name` is that of one of ggml's types that has no decoder here.
pub(super) fn is_undecoded(name: &str) -> bool {
    UNDECODED
        .iter()
        .any(|entry| entry.1.eq_ignore_ascii_case(name))
}

/// A value of `enum ggml_type`.
#[derive(Clone, Copy)]
pub struct Type {
    pub name: &'static str,
    pub block_len: usize,
    pub block_bytes: usize,
    /// `None` if there is no decoder.
    pub format: Option<&'static Format>,
}

impl Type {
    pub fn by_id(id: u32) -> Option<Self> {
        if let Some(&format) = FORMATS.iter().find(|format| format.id == id) {
            return Some(Self {
                name: format.name,
                block_len: format.block_len,
                block_bytes: format.block_bytes,
                format: Some(format),
            });
        }
        let &(_, name, block_len, block_bytes) = UNDECODED.iter().find(|entry| entry.0 == id)?;
        Some(Self {
            name,
            block_len,
            block_bytes,
            format: None,
        })
    }
}
