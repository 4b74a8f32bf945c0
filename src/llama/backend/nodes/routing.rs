//! The nodes of llama.cpp's `build_moe_ffn` that choose experts and add up their results.

use anyhow::Result;

use super::Nodes;
use crate::llama::ggml::api::{SORT_ORDER_DESC, TYPE_F32, TYPE_I32, Tensor};
use crate::step::{Experts, Operand, Shape, Softmax};

/// llama.cpp keeps the sum of the weights above this, the smallest normal f16.
const LEAST_SUM: f32 = 1.0 / 16384.0;

/// The experts that a token takes.
#[derive(Clone, Copy)]
pub struct Route {
    pub ids: Tensor,
    pub weights: Option<Tensor>,
}

impl Nodes<'_> {
    /// Experts that are given in a list. In decode they come from a sort, which shows that none is
    /// -1, and qgemv's patch takes no others. So on CUDA the list is the result of a sort too.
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
            _ => kept!(self, soft_max(logits)),
        };
        let sorted = kept!(self, argsort(scores, SORT_ORDER_DESC));
        let ids = self.front(sorted, shape)?;
        let scores = self.reshape(scores, [1, shape.stored(), shape.batch])?;
        let mut weights = kept!(self, get_rows(scores, ids));
        if routing.softmax != Softmax::OfAll {
            let chosen = self.reshape(weights, row)?;
            let normalized = if routing.softmax == Softmax::OfChosen {
                kept!(self, soft_max(chosen))
            } else {
                let sum = kept!(self, sum_rows(chosen));
                let sum = kept!(self, clamp(sum, LEAST_SUM, f32::INFINITY));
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

    /// The first of the sorted experts. The view keeps the stride of them all, from which CUDA's
    /// fused top-k learns how many there are.
    fn front(&mut self, sorted: Tensor, shape: Shape) -> Result<Tensor> {
        let (used, stride) = (shape.used() as i64, size_of::<i32>() * shape.stored());
        let (tokens, all) = (shape.batch as i64, stride * shape.batch);
        Ok(kept!(
            self,
            view_4d(sorted, used, tokens, 1, 1, stride, all, all, 0)
        ))
    }

    /// Returns the last addition, with no memory yet.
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
