//! The nodes of llama.cpp's `build_recurrent_attn`: the gated delta net, and the copy of its states.

use anyhow::Result;

use super::Nodes;
use crate::llama::ggml::api::TYPE_F32;
use crate::llama::ggml::release::Release;
use crate::step::Step;

impl Nodes<'_> {
    pub(super) fn recur(&mut self, step: &Step) -> Result<()> {
        // Earlier builds have a function of the same name, with other arguments.
        if Release::V0_26.is_after(self.api) {
            return Err(Release::V0_26.lacks(self.api, "a gated delta net that keeps states"));
        }
        let own = &step.recurrence;
        let [size, heads, key_heads, decays, tokens] = step.recurrence_sizes();
        let [q, k] =
            [&own.q, &own.k].map(|of| self.tensor(of, TYPE_F32, [size, key_heads, tokens]));
        let v = self.tensor(&own.v, TYPE_F32, [size * heads, tokens, 1]);
        let v = self.reshape(v, [size, heads, tokens])?;
        let decay = self.tensor(&own.decay, TYPE_F32, [decays, heads, tokens]);
        let beta = self.tensor(&own.beta, TYPE_F32, [1, heads, tokens]);
        let state = self.tensor(&own.state, TYPE_F32, [size, size, heads]);
        let kept = own.kept.into();
        let both = kept!(self, gated_delta_net(q, k, v, decay, beta, state, kept));

        // The node holds y and then the states. CUDA fuses the copy of those, if it comes first.
        for (result, skipped) in [(&own.states, own.y.len()), (&own.y, 0)] {
            let (len, bytes) = (result.len(), size_of::<f32>() * result.len());
            let offset = size_of::<f32>() * skipped;
            let from = kept!(
                self,
                view_4d(both, len as i64, 1, 1, 1, bytes, bytes, bytes, offset)
            );
            let to = self.tensor(result, TYPE_F32, [len, 1, 1]);
            let copy = kept!(self, cpy(from, to));
            self.order.push(copy);
        }
        Ok(())
    }
}
