//! The name and size of every ggml type, whether or not it can be decoded.

use super::{FORMATS, Format};

/// Id, name, weights in a block and its bytes. The ids that are missing were withdrawn from ggml.
const UNDECODED: &[(u32, &str, usize, usize)] = &[
    (9, "q8_1", 32, 36),
    (15, "q8_K", 256, 292),
    (16, "iq2_xxs", 256, 66),
    (17, "iq2_xs", 256, 74),
    (18, "iq3_xxs", 256, 98),
    (19, "iq1_s", 256, 50),
    (21, "iq3_s", 256, 110),
    (22, "iq2_s", 256, 82),
    (24, "i8", 1, 1),
    (25, "i16", 1, 2),
    (26, "i32", 1, 4),
    (27, "i64", 1, 8),
    (28, "f64", 1, 8),
    (29, "iq1_m", 256, 56),
    (34, "tq1_0", 256, 54),
    (35, "tq2_0", 256, 66),
    (40, "nvfp4", 64, 36),
    (41, "q1_0", 128, 18),
    (42, "q2_0", 64, 18),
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
