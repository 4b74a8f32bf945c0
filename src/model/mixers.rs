//! Each layer's attention, recurrent update or closing run of vector operations, as a model's keys
//! and tensors describe it.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::gguf::Metadata;
use super::{Tensor, role};
use crate::llama::architectures::{CONFIRMED, lists};
use crate::llama::attention as table;
use crate::record::{Dimensions, Scenario};
use crate::step::{
    AttentionLayer, DeltaLayer, Inputs, Kind, Mixer, Operand, Rope, Step, VectorRun,
};
use crate::support::grouped;

/// The limit on a number of heads or the size of a head, which no model exceeds.
const MOST: u64 = 1 << 12;

/// A mixer: a layer's attention or recurrent update, which is the step that reads its cache or state.
#[derive(Clone)]
pub struct MixerLayer {
    /// Such as `blk.3.attention`.
    pub name: String,
    pub layer: u32,
    pub kind: Kind,
    /// The mixer's form, or why qgemv cannot work it out.
    pub form: Result<Form, String>,
    pub(super) passes: Vec<usize>,
}

/// Everything that decides the time of a mixer's step. A gated delta net uses only the first five fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Form {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub value_size: usize,
    /// The positions that a delta net's convolution covers, and 0 for attention.
    pub taps: usize,
    /// The most positions that a token sees.
    pub window: Option<usize>,
    pub sinks: bool,
    pub capped: bool,
    pub alibi: bool,
    /// A value is the start of its key, as in MLA.
    pub latent: bool,
    /// Whether the layer reads the cache that an earlier layer writes.
    pub borrows: bool,
    pub norms: bool,
    pub norms_v: bool,
    pub keys_as_values: bool,
    pub gated: bool,
    pub rope_dims: usize,
    pub rope_neox: bool,
    pub rope_sections: [i32; 4],
    pub rope_factors: bool,
    /// For a run of vector operations, which uses no other field, the values of a token; otherwise 0.
    pub width: usize,
}

impl Form {
    /// The type of the cache or state that the step reads.
    pub fn type_name(&self, at: Scenario) -> &'static str {
        match self.taps + self.width {
            0 => at.kv.unwrap_or_default().cache_type.name(),
            _ => "f32",
        }
    }

    /// The size of what one sequence reads. For attention that is cache cells by elements in a
    /// cell. For a delta net it is the rows and columns of all heads' states together.
    pub fn dimensions(&self, at: Scenario) -> Dimensions {
        let window = self.window.unwrap_or(usize::MAX);
        let cells = (at.kv.unwrap_or_default().depth + 1).min(window) + at.draft - 1;
        let values = if self.latent { 0 } else { self.value_size };
        let (rows, cols) = match self.taps {
            _ if self.width > 0 => (1, self.width),
            0 => (cells, self.kv_heads * (self.head_size + values)),
            _ => (self.heads * self.head_size, self.head_size),
        };
        Dimensions {
            experts: 1,
            rows,
            cols,
        }
    }

    /// The bytes that a step reads, or why llama.cpp keeps no such cache.
    pub fn read_bytes(&self, at: Scenario) -> Result<u64, String> {
        let Dimensions { rows, cols, .. } = self.dimensions(at);
        if self.width > 0 {
            return Ok(4 * cols as u64);
        }
        if self.taps > 0 {
            let past = (self.taps - 1) * (self.heads + 2 * self.kv_heads) * self.head_size;
            return Ok((4 * at.batch * (rows * cols + past)) as u64);
        }
        let format = at.kv.unwrap_or_default().cache_type.format();
        for size in [self.head_size, self.value_size] {
            if !size.is_multiple_of(format.block_len.max(4)) {
                return Err(format!(
                    "a head of {size} does not fit a {} cache",
                    format.name
                ));
            }
        }
        Ok((at.batch * rows * format.row_bytes(cols)) as u64)
    }

    /// The step, on a generated cache or state. Every run of it gives the same results.
    pub fn step(&self, at: Scenario) -> Step {
        let (tokens, sequences, kv) = (at.tokens(), at.batch, at.kv.unwrap_or_default());
        if self.width > 0 {
            return VectorRun::after_block(self.width, tokens).alone(0);
        }
        if self.taps > 0 {
            // A draft keeps the state after each of its tokens, so that it can be rolled back.
            let slots = if at.draft > 1 { at.draft } else { 0 };
            // The step reads rows that it does not write: the first, and those after the slots.
            let later = (at.draft * (1 + sequences)..).take(sequences - 1);
            let net = DeltaLayer::new(self.heads, self.kv_heads, self.head_size);
            return DeltaLayer {
                tokens,
                sequences,
                slots,
                taps: self.taps,
                rows: [0].into_iter().chain(later).map(|row| row as i32).collect(),
                ..net
            }
            .alone(0);
        }
        // A window's cache is a ring of cells, and attention goes through all of them.
        let ring = |window: usize| (window + table::MICRO_BATCH).next_multiple_of(table::PADDING);
        let depth = kv
            .depth
            .min(self.window.map_or(usize::MAX, ring) - at.draft);
        let mut rope = Rope::plain(self.rope_dims, self.rope_neox);
        rope.first = if self.latent {
            self.value_size as i32
        } else {
            0
        };
        (rope.sections, rope.interleaved) = (self.rope_sections, self.gated.into());
        rope.interleaved &= i32::from(self.rope_sections != [0; 4]);
        if self.rope_factors {
            rope.divisors = Operand::weights(0, &vec![2.0; self.rope_dims / 2]);
        }
        let inputs = match (self.gated, self.keys_as_values) {
            (true, _) => Inputs::Gated,
            (_, true) => Inputs::KeysAsValues,
            _ => Inputs::Apart,
        };
        #[rustfmt::skip]
        let layer = AttentionLayer {
            tokens, sequences, inputs, rope, uneven: false,
            value_size: self.value_size, shares_rows: self.latent, writes: !self.borrows,
            formats: [kv.cache_type.format(); 2], rotates: true,
            window: self.window.unwrap_or(usize::MAX), sinks: self.sinks,
            cap: if self.capped { 50.0 } else { 0.0 }, max_bias: if self.alibi { 8.0 } else { 0.0 },
            norms: self.norms, norms_v: self.norms_v,
            ..AttentionLayer::new(self.heads, self.kv_heads, self.head_size, depth)
        };
        layer.alone(0)
    }
}

/// Such as `32/8 heads of 128, window 1024`.
impl std::fmt::Display for Form {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}/{} heads of {}",
            self.heads, self.kv_heads, self.head_size
        )?;
        let remarks = [
            (self.value_size != self.head_size).then(|| format!("values of {}", self.value_size)),
            self.window.map(|size| format!("window {size}")),
            self.borrows.then(|| "shared cache".into()),
        ];
        remarks
            .iter()
            .flatten()
            .try_for_each(|text| write!(f, ", {text}"))
    }
}

impl MixerLayer {
    /// How many times a token runs this mixer.
    pub fn uses(&self) -> usize {
        self.passes.len()
    }

    /// The mixer's form and the bytes that a step reads, or why it cannot be measured.
    pub fn sized(&self, at: Scenario) -> Result<(Form, u64), String> {
        let form = self.form.clone()?;
        Ok((form, form.read_bytes(at)?))
    }

    /// For each time that a token runs this mixer, how many of `tensors` come before it. `tensors`
    /// must be in token order.
    pub fn places(&self, tensors: &[&Tensor]) -> Vec<usize> {
        let once = tensors.iter().unique_by(|tensor| &tensor.name);
        let uses = once.flat_map(|tensor| tensor.passes.iter().map(move |&pass| (pass, tensor)));
        let orders =
            Vec::from_iter(uses.map(|(pass, t)| role::decode_order(pass, t.layer, &t.role)));
        let place = |&pass: &usize| {
            let own = role::decode_order(pass, Some(self.layer), self.kind.role());
            orders.iter().filter(|order| **order < own).count()
        };
        self.passes.iter().map(place).collect()
    }
}

/// The mixers of the layers that a token runs, in order.
pub(super) fn all(metadata: &Metadata, architecture: &str, tensors: &[Tensor]) -> Vec<MixerLayer> {
    let is_sparse =
        (tensors.iter()).any(|t| t.role.starts_with("indexer") || t.role.contains("compressor"));
    let has_factors = tensors.iter().any(|t| t.role.starts_with("rope_f"));
    let mut layers = grouped(tensors.iter().filter(|t| t.layer.is_some()), |t| {
        t.layer.unwrap_or(0)
    });
    layers.sort_by_key(|(layer, _)| *layer);
    let mut all = Vec::new();
    for (number, tensors) in layers {
        let layer = Layer {
            metadata,
            architecture,
            number: number as usize,
            tensors,
        };
        let mut add = |kind: Kind, output: &Tensor, form: Result<Form>| {
            all.extend((output.uses() > 0).then(|| MixerLayer {
                name: format!("blk.{number}.{}", kind.role()),
                layer: number,
                kind,
                form: form.map_err(|error| format!("{error:#}")),
                passes: output.passes.clone(),
            }))
        };
        let state = layer.find("ssm_out shortconv.out_proj time_mix_output");
        // These recurrent layers name their output projection as attention does.
        let is_linear = layer.find("ssm_conv1d_q").is_some()
            || architecture == "minimax-01" && layer.find("attn_qkv").is_some();
        let output = layer.find("attn_output attn_o attn_output_a");
        if let Some(output) = state.or(output.filter(|_| is_linear)) {
            add(Kind::Recurrence, output, layer.delta_net());
        }
        let attends = !is_linear && layer.count("attention.head_count_kv").ok() != Some(Some(0));
        if let Some(output) = output.filter(|_| attends) {
            add(
                Kind::Attention,
                output,
                layer.attention(is_sparse, has_factors),
            );
        }
    }
    all
}

/// A run of vector operations for each layer that has a norm after its feed-forward block.
pub(super) fn vector_runs(tensors: &[Tensor]) -> Vec<MixerLayer> {
    let run = |norm: &Tensor| {
        let down = tensors
            .iter()
            .find(|own| own.layer == norm.layer && own.role == "ffn_down")?;
        let (layer, width) = (norm.layer?, down.shape().map(|shape| shape.rows));
        (down.uses() > 0).then(|| MixerLayer {
            name: format!("blk.{layer}.{}", Kind::Vectors.role()),
            layer,
            kind: Kind::Vectors,
            form: width.map(|width| Form {
                width,
                ..Form::default()
            }),
            passes: down.passes.clone(),
        })
    };
    let norms = tensors.iter().filter(|own| own.role == "post_ffw_norm");
    norms
        .filter_map(run)
        .sorted_by_key(|own| own.layer)
        .collect()
}

struct Layer<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
    number: usize,
    tensors: Vec<&'a Tensor>,
}

impl Layer<'_> {
    fn delta_net(&self) -> Result<Form> {
        ensure!(
            self.has("ssm_conv1d") && self.has("ssm_beta ssm_ba ssm_beta_alpha"),
            "its recurrence is not the gated delta net of Qwen3.5"
        );
        let head_size = self.size("ssm.state_size", None)?;
        let form = Form {
            heads: self.size("ssm.time_step_rank", None)?,
            kv_heads: self.size("ssm.group_count", None)?,
            taps: self.size("ssm.conv_kernel", None)?,
            head_size,
            value_size: head_size,
            ..Form::default()
        };
        ensure!(
            form.taps > 1 && form.heads.is_multiple_of(form.kv_heads),
            "the sizes of its delta net do not fit each other"
        );
        Ok(form)
    }

    fn attention(&self, is_sparse: bool, has_factors: bool) -> Result<Form> {
        let is = |list| lists(list, self.architecture);
        ensure!(!is_sparse, "an indexer picks the cells that it attends to");
        if let Some((_, reason)) = table::UNMODELLED.iter().find(|(list, _)| is(list)) {
            bail!(*reason);
        }
        let window = self.window()?;
        // A windowed layer may have sizes of its own.
        let sized = |key: &str, default: usize| {
            let all = self.size(key, Some(default))?;
            window.map_or(Ok(all), |_| self.size(&format!("{key}_swa"), Some(all)))
        };
        let (heads, latent) = (
            self.size("attention.head_count", None)?,
            self.has("attn_k_b"),
        );
        let usual = self.count("embedding_length")?.unwrap_or(0) / heads;
        let head_size = sized("attention.key_length", usual)?;
        let mut sections = self.counts("rope.dimension_sections")?.into_iter();
        let borrowers = self.count("attention.shared_kv_layers")?.unwrap_or(0);
        let owners = match self.architecture {
            "gemma3n" => 20,
            _ => self
                .count("block_count")?
                .map_or(usize::MAX, |all| all.saturating_sub(borrowers)),
        };
        let bias = self
            .metadata
            .number(&self.key("attention.max_alibi_bias"))?;
        let is_13b = self.architecture == "baichuan" && self.count("block_count")? == Some(40);
        let alibi = is(table::ALIBI) || is_13b || bias.is_some_and(|bias| bias > 0.0);
        let form = Form {
            heads,
            kv_heads: self.size("attention.head_count_kv", Some(heads))?,
            head_size,
            value_size: sized("attention.value_length", usual)?,
            taps: 0,
            width: 0,
            window,
            sinks: self.has("attn_sinks"),
            capped: is(table::CAPPED),
            alibi,
            latent,
            borrows: self.number >= owners,
            norms: self
                .find("attn_q_norm")
                .is_some_and(|norm| norm.cols * norm.rows == head_size),
            norms_v: is(table::NORMED_VALUES),
            keys_as_values: self.has("attn_k") && !self.has("attn_v attn_v_exps"),
            gated: self
                .find("attn_q")
                .is_some_and(|q| q.rows == 2 * heads * head_size),
            rope_dims: match alibi || is(table::NO_ROPE) {
                true => 0,
                false => sized("rope.dimension_count", head_size)? / 2 * 2,
            },
            rope_neox: !is(table::ROPE_OF_NEIGHBOURS),
            rope_sections: [(); 4].map(|()| sections.next().unwrap_or(0).min(MOST) as i32),
            rope_factors: has_factors && (window.is_none() || self.architecture != "gemma4"),
        };
        let unturned = if latent { form.value_size } else { 0 };
        ensure!(
            heads.is_multiple_of(form.kv_heads)
                && unturned + form.rope_dims <= head_size
                && (form.value_size == head_size || !form.gated && !form.keys_as_values),
            "the sizes of its heads do not fit each other"
        );
        Ok(form)
    }

    /// The size of the layer's window, if it has one.
    fn window(&self) -> Result<Option<usize>> {
        let rule = table::WINDOWS
            .iter()
            .find(|rule| lists(rule.0, self.architecture));
        let size = match (self.architecture, self.count("attention.sliding_window")?) {
            ("exaone4", _) if self.count("block_count")? != Some(64) => return Ok(None),
            ("gemma2" | "exaone4", None) | ("smallthinker", Some(1..)) => 4096,
            (_, Some(size @ 1..)) => size.min(1 << 30),
            _ => return Ok(None),
        };
        let is_windowed = match (&self.counts("attention.sliding_window_pattern")?[..], rule) {
            (flags @ [_, _, ..], _) => flags.get(self.number).is_some_and(|&flag| flag != 0),
            (given, Some(&(_, period, full_first))) => {
                let period = given.first().map_or(period, |&period| period as usize);
                let place = self.number + usize::from(!full_first);
                period == 0 || !place.is_multiple_of(period)
            }
            // A model that is cut to one layer has a pattern of one flag.
            (&[flag], None) => flag != 0,
            // llama.cpp ignores the window in the other known architectures, such as Mistral and Phi-3.
            _ if lists(CONFIRMED, self.architecture) => false,
            _ => bail!("the file does not say which layers have its window"),
        };
        Ok(is_windowed.then_some(size))
    }

    /// The first tensor that has one of these roles, which are separated by spaces.
    fn find(&self, roles: &str) -> Option<&Tensor> {
        self.tensors
            .iter()
            .copied()
            .find(|tensor| lists(roles, &tensor.role))
    }

    fn has(&self, roles: &str) -> bool {
        self.find(roles).is_some()
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn counts(&self, key: &str) -> Result<Vec<u64>> {
        self.metadata.counts(&self.key(key))
    }

    /// The value of `key` for this layer, whether the file has a single value or one for each layer.
    fn count(&self, key: &str) -> Result<Option<usize>> {
        let all = self.counts(key)?;
        let own = all.get(if all.len() == 1 { 0 } else { self.number });
        Ok(own.map(|&count| count as usize))
    }

    fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let size = self.count(key)?.filter(|&size| size > 0).or(default);
        let size = size.filter(|&size| (1..=MOST).contains(&(size as u64)));
        size.with_context(|| format!("the file has no {} from 1 to {MOST}", self.key(key)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timed_draft_keeps_a_state_for_each_token_and_reads_none_that_it_writes() {
        #[rustfmt::skip]
        let form = Form { heads: 2, kv_heads: 1, head_size: 32, taps: 4, ..Form::default() };
        for (batch, draft) in itertools::iproduct!([1, 3], [1, 2]) {
            let kv = None;
            let own = form.step(Scenario { kv, batch, draft }).recurrence;
            assert_eq!(own.kept as usize, draft);
            let slot = own.state.kept_stride / own.state.row_stride;
            let written = itertools::iproduct!(0..own.kept, 1..=own.sequences);
            let written = Vec::from_iter(written.map(|(back, row)| back * slot + row));
            let read: Vec<i32> = bytemuck::pod_collect_to_vec(own.row.bytes());
            assert_eq!(read.len(), batch);
            assert!(!read.iter().any(|row| written.contains(row)), "{read:?}");
        }
    }
}
