//! A header's keys and values.
//!
//! gguf-rs trusts every length and allocates every token of a vocabulary. So the entries are first
//! checked and indexed here, and gguf-rs decodes only the values that are asked for.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, anyhow, ensure};
use gguf_rs::{ByteOrder, GGUFContainer, MetadataValueType as Kind};
use itertools::Itertools;
use serde_json::Value;

use super::cursor::Cursor;
use super::{MAGIC, write};

const MAX_NESTING: usize = 8;
const MAX_DECODED_BYTES: u64 = 1 << 16;

/// Where each key's type and value lie in its file.
pub type Index = HashMap<String, Range<u64>>;

pub struct Metadata {
    pub(super) file: File,
    pub(super) index: Index,
}

impl Metadata {
    /// The value of `key`, if it is a string.
    pub fn text(&self, key: &str) -> Result<Option<String>> {
        let value = self.value(key)?;
        Ok(value.as_ref().and_then(Value::as_str).map(str::to_owned))
    }

    /// The value of `key`, if it is a number.
    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.value(key)?.as_ref().and_then(Value::as_f64))
    }

    /// The value of `key`, which must be a count, of any integer type.
    pub fn count(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.counts(key)?.first().copied())
    }

    /// The value of `key`: a single count or flag, or one for each layer. Empty if the key is absent.
    pub fn counts(&self, key: &str) -> Result<Vec<u64>> {
        let values = match self.value(key)? {
            Some(Value::Array(values)) => values,
            value => Vec::from_iter(value),
        };
        let count = |value: &Value| {
            value
                .as_u64()
                .or(value.as_bool().map(u64::from))
                .ok_or_else(|| anyhow!("{key} is {value}, not a count"))
        };
        values.iter().map(count).collect()
    }

    /// Every entry, in file order, ready to be written again.
    pub fn entries(&self) -> Result<Vec<(String, super::Value)>> {
        let entries = self.index.iter().sorted_by_key(|(_, range)| range.start);
        entries
            .map(|(key, range)| Ok((key.clone(), super::Value(self.read(range)?))))
            .collect()
    }

    fn read(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }

    /// Decodes one value, by giving gguf-rs a header that holds only this key.
    fn value(&self, key: &str) -> Result<Option<Value>> {
        let Some(range) = self.index.get(key) else {
            return Ok(None);
        };
        let bytes = range.end - range.start;
        ensure!(
            bytes <= MAX_DECODED_BYTES,
            "{key} is absurdly long: {bytes} bytes"
        );
        let entry = (key, super::Value(self.read(range)?));
        let file = io::Cursor::new(write::header::<()>(&[entry], &[]).split_off(MAGIC.len()));
        let decoded = GGUFContainer::new(ByteOrder::LE, Box::new(file), u64::MAX).decode();
        let decoded = decoded.with_context(|| format!("cannot decode {key}"))?;
        Ok(decoded.metadata().get(key).cloned())
    }
}

/// Skips over `count` keys, and notes where their values lie.
pub fn index(cursor: &mut Cursor, count: u64) -> Result<Index> {
    let mut index = Index::new();
    for _ in 0..count {
        let key = cursor.name()?;
        let start = cursor.position();
        read_kind(cursor)
            .and_then(|kind| skip_values(cursor, &kind, 1, 0))
            .with_context(|| format!("in {key}"))?;
        ensure!(!index.contains_key(&key), "duplicate metadata key {key}");
        index.insert(key, start..cursor.position());
    }
    Ok(index)
}

fn read_kind(cursor: &mut Cursor) -> Result<Kind> {
    let id = cursor.u32()?;
    Kind::try_from(id).map_err(|_| anyhow!("unknown value type {id}: the header is damaged"))
}

fn skip_values(cursor: &mut Cursor, kind: &Kind, count: u64, depth: usize) -> Result<()> {
    match kind {
        Kind::Uint8 | Kind::Int8 | Kind::Bool => cursor.skip(count),
        Kind::Uint16 | Kind::Int16 => cursor.skip(2 * count),
        Kind::Uint32 | Kind::Int32 | Kind::Float32 => cursor.skip(4 * count),
        Kind::Uint64 | Kind::Int64 | Kind::Float64 => cursor.skip(8 * count),
        Kind::String => (0..count).try_for_each(|_| {
            let length = cursor.length("string length")?;
            cursor.skip(length)
        }),
        Kind::Array => (0..count).try_for_each(|_| {
            ensure!(
                depth < MAX_NESTING,
                "arrays are nested more than {MAX_NESTING} deep"
            );
            let (kind, count) = (read_kind(cursor)?, cursor.length("array count")?);
            skip_values(cursor, &kind, count, depth + 1)
        }),
    }
}
