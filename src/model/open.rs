//! Makes a model of a GGUF file, or of all the shards of one.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::gguf::{Header, Metadata, ShardName, TensorInfo};
use super::{GENERATED_MARK, Model, Tensor, role};
use crate::bytes::Bytes;
use crate::matrix::{Experts, Shape};
use crate::quant::Type;
use crate::record::Weights;

impl Model {
    /// Maps a GGUF file. Any shard of a split model opens the whole.
    pub fn open(path: &Path) -> Result<Self> {
        open(path).with_context(|| format!("cannot read {}", path.display()))
    }
}

fn open(path: &Path) -> Result<Model> {
    let shards = read_shards(path)?;
    let (first, metadata) = (&shards[0].0, &shards[0].1.metadata);
    let decoder = Decoder::read(metadata)?;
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

    let tied = !names.contains("output.weight");
    let mut tensors = Vec::new();
    for (path, header) in &shards {
        let file = Bytes::map(path).context("cannot map it into memory")?;
        for info in &header.tensors {
            tensors.push(decoder.tensor(info, file.slice(header.extent(info)), tied));
        }
    }

    let name = metadata
        .text("general.name")?
        .filter(|name| !name.trim().is_empty());
    let (key, mark) = GENERATED_MARK;
    let generated = metadata.text(key)?.is_some_and(|value| value == mark);
    Ok(Model {
        name: name.unwrap_or_else(|| {
            first
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into()
        }),
        weights: if generated {
            Weights::Generated
        } else {
            Weights::Real
        },
        files: shards.into_iter().map(|(path, _)| path).collect(),
        tensors,
    })
}

/// The header of `path`, or of every shard in order if it is one.
fn read_shards(path: &Path) -> Result<Vec<(PathBuf, Header)>> {
    let header = Header::read(path)?;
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
        let header = Header::read(&path).with_context(|| format!("shard {name}"))?;
        let place = (
            header.metadata.count("split.no")?,
            header.metadata.count("split.count")?,
        );
        ensure!(
            place == (Some(index), Some(count)),
            "{name} does not hold shard {number} of {count}"
        );
        Ok((path, header))
    };
    name.all().zip(0..).map(read).collect()
}

/// What the metadata adds to the names and shapes of the tensors.
struct Decoder {
    /// One count, one for each layer, or none.
    experts_used: Vec<u64>,
    /// The layers from here on draft later tokens, and plain decoding skips them.
    first_draft_layer: u64,
}

impl Decoder {
    fn read(metadata: &Metadata) -> Result<Self> {
        let architecture = metadata.text("general.architecture")?.unwrap_or_default();
        let key = |name: &str| format!("{architecture}.{name}");
        let layers = metadata.count(&key("block_count"))?;
        let drafts = metadata.count(&key("nextn_predict_layers"))?;
        Ok(Self {
            experts_used: metadata.counts(&key("expert_used_count"))?,
            first_draft_layer: match (layers, drafts) {
                (Some(layers), Some(drafts)) if drafts < layers => layers - drafts,
                _ => u64::MAX,
            },
        })
    }

    fn tensor(&self, info: &TensorInfo, data: Bytes, tied: bool) -> Tensor {
        let (layer, role) = match role::parse(&info.name) {
            (None, role::EMBEDDING) if tied => (None, role::HEAD),
            parsed => parsed,
        };
        let dim = |index| info.dims.get(index).map_or(1, |&dim| dim as usize);
        let (cols, rows, stored) = (dim(0), dim(1), dim(2) * dim(3));
        let used = if stored > 1 && role::is_routed(role) {
            self.experts_used(layer)
                .filter(|used| (1..=stored).contains(used))
        } else {
            Some(stored)
        };
        let kind = Type::by_id(info.type_id);
        let shape = || {
            let kind = kind.ok_or_else(|| format!("unknown type id {}", info.type_id))?;
            let format = kind
                .format
                .ok_or_else(|| format!("qgemv cannot decode {}", kind.name))?;
            let used = used
                .ok_or_else(|| format!("the file has no expert_used_count from 1 to {stored}"))?;
            let own_x = role::has_own_x(role);
            let experts = (stored > 1).then_some(Experts {
                stored,
                used,
                own_x,
            });
            Ok(Shape {
                format,
                rows,
                cols,
                experts,
            })
        };
        let drafts = layer.is_some_and(|layer| u64::from(layer) >= self.first_draft_layer);
        Tensor {
            name: info.name.clone(),
            layer,
            role: role.to_owned(),
            type_name: kind.map_or("unknown", |kind| kind.name).to_owned(),
            rows,
            cols,
            experts: stored,
            experts_used: used.unwrap_or(0),
            bytes: info.bytes,
            gemv: !drafts && role::is_gemv(role, info.dims.len()),
            shape: shape(),
            data: Some(data),
            requantized: None,
        }
    }

    fn experts_used(&self, layer: Option<u32>) -> Option<usize> {
        let count = match self.experts_used.as_slice() {
            [count] => count,
            by_layer => by_layer.get(layer? as usize)?,
        };
        Some(*count as usize)
    }
}
