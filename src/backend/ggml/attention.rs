//! The nodes of llama.cpp's `build_attn`, with flash attention and f16 caches.

use anyhow::Result;
use half::f16;

use super::api::{PREC_F32, ROPE_TYPE_NEOX, TYPE_F16, TYPE_I32, TYPE_I64};
use super::nodes::{Nodes, call, kept, node};
use super::tensor::Tensor;
use crate::backend::Output;
use crate::backend::guards::{VectorLayout, Words};
use crate::step::{Attention, Rope, Yarn};

/// Older builds want a mask for this many tokens, however few there are.
const MASK_ROWS: usize = 64;

/// Where an [`Attention`]'s values lie. Pairs are of q and k, or of k and v.
pub struct AttentionOperands {
    /// q's product.
    first: usize,
    norms: [Option<Words>; 2],
    position: Option<Words>,
    divisors: Option<Words>,
    caches: [Words; 2],
    slot: Words,
    mask: Words,
    sinks: Option<Words>,
}

impl AttentionOperands {
    /// Adds them to `layout`, and makes the slot's row of each cache the y of k and of v.
    pub fn new(layout: &mut VectorLayout, attention: &Attention, first: usize) -> Self {
        let bits = |halves: Vec<f16>| Vec::from_iter(halves.into_iter().map(f16::to_bits));
        let caches = [0, 1].map(|which| {
            let product = first + 1 + which;
            let width = layout.ys[product].len();
            let mut cache = bits(attention.cache(which, width));
            cache[attention.slot * width..][..width].fill(u16::MAX);
            let words = layout.give(product, &cache);
            let row = words.start + attention.slot * width / 2;
            layout.ys[product] = row..row + width / 2;
            words
        });
        let mut mask = attention.mask();
        mask.resize(MASK_ROWS * attention.positions, f16::NEG_INFINITY);
        let heads = layout.ys[first].len() / attention.head_size;
        let mut floats = |values: Option<Vec<f32>>| Some(layout.give(first, &values?));
        Self {
            first,
            caches,
            norms: [0, 1].map(|which| floats(attention.norm_weights(which))),
            divisors: floats(attention.rope.and_then(|rope| rope.divisors())),
            sinks: floats(attention.sink_scores(heads)),
            position: (attention.rope).map(|rope| layout.give(first, &[rope.position])),
            slot: layout.give(first, &[attention.slot as i64]),
            mask: layout.give(first, &bits(mask)),
        }
    }
}

/// Turns the ys of k and v, which are f16 in pairs, into floats.
pub fn widen_cache_rows(output: &mut Output, operands: &AttentionOperands) {
    for y in &mut output.y[operands.first + 1..][..2] {
        let halves: &[u16] = bytemuck::cast_slice(y);
        *y = halves
            .iter()
            .map(|&bits| f16::from_bits(bits).to_f32())
            .collect();
    }
}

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
            let cache = self.leaf(words, TYPE_F16, [size * kv_heads, positions, 1]);
            let row = self.view(row, size_of::<f32>(), [size * kv_heads, 1, 1])?;
            let write = kept!(self, set_rows(cache, row, slot));
            self.order.push(write);
            views.push(self.view(cache, size_of::<f16>(), [size, kv_heads, positions])?);
        }
        for view in &mut views {
            let by_position = *view;
            *view = kept!(self, permute(by_position, 0, 2, 1, 3));
        }
        let mask = self.leaf(&operands.mask, TYPE_F16, [positions, MASK_ROWS, 1]);
        let (q, k, v, scale) = (views[0], views[1], views[2], attention.scale());
        let y = node!(self, flash_attn_ext(q, k, v, mask, scale, 0.0, 0.0));
        call!(self, flash_attn_ext_set_prec(y, PREC_F32));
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
        Ok(kept!(
            self,
            rope_ext(
                heads, position, divisors, dims, mode, context, base, scale, ramp, 1.0, fast, slow
            )
        ))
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
