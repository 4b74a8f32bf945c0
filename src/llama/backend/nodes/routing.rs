//! The nodes of llama.cpp's `build_moe_ffn` that choose experts and add up their results.

use anyhow::Result;

use super::Nodes;
use super::heads::packed;
use crate::llama::ggml::api::{SORT_ORDER_DESC, TYPE_F32, TYPE_I32, Tensor};
use crate::step::{Experts, Operand, Shape, Softmax};

/// The experts that a token takes.
#[derive(Clone, Copy)]
pub struct Route {
    pub ids: Tensor,
    pub weights: Option<Tensor>,
}

impl Nodes<'_> {
    /// Returns the ids for a given list of experts. In decode they come from a sort, which shows that
    /// none is -1, and qgemv's patch takes no others. So on CUDA the list poses as a sort's result.
    pub(super) fn listed(&mut self, chosen: &Operand, shape: Shape) -> Result<Tensor> {
        let (lengths, prepared) = ([shape.used(), shape.batch, 1], self.prepared);
        if prepared.has_unused_slots || !prepared.shared.engine.is_cuda() {
            return Ok(self.tensor(chosen, TYPE_I32, lengths));
        }
        if !self.sorts.contains_key(chosen) {
            let scores = self.context.tensor(TYPE_F32, lengths);
            let sorted = node!(self, argsort(scores, SORT_ORDER_DESC));
            let place =
                |tensor| (prepared.vectors).place(tensor, &prepared.vectors.layout.at(chosen));
            self.sorts
                .insert(chosen.clone(), [sorted, scores].map(place));
        }
        Ok(self.sorts[chosen][0])
    }

    pub(super) fn choose(&mut self, routing: &Experts, shape: Shape) -> Result<Route> {
        let (row, column) = (
            [shape.used(), shape.batch, 1],
            [1, shape.used(), shape.batch],
        );
        let logits = self.tensor(&routing.logits, TYPE_F32, [shape.stored(), shape.batch, 1]);
        let scores = match routing.softmax {
            Softmax::OfChosen => logits,
            _ if routing.sigmoid != 0 => kept!(self, sigmoid(logits)),
            _ => kept!(self, soft_max(logits)),
        };
        let mut keys = scores;
        if routing.bias.is_some() {
            let bias = self.tensor(&routing.bias, TYPE_F32, [shape.stored(), 1, 1]);
            keys = kept!(self, add(keys, bias));
        }
        if routing.groups > 0 {
            keys = self.best_groups(keys, routing, shape.batch)?;
        }
        let ids = self.top(keys, [shape.stored(), shape.batch, 1], shape.used())?;
        let scores = self.reshape(scores, [1, shape.stored(), shape.batch])?;
        let mut weights = kept!(self, get_rows(scores, ids));
        if routing.softmax != Softmax::OfAll {
            let chosen = self.reshape(weights, row)?;
            let normalized = if routing.softmax == Softmax::OfChosen {
                kept!(self, soft_max(chosen))
            } else {
                let sum = kept!(self, sum_rows(chosen));
                let sum = kept!(self, clamp(sum, routing.least_sum, f32::INFINITY));
                kept!(self, div(chosen, sum))
            };
            weights = self.reshape(normalized, column)?;
        }
        if routing.scale != 1.0 {
            weights = kept!(self, scale(weights, routing.scale));
        }
        self.order.push(weights);
        let weights = Some(weights);
        Ok(Route { ids, weights })
    }

    /// The indices of the `count` largest keys in each row. The view keeps the whole row's stride,
    /// from which CUDA's fused top-k learns how many keys there are.
    fn top(&mut self, keys: Tensor, [len, a, b]: [usize; 3], count: usize) -> Result<Tensor> {
        let sorted = kept!(self, argsort(keys, SORT_ORDER_DESC));
        self.view(sorted, [count, a, b, 1], packed([len, a, b, 1]), 0)
    }

    /// Returns `keys` with -inf for every expert outside the best groups.
    fn best_groups(&mut self, keys: Tensor, routing: &Experts, tokens: usize) -> Result<Tensor> {
        let [stored, count, used] =
            [routing.stored, routing.groups, routing.groups_used].map(|n| n as usize);
        let groups = self.reshape(keys, [stored / count, count, tokens])?;
        let two = self.top(groups, [stored / count, count, tokens], 2)?;
        let column = self.reshape_4d(groups, [1, stored / count, count, tokens])?;
        let pairs = kept!(self, get_rows(column, two));
        let pairs = self.reshape(pairs, [2, count, tokens])?;
        let sums = kept!(self, sum_rows(pairs));
        let sums = self.reshape(sums, [count, tokens, 1])?;
        let ids = self.top(sums, [count, tokens, 1], used)?;
        let best = kept!(self, get_rows(groups, ids));
        let hidden = kept!(self, fill(groups, f32::NEG_INFINITY));
        let masked = kept!(self, set_rows(hidden, best, ids));
        self.reshape(masked, [stored, tokens, 1])
    }

    /// Weights the experts' results and adds them up. Returns the last ADD, with no memory yet.
    pub(super) fn weighted_sum(
        &mut self,
        y: Tensor,
        weights: Tensor,
        shape: Shape,
    ) -> Result<Tensor> {
        let weighted = kept!(self, mul(y, weights));
        let (rows, stride) = (
            shape.rows as i64,
            size_of::<f32>() * shape.used() * shape.rows,
        );
        let (tokens, all) = (shape.batch as i64, stride * shape.batch);
        let mut experts = Vec::new();
        for offset in (0..stride).step_by(stride / shape.used()) {
            experts.push(kept!(
                self,
                view_4d(weighted, rows, tokens, 1, 1, stride, all, all, offset)
            ));
        }
        self.order.extend(&experts);
        let mut sum = node!(self, add(experts[0], experts[1]));
        for &expert in &experts[2..] {
            let so_far = self.keep(sum)?;
            sum = node!(self, add(so_far, expert));
        }
        Ok(sum)
    }
}
