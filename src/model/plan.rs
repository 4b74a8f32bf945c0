//! The header of a file that is yet to be written: its keys, and its table of tensors.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::gguf::{Header, Planned, TensorInfo, Value};
use super::mix::fitted;
use super::{open, role};
use crate::llama::architectures::{COUNTED_FROM_THE_END, SIDE_BY_SIDE};
use crate::quant::{BF16, F32, Format, Types};
use crate::support::Observer;

/// The suffix of the tensor that holds a matrix's scale: a single value, or one for each expert.
pub(super) const SCALE: &str = ".scale";

/// `S` is what a tensor's bytes are made from.
pub struct Plan<S = &'static Format> {
    pub(super) title: String,
    pub(super) architecture: String,
    pub(super) layers: usize,
    pub(super) keys: Vec<(String, Value)>,
    pub(super) tensors: Vec<Planned<S>>,
}

impl<S> Plan<S> {
    /// Merges the headers of a model's shards into the plan of one file. `source` is called with
    /// each tensor and the index of its shard.
    pub(super) fn copy(
        shards: &[(PathBuf, Header)],
        source: impl Fn(usize, &TensorInfo) -> Result<S>,
    ) -> Result<Self> {
        let (first, Header { metadata, .. }) = &shards[0];
        let mut tensors = Vec::new();
        for (shard, (_, header)) in shards.iter().enumerate() {
            for info in &header.tensors {
                let TensorInfo { name, type_id, .. } = info;
                let unknown = || format!("cannot copy {name}: its type is unknown (id {type_id})");
                tensors.push(Planned {
                    name: name.clone(),
                    dims: info.dims.iter().map(|&dim| dim as usize).collect(),
                    type_id: *type_id,
                    bytes: info.bytes.with_context(unknown)? as usize,
                    source: source(shard, info)?,
                });
            }
        }
        let mut keys = metadata.entries()?;
        keys.retain(|(key, _)| !key.starts_with("split.") && key != "general.alignment");
        let last = tensors.iter().filter_map(|t| role::parse(&t.name).0).max();
        Ok(Self {
            title: open::title(first, metadata)?,
            architecture: metadata.text("general.architecture")?.unwrap_or_default(),
            layers: last.map_or(0, |last| last as usize + 1),
            keys,
            tensors,
        })
    }

    /// Keeps the first `layers` layers, or all, and every tensor that is in no layer.
    pub fn cut(mut self, layers: Option<usize>) -> Result<Self> {
        let all = self.layers;
        let Some(kept) = layers.filter(|&kept| kept != all) else {
            return Ok(self);
        };
        ensure!(
            (1..all).contains(&kept),
            "--layers must be from 1 to {all} for {}",
            self.title
        );
        // A file may announce draft layers whose tensors it lacks.
        let announced = self.count("block_count").unwrap_or(all).max(all);
        let drafts = self.count("nextn_predict_layers").unwrap_or(0);
        for key in COUNTED_FROM_THE_END {
            if let Some(count) = self.count(key) {
                let left = count.saturating_sub(announced - kept);
                self.set(self.own(key), Value::of_count(left));
            }
        }
        let prefix = self.own("");
        for (key, value) in &mut self.keys {
            // RoPE always has four sections. In a model of four layers they would look like one per layer.
            if key.starts_with(&prefix) && !key.ends_with("sections") {
                value.shorten(announced.saturating_sub(drafts)..=announced, kept);
            }
        }
        self.set(self.own("block_count"), Value::of_count(kept));
        self.title = format!("{} ({kept} of {all} layers)", self.title);
        self.set("general.name".into(), Value::text(&self.title));
        let is_kept = |layer: u32| (layer as usize) < kept;
        (self.tensors).retain(|tensor| role::parse(&tensor.name).0.is_none_or(is_kept));
        // Gemma 4 has rope factors for the layers that see the whole context. llama.cpp refuses a
        // file with a tensor that no layer takes.
        let pattern = self.value("attention.sliding_window_pattern");
        if self.architecture == "gemma4" && pattern.is_some_and(Value::is_all_true) {
            self.tensors.retain(|t| t.name != "rope_freqs.weight");
        }
        self.layers = kept;
        Ok(self)
    }

    pub(super) fn set(&mut self, key: String, value: Value) {
        match self.keys.iter_mut().find(|(known, _)| *known == key) {
            Some((_, old)) => *old = value,
            None => self.keys.push((key, value)),
        }
    }

    /// The value of one of the architecture's keys, if it is one count.
    pub(super) fn count(&self, key: &str) -> Option<usize> {
        Some(self.value(key)?.count()? as usize)
    }

    pub(super) fn tensor(&self, name: &str) -> Option<&Planned<S>> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }

    /// The matrix that `scale` belongs to, if it is a scale.
    pub(super) fn scaled_by(&self, scale: &Planned<S>) -> Option<&Planned<S>> {
        self.tensor(&format!("{}.weight", scale.name.strip_suffix(SCALE)?))
    }

    fn value(&self, key: &str) -> Option<&Value> {
        let key = self.own(key);
        Some(&self.keys.iter().find(|(known, _)| *known == key)?.1)
    }

    fn own(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }
}

impl Plan {
    /// Plans a file like the first `layers` layers, or all, of the model at `path`. Reads only the header,
    /// and also returns the model's files. An integer tensor keeps its type, and has f32 as its source.
    pub fn like(path: &Path, layers: Option<usize>, types: &Types) -> Result<(Self, Vec<PathBuf>)> {
        let source = |_, info: &TensorInfo| {
            let kind = info.kind.as_ref().map_or("", |kind| &kind.name);
            if ["i32", "i64"].contains(&kind) {
                return Ok(&F32);
            }
            let format = types.formats().find(|format| format.id == info.type_id);
            let format = format.with_context(|| format!("qgemv cannot generate {kind}"))?;
            format.check_generator().map(|()| format)
        };
        let unreadable = || format!("cannot read {}", path.display());
        let shards = open::read_shards(path, types, Header::read_alone).with_context(unreadable)?;
        let whole = Self::copy(&shards, source)?;
        // No disk holds more, and below this limit no sum of sizes overflows.
        let is_huge = |tensor: &Planned| tensor.dims.iter().product::<usize>() > 1 << 44;
        ensure!(
            !whole.tensors.iter().any(is_huge),
            "{} has a tensor of an absurd size",
            path.display()
        );
        let all = whole.layers;
        let mut plan = whole.cut(layers)?;
        for tensor in plan.tensors.iter_mut().filter(|_| plan.layers < all) {
            let table = SIDE_BY_SIDE.iter().find(|table| table.0 == tensor.name);
            let mut dims = tensor.dims.clone();
            if let Some(dim) = table.and_then(|&(_, axis)| dims.get_mut(axis)) {
                *dim = (*dim / all * plan.layers).max(1);
                let format = fitted(tensor.source, dims[0]);
                *tensor = Planned::new(tensor.name.clone(), dims, format);
            }
        }
        Ok((plan, shards.into_iter().map(|(path, _)| path).collect()))
    }

    /// Gives each matrix the format that `wanted` names for it. If K does not allow that format, takes
    /// llama.cpp's fallback and warns. Adds a scale tensor after each matrix whose format needs one.
    pub(super) fn retype(
        &mut self,
        wanted: impl Fn(&Self, &str) -> &'static Format,
        observer: &dyn Observer,
    ) {
        let (mut tensors, mut fallbacks) = (Vec::new(), BTreeSet::new());
        for tensor @ Planned { name, dims, .. } in &self.tensors {
            let role = role::parse(name).1;
            let is_known =
                role::is_projection(role) || [role::HEAD, role::EMBEDDING].contains(&role);
            if !(is_known && dims.len() > 1 || tensor.source.block_len > 1) {
                tensors.push(tensor.clone());
                continue;
            }
            let mut wanted = wanted(self, name);
            // llama.cpp applies no scale to the embedding, so its converter leaves that as it was.
            if wanted.scaled_range().is_some() && role == role::EMBEDDING {
                wanted = &BF16;
            }
            let format = fitted(wanted, dims[0]);
            if format != wanted {
                fallbacks.insert(format!(
                    "K = {} is not a multiple of {}, so {} takes the place of {}",
                    dims[0], wanted.block_len, format.name, wanted.name
                ));
            }
            tensors.push(Planned::new(name.clone(), dims.clone(), format));
            let scale = name.replace(".weight", SCALE);
            if format.scaled_range().is_some() && self.tensor(&scale).is_none() {
                let experts = dims.get(2).filter(|_| role::is_routed(role));
                tensors.push(Planned::new(scale, vec![*experts.unwrap_or(&1)], &F32));
            }
        }
        fallbacks.iter().for_each(|message| observer.warn(message));
        self.tensors = tensors;
    }
}
