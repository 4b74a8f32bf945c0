//! Copies a GGUF model into one file, whole or as far as a layer.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::files::{Bytes, Destination};
use crate::model::gguf::{self, Header, Planned, Value};
use crate::model::layout::slice_title;
use crate::model::{Model, role};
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
    let slice = layers.filter(|&layers| layers != all);
    if let Some(layers) = slice {
        ensure!(
            (1..all).contains(&layers),
            "--layers must be from 1 to {all} for {}",
            model.name
        );
    } else if let [file] = model.files.as_slice() {
        let file = Bytes::map(file)?;
        observer.stage("Copying", file.len() as u64, Unit::Bytes);
        return destination.write(|out| copy(&file, out, observer));
    }

    let source = Header::read(&model.files[0], types)?.metadata;
    let architecture = source.text("general.architecture")?.unwrap_or_default();
    let block_count = format!("{architecture}.block_count");
    // These keys count layers from the end, where a slice has fewer.
    let from_end = ["nextn_predict_layers", "attention.shared_kv_layers"]
        .map(|key| format!("{architecture}.{key}"));
    let mut metadata = source.entries()?;
    metadata.retain(|(key, _)| !key.starts_with("split.") && *key != "general.alignment");
    if let Some(layers) = slice {
        metadata.retain(|(key, _)| !["general.name", &block_count].contains(key));
        for (key, value) in &mut metadata {
            if from_end.iter().any(|counted| counted == key) {
                let count = source.count(key)?.unwrap_or(0) as u32;
                *value = Value::Count(count.saturating_sub((all - layers) as u32));
            }
        }
        let title = slice_title(&model.name, layers, all);
        metadata.push(("general.name", Value::Text(title)));
        metadata.push((&block_count, Value::Count(layers as u32)));
    }

    let mut tensors = Vec::new();
    for file in &model.files {
        tensors.extend(kept_tensors(file, slice.unwrap_or(all), types)?);
    }
    observer.stage("Copying", gguf::data_bytes(&tensors), Unit::Bytes);
    destination.write(|out| {
        gguf::write(out, &metadata, &tensors, |tensor, out| {
            copy(&tensor.source, out, observer)
        })
    })
}

fn kept_tensors(path: &Path, layers: usize, types: &Types) -> Result<Vec<Planned<Bytes>>> {
    let (header, file) = (Header::read(path, types)?, Bytes::map(path)?);
    let is_kept = |layer: Option<u32>| layer.is_none_or(|layer| (layer as usize) < layers);
    let kept = (header.tensors.iter()).filter(|info| is_kept(role::parse(&info.name).0));
    kept.map(|info| {
        let bytes = info
            .bytes
            .with_context(|| format!("cannot copy {}: its type is unknown", info.name))?;
        Ok(Planned {
            name: info.name.clone(),
            dims: info.dims.iter().map(|&dim| dim as usize).collect(),
            type_id: info.type_id,
            bytes: bytes as usize,
            source: file.slice(info.extent.clone()),
        })
    })
    .collect()
}

fn copy(bytes: &[u8], out: &mut dyn Write, observer: &dyn Observer) -> Result<()> {
    for piece in bytes.chunks(PIECE_BYTES) {
        ensure!(!observer.interrupted(), Interrupted);
        out.write_all(piece)?;
        observer.advance(piece.len() as u64);
    }
    Ok(())
}
