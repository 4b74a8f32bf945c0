//! The nodes of llama.cpp's `build_attn`, with flash attention.

use anyhow::Result;

use super::Nodes;
use super::lone::Maker;
use crate::llama::ggml::api::{TYPE_F16, TYPE_F32, TYPE_I32, TYPE_I64, Tensor};
use crate::step::{Attention, Cache, Heads};

impl Nodes<'_> {
    pub(super) fn attend(&mut self, own: &Attention, tokens: usize) -> Result<()> {
        let [size, value_size, heads, kv_heads, _, sequences] = own.sizes();
        let mut prepared = Vec::new();
        for (of, tail, size, heads) in [
            (&own.q, &own.q_tail, size, heads),
            (&own.v, &Heads::default(), value_size, kv_heads),
            (&own.k, &own.k_tail, size, kv_heads),
        ] {
            let (lengths, mut ready) = ([size, heads, tokens, 1], None);
            if of.values.is_some() {
                let front = if tail.values.is_some() {
                    value_size
                } else {
                    size
                };
                let given = self.gather(of, [front, heads, tokens, 1])?;
                let tail =
                    (front < size).then(|| self.gather(tail, [size - front, heads, tokens, 1]));
                let tail = tail.transpose()?.map(|(node, _)| (node, own.value_size));
                ready = Some(self.prepare(given, of, (&own.rope, tail), lengths)?);
            }
            self.order.extend(ready.map(|(node, _)| node));
            prepared.push(ready);
        }
        let keys = self.cache(own, &own.keys, size, prepared[2])?;
        let values = match own.shares_rows() {
            true => self.cells(own, &own.keys, keys, value_size, 0)?,
            false => self.cache(own, &own.values, value_size, prepared[1])?,
        };

        let ((q, [head, token, _]), each) =
            (prepared[0].expect("there is a q"), tokens / sequences);
        let q = self.view(
            q,
            [size, heads, each, sequences],
            [head, token, token * each],
            0,
        )?;
        let mut sources = [q, keys, values];
        for (source, cache) in sources
            .iter_mut()
            .zip([None, Some(&own.keys), Some(&own.values)])
        {
            let by_cell = *source;
            let by_head = kept!(self, permute(by_cell, 0, 2, 1, 3));
            *source = match cache.is_some_and(|cache| cache.format().id == TYPE_F32) {
                true => kept!(self, cast(by_head, TYPE_F16)),
                false => by_head,
            };
        }
        let mut y = self.flash_attention(own, sources, each)?;

        let rows = [heads * value_size, tokens, 1];
        if own.hadamard > 0 {
            y = self.keep(y)?;
            y = self.reshape(y, rows)?;
            y = self.hadamard(y, own.hadamard, own.y.len())?;
        }
        if own.gate.values.is_some() {
            y = self.keep(y)?;
            y = self.reshape(y, rows)?;
            let (gate, _) = self.gather(&own.gate, [value_size, heads, tokens, 1])?;
            let gate = kept!(self, cont_2d(gate, rows[0] as i64, tokens as i64));
            let gate = kept!(self, sigmoid(gate));
            y = node!(self, mul(y, gate));
        }
        self.finish_rows(&own.y, y, tokens)
    }

    /// Adds the write of any `new` heads to `cache`, and returns the view that attention reads.
    fn cache(
        &mut self,
        own: &Attention,
        cache: &Cache,
        size: usize,
        new: Option<(Tensor, [usize; 3])>,
    ) -> Result<Tensor> {
        self.prepared.shared.engine.knows(cache.format())?;
        let (whole, first) = cache.rows.whole();
        let (width, cells) = (
            size * own.kv_heads as usize,
            4 * whole.len() / cache.row_bytes as usize,
        );
        let all = self.tensor(whole, cache.format().id, [width, cells, 1]);
        if let Some((new, [_, token, _])) = new {
            let tokens = cache.own_rows().len();
            let rows = self.view(
                new,
                [width, tokens, 1, 1],
                [token, token * tokens, token * tokens],
                0,
            )?;
            let cell = self.tensor(&cache.cell, TYPE_I64, [tokens, 1, 1]);
            let write = kept!(self, set_rows(all, rows, cell));
            self.order.push(write);
        }
        self.cells(own, cache, all, size, 4 * first)
    }

    /// A view of the first `size` values of each head, in each cell that a sequence may attend to.
    fn cells(
        &mut self,
        own: &Attention,
        cache: &Cache,
        of: Tensor,
        size: usize,
        offset: usize,
    ) -> Result<Tensor> {
        let ([_, _, _, kv_heads, columns, sequences], row) =
            (own.sizes(), cache.row_bytes as usize);
        let all = 4 * cache.rows.len() / row;
        let (cells, sequences, stride) = match own.cells.is_some() {
            true => (all, 1, all),
            false => (columns, sequences, own.sequence_cells as usize),
        };
        self.view(
            of,
            [size, kv_heads, cells, sequences],
            [cache.head_bytes as usize, row, row * stride],
            offset,
        )
    }

    /// Makes the FLASH_ATTN_EXT node, with no memory yet. Each sequence has `each` tokens.
    fn flash_attention(
        &mut self,
        own: &Attention,
        [q, k, v]: [Tensor; 3],
        each: usize,
    ) -> Result<Tensor> {
        let [_, _, heads, _, columns, sequences] = own.sizes();
        let masks = if own.head_masks != 0 { heads } else { 1 };
        let mut mask = self.tensor(&own.mask, TYPE_F16, [columns, each, masks * sequences]);
        if own.mask.is_some() && sequences > 1 {
            mask = self.reshape_4d(mask, [columns, each, masks, sequences])?;
        }
        let cells = self.tensor(&own.cells, TYPE_I32, [columns, sequences, 1]);
        let sinks = self.tensor(&own.sinks, TYPE_F32, [heads, 1, 1]);
        let (sources, numbers) = (
            [q, k, v, mask, sinks, cells],
            [own.scale, own.max_bias, own.cap],
        );
        Maker::of(self).attention(sources, numbers, own.most_seen)
    }
}
