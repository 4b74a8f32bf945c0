//! Copies a GGUF model, or its first layers, into one file.

use std::io::Write;

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::files::{Bytes, Destination};
use crate::model::gguf::{self, Header};
use crate::model::{Model, Plan, open};
use crate::quant::Types;
use crate::support::{Interrupted, Observer, Unit};

const PIECE_BYTES: usize = 16 << 20;

/// Keeps the first `layers` layers, or all, and every tensor that is in no layer.
pub fn excerpt(
    model: &Model,
    layers: Option<usize>,
    types: &Types,
    destination: &Destination,
    observer: &dyn Observer,
) -> Result<()> {
    let last = model.tensors.iter().filter_map(|tensor| tensor.layer).max();
    let all = last.map_or(0, |last| last as usize + 1);
    if let (true, [file]) = (layers.is_none_or(|kept| kept == all), &model.files[..]) {
        let file = Bytes::map(file)?;
        observer.stage("Copying", file.len() as u64, Unit::Bytes);
        return destination.write(|out| copy(&file, out, observer));
    }

    let shards = open::read_shards(&model.files[0], types, Header::read)?;
    let files: Vec<_> = shards
        .iter()
        .map(|(path, _)| Bytes::map(path))
        .try_collect()?;
    let whole = Plan::copy(&shards, |shard, info| {
        Ok(files[shard].slice(info.extent.clone()))
    })?;
    let plan = whole.cut(layers)?;
    observer.stage("Copying", gguf::data_bytes(&plan.tensors), Unit::Bytes);
    destination.write(|out| {
        gguf::write(out, &plan.keys, &plan.tensors, |tensor, out| {
            copy(&tensor.source, out, observer)
        })
    })
}

fn copy(bytes: &[u8], out: &mut dyn Write, observer: &dyn Observer) -> Result<()> {
    for piece in bytes.chunks(PIECE_BYTES) {
        ensure!(!observer.interrupted(), Interrupted);
        out.write_all(piece)?;
        observer.advance(piece.len() as u64);
    }
    Ok(())
}
