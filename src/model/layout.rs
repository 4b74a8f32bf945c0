//! The tensors and metadata of the file that qgemv writes for a catalogue model.
//!
//! Every model is written as llama.cpp's `llama` architecture, which has all of their projections.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::catalogue::Entry;
use super::gguf::{Planned, Value};
use super::mix::fitted;
use crate::observer::Observer;
use crate::quant::{F32, Format};

/// The first `layers` layers of a model, with its embedding and its head.
#[derive(Clone, Copy)]
pub struct Layout<'a> {
    pub model: &'a Entry,
    pub layers: usize,
}

impl<'a> Layout<'a> {
    /// Keeps every layer if `layers` is `None`.
    pub fn new(model: &'a Entry, layers: Option<usize>) -> Result<Self> {
        let layers = layers.unwrap_or(model.layers);
        ensure!(
            (1..=model.layers).contains(&layers),
            "--layers must be from 1 to {} for {}",
            model.layers,
            model.name
        );
        Ok(Self { model, layers })
    }

    fn title(&self) -> String {
        let Entry { name, layers, .. } = self.model;
        if self.layers == *layers {
            name.clone()
        } else {
            slice_title(name, self.layers, *layers)
        }
    }

    pub(super) fn metadata(&self) -> Vec<(&'static str, Value)> {
        let model = self.model;
        let count = |count: usize| Value::Count(count as u32);
        let mut metadata = vec![
            ("general.architecture", Value::Text("llama".into())),
            ("general.name", Value::Text(self.title())),
            ("general.quantization_version", count(2)),
            ("llama.block_count", count(self.layers)),
            ("llama.embedding_length", count(model.width)),
            ("llama.feed_forward_length", count(model.ffn)),
            ("llama.attention.head_count", count(model.heads)),
            ("llama.attention.head_count_kv", count(model.kv_heads)),
            ("llama.attention.key_length", count(model.head_size)),
            ("llama.attention.value_length", count(model.head_size)),
            ("llama.vocab_size", count(model.vocabulary)),
            // llama.cpp loads no file without these, and no GEMV depends on them.
            ("llama.context_length", count(4096)),
            ("llama.attention.layer_norm_rms_epsilon", Value::Float(1e-5)),
            ("tokenizer.ggml.model", Value::Text("none".into())),
        ];
        if let Some(experts) = model.experts {
            metadata.push(("llama.expert_count", count(experts.stored)));
            metadata.push(("llama.expert_used_count", count(experts.used)));
        }
        metadata
    }

    /// The tensors, each matrix in the format that `wanted` gives for its name. Where K does not
    /// allow that, it takes llama.cpp's fallback and warns.
    pub(super) fn tensors(
        &self,
        wanted: impl Fn(&str) -> &'static Format,
        observer: &dyn Observer,
    ) -> Vec<Planned<&'static Format>> {
        let mut fallbacks = BTreeSet::new();
        let plan = |(stem, dims): (String, Vec<usize>)| {
            let name = format!("{stem}.weight");
            let wanted = if dims.len() == 1 { &F32 } else { wanted(&name) };
            let format = fitted(wanted, dims[0]);
            if format != wanted {
                fallbacks.insert(format!(
                    "K = {} is not a multiple of {}, so {} takes the place of {}, as in llama.cpp",
                    dims[0], wanted.block_len, format.name, wanted.name
                ));
            }
            let bytes = format.row_bytes(dims.iter().product());
            Planned {
                name,
                dims,
                type_id: format.id,
                bytes,
                source: format,
            }
        };
        let tensors = self.shapes().into_iter().map(plan).collect();
        fallbacks.iter().for_each(|message| observer.warn(message));
        tensors
    }

    fn shapes(&self) -> Vec<(String, Vec<usize>)> {
        let Entry {
            width,
            vocabulary,
            tied,
            ..
        } = *self.model;
        let mut shapes = vec![("token_embd".into(), vec![width, vocabulary])];
        for layer in 0..self.layers {
            let named = |(role, dims)| (format!("blk.{layer}.{role}"), dims);
            shapes.extend(self.layer_shapes().into_iter().map(named));
        }
        shapes.push(("output_norm".into(), vec![width]));
        if !tied {
            shapes.push(("output".into(), vec![width, vocabulary]));
        }
        shapes
    }

    fn layer_shapes(&self) -> Vec<(&'static str, Vec<usize>)> {
        let Entry {
            width,
            ffn,
            heads,
            kv_heads,
            head_size,
            ..
        } = *self.model;
        let mut shapes = vec![
            ("attn_norm", vec![width]),
            ("attn_q", vec![width, heads * head_size]),
            ("attn_k", vec![width, kv_heads * head_size]),
            ("attn_v", vec![width, kv_heads * head_size]),
            ("attn_output", vec![heads * head_size, width]),
            ("ffn_norm", vec![width]),
        ];
        match self.model.experts {
            None => shapes.extend([
                ("ffn_gate", vec![width, ffn]),
                ("ffn_up", vec![width, ffn]),
                ("ffn_down", vec![ffn, width]),
            ]),
            Some(experts) => shapes.extend([
                ("ffn_gate_inp", vec![width, experts.stored]),
                ("ffn_gate_exps", vec![width, ffn, experts.stored]),
                ("ffn_up_exps", vec![width, ffn, experts.stored]),
                ("ffn_down_exps", vec![ffn, width, experts.stored]),
            ]),
        }
        shapes
    }
}

/// The name of a file that holds only the first layers of the model `name`.
pub fn slice_title(name: &str, kept: usize, all: usize) -> String {
    format!("{name} ({kept} of {all} layers)")
}
