//! What attention and the gated delta net read and write, and what their generated layers share.

use std::sync::OnceLock;

use half::f16;

use super::seeded::Stream;
use super::{Attention, Cache, Heads, Kind, Memory, Operand, Recurrence, Step, Stored};
use crate::quant::{F32, FORMATS, Format};
use crate::support::normal;

/// A *mixer* is the part of a layer that is not a product: attention, the gated delta net, or a
/// run of vector operations. Its step gets generated values for everything but its inputs.
pub trait Mixer: Send + Sync {
    fn kind(&self) -> Kind;

    /// The length of each input vector, over all tokens. In decode, products compute these vectors.
    fn inputs(&self) -> Vec<usize>;

    /// The step that reads `inputs`, which are the job's first results. Its y is the next result.
    fn step(&self, inputs: &[Operand]) -> Step;

    /// The step with generated inputs, whose y is the job's result number `index`.
    fn alone(&self, index: usize) -> Step {
        let draw = |(member, len)| Operand::of(&Stream::Input.draw(member, len, normal));
        let inputs = Vec::from_iter(self.inputs().into_iter().enumerate().map(draw));
        self.step(&inputs).numbered(index)
    }
}

impl Heads {
    /// Values that are used as they are.
    pub fn at(values: Operand, head_stride: usize, token_stride: usize) -> Self {
        Self {
            values,
            head_stride: head_stride as i32,
            token_stride: token_stride as i32,
            factor: 1.0,
            ..Self::default()
        }
    }

    /// Adds an RMS norm, whose epsilon is large enough to show if it is left out. `weights` gives
    /// the random stream's member and the length of any generated weights.
    pub(super) fn normed(mut self, weights: Option<(usize, usize)>) -> Self {
        let draw = |(member, len)| Stream::HeadNorm.draw(member, len, |rng| 0.5 + rng.f32());
        self.norm = weights.map_or(Operand::None, |own| Operand::weights(0, &draw(own)));
        (self.normed, self.epsilon) = (1, 0.125);
        self
    }
}

impl Cache {
    pub fn format(&self) -> &'static Format {
        let is_own = |format: &&&Format| format.id == self.type_id as u32;
        FORMATS.iter().find(is_own).expect("qgemv made the cache")
    }

    /// The cache row that each token writes. It is empty if the step does not write this cache.
    pub fn own_rows(&self) -> Vec<usize> {
        let row = |cell| (cell - i64::from(self.first_cell)) as usize;
        self.cell.given::<i64>().into_iter().map(row).collect()
    }
}

impl Attention {
    /// The size of a key and of a value, the heads, the cache's heads, the columns and the sequences.
    pub fn sizes(&self) -> [usize; 6] {
        let (keys, values, columns) = (self.head_size, self.value_size, self.columns);
        [
            keys,
            values,
            self.heads,
            self.kv_heads,
            columns,
            self.sequences,
        ]
        .map(|n| n as usize)
    }

    /// Whether a value is the start of its key, as in MLA.
    pub fn shares_rows(&self) -> bool {
        self.keys.rows == self.values.rows
    }

    /// Returns a function from a token, a head and a column to what the mask adds to that score.
    pub fn masks(&self, tokens: usize) -> impl Fn(usize, usize, usize) -> f32 + use<> {
        let ([_, _, heads, _, columns, sequences], mask) = (self.sizes(), self.mask.given());
        let (each, masks) = (
            tokens / sequences,
            if self.head_masks != 0 { heads } else { 1 },
        );
        move |token, head, column| {
            let row = (token / each * masks + head % masks) * each + token % each;
            (mask.get(row * columns + column)).map_or(0.0, |&bits| f16::from_bits(bits).to_f32())
        }
    }

    /// The matrices by which llama.cpp multiplies to compute the step's Hadamard transforms.
    pub fn hadamard_matrices(&self) -> impl Iterator<Item = &'static Operand> {
        let sizes = [
            self.q.hadamard,
            self.k.hadamard,
            self.v.hadamard,
            self.hadamard,
        ];
        (sizes.into_iter().filter(|&size| size > 0)).map(|size| hadamard_matrix(size as usize))
    }

    pub(super) fn written(&self) -> impl Iterator<Item = Stored<'_>> {
        [&self.keys, &self.values].into_iter().flat_map(|cache| {
            let len = cache.row_bytes as usize / 4;
            cache.own_rows().into_iter().map(move |row| Stored {
                operand: &cache.rows,
                words: row * len..(row + 1) * len,
                format: cache.format(),
            })
        })
    }

    /// The bytes of the cache cells that at least one token sees.
    pub(super) fn read_bytes(&self, tokens: usize) -> usize {
        let ([.., columns, sequences], mask) = (self.sizes(), self.masks(tokens));
        let each = tokens / sequences;
        let is_seen = |&at: &usize| {
            let first = at / columns * each;
            (first..first + each).any(|token| mask(token, 0, at % columns).is_finite())
        };
        let values = if self.shares_rows() {
            0
        } else {
            self.values.row_bytes
        };
        (0..sequences * columns).filter(is_seen).count() * (self.keys.row_bytes + values) as usize
    }
}

impl Recurrence {
    /// The size of a head, the heads, the key heads, the decays, the taps and the sequences.
    pub fn sizes(&self) -> [usize; 6] {
        let (size, keys) = (self.head_size, self.key_heads);
        [
            size,
            self.heads,
            keys,
            self.decays,
            self.taps,
            self.sequences,
        ]
        .map(|n| n as usize)
    }

    /// The number of values in one token's q, k and v together.
    pub fn channels(&self) -> usize {
        (self.head_size * (self.heads + 2 * self.key_heads)) as usize
    }

    /// The state and the convolution's past inputs, each with its row length. Without taps the
    /// past's is 0.
    pub fn memories(&self) -> [(&Memory, usize); 2] {
        let [size, heads, _, _, taps, _] = self.sizes();
        let past = taps.saturating_sub(1) * self.channels();
        [(&self.state, size * size * heads), (&self.past, past)]
    }

    pub(super) fn written(&self) -> impl Iterator<Item = Stored<'_>> {
        let used = self.memories().into_iter().filter(|(_, len)| *len > 0);
        used.flat_map(|(memory, len)| {
            itertools::iproduct!(0..self.kept, 0..self.sequences).map(move |(back, sequence)| {
                let first = (back * memory.kept_stride + sequence * memory.row_stride) as usize;
                Stored {
                    operand: &memory.after,
                    words: first..first + len,
                    format: &F32,
                }
            })
        })
    }

    pub(super) fn read_bytes(&self) -> usize {
        let [(_, state), (_, past)] = self.memories();
        4 * self.sequences as usize * (state + past)
    }
}

/// The orthonormal Walsh-Hadamard transform of each run of `len` values. A `len` of 0 does nothing.
pub fn transform(values: &mut [f64], len: usize) {
    if len == 0 {
        return;
    }
    for half in (0..len.ilog2()).map(|bit| 1 << bit) {
        for (low, high) in values
            .chunks_mut(2 * half)
            .map(|run| run.split_at_mut(half))
        {
            (low.iter_mut().zip(high)).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    let scale = (len as f64).sqrt().recip();
    values.iter_mut().for_each(|value| *value *= scale);
}

/// The Walsh-Hadamard transform of `len` values, as a matrix.
pub fn hadamard_matrix(len: usize) -> &'static Operand {
    static MADE: [OnceLock<Operand>; 16] = [const { OnceLock::new() }; 16];
    MADE[len.ilog2() as usize].get_or_init(|| {
        let mut rows = Vec::from_iter((0..len * len).map(|at| f64::from(at / len == at % len)));
        transform(&mut rows, len);
        Operand::weights(0, &Vec::from_iter(rows.iter().map(|&value| value as f32)))
    })
}
