//! The nodes of a layer of the gated delta net, as llama.cpp builds them for Qwen3.5.

use anyhow::Result;

use super::Nodes;
use super::heads::packed;
use super::lone::Maker;
use crate::llama::ggml::api::{TYPE_F32, TYPE_I32, Tensor};
use crate::llama::ggml::release::Release;
use crate::step::{Memory, Recurrence, Rope};

impl Nodes<'_> {
    pub(super) fn recur(&mut self, own: &Recurrence, tokens: usize) -> Result<()> {
        Maker::of(self).require_kept_states()?;
        let [size, heads, key_heads, _, taps, sequences] = own.sizes();
        let (each, [(_, len), _]) = (tokens / sequences, own.memories());
        let convolved = (taps > 0).then(|| self.convolve(own, each)).transpose()?;
        let state = self.recall(own, &own.state, len)?;
        let state = self.reshape_4d(state, [size, size, heads, sequences])?;

        let mut inputs = Vec::new();
        for (index, of) in [&own.q, &own.k, &own.v].into_iter().enumerate() {
            let lengths = [
                size,
                if index < 2 { key_heads } else { heads },
                each,
                sequences,
            ];
            let strides = [size, own.channels(), own.channels() * each].map(|floats| 4 * floats);
            let given = match convolved {
                Some(all) => (
                    self.view(all, lengths, strides, 4 * index * key_heads * size)?,
                    strides,
                ),
                None => self.gather(of, lengths)?,
            };
            inputs.push(
                self.prepare(given, of, (&Rope::default(), None), lengths)?
                    .0,
            );
        }
        let (decay, (mut beta, _)) = (
            self.decay(own, each)?,
            self.gather(&own.beta, [1, heads, each, sequences])?,
        );
        if own.beta_sigmoid != 0 {
            beta = kept!(self, sigmoid(beta));
        }
        let (q, k, v, slots) = (inputs[0], inputs[1], inputs[2], slots(&own.state) as i64);
        let both = kept!(self, gated_delta_net(q, k, v, decay, beta, state, slots));

        // The node holds y and then the states. CUDA fuses the states' copy if that comes first.
        let kept = [len, sequences, own.kept as usize, 1];
        let from = if own.state.kept_stride == 0 {
            [size, size, heads, sequences]
        } else {
            kept
        };
        let from = self.view(both, from, packed(from), 4 * own.y.len())?;
        self.remember(from, &own.state, kept, 0)?;

        let lengths = [size, heads, each, sequences];
        let y = self.view(both, lengths, packed(lengths), 0)?;
        if own.gate.values.is_some() {
            let (y, (gate, _)) = (
                self.norm(y, &own.gate.norm, [own.gate.epsilon, 1.0])?,
                self.gather(&own.gate, lengths)?,
            );
            let gate = kept!(self, silu(gate));
            return self.finish_rows(&own.y, node!(self, mul(y, gate)), tokens);
        }
        self.copy_last(&own.y, y)
    }

    fn decay(&mut self, own: &Recurrence, each: usize) -> Result<Tensor> {
        let [_, heads, _, decays, _, sequences] = own.sizes();
        let lengths = [decays, heads, each, sequences];
        if !own.decay_bias.is_some() {
            return Ok(self.gather(&own.decay, lengths)?.0);
        }
        let stride = 4 * own.decay.token_stride as usize;
        let strides = [stride, stride * each, stride * each * sequences];
        let given = self.floats(&own.decay.values, [heads, each, sequences, 1], strides)?;
        let [bias, factor] =
            [&own.decay_bias, &own.decay_factor].map(|of| self.tensor(of, TYPE_F32, [heads, 1, 1]));
        let biased = kept!(self, add(given, bias));
        let softplus = kept!(self, softplus(biased));
        let decay = kept!(self, mul(softplus, factor));
        self.reshape_4d(decay, lengths)
    }

    /// `build_conv_state`, and then the convolution and its SiLU.
    fn convolve(&mut self, own: &Recurrence, each: usize) -> Result<Tensor> {
        let ([.., taps, sequences], channels) = (own.sizes(), own.channels());
        let (kept, len) = (own.kept as usize, (taps - 1) * channels);
        let past = self.recall(own, &own.past, len)?;
        let past = self.reshape(past, [taps - 1, channels, sequences])?;
        let stride = 4 * own.q.token_stride as usize;
        let strides = [stride, stride * each, stride * each * sequences];
        let new = self.floats(&own.q.values, [channels, each, sequences, 1], strides)?;
        let new = kept!(self, transpose(new));
        let all = kept!(self, concat(past, new, 0));
        let strides = packed([taps - 1 + each, channels, sequences, 1]);

        // Before ggml 1.0 each window has a CPY of its own.
        if own.past.kept_stride == 0 || Release::V1_0.is_after(self.api) {
            for back in 0..kept {
                let window = self.view(
                    all,
                    [taps - 1, channels, sequences, 1],
                    strides,
                    4 * (each - back),
                )?;
                self.remember(window, &own.past, [len, sequences, 1, 1], back)?;
            }
        } else {
            let slots = slots(&own.past);
            let order = kept!(self, arange(0.0, slots as f32, 1.0));
            let order = kept!(self, scale_bias(order, -1.0, (slots - 1) as f32));
            let order = kept!(self, cast(order, TYPE_I32));
            let order = self.view(order, [kept, 1, 1, 1], [4 * kept; 3], 4 * (slots - kept))?;
            let lengths = |windows| [taps - 1, windows, channels, sequences];
            let windows = self.view(
                all,
                lengths(kept),
                [4, strides[0], strides[1]],
                4 * (each + 1 - kept),
            )?;
            let (rows, first) = self.rows(&own.past);
            let strides = [own.past.kept_stride, own.taps - 1, own.past.row_stride]
                .map(|floats| 4 * floats as usize);
            let to = self.view(rows, lengths(slots), strides, first)?;
            let write = kept!(self, set_rows(to, windows, order));
            self.order.push(write);
        }
        let weights = self.tensor(&own.weights, TYPE_F32, [taps, channels, 1]);
        let sums = kept!(self, ssm_conv(all, weights));
        Ok(kept!(self, silu(sums)))
    }

    /// Returns all rows of `memory` as one tensor, and the byte offset at which the step writes.
    fn rows(&mut self, memory: &Memory) -> (Tensor, usize) {
        let ((whole, first), len) = (memory.after.whole(), memory.row_stride as usize);
        (
            self.tensor(whole, TYPE_F32, [len, whole.len() / len, 1]),
            4 * first,
        )
    }

    /// Returns each sequence's row of `memory` from before the step. If `own.row` is set, these are the
    /// nodes of `build_rs`, with empty nodes where it clears a new row and moves other sequences' rows.
    fn recall(&mut self, own: &Recurrence, memory: &Memory, len: usize) -> Result<Tensor> {
        let (rows, first) = self.rows(memory);
        let view = |nodes: &mut Self, of, count, offset| {
            nodes.view(of, [len, count, 1, 1], packed([len, count, 1, 1]), offset)
        };
        let sequences = own.sequences as usize;
        if !own.row.is_some() {
            return view(self, rows, sequences, 4 * memory.before.whole().1);
        }
        let states = self.reshape(rows, [len, memory.before.len() / len, 1])?;
        let none = self.view(states, [0, 1, 1, 1], [0; 3], 0)?;
        let cleared = kept!(self, fill_inplace(none, 0.0));
        let row = self.tensor(&own.row, TYPE_I32, [sequences, 1, 1]);
        let gathered = kept!(self, get_rows(states, row));
        let state = view(self, gathered, sequences, 0)?;
        let (from, to) = (
            view(self, gathered, 0, 4 * len * sequences)?,
            view(self, rows, 0, first + 4 * len * sequences)?,
        );
        let moved = kept!(self, cpy(from, to));
        self.order.extend([cleared, state, moved]);
        Ok(state)
    }

    /// Copies `from` into `memory`, starting at the slot of the token that is `back` before the last.
    fn remember(
        &mut self,
        from: Tensor,
        memory: &Memory,
        lengths: [usize; 4],
        back: usize,
    ) -> Result<()> {
        let ((rows, first), row) = (self.rows(memory), 4 * memory.row_stride as usize);
        let slot = (4 * memory.kept_stride as usize).max(row * lengths[1]);
        let to = self.view(
            rows,
            lengths,
            [row, slot, slot * lengths[2]],
            first + back * slot,
        )?;
        let copy = kept!(self, cpy(from, to));
        self.order.push(copy);
        Ok(())
    }
}

/// The number of tokens for which `memory` can keep rows.
fn slots(memory: &Memory) -> usize {
    match memory.kept_stride as usize {
        0 => 1,
        stride => memory.after.len().div_ceil(stride),
    }
}
