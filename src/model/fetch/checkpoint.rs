//! A safetensors checkpoint on the Hub, in one file or several.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use super::client::NotFound;
use super::hub::Snapshot;
use crate::files::Bytes;
use crate::quant::{BF16, F16, F32, Format};
use crate::support::Observer;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The tensors, by the checkpoint's names.
pub type Checkpoint = HashMap<String, Stored>;

pub struct Stored {
    dtype: Dtype,
    /// The dimensions, with K last.
    pub shape: Vec<usize>,
    pub data: Bytes,
}

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: HashMap<String, String>,
}

/// Downloads and maps the files that hold the tensors `wanted`.
pub fn download(repo: &str, wanted: &[String], observer: &dyn Observer) -> Result<Checkpoint> {
    let (repo, mut checkpoint) = (repo.parse()?, Checkpoint::new());
    for path in files(&mut Snapshot::new(&repo, observer)?, wanted)? {
        map(&path, &mut checkpoint).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(checkpoint)
}

impl Stored {
    pub fn format(&self) -> Result<&'static Format> {
        Ok(match self.dtype {
            Dtype::BF16 => &BF16,
            Dtype::F16 => &F16,
            Dtype::F32 => &F32,
            other => bail!("it is {other:?}, and qgemv reads BF16, F16 and F32"),
        })
    }
}

fn files(snapshot: &mut Snapshot, wanted: &[String]) -> Result<Vec<PathBuf>> {
    if !snapshot.is_cached(INDEX) {
        match snapshot.get(&[SINGLE.into()]) {
            Err(error) if error.is::<NotFound>() => {}
            single => return single,
        }
    }
    let path = snapshot.get(&[INDEX.into()])?.remove(0);
    let Index { mut weight_map } = serde_json::from_slice(&fs::read(&path)?)
        .with_context(|| format!("cannot read {}", path.display()))?;
    let files = wanted.iter().filter_map(|name| weight_map.remove(name));
    snapshot.get(&files.sorted().dedup().collect_vec())
}

fn map(path: &Path, checkpoint: &mut Checkpoint) -> Result<()> {
    let file = Bytes::map(path)?;
    let (header_bytes, header) = SafeTensors::read_metadata(&file)?;
    let data = file.slice(size_of::<u64>() + header_bytes..file.len());
    for (name, info) in header.tensors() {
        let data = data.slice(info.data_offsets.0..info.data_offsets.1);
        let (dtype, shape) = (info.dtype, info.shape.clone());
        checkpoint.insert(name, Stored { dtype, shape, data });
    }
    Ok(())
}
