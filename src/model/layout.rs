//! The keys and tensors of a catalogue model, as llama.cpp's loader of its architecture wants them.

use super::catalogue::{Architecture::*, DeltaNet, Entry, Latent};
use super::gguf::{Planned, Value};
use super::plan::{Plan, SCALE};
use crate::quant::F32;

/// The positions that the gated delta net's convolution covers.
const CONVOLUTION: usize = 4;

/// A tensor's name, and its dimensions with K first.
type Named = (String, Vec<usize>);

impl Entry {
    /// The header of the whole model, with every tensor in f32.
    pub fn plan(&self) -> Plan {
        let (architecture, count, text) =
            (self.architecture.to_string(), Value::of_count, Value::text);
        let general = [
            ("general.architecture", text(&architecture)),
            ("general.name", text(&self.name)),
            ("general.quantization_version", count(2)),
            ("tokenizer.ggml.model", text("none")),
        ];
        let general = general.map(|(key, value)| (key.to_owned(), value));
        let prefixed = |(key, value)| (format!("{architecture}.{key}"), value);
        let tensor = |(name, dims)| Planned::new(name, dims, &F32);
        let mut plan = Plan {
            title: self.name.clone(),
            architecture: architecture.clone(),
            layers: self.layers,
            keys: general.into(),
            tensors: self.shapes().into_iter().map(tensor).collect(),
        };
        for (key, value) in self.keys().into_iter().map(prefixed) {
            plan.set(key, value);
        }
        plan
    }

    /// The architecture's own keys. A later key replaces an earlier key of the same name.
    fn keys(&self) -> Vec<(&'static str, Value)> {
        let (count, text) = (Value::of_count, Value::text);
        let mut keys = vec![
            ("block_count", count(self.layers)),
            ("embedding_length", count(self.width)),
            ("feed_forward_length", count(self.dense_ffn())),
            ("attention.head_count", count(self.heads)),
            ("attention.head_count_kv", count(self.kv_heads)),
            ("attention.key_length", count(self.head_size)),
            ("attention.value_length", count(self.head_size)),
            ("vocab_size", count(self.vocabulary)),
            // llama.cpp loads no file without these two, and no time depends on them.
            ("context_length", count(1 << 18)),
            ("attention.layer_norm_rms_epsilon", Value::float(1e-5)),
        ];
        if let Some(base) = self.rope_base {
            keys.push(("rope.freq_base", Value::float(base as f32)));
        }
        if let Some(experts) = self.experts {
            keys.extend([
                ("expert_count", count(experts.stored)),
                ("expert_used_count", count(experts.used)),
                ("expert_feed_forward_length", count(self.ffn)),
            ]);
        }
        if self.architecture == GptOss {
            keys.extend([
                ("attention.sliding_window", count(128)),
                ("rope.scaling.type", text("yarn")),
                ("rope.scaling.factor", Value::float(32.0)),
                ("rope.scaling.original_context_length", count(4096)),
            ]);
        }
        if self.architecture == Qwen35Moe {
            keys.push(("expert_shared_feed_forward_length", count(self.ffn)));
        }
        if let Some(net) = self.delta_net {
            // RoPE rotates a quarter of a head. Those pairs are divided among time, height and width.
            let pairs = self.head_size / 8;
            let sections = [pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3, 0];
            keys.extend([
                ("rope.dimension_count", count(2 * pairs)),
                ("rope.dimension_sections", Value::counts(sections)),
                ("ssm.conv_kernel", count(CONVOLUTION)),
                ("ssm.state_size", count(net.head_size)),
                ("ssm.group_count", count(net.key_heads)),
                ("ssm.time_step_rank", count(net.value_heads)),
                ("ssm.inner_size", count(net.value_heads * net.head_size)),
                ("full_attention_interval", count(net.full_every)),
            ]);
        }
        if let Some(window) = self.window {
            let kv_heads = (0..self.layers).map(|layer| self.kv_shape(layer).0);
            let pattern = (0..self.layers).map(|layer| !self.is_full(layer));
            keys.extend([
                ("attention.head_count_kv", Value::counts(kv_heads)),
                ("attention.sliding_window", count(window.size)),
                ("attention.sliding_window_pattern", Value::flags(pattern)),
                ("attention.key_length_swa", count(window.head_size)),
                ("attention.value_length_swa", count(window.head_size)),
                ("attention.shared_kv_layers", count(0)),
                ("rope.dimension_count", count(self.head_size)),
                ("rope.dimension_count_swa", count(window.head_size)),
                ("rope.freq_base_swa", Value::float(1e4)),
                ("embedding_length_per_layer_input", count(0)),
                ("final_logit_softcapping", Value::float(30.0)),
            ]);
        }
        if let Some(latent) = self.latent {
            const SIGMOID: usize = 2;
            keys.extend([
                ("attention.key_length", count(latent.kv_rank + latent.rope)),
                ("attention.value_length", count(latent.kv_rank)),
                ("attention.key_length_mla", count(self.head_size)),
                ("attention.value_length_mla", count(self.head_size)),
                ("attention.q_lora_rank", count(latent.q_rank)),
                ("attention.kv_lora_rank", count(latent.kv_rank)),
                ("rope.dimension_count", count(latent.rope)),
                ("leading_dense_block_count", count(1)),
                ("expert_shared_count", count(1)),
                ("expert_gating_func", count(SIGMOID)),
                ("expert_weights_norm", Value::flag(true)),
                ("expert_weights_scale", Value::float(1.8)),
            ]);
        }
        keys
    }

    fn shapes(&self) -> Vec<Named> {
        let width = self.width;
        let mut shapes = vec![weight("token_embd", &[width, self.vocabulary])];
        let has_full_layer = (0..self.layers).any(|layer| self.is_full(layer));
        if self.rope_factors || self.architecture == Gemma4 && has_full_layer {
            shapes.push(weight("rope_freqs", &[self.head_size.div_ceil(2)]));
        }
        for layer in 0..self.layers {
            let mixer = match (self.delta_net, self.latent) {
                (Some(net), _) if !self.is_full(layer) => self.delta_net(net),
                (_, Some(latent)) => self.latent_attention(latent),
                _ => self.attention(layer),
            };
            let tensors = [self.norms(&["attn_norm"]), mixer, self.ffn(layer)].concat();
            let named = |(name, dims)| (format!("blk.{layer}.{name}"), dims);
            shapes.extend(tensors.into_iter().map(named));
        }
        shapes.push(weight("output_norm", &[width]));
        if !self.tied {
            shapes.push(weight("output", &[width, self.vocabulary]));
        }
        shapes
    }

    /// Whether `layer` attends to the whole context.
    fn is_full(&self, layer: usize) -> bool {
        let every = self.delta_net.map(|net| net.full_every);
        let every = every.or(self.window.map(|window| window.full_every));
        (layer + 1).is_multiple_of(every.unwrap_or(1))
    }

    /// The number and the size of a layer's key heads.
    fn kv_shape(&self, layer: usize) -> (usize, usize) {
        match self.window {
            Some(window) if !self.is_full(layer) => (window.kv_heads, window.head_size),
            _ => (self.kv_heads, self.head_size),
        }
    }

    fn dense_ffn(&self) -> usize {
        self.dense_ffn.unwrap_or(self.ffn)
    }

    fn attention(&self, layer: usize) -> Vec<Named> {
        let (width, (kv_heads, head_size)) = (self.width, self.kv_shape(layer));
        // Beside a gated delta net, each query head comes with a gate for its output.
        let q_rows = self.heads * head_size * if self.delta_net.is_some() { 2 } else { 1 };
        let projections = [
            weight("attn_q", &[width, q_rows]),
            weight("attn_k", &[width, kv_heads * head_size]),
            weight("attn_v", &[width, kv_heads * head_size]),
            weight("attn_output", &[self.heads * head_size, width]),
        ];
        let mut shapes = projections.to_vec();
        match self.architecture {
            Llama => {}
            Qwen2 => shapes.extend(projections[..3].iter().map(bias)),
            GptOss => {
                shapes.extend(projections.iter().map(bias));
                shapes.push(weight("attn_sinks", &[self.heads]));
            }
            _ => shapes.extend(["attn_q_norm", "attn_k_norm"].map(|n| weight(n, &[head_size]))),
        }
        // Gemma 4's full-attention layers have no `attn_v`: their values come from the `attn_k` product.
        if self.architecture == Gemma4 && self.is_full(layer) {
            shapes.retain(|(name, _)| name != "attn_v.weight");
        }
        shapes
    }

    fn delta_net(&self, net: DeltaNet) -> Vec<Named> {
        let (width, values) = (self.width, net.value_heads * net.head_size);
        let channels = 2 * net.key_heads * net.head_size + values;
        vec![
            weight("attn_qkv", &[width, channels]),
            weight("attn_gate", &[width, values]),
            weight("ssm_conv1d", &[CONVOLUTION, channels]),
            ("ssm_dt.bias".into(), vec![net.value_heads]),
            ("ssm_a".into(), vec![net.value_heads]),
            weight("ssm_beta", &[width, net.value_heads]),
            weight("ssm_alpha", &[width, net.value_heads]),
            weight("ssm_norm", &[net.head_size]),
            weight("ssm_out", &[values, width]),
        ]
    }

    fn latent_attention(&self, latent: Latent) -> Vec<Named> {
        let (width, heads, head_size) = (self.width, self.heads, self.head_size);
        let (q_rank, kv_rank) = (latent.q_rank, latent.kv_rank);
        vec![
            weight("attn_q_a", &[width, q_rank]),
            weight("attn_q_a_norm", &[q_rank]),
            weight("attn_q_b", &[q_rank, heads * head_size]),
            weight("attn_kv_a_mqa", &[width, kv_rank + latent.rope]),
            weight("attn_kv_a_norm", &[kv_rank]),
            weight("attn_k_b", &[head_size - latent.rope, kv_rank, heads]),
            weight("attn_v_b", &[kv_rank, head_size, heads]),
            weight("attn_output", &[heads * head_size, width]),
        ]
    }

    fn ffn(&self, layer: usize) -> Vec<Named> {
        let (width, ffn) = (self.width, self.ffn);
        let block = |suffix: &str, ffn: usize, experts: &[usize]| {
            let matrices = [
                ("gate", [width, ffn]),
                ("up", [width, ffn]),
                ("down", [ffn, width]),
            ];
            let named = |(role, dims): (_, [_; 2])| {
                weight(&format!("ffn_{role}{suffix}"), &[&dims, experts].concat())
            };
            matrices.map(named).to_vec()
        };
        let mut shapes = self.norms(match self.architecture {
            GptOss | Qwen35 | Qwen35Moe => &["post_attention_norm"],
            Gemma4 => &["post_attention_norm", "ffn_norm", "post_ffw_norm"],
            _ => &["ffn_norm"],
        });
        let is_dense = self.architecture == Deepseek2 && layer == 0;
        let experts = self.experts.filter(|_| !is_dense).map(|e| e.stored);
        if experts.is_none() || self.architecture == Gemma4 {
            shapes.extend(block("", self.dense_ffn(), &[]));
        }
        if self.architecture == Gemma4 {
            shapes.push(weight("layer_output_scale", &[1]));
        }
        let Some(experts) = experts else {
            return shapes;
        };
        let router = weight("ffn_gate_inp", &[width, experts]);
        let mut routed = [vec![router], block("_exps", ffn, &[experts])].concat();
        match self.architecture {
            GptOss => routed.extend(Vec::from_iter(routed.iter().map(bias))),
            Qwen35Moe => routed.push(weight("ffn_gate_inp_shexp", &[width])),
            Deepseek2 => routed.push(("exp_probs_b.bias".into(), vec![experts])),
            Gemma4 => {
                let merged = weight("ffn_gate_up_exps", &[width, 2 * ffn, experts]);
                routed.splice(1..3, [merged]);
                routed.push((format!("ffn_gate_inp{SCALE}"), vec![width]));
                routed.push((format!("ffn_down_exps{SCALE}"), vec![experts]));
                routed.extend(self.norms(&[
                    "pre_ffw_norm_2",
                    "post_ffw_norm_1",
                    "post_ffw_norm_2",
                ]));
            }
            _ => {}
        }
        if matches!(self.architecture, Qwen35Moe | Deepseek2) {
            routed.extend(block("_shexp", ffn, &[]));
        }
        [shapes, routed].concat()
    }

    fn norms(&self, roles: &[&str]) -> Vec<Named> {
        Vec::from_iter(roles.iter().map(|role| weight(role, &[self.width])))
    }
}

fn weight(role: &str, dims: &[usize]) -> Named {
    (format!("{role}.weight"), dims.to_vec())
}

/// The bias of a projection: a value for each of its rows.
fn bias((name, dims): &Named) -> Named {
    (name.replace(".weight", ".bias"), dims[1..].to_vec())
}
