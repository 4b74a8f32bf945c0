//! Watches one whole generation, to count what depends on the data: the cells that attention's masks
//! let through, and the experts that the routers choose.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use half::f16;

use super::api::{Api, Tensor};
use super::context::Context;
use super::protocol::checked_steps;
use super::unconfirmed;
use super::vet::Vet;
use crate::llama::decode::graph::{ExpertsRead, Kind};
use crate::support::distinct;

/// Means over the steps of a generation.
pub struct Counts {
    pub cache_bytes: u64,
    /// Empty for steps of a single token, which reads exactly as many experts as it uses.
    pub experts: ExpertsRead,
    /// The logits of the last steps.
    pub logits: Vec<f32>,
}

/// Generates in a watched context, and counts what the steps read. Also vets the first step, and
/// the last steps, whose logits are compared.
pub fn count(context: &Context, steps: usize, vet: &mut Vet) -> Result<Counts> {
    let (model, api) = (context.model, context.model.api);
    let (sequences, draft) = (context.layout.sequences, context.layout.draft);
    let (mut bytes, mut experts) = (0.0, ExpertsRead::new());
    let (mut slides, mut smallest_cache) = (false, usize::MAX);
    let (mut logits, mut has_cache_type) = (Vec::new(), false);
    for step in 0..steps {
        let is_last = step + checked_steps(draft) >= steps;
        vet.begin_step();
        let (length, mut counted) = (context.next.get() + draft, HashMap::new());
        // Keep the count, since the softmax's mask may be overwritten before the values are multiplied.
        let mut cells = 0.0;
        context.watch(&mut |node, computed| {
            let (mask, chosen) = (
                api.mask(node),
                api.chosen(node).filter(|_| sequences * draft > 1),
            );
            let read = api.keys_and_values(node);
            let is_vetted = (step == 0 || is_last) && vet.watch(node, computed);
            if !computed {
                return is_vetted || mask.is_some() || chosen.is_some() || !read.is_empty();
            }
            if let Some(mask) = mask {
                let count = || api.cells_let_through(mask);
                cells = *counted
                    .entry(std::ptr::from_ref(mask))
                    .or_insert_with(count);
                slides |= cells < (length * sequences) as f64;
            }
            for (operand, axis) in read {
                let held = operand.ne[axis] * operand.ne[3];
                bytes += cells * api.bytes(operand) as f64 / held as f64;
                let origin = api.origin(operand);
                if model.kind(origin) == Kind::Cache {
                    smallest_cache = smallest_cache.min(origin.ne[1] as usize);
                    has_cache_type |= origin.type_id == model.cache_type.format().id;
                }
            }
            if let Some((chosen, gemv)) = chosen.zip(model.node(node).gemv()) {
                let all = api
                    .rows::<i32>(chosen, &chosen.places())
                    .into_iter()
                    .flatten();
                // An expert of -1 is skipped.
                let all = all.filter(|&id| id >= 0);
                *experts.entry(gemv.name.into()).or_default() +=
                    distinct(all).len() as f64 / steps as f64;
            }
            true
        })?;
        if is_last {
            logits.extend(context.logits(draft)?);
        }
    }
    ensure!(
        has_cache_type || smallest_cache == usize::MAX,
        unconfirmed("that setting `type_k` has its effect: attention reads no cache of that type")
    );
    // In a context that is little larger than a window and a batch, `swa_full` changes nothing.
    let cells = context.size(api.llama_n_ctx_seq);
    let needed = (model.window() + context.size(api.llama_n_ubatch)).next_multiple_of(256);
    ensure!(
        !(slides && model.window() > 0 && needed < cells && smallest_cache == cells),
        unconfirmed(format!(
            "that turning `swa_full` off has its effect: layers with a window of {} tokens keep \
             {cells} cells",
            model.window()
        ))
    );
    Ok(Counts {
        cache_bytes: (bytes / steps as f64).round() as u64,
        experts,
        logits,
    })
}

impl Api {
    /// The experts that each token of a product has chosen.
    fn chosen<'a>(&self, node: &'a Tensor) -> Option<&'a Tensor> {
        node.source(2).filter(|_| self.op(node) == b"MUL_MAT_ID")
    }

    fn mask<'a>(&self, node: &'a Tensor) -> Option<&'a Tensor> {
        let mask = match self.op(node) {
            b"FLASH_ATTN_EXT" | b"LIGHTNING_INDEXER" => node.source(3),
            b"SOFT_MAX" => node.source(1),
            _ => None,
        };
        mask.filter(|_| self.computes(node))
    }

    /// The keys and values that `node` reads under the latest mask, each with its axis of cells.
    fn keys_and_values<'a>(&self, node: &'a Tensor) -> Vec<(&'a Tensor, usize)> {
        let (keys, values) = match self.op(node) {
            b"FLASH_ATTN_EXT" if self.mask(node).is_some() => {
                (node.source(1).zip(Some(1)), node.source(2).zip(Some(1)))
            }
            b"LIGHTNING_INDEXER" => (node.source(1).zip(Some(2)), None),
            // Without flash attention, the values are multiplied by the softmax of keys times queries.
            b"MUL_MAT" => match node.source(1).filter(|x| self.mask(x).is_some()) {
                Some(softmax) => {
                    let mut before = std::iter::successors(Some(softmax), |node| node.source(0));
                    let scores = before.find(|node| self.op(node) == b"MUL_MAT");
                    let keys = scores.and_then(|scores| scores.source(0));
                    (keys.zip(Some(1)), node.source(0).zip(Some(0)))
                }
                None => (None, None),
            },
            _ => (None, None),
        };
        // With latent attention the values are a part of the keys.
        let is_own = |&(values, _): &(&Tensor, _)| {
            keys.is_none_or(|(keys, _)| !std::ptr::eq(self.origin(keys), self.origin(values)))
        };
        keys.into_iter().chain(values.filter(is_own)).collect()
    }

    /// The tensor that this one is a view or a rearranged copy of.
    fn origin<'a>(&self, tensor: &'a Tensor) -> &'a Tensor {
        let base = tensor.base();
        let copied = base.source(0).filter(|_| self.op(base) == b"CONT");
        copied.map_or(base, |copied| self.origin(copied))
    }

    /// The number of cells that any token attends to, summed over the sequences. If each head has
    /// its own mask, this is the mean over the heads.
    fn cells_let_through(&self, mask: &Tensor) -> f64 {
        let [cells, tokens, heads, _] = mask.lengths();
        let halves = self.rows(mask, &mask.places());
        let halves = halves
            .map(|bits| Vec::from_iter(bits.into_iter().map(|own| f16::from_bits(own).to_f32())));
        let biases = halves
            .or_else(|| self.rows(mask, &mask.places()))
            .unwrap_or_default();
        let open = |slice: &[f32]| {
            let is_open = |&cell: &usize| {
                slice[cell..]
                    .iter()
                    .step_by(cells)
                    .any(|&bias| bias > f32::NEG_INFINITY)
            };
            (0..cells).filter(is_open).count()
        };
        biases.chunks(cells * tokens).map(open).sum::<usize>() as f64 / heads as f64
    }
}
