//! Makes a model of a GGUF file, or of all the shards of one.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::architecture::{Architecture, Multiplication};
use super::file::ModelFile;
use super::gguf::{Header, Metadata, ShardName, TensorInfo};
use super::{GENERATED_MARK, Model, Tensor, mixers};
use crate::quant::Types;
use crate::record::Weights;
use crate::step::{ExpertUse, Shape};

impl Model {
    /// Reads a GGUF file's header. Any shard of a split model opens the whole.
    pub fn open(path: &Path, types: &Types) -> Result<Self> {
        open(path, types).with_context(|| format!("cannot read {}", path.display()))
    }
}

fn open(path: &Path, types: &Types) -> Result<Model> {
    let shards = read_shards(path, types, Header::read)?;
    let (first, metadata) = (&shards[0].0, &shards[0].1.metadata);
    let infos = || shards.iter().flat_map(|(_, header)| &header.tensors);
    let mut names = HashSet::new();
    for TensorInfo { name, .. } in infos() {
        ensure!(names.insert(name.as_str()), "duplicate tensor name {name}");
    }
    if let Some(listed) = metadata.count("split.tensors.count")? {
        let found = names.len() as u64;
        ensure!(
            found == listed,
            "the shards hold {found} tensors, not the {listed} that the first lists"
        );
    }

    let architecture = Architecture::read(metadata, &names)?;
    let mut tensors = Vec::new();
    for (path, header) in &shards {
        let file = Arc::new(ModelFile::new(path.clone()));
        for info in &header.tensors {
            let usage = architecture.multiplication(info);
            tensors.push(tensor(info, usage, &file, types));
        }
    }
    let guess = architecture.guess.clone();
    drop(architecture);

    let (key, mark) = GENERATED_MARK;
    let weights = match metadata.text(key)? {
        Some(value) if value == mark => Weights::Generated,
        _ => Weights::Real,
    };
    let embedding = tensors.iter().find(|t| t.name == "token_embd.weight");
    let is_bare = metadata.text("tokenizer.ggml.model")?.is_none();
    let vocabulary = embedding.filter(|_| is_bare).map(|table| table.rows);
    let architecture = metadata.text("general.architecture")?;
    Ok(Model {
        mixers: mixers::all(metadata, architecture.as_deref().unwrap_or(""), &tensors),
        vector_runs: mixers::vector_runs(&tensors),
        bare_vocabulary: architecture.zip(vocabulary),
        name: title(first, metadata)?,
        weights,
        files: shards.into_iter().map(|(path, _)| path).collect(),
        tensors,
        guess,
    })
}

/// The name of the model whose first file is at `path`.
pub(super) fn title(path: &Path, metadata: &Metadata) -> Result<String> {
    let file_name = path.file_stem().unwrap_or_default().to_string_lossy();
    let name = metadata.text("general.name")?;
    let name = name.filter(|name| !name.trim().is_empty());
    Ok(name.unwrap_or(file_name.into()))
}

/// Reads the header of `path`. If that file is a shard, reads the headers of all shards, in order.
pub(super) fn read_shards(
    path: &Path,
    types: &Types,
    read_header: fn(&Path, &Types) -> Result<Header>,
) -> Result<Vec<(PathBuf, Header)>> {
    let header = read_header(path, types)?;
    let count = header.metadata.count("split.count")?.unwrap_or(1);
    if count <= 1 {
        return Ok(vec![(path.to_owned(), header)]);
    }
    let name = path
        .file_name()
        .and_then(|name| ShardName::parse(name.to_str()?));
    let name = name.filter(|name| name.count == count).with_context(|| {
        format!("it is one of {count} shards, which are found by names like NAME-00001-of-{count:05}.gguf")
    })?;
    let read = |(name, index): (String, u64)| {
        let (path, number) = (path.with_file_name(&name), index + 1);
        ensure!(
            path.exists(),
            "shard {number} of {count} is missing: {name}"
        );
        let header = read_header(&path, types).with_context(|| format!("shard {name}"))?;
        let split = |key| header.metadata.count(key);
        ensure!(
            split("split.no")? == Some(index) && split("split.count")? == Some(count),
            "{name} does not hold shard {number} of {count}"
        );
        Ok((path, header))
    };
    name.all().zip(0..).map(read).collect()
}

fn tensor(
    info: &TensorInfo,
    usage: Multiplication,
    file: &Arc<ModelFile>,
    types: &Types,
) -> Tensor {
    let (rows, stored, used, routed) = (usage.rows, usage.stored, usage.used, usage.routed);
    let cols = info.dims.first().map_or(1, |&cols| cols as usize);
    let kind = info.kind.as_ref();
    let shape = || {
        let kind = kind.ok_or_else(|| format!("unknown type id {}", info.type_id))?;
        let format = types.formats().find(|format| format.id == kind.id);
        let format = format.ok_or_else(|| format!("qgemv cannot decode {}", kind.name))?;
        let used =
            used.ok_or_else(|| format!("the file has no expert_used_count from 1 to {stored}"))?;
        let own_x = !routed || usage.role.starts_with("ffn_down");
        let experts = (stored > 1).then_some(ExpertUse {
            stored,
            used,
            own_x,
            routed,
        });
        let dense = Shape::dense(format, rows, cols);
        Ok(Shape { experts, ..dense })
    };
    Tensor {
        name: info.name.clone(),
        layer: usage.layer,
        role: usage.role.to_owned(),
        type_name: kind.map_or("unknown", |kind| &kind.name).to_owned(),
        rows,
        cols,
        experts: stored,
        experts_used: used.unwrap_or(0),
        bytes: info.bytes,
        shape: shape(),
        passes: usage.passes,
        data: Some((Arc::clone(file), info.extent.clone())),
        requantized: None,
    }
}
