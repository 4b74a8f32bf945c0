//! The tensors and metadata of the file that qgemv writes for a catalogue model.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::catalogue::{Architecture, Entry};
use super::gguf::{Planned, Value};
use super::mix::fitted;
use super::role;
use crate::quant::{BF16, F32, Format};
use crate::support::Observer;

/// How the name of a bias ends.
pub(super) const BIAS: &str = ".bias";

/// How the name of a matrix's scale ends. It has one value, or one for each expert.
const SCALE: &str = ".scale";

/// A tensor's name, and its dimensions with K first.
type Named = (String, Vec<usize>);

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

    pub(super) fn metadata(&self) -> Vec<(String, Value)> {
        let model = self.model;
        let count = |count: usize| Value::Count(count as u32);
        let text = |text: &str| Value::Text(text.into());
        let mut own = vec![
            ("block_count", count(self.layers)),
            ("embedding_length", count(model.width)),
            ("feed_forward_length", count(model.ffn)),
            ("attention.head_count", count(model.heads)),
            ("attention.head_count_kv", count(model.kv_heads)),
            ("attention.key_length", count(model.head_size)),
            ("attention.value_length", count(model.head_size)),
            ("vocab_size", count(model.vocabulary)),
            // llama.cpp loads no file without these two, and no time depends on them.
            ("context_length", count(1 << 17)),
            ("attention.layer_norm_rms_epsilon", Value::Float(1e-5)),
        ];
        if let Some(base) = model.rope_base {
            own.push(("rope.freq_base", Value::Float(base as f32)));
        }
        if let Some(experts) = model.experts {
            own.extend([
                ("expert_count", count(experts.stored)),
                ("expert_used_count", count(experts.used)),
                ("expert_feed_forward_length", count(model.ffn)),
            ]);
        }
        if model.architecture == Architecture::GptOss {
            own.extend([
                ("attention.sliding_window", count(128)),
                ("rope.scaling.type", text("yarn")),
                ("rope.scaling.factor", Value::Float(32.0)),
                ("rope.scaling.original_context_length", count(4096)),
            ]);
        }
        let architecture = model.architecture.to_string();
        let title = match self.layers == model.layers {
            true => model.name.clone(),
            false => slice_title(&model.name, self.layers, model.layers),
        };
        let general = [
            ("general.architecture", text(&architecture)),
            ("general.name", text(&title)),
            ("general.quantization_version", count(2)),
            ("tokenizer.ggml.model", text("none")),
        ];
        let general = general.map(|(key, value)| (key.to_owned(), value));
        let prefixed = |(key, value)| (format!("{architecture}.{key}"), value);
        (general.into_iter().chain(own.into_iter().map(prefixed))).collect()
    }

    /// The tensors, each matrix in the format that `wanted` gives for its name. Where K does not
    /// allow that, it takes llama.cpp's fallback and warns. A matrix that needs a scale is followed by it.
    pub(super) fn tensors(
        &self,
        wanted: impl Fn(&str) -> &'static Format,
        observer: &dyn Observer,
    ) -> Vec<Planned> {
        let mut fallbacks = BTreeSet::new();
        let plan = |(name, dims): (String, Vec<usize>)| {
            let is_matrix = dims.len() > 1 && !name.ends_with(BIAS);
            let mut wanted = if is_matrix { wanted(&name) } else { &F32 };
            // llama.cpp applies no scale to the embedding, so its converter leaves that as it was.
            if wanted.scaled_range().is_some() && role::parse(&name).1 == role::EMBEDDING {
                wanted = &BF16;
            }
            let format = fitted(wanted, dims[0]);
            if format != wanted {
                fallbacks.insert(format!(
                    "K = {} is not a multiple of {}, so {} takes the place of {}",
                    dims[0], wanted.block_len, format.name, wanted.name
                ));
            }
            let scale = format.scaled_range().map(|_| {
                let experts = dims.get(2).copied().unwrap_or(1);
                Planned::new(name.replace(".weight", SCALE), vec![experts], &F32)
            });
            [Planned::new(name, dims, format)].into_iter().chain(scale)
        };
        let tensors = self.shapes().into_iter().flat_map(plan).collect();
        fallbacks.iter().for_each(|message| observer.warn(message));
        tensors
    }

    fn shapes(&self) -> Vec<Named> {
        let (model, width) = (self.model, self.model.width);
        let mut shapes = vec![weight("token_embd", &[width, model.vocabulary])];
        if model.rope_factors {
            shapes.push(weight("rope_freqs", &[model.head_size.div_ceil(2)]));
        }
        for layer in 0..self.layers {
            let named = |(name, dims)| (format!("blk.{layer}.{name}"), dims);
            shapes.extend(self.attention().into_iter().chain(self.ffn()).map(named));
        }
        shapes.push(weight("output_norm", &[width]));
        if !model.tied {
            shapes.push(weight("output", &[width, model.vocabulary]));
        }
        shapes
    }

    fn attention(&self) -> Vec<Named> {
        let (model, width, head_size) = (self.model, self.model.width, self.model.head_size);
        let projections = [
            weight("attn_q", &[width, model.heads * head_size]),
            weight("attn_k", &[width, model.kv_heads * head_size]),
            weight("attn_v", &[width, model.kv_heads * head_size]),
            weight("attn_output", &[model.heads * head_size, width]),
        ];
        let mut shapes = vec![weight("attn_norm", &[width])];
        shapes.extend(projections.clone());
        match self.model.architecture {
            Architecture::Llama => {}
            Architecture::Qwen2 => shapes.extend(projections[..3].iter().map(bias)),
            Architecture::Qwen3 | Architecture::Qwen3Moe => {
                shapes.push(weight("attn_q_norm", &[head_size]));
                shapes.push(weight("attn_k_norm", &[head_size]));
            }
            Architecture::GptOss => {
                shapes.extend(projections.iter().map(bias));
                shapes.push(weight("attn_sinks", &[model.heads]));
            }
        }
        shapes
    }

    fn ffn(&self) -> Vec<Named> {
        let Entry { width, ffn, .. } = *self.model;
        let projections = match self.model.experts {
            None => vec![
                weight("ffn_gate", &[width, ffn]),
                weight("ffn_up", &[width, ffn]),
                weight("ffn_down", &[ffn, width]),
            ],
            Some(experts) => vec![
                weight("ffn_gate_inp", &[width, experts.stored]),
                weight("ffn_gate_exps", &[width, ffn, experts.stored]),
                weight("ffn_up_exps", &[width, ffn, experts.stored]),
                weight("ffn_down_exps", &[ffn, width, experts.stored]),
            ],
        };
        if self.model.architecture != Architecture::GptOss {
            return [vec![weight("ffn_norm", &[width])], projections].concat();
        }
        let norm = weight("post_attention_norm", &[width]);
        let biases = projections.iter().map(bias).collect();
        [vec![norm], projections, biases].concat()
    }
}

/// The matrix among `tensors` that `scale` belongs to, if it is a scale.
pub(super) fn scaled_by<'a>(scale: &Planned, tensors: &'a [Planned]) -> Option<&'a Planned> {
    let name = format!("{}.weight", scale.name.strip_suffix(SCALE)?);
    tensors.iter().find(|tensor| tensor.name == name)
}

fn weight(role: &str, dims: &[usize]) -> Named {
    (format!("{role}.weight"), dims.to_vec())
}

/// The bias of a projection: a value for each of its rows.
fn bias((name, dims): &Named) -> Named {
    (name.replace(".weight", BIAS), dims[1..].to_vec())
}

/// The name of a file that holds only the first layers of the model `name`.
pub fn slice_title(name: &str, kept: usize, all: usize) -> String {
    format!("{name} ({kept} of {all} layers)")
}
