//! Writes a GGUF file as a stream, so that no more than a piece of a tensor is in memory.

use std::io::Write;

use anyhow::Result;
use gguf_rs::MetadataValueType as Kind;

use super::{DEFAULT_ALIGNMENT, MAGIC};
use crate::quant::Format;

pub enum Value {
    Count(u32),
    Float(f32),
    Text(String),
    /// A type and a value, as another file holds them.
    Encoded(Vec<u8>),
}

/// A tensor that is yet to be written.
#[derive(Debug)]
pub struct Planned<S = &'static Format> {
    pub name: String,
    /// K first.
    pub dims: Vec<usize>,
    pub type_id: u32,
    pub bytes: usize,
    /// What the caller makes its bytes from.
    pub source: S,
}

impl Planned {
    pub fn new(name: String, dims: Vec<usize>, format: &'static Format) -> Self {
        Self {
            name,
            type_id: format.id,
            bytes: format.row_bytes(dims.iter().product()),
            dims,
            source: format,
        }
    }
}

pub fn data_bytes<S>(tensors: &[Planned<S>]) -> u64 {
    tensors.iter().map(|tensor| tensor.bytes as u64).sum()
}

/// Writes the header, then has `fill` write each tensor's bytes.
pub fn write<S>(
    out: &mut dyn Write,
    metadata: &[(impl AsRef<str>, Value)],
    tensors: &[Planned<S>],
    mut fill: impl FnMut(&Planned<S>, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    let padding = |bytes: usize| vec![0; padded(bytes) - bytes];
    let header = header(metadata, tensors);
    out.write_all(&header)?;
    out.write_all(&padding(header.len()))?;
    for tensor in tensors {
        fill(tensor, out)?;
        out.write_all(&padding(tensor.bytes))?;
    }
    Ok(())
}

pub(super) fn header<S>(metadata: &[(impl AsRef<str>, Value)], tensors: &[Planned<S>]) -> Vec<u8> {
    let word = |value: u32| value.to_le_bytes();
    let size = |value: usize| (value as u64).to_le_bytes();
    let text = |text: &str| [&size(text.len()), text.as_bytes()].concat();

    let mut header = MAGIC.to_vec();
    header.extend(word(3));
    header.extend(size(tensors.len()));
    header.extend(size(metadata.len()));
    for (key, value) in metadata {
        let typed = |kind: Kind, bytes: &[u8]| [&word(kind as u32), bytes].concat();
        header.extend(text(key.as_ref()));
        header.extend(match value {
            Value::Count(count) => typed(Kind::Uint32, &word(*count)),
            Value::Float(float) => typed(Kind::Float32, &float.to_le_bytes()),
            Value::Text(value) => typed(Kind::String, &text(value)),
            Value::Encoded(bytes) => bytes.clone(),
        });
    }
    let mut offset = 0;
    for tensor in tensors {
        header.extend(text(&tensor.name));
        header.extend(word(tensor.dims.len() as u32));
        header.extend(tensor.dims.iter().copied().flat_map(size));
        header.extend(word(tensor.type_id));
        header.extend(size(offset));
        offset += padded(tensor.bytes);
    }
    header
}

fn padded(bytes: usize) -> usize {
    bytes.next_multiple_of(DEFAULT_ALIGNMENT as usize)
}
