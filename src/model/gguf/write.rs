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
}

/// A tensor that is yet to be written.
pub struct Planned {
    pub name: String,
    /// K first.
    pub dims: Vec<usize>,
    pub format: &'static Format,
}

impl Planned {
    pub fn bytes(&self) -> usize {
        self.format.row_bytes(self.dims.iter().product())
    }
}

/// Writes the header, then has `fill` write each tensor's bytes.
pub fn write(
    out: &mut dyn Write,
    metadata: &[(&str, Value)],
    tensors: &[Planned],
    mut fill: impl FnMut(&Planned, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    let padding = |bytes: usize| vec![0; padded(bytes) - bytes];
    let header = header(metadata, tensors);
    out.write_all(&header)?;
    out.write_all(&padding(header.len()))?;
    for tensor in tensors {
        fill(tensor, out)?;
        out.write_all(&padding(tensor.bytes()))?;
    }
    Ok(())
}

fn header(metadata: &[(&str, Value)], tensors: &[Planned]) -> Vec<u8> {
    let word = |value: u32| value.to_le_bytes();
    let size = |value: usize| (value as u64).to_le_bytes();
    let text = |text: &str| [&size(text.len()), text.as_bytes()].concat();

    let mut header = MAGIC.to_vec();
    header.extend(word(3));
    header.extend(size(tensors.len()));
    header.extend(size(metadata.len()));
    for (key, value) in metadata {
        let (kind, bytes) = match value {
            Value::Count(count) => (Kind::Uint32, word(*count).to_vec()),
            Value::Float(float) => (Kind::Float32, float.to_le_bytes().to_vec()),
            Value::Text(value) => (Kind::String, text(value)),
        };
        header.extend(text(key));
        header.extend(word(kind as u32));
        header.extend(bytes);
    }
    let mut offset = 0;
    for tensor in tensors {
        header.extend(text(&tensor.name));
        header.extend(word(tensor.dims.len() as u32));
        header.extend(tensor.dims.iter().copied().flat_map(size));
        header.extend(word(tensor.format.id));
        header.extend(size(offset));
        offset += padded(tensor.bytes());
    }
    header
}

fn padded(bytes: usize) -> usize {
    bytes.next_multiple_of(DEFAULT_ALIGNMENT as usize)
}
