//! The nodes of llama.cpp's `build_attn`, with flash attention and f16 caches.

use std::f32::consts::TAU;

use anyhow::{Result, ensure};
use half::f16;

use super::Nodes;
use crate::llama::ggml::api::{
    PREC_F32, ROPE_TYPE_NEOX, TYPE_F16, TYPE_F32, TYPE_I32, TYPE_I64, Tensor,
};
use crate::llama::ggml::release::Release;
use crate::step::{Attention, Heads, Rope};
use crate::support::{UNBUILT, Unsupported};

impl Nodes<'_> {
    pub(super) fn attend(&mut self, own: &Attention) -> Result<()> {
        let sizes = [own.head_size, own.heads, own.kv_heads, own.columns];
        let [size, heads, kv_heads, columns] = sizes.map(|size| size as usize);
        let width = size * kv_heads;
        let q = self.heads(&own.q, &own.rope, [size, heads, 1])?;
        let k = self.heads(&own.k, &own.rope, [size, kv_heads, 1])?;
        let v = self.tensor(&own.v, TYPE_F32, [width, 1, 1]);
        let v = self.reshape(v, [size, kv_heads, 1])?;
        self.order.extend([q, v, k]);

        let mut views = vec![self.view(q, size_of::<f32>(), [size, heads, 1])?];
        for (cache, row) in [(&own.keys, k), (&own.values, v)] {
            let cells = 2 * cache.rows.len() / width;
            let cell = self.tensor(&cache.cell, TYPE_I64, [1, 1, 1]);
            let cache = self.tensor(&cache.rows, TYPE_F16, [width, cells, 1]);
            let row = self.view(row, size_of::<f32>(), [width, 1, 1])?;
            let write = kept!(self, set_rows(cache, row, cell));
            self.order.push(write);
            views.push(self.view(cache, size_of::<f16>(), [size, kv_heads, cells])?);
        }
        for view in &mut views {
            let by_position = *view;
            *view = kept!(self, permute(by_position, 0, 2, 1, 3));
        }
        let mask = self.tensor(&own.mask, TYPE_F16, [columns, 1, 1]);
        let (q, k, v, scale) = (views[0], views[1], views[2], own.scale);
        let y = if own.cells.is_some() {
            let (rows, context) = (
                self.tensor(&own.cells, TYPE_I32, [columns, 1, 1]),
                self.context.raw,
            );
            call!(self, since V1_0, flash_attn_ext_rows(context, q, k, v, mask, rows, scale, 0.0, 0.0))
        } else {
            node!(self, flash_attn_ext(q, k, v, mask, scale, 0.0, 0.0))
        };
        if Release::V0_26.is_after(self.api) {
            call!(self, flash_attn_ext_set_prec(y, PREC_F32));
        } else {
            let is_set = call!(self, prec_set_acc(y, PREC_F32));
            ensure!(
                is_set,
                Unsupported(format!("{UNBUILT}: ggml_prec_set_acc refuses attention"))
            );
        }
        let sinks = self.tensor(&own.sinks, TYPE_F32, [heads, 1, 1]);
        call!(self, flash_attn_ext_add_sinks(y, sinks));
        self.finish(&own.y, y)
    }

    /// q or k, after its norm and rope.
    fn heads(&mut self, own: &Heads, rope: &Rope, lengths: [usize; 3]) -> Result<Tensor> {
        let values = self.tensor(&own.values, TYPE_F32, lengths);
        let mut heads = self.reshape(values, lengths)?;
        if own.norm.is_some() {
            heads = self.norm(heads, &own.norm, own.epsilon)?;
        }
        match own.rotated {
            0 => Ok(heads),
            _ => self.rope(heads, rope),
        }
    }

    fn rope(&mut self, heads: Tensor, rope: &Rope) -> Result<Tensor> {
        const CONTEXT: i32 = 4096;
        let position = self.tensor(&rope.position, TYPE_I32, [1, 1, 1]);
        let divisors = self.tensor(&rope.divisors, TYPE_F32, [rope.divisors.len(), 1, 1]);
        let &Rope {
            dims,
            base,
            scale,
            blend,
            low,
            high,
            ..
        } = rope;
        let mode = if rope.neox != 0 { ROPE_TYPE_NEOX } else { 0 };
        // ggml is told the ends of YaRN's ramp as the turns of those pairs in a context. By default it
        // rounds them outwards, which shows only if it is given ends that are not whole.
        let truncates = low.fract() == 0.0 && high.fract() == 0.0;
        let inwards = if truncates { 0.5 } else { 0.0 };
        let turns = |pair: f32| CONTEXT as f32 / (TAU * base.powf(2.0 * pair / dims as f32));
        let (fast, slow) = (turns(low + inwards), turns(high - inwards));
        // With YaRN it makes the values larger by itself.
        let factor = rope.magnitude
            / if blend != 0.0 {
                1.0 - 0.1 * scale.ln()
            } else {
                1.0
            };
        let turned = node!(
            self,
            rope_ext(
                heads, position, divisors, dims, mode, CONTEXT, base, scale, blend, factor, fast,
                slow
            )
        );
        if !truncates {
            call!(self, since V1_0, rope_set_truncate(turned, false));
        }
        self.keep(turned)
    }

    /// All of `tensor`, whose values have `width` bytes, in another shape.
    fn view(&mut self, tensor: Tensor, width: usize, lengths: [usize; 3]) -> Result<Tensor> {
        let [cols, rows, matrices] = lengths.map(|length| length as i64);
        let row = lengths[0] * width;
        let (matrix, all) = (row * lengths[1], row * lengths[1] * lengths[2]);
        Ok(kept!(
            self,
            view_4d(tensor, cols, rows, matrices, 1, row, matrix, all, 0)
        ))
    }
}
