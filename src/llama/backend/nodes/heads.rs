//! The nodes that prepare q, k and v, and the views that attention and the gated delta net take.

use std::f32::consts::TAU;

use anyhow::Result;

use super::Nodes;
use crate::llama::ggml::api::{
    HINT_HADAMARD, ROPE_TYPE_IMROPE, ROPE_TYPE_MROPE, ROPE_TYPE_NEOX, TYPE_F32, TYPE_I32, Tensor,
};
use crate::step::{Heads, Operand, Rope, hadamard_matrix};

/// The size of a head, the heads, the tokens of a sequence, and the sequences.
pub type Lengths = [usize; 4];

/// The byte strides of the last three dimensions of a contiguous f32 tensor.
pub fn packed(lengths: Lengths) -> [usize; 3] {
    [1, 2, 3].map(|count| 4 * lengths[..count].iter().product::<usize>())
}

impl Nodes<'_> {
    /// Returns a view of the heads as their product stored them, and the view's strides.
    pub(super) fn gather(&mut self, own: &Heads, lengths: Lengths) -> Result<(Tensor, [usize; 3])> {
        let (head, token) = (4 * own.head_stride as usize, 4 * own.token_stride as usize);
        let strides = [head, token, token * lengths[2]];
        Ok((self.floats(&own.values, lengths, strides)?, strides))
    }

    /// Returns the operand in this shape: a reshape if the shape covers all of it, or else a view.
    pub(super) fn floats(
        &mut self,
        of: &Operand,
        lengths: Lengths,
        strides: [usize; 3],
    ) -> Result<Tensor> {
        let (whole, first) = of.whole();
        let tensor = self.tensor(whole, TYPE_F32, [whole.len(), 1, 1]);
        match strides == packed(lengths) && whole.len() == lengths.iter().product::<usize>() {
            true => self.reshape_4d(tensor, lengths),
            false => self.view(tensor, lengths, strides, 4 * first),
        }
    }

    /// Adds the norm, rope, scale and transform that `own` asks for, and returns the heads and
    /// their strides. `tail` is MLA's second part of each head, with the index at which it starts.
    pub(super) fn prepare(
        &mut self,
        (given, strides): (Tensor, [usize; 3]),
        own: &Heads,
        (rope, tail): (&Rope, Option<(Tensor, i32)>),
        lengths: Lengths,
    ) -> Result<(Tensor, [usize; 3])> {
        let mut heads = given;
        if own.norm.is_some() {
            heads = self.norm(heads, &own.norm, [own.epsilon, 1.0])?;
        } else if own.normed != 0 {
            heads = kept!(self, rms_norm(heads, own.epsilon));
        }
        if let Some((mut tail, start)) = tail {
            if own.rotated != 0 {
                let first = rope.first - start;
                tail = self.rope(
                    tail,
                    &Rope {
                        first,
                        ..rope.clone()
                    },
                )?;
            }
            heads = kept!(self, concat(heads, tail, 0));
        } else if own.rotated != 0 {
            heads = self.rope(heads, rope)?;
        }
        if own.factor != 1.0 {
            heads = kept!(self, scale(heads, own.factor));
        }
        if own.hadamard > 0 {
            let turned = self.hadamard(heads, own.hadamard, lengths.iter().product())?;
            let turned = self.keep(turned)?;
            heads = self.reshape_4d(turned, lengths)?;
        }
        Ok((
            heads,
            if heads.0 == given.0 {
                strides
            } else {
                packed(lengths)
            },
        ))
    }

    /// Makes the product of `llama_mul_mat_hadamard` for a tensor of `len` values, with no memory yet.
    pub(super) fn hadamard(&mut self, x: Tensor, run: i32, len: usize) -> Result<Tensor> {
        let run = run as usize;
        let runs = match call!(self, is_contiguous(x)) {
            true => self.reshape(x, [run, len / run, 1])?,
            false => kept!(self, cont_2d(x, run as i64, (len / run) as i64)),
        };
        let matrix = self.tensor(hadamard_matrix(run), TYPE_F32, [run, run, 1]);
        let product = self.context.product(matrix, runs, None);
        call!(self, mul_mat_set_hint(product, HINT_HADAMARD));
        Ok(product)
    }

    fn rope(&mut self, heads: Tensor, rope: &Rope) -> Result<Tensor> {
        const CONTEXT: i32 = 4096;
        let at = self.tensor(&rope.position, TYPE_I32, [rope.position.len(), 1, 1]);
        let divisors = self.tensor(&rope.divisors, TYPE_F32, [rope.divisors.len(), 1, 1]);
        let (dims, base, scale, blend) = (rope.dims, rope.base, rope.scale, rope.blend);
        // ggml takes each end of YaRN's ramp as the number of turns that its pair makes in a context.
        // By default it rounds the ends outwards, which matters only if they are not whole numbers.
        let truncates = rope.low.fract() == 0.0 && rope.high.fract() == 0.0;
        let inwards = if truncates { 0.5 } else { 0.0 };
        let turns = |pair: f32| CONTEXT as f32 / (TAU * base.powf(2.0 * pair / dims as f32));
        let (fast, slow) = (turns(rope.low + inwards), turns(rope.high - inwards));
        // With YaRN, ggml scales the values up by itself, so divide that factor out.
        let factor = rope.magnitude / (1.0 - f32::from(blend != 0.0) * 0.1 * scale.ln());
        let mut sections = rope.sections;
        #[rustfmt::skip]
        let turned = if sections == [0; 4] {
            let mode = if rope.neox != 0 { ROPE_TYPE_NEOX } else { 0 };
            node!(self, rope_ext(heads, at, divisors, dims, mode, CONTEXT, base, scale, blend, factor, fast, slow))
        } else {
            let (mode, each) = (if rope.interleaved != 0 { ROPE_TYPE_IMROPE } else { ROPE_TYPE_MROPE }, sections.as_mut_ptr());
            node!(self, rope_multi(heads, at, divisors, dims, each, mode, CONTEXT, base, scale, blend, factor, fast, slow))
        };
        if rope.first > 0 {
            call!(self, rope_set_offset(turned, rope.first));
        }
        if !truncates {
            call!(self, since V1_0, rope_set_truncate(turned, false));
        }
        self.keep(turned)
    }

    /// A 4-D view of `of`. The strides and the offset are in bytes.
    pub(super) fn view(
        &mut self,
        of: Tensor,
        lengths: Lengths,
        strides: [usize; 3],
        offset: usize,
    ) -> Result<Tensor> {
        let ([a, b, c, d], [row, matrix, batch]) = (lengths.map(|len| len as i64), strides);
        Ok(kept!(
            self,
            view_4d(of, a, b, c, d, row, matrix, batch, offset)
        ))
    }

    pub(super) fn reshape_4d(&mut self, of: Tensor, lengths: Lengths) -> Result<Tensor> {
        let [a, b, c, d] = lengths.map(|len| len as i64);
        Ok(kept!(self, reshape_4d(of, a, b, c, d)))
    }

    /// Stores `node` in `y`, and ends with the reshape that the next product reads.
    pub(super) fn finish_rows(&mut self, y: &Operand, node: Tensor, tokens: usize) -> Result<()> {
        // CUDA's attention wants room after its result, where it converts the caches to f16.
        match self.prepared.shared.engine.plain.bytes_of(self.api, node) > 4 * y.len() {
            true => self.keep(node).and_then(|node| self.copy_last(y, node))?,
            false => self.finish(y, node)?,
        }
        let rows = self.reshape(node, [y.len() / tokens, tokens, 1])?;
        self.order.push(rows);
        Ok(())
    }

    /// Copies `node` to `y` at the end of the graph.
    pub(super) fn copy_last(&mut self, y: &Operand, node: Tensor) -> Result<()> {
        let to = self.tensor(y, TYPE_F32, [y.len(), 1, 1]);
        let copy = kept!(self, cpy(node, to));
        self.copies.insert(y.clone(), copy);
        Ok(())
    }
}
