//! Writes a GGUF file as a stream, so that no more than a piece of a tensor is in memory.

use std::io::Write;
use std::ops::RangeInclusive;

use anyhow::Result;
use gguf_rs::MetadataValueType as Kind;

use super::{DEFAULT_ALIGNMENT, MAGIC};
use crate::quant::Format;

/// A type and a value, as a file holds them.
pub struct Value(pub Vec<u8>);

/// The bytes before an array's items: the array's type, the items' type, and the number of items.
const ARRAY_HEAD: usize = 16;

impl Value {
    fn of(kind: Kind, parts: &[&[u8]]) -> Self {
        Self([&(kind as u32).to_le_bytes(), &parts.concat()[..]].concat())
    }

    pub fn of_count(count: usize) -> Self {
        Self::of(Kind::Uint32, &[&(count as u32).to_le_bytes()])
    }

    pub fn flag(flag: bool) -> Self {
        Self::of(Kind::Bool, &[&[flag.into()]])
    }

    pub fn float(float: f32) -> Self {
        Self::of(Kind::Float32, &[&float.to_le_bytes()])
    }

    pub fn text(text: &str) -> Self {
        Self::of(
            Kind::String,
            &[&(text.len() as u64).to_le_bytes(), text.as_bytes()],
        )
    }

    pub fn counts(counts: impl IntoIterator<Item = usize>) -> Self {
        let items = counts.into_iter().map(|count| (count as i32).to_le_bytes());
        Self::array(Kind::Int32, items.collect())
    }

    pub fn flags(flags: impl Iterator<Item = bool>) -> Self {
        Self::array(Kind::Bool, flags.map(|flag| [flag.into()]).collect())
    }

    fn array<const N: usize>(kind: Kind, items: Vec<[u8; N]>) -> Self {
        let (kind, count) = (
            (kind as u32).to_le_bytes(),
            (items.len() as u64).to_le_bytes(),
        );
        Self::of(Kind::Array, &[&kind, &count, items.as_flattened()])
    }

    /// The value, if it is a 32-bit integer.
    pub fn count(&self) -> Option<u32> {
        let bytes = self.0[4..].try_into().ok()?;
        (is(&self.0, Kind::Uint32) || is(&self.0, Kind::Int32)).then(|| u32::from_le_bytes(bytes))
    }

    /// Whether it is an array of flags or integers, none of which is zero.
    pub fn is_all_true(&self) -> bool {
        let is_true = |item: &[u8]| item.iter().any(|&byte| byte != 0);
        self.items().is_some_and(|mut items| items.all(is_true))
    }

    /// Keeps the first `kept` items, if this is an array of numbers or flags whose length is in `lengths`.
    pub fn shorten(&mut self, lengths: RangeInclusive<usize>, kept: usize) {
        let items = self.items().filter(|items| lengths.contains(&items.len()));
        if let Some(items) = items.map(|items| Vec::from_iter(items.take(kept))) {
            let count = (items.len() as u64).to_le_bytes();
            self.0 = [&self.0[..8], &count, &items.concat()].concat();
        }
    }

    fn items(&self) -> Option<std::slice::Chunks<'_, u8>> {
        let (head, items) = self.0.split_at_checked(ARRAY_HEAD)?;
        let is_flat = !is(&head[4..], Kind::String) && !is(&head[4..], Kind::Array);
        let count = u64::from_le_bytes(head[8..].try_into().ok()?) as usize;
        (is(head, Kind::Array) && is_flat && count > 0).then(|| items.chunks(items.len() / count))
    }
}

fn is(encoded: &[u8], kind: Kind) -> bool {
    encoded.starts_with(&(kind as u32).to_le_bytes())
}

/// A tensor that is yet to be written.
#[derive(Clone, Debug)]
pub struct Planned<S = &'static Format> {
    pub name: String,
    /// K first.
    pub dims: Vec<usize>,
    pub type_id: u32,
    pub bytes: usize,
    /// What the caller makes the tensor's bytes from.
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
        header.extend(text(key.as_ref()));
        header.extend(&value.0);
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
