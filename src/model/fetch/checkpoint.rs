//! A safetensors checkpoint on the Hub, in one file or several.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use super::client::NotFound;
use super::hub::Snapshot;
use crate::files::Bytes;
use crate::quant::{BF16, F16, F32, Format};
use crate::support::Observer;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub struct Checkpoint {
    tensors: HashMap<String, Stored>,
}

pub struct Stored {
    dtype: Dtype,
    /// K last.
    pub shape: Vec<usize>,
    pub data: Bytes,
}

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: HashMap<String, String>,
}

impl Checkpoint {
    /// Downloads and maps the files that hold the tensors `wanted`.
    pub fn get(repo: &str, wanted: &[String], observer: &dyn Observer) -> Result<Self> {
        let (repo, mut tensors) = (repo.parse()?, HashMap::new());
        for path in files(&mut Snapshot::new(&repo, observer)?, wanted)? {
            tensors.extend(map(&path).with_context(|| format!("cannot read {}", path.display()))?);
        }
        Ok(Self { tensors })
    }

    pub fn tensor(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(name)
    }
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
    let mut files: Vec<_> = wanted
        .iter()
        .filter_map(|name| weight_map.remove(name))
        .collect();
    files.sort();
    files.dedup();
    snapshot.get(&files)
}

fn map(path: &Path) -> Result<Vec<(String, Stored)>> {
    let file = Bytes::map(path)?;
    let (header_bytes, header) = SafeTensors::read_metadata(&file)?;
    let data = file.slice(size_of::<u64>() + header_bytes..file.len());
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        (
            name,
            Stored {
                dtype: info.dtype,
                shape: info.shape.clone(),
                data: data.slice(start..end),
            },
        )
    });
    Ok(tensors.collect())
}
