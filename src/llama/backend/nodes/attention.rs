//! The nodes of llama.cpp's `build_attn`, with flash attention and f16 caches.

use anyhow::{Result, ensure};
use half::f16;

use super::Nodes;
use crate::llama::backend::attention::{AttentionOperands, MASK_ROWS};
use crate::llama::ggml::api::{PREC_F32, ROPE_TYPE_NEOX, TYPE_F16, TYPE_I32, TYPE_I64, Tensor};
use crate::llama::ggml::release::Release;
use crate::step::{Attention, Rope, Yarn};
use crate::support::{UNBUILT, Unsupported};

impl Nodes<'_> {
    /// From the `products` q, k and v of step number `index`. The result has no memory yet.
    pub(super) fn attend(
        &mut self,
        index: usize,
        attention: &Attention,
        products: &[Tensor],
    ) -> Result<Tensor> {
        let operands = &self.staged.vectors.attention[&index];
        let (size, positions) = (attention.head_size, attention.positions);
        let cells = attention.cells();
        let [heads, kv_heads] = [0, 1].map(|i| self.staged.shapes[operands.first + i].rows / size);
        let mut fresh = Vec::new();
        for (which, &product) in products.iter().enumerate() {
            // Side by side, as a back end that joins them has its scheduler put them.
            let product = self.keep(product)?;
            self.order.push(product);
            let mut each = self.reshape(
                product,
                [size, if which == 0 { heads } else { kv_heads }, 1],
            )?;
            if let Some(Some(weights)) = operands.norms.get(which) {
                let weights = self.weights(weights, [size, 1, 1]);
                each = self.norm(each, weights, Attention::EPSILON)?;
            }
            if let Some(rope) = attention.rope.filter(|_| which < 2) {
                each = self.rope(each, rope, operands)?;
            }
            fresh.push(each);
        }
        self.order.extend([fresh[0], fresh[2], fresh[1]]);

        let slot = self.leaf(&operands.slot, TYPE_I64, [1, 1, 1]);
        let mut views = vec![self.view(fresh[0], size_of::<f32>(), [size, heads, 1])?];
        for (words, &row) in operands.caches.iter().zip(&fresh[1..]) {
            let cache = self.leaf(words, TYPE_F16, [size * kv_heads, cells, 1]);
            let row = self.view(row, size_of::<f32>(), [size * kv_heads, 1, 1])?;
            let write = kept!(self, set_rows(cache, row, slot));
            self.order.push(write);
            views.push(self.view(cache, size_of::<f16>(), [size, kv_heads, cells])?);
        }
        for view in &mut views {
            let by_position = *view;
            *view = kept!(self, permute(by_position, 0, 2, 1, 3));
        }
        let is_old = Release::V0_26.is_after(self.api);
        let mask_rows = if is_old { MASK_ROWS } else { 1 };
        let mask = self.leaf(&operands.mask, TYPE_F16, [positions, mask_rows, 1]);
        let (q, k, v, scale) = (views[0], views[1], views[2], attention.scale());
        let y = match &operands.kv_rows {
            None => node!(self, flash_attn_ext(q, k, v, mask, scale, 0.0, 0.0)),
            Some(words) => {
                let (rows, context) = (
                    self.leaf(words, TYPE_I32, [positions, 1, 1]),
                    self.context.raw,
                );
                call!(self, since V1_0, flash_attn_ext_rows(context, q, k, v, mask, rows, scale, 0.0, 0.0))
            }
        };
        if is_old {
            call!(self, flash_attn_ext_set_prec(y, PREC_F32));
        } else {
            let is_set = call!(self, prec_set_acc(y, PREC_F32));
            ensure!(
                is_set,
                Unsupported(format!("{UNBUILT}: ggml_prec_set_acc refuses attention"))
            );
        }
        if let Some(sinks) = &operands.sinks {
            let sinks = self.weights(sinks, [heads, 1, 1]);
            call!(self, flash_attn_ext_add_sinks(y, sinks));
        }
        Ok(y)
    }

    fn rope(&mut self, heads: Tensor, rope: Rope, operands: &AttentionOperands) -> Result<Tensor> {
        let position = (operands.position.as_ref())
            .map_or(Tensor::NONE, |words| self.leaf(words, TYPE_I32, [1, 1, 1]));
        let divisors = (operands.divisors.as_ref()).map_or(Tensor::NONE, |words| {
            self.weights(words, [words.len(), 1, 1])
        });
        let (dims, mode) = (rope.dims as i32, if rope.neox { ROPE_TYPE_NEOX } else { 0 });
        let (context, scale, ramp) = match rope.yarn {
            Some(yarn) => (yarn.trained_context, yarn.stretch.recip(), 1.0),
            None => (4096, 1.0, 0.0),
        };
        let (base, [fast, slow]) = (rope.base, Yarn::TURNS);
        let turned = node!(
            self,
            rope_ext(
                heads, position, divisors, dims, mode, context, base, scale, ramp, 1.0, fast, slow
            )
        );
        if rope.yarn.is_some_and(|yarn| !yarn.truncate) {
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
