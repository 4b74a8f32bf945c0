//! A header's table of tensors. gguf-rs fails on recent types and has some sizes wrong.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::cursor::Cursor;
use crate::quant::foreign::TypeEntry;
use crate::quant::{F8_E4M3, Types};

const MAX_DIMENSIONS: u32 = 4;

/// One tensor, as the table lists it.
pub struct TensorInfo {
    pub name: String,
    /// The dimensions, K first. No dimension is zero, and their product fits an `i64`.
    pub dims: Vec<u64>,
    pub type_id: u32,
    /// `None` for an unknown type.
    pub kind: Option<TypeEntry>,
    /// In bytes, from the start of the file's data section.
    pub offset: u64,
    /// `None` for an unknown type.
    pub bytes: Option<u64>,
    /// Where the tensor's bytes are in the file. `Header::read` sets this after reading the whole table.
    pub extent: Range<usize>,
}

impl TensorInfo {
    pub(super) fn read(cursor: &mut Cursor, types: &Types) -> Result<Self> {
        let name = cursor.name()?;
        let rank = cursor.u32()?;
        ensure!(
            rank <= MAX_DIMENSIONS,
            "tensor {name} has {rank} dimensions, and the limit is {MAX_DIMENSIONS}"
        );
        let dims = (0..rank)
            .map(|_| cursor.u64())
            .collect::<Result<Vec<_>>>()?;
        let (type_id, offset) = (cursor.u32()?, cursor.u64()?);
        let kind = types.by_id(type_id);
        let bytes = size(&dims, kind).with_context(|| format!("tensor {name} {dims:?}"))?;
        Ok(Self {
            name,
            dims,
            type_id,
            kind: kind.cloned(),
            offset,
            bytes,
            extent: 0..0,
        })
    }
}

fn size(dims: &[u64], kind: Option<&TypeEntry>) -> Result<Option<u64>> {
    ensure!(!dims.contains(&0), "a dimension is zero");
    let times = |a: u64, b: u64| {
        let product = a
            .checked_mul(b)
            .filter(|&product| product <= i64::MAX as u64);
        product.context("its size overflows")
    };
    let weights = dims.iter().copied().try_fold(1, times)?;
    let Some(kind) = kind else {
        return Ok(None);
    };
    let (cols, block_len) = (dims.first().unwrap_or(&1), kind.block_len as u64);
    ensure!(
        cols.is_multiple_of(block_len),
        "K = {cols} is not a multiple of {}'s block size, {block_len}{}",
        kind.name,
        fork_hint(Some(kind))
    );
    times(weights / block_len, kind.block_bytes as u64).map(Some)
}

/// The end of a message about a tensor that does not have the size that its type implies.
pub(super) fn fork_hint(kind: Option<&TypeEntry>) -> String {
    let quantized = kind.filter(|kind| kind.block_len > 1 || kind.id == F8_E4M3.id);
    quantized.map_or_else(String::new, |kind| {
        format!(
            ": the file is damaged, or comes from a fork of llama.cpp in which type {} is \
             not {}'s {} weights in {} bytes",
            kind.id, kind.name, kind.block_len, kind.block_bytes
        )
    })
}
