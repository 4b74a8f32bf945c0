//! A step of the gated delta net with a generated state, for `check` and for timing.

use super::seeded::Stream;
use super::{Heads, Kind, Memory, Mixer, Operand, Recurrence, Step};
use crate::quant::F32;
use crate::support::normal;

#[derive(Clone)]
pub struct DeltaLayer {
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    pub tokens: usize,
    pub sequences: usize,
    /// The taps of the convolution, or 0 for no convolution.
    pub taps: usize,
    /// The update alone: no norms, no activations and no output gate.
    pub bare: bool,
    /// Whether each column of a state has its own decay. Only a bare layer supports that.
    pub column_decays: bool,
    /// How many states are kept for rolling a draft back, counting the latest; or 0.
    pub slots: usize,
    /// The row of the cache that each sequence reads. They write from row 1 on, so 1, 2 and so on
    /// update in place, as an empty list does. With rows that the step does not write, every run
    /// starts from the same states.
    pub rows: Vec<i32>,
}

impl DeltaLayer {
    /// One token of Qwen3.5's whole layer, in place.
    #[rustfmt::skip]
    pub fn new(heads: usize, key_heads: usize, head_size: usize) -> Self {
        Self {
            heads, key_heads, head_size, tokens: 1, sequences: 1, taps: 4, bare: false,
            column_decays: false, slots: 0, rows: vec![1],
        }
    }

    /// Generates rows of `len` floats. Each slot has another sequence's row, then one for each of
    /// the step's.
    fn memory(&self, len: usize, seed: u64) -> Memory {
        let slot = (1 + self.sequences) * len;
        let read = self.rows.iter().max().map_or(0, |&last| last as usize + 1);
        let mut bytes = vec![0; 4 * (slot * self.slots.max(1)).max(read * len)];
        F32.fill(&mut bytes, 1.0, seed);
        let all = Operand::new(bytes, None);
        Memory {
            before: all.skip(if self.rows.is_empty() { len } else { 0 }),
            after: all.skip(len),
            row_stride: len as i32,
            kept_stride: if self.slots > 0 { slot as i32 } else { 0 },
        }
    }
}

impl Mixer for DeltaLayer {
    fn kind(&self) -> Kind {
        Kind::Recurrence
    }

    /// The length of q, k and v together, and then those of the gate, beta and the decay.
    fn inputs(&self) -> Vec<usize> {
        let channels = (self.heads + 2 * self.key_heads) * self.head_size;
        let all = [
            channels,
            self.heads * self.head_size,
            self.heads,
            self.heads,
        ];
        (all.iter().take(if self.bare { 1 } else { 4 }))
            .map(|len| len * self.tokens)
            .collect()
    }

    fn step(&self, inputs: &[Operand]) -> Step {
        let (size, heads, tokens) = (self.head_size, self.heads, self.tokens);
        let (keys, channels) = (self.key_heads * size, inputs[0].len() / tokens);
        let [q, k, v] =
            [0, keys, 2 * keys].map(|first| Heads::at(inputs[0].skip(first), size, channels));
        let decays = if self.column_decays { size } else { 1 };
        let draw = |member, len, each| Stream::Recurrence.draw(member, len, each);
        let weights = |member, len, each| Operand::weights(0, &draw(member, len, each));
        #[rustfmt::skip]
        let mut own = Recurrence {
            q, k, v,
            state: self.memory(heads * size * size, 0),
            row: if self.rows.is_empty() { Operand::None } else { Operand::of(&self.rows) },
            y: Operand::Y { index: inputs.len(), len: tokens * heads * size },
            head_size: size as i32, heads: heads as i32, key_heads: self.key_heads as i32,
            decays: decays as i32, taps: self.taps as i32, sequences: self.sequences as i32,
            kept: self.slots.clamp(1, tokens / self.sequences) as i32,
            ..Recurrence::default()
        };
        if self.taps > 0 {
            own.weights = weights(0, self.taps * channels, |rng| normal(rng) / 2.0);
            own.past = self.memory((self.taps - 1) * channels, 1);
        }
        // q and k have a length of about 1.
        let unit = (size as f32).sqrt().recip();
        if self.bare && self.taps == 0 {
            [own.q, own.k] = [1, 2].map(|member| {
                let values = draw(member, tokens * keys, normal)
                    .into_iter()
                    .map(|own| own * unit);
                Heads::at(Operand::of(&Vec::from_iter(values)), size, keys)
            });
        } else {
            [own.q, own.k] = [own.q, own.k].map(|heads| Heads {
                factor: unit,
                ..heads.normed(None)
            });
        }
        if self.bare {
            let decay = Operand::of(&draw(3, tokens * heads * decays, |rng| -rng.f32()));
            own.decay = Heads::at(decay, decays, heads * decays);
            own.beta = Heads::at(
                Operand::of(&draw(4, tokens * heads, |rng| rng.f32())),
                1,
                heads,
            );
        } else {
            own.gate = Heads::at(inputs[1].clone(), size, heads * size).normed(Some((2, size)));
            // y is small, so the epsilon must be small too, or it would swamp y's mean square.
            own.gate.epsilon = 0.125 / size as f32;
            [own.beta, own.decay] = [2, 3].map(|input| Heads::at(inputs[input].clone(), 1, heads));
            own.decay_bias = weights(5, heads, normal);
            own.decay_factor = weights(6, heads, |rng| -0.1 - rng.f32());
            own.beta_sigmoid = 1;
        }
        Step {
            kind: Kind::Recurrence,
            tokens: tokens as i32,
            recurrence: own,
            ..Step::default()
        }
    }
}
