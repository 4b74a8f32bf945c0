//! int8: x is quantized, and multiplied with the codes in integer dot products of 32 weights.

use std::marker::PhantomData;

use super::{Dot, Task, add_scaled, fetch, walk};
use crate::backend::cpu::activations::{Quantized, Scratch, XBlock};
use crate::backend::cpu::blocks::{RowBlock, STRETCH};
use crate::backend::cpu::chunks::{Chunks, each};
use crate::backend::cpu::simd::Narrow;

/// How many blocks have their codebook keys made at once. Keys take long to compute, store and
/// reload, so making them block by block would fill the core with instructions that wait for them.
const KEYED: usize = 16;

/// Multiplies `N` rows at a time, and prefetches `AHEAD` bytes ahead in each.
pub fn run<S: Narrow, B: RowBlock, const N: usize, const AHEAD: usize>(
    task: Task,
    scratch: &mut Scratch,
) {
    let s = S::new();
    s.vectorize(
        #[inline(always)]
        || {
            let x = scratch.quantize::<S, B>(s, &[task.x]);
            let keys = &mut [B::Keys::default(); KEYED];
            walk::<_, N, AHEAD>(RowDot::<S, B>(s, x, keys), task);
        },
    );
}

struct RowDot<'a, S, B: RowBlock>(S, Quantized<'a>, &'a mut [B::Keys; KEYED]);

impl<S: Narrow, B: RowBlock> Dot for RowDot<'_, S, B> {
    type Sums = S::Floats;

    #[inline(always)]
    fn dot<const N: usize, const AHEAD: usize>(&mut self, rows: [&[u8]; N]) -> [S::Floats; N] {
        const { assert!(N == 1 || size_of::<B::Keys>() == 0) };
        let (s, x, keys) = (self.0, self.1, &mut *self.2);
        let rows: [_; N] = each(|row| Chunks::new(rows[row], x.blocks, B::BYTES));
        let mut sums = [s.splat_float(0.0); N];
        let has_keys = size_of::<B::Keys>() > 0;
        let run = if has_keys { KEYED } else { usize::MAX };
        for first in (0..x.blocks).step_by(run) {
            let run = first..x.blocks.min(first + run);
            for (index, keys) in run.clone().zip(&mut *keys) {
                B::make_keys(s, &rows[0].get(index)[..B::BYTES], keys);
            }
            for index in run {
                let (x, keys) = (x.block(index), &keys[(index - first) % KEYED]);
                for (row, sum) in rows.iter().zip(&mut sums) {
                    let block = &row.get(index)[..B::BYTES];
                    fetch::<AHEAD>(block);
                    *sum = Unpacked::<S, B>::new(s, block, keys).add_to(*sum, x);
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn store(&self, sums: S::Floats, y: &mut [f32]) {
        y[0] = self.0.sum(sums);
    }
}

/// One block of a row, unpacked into vectors.
pub struct Unpacked<S: Narrow, B> {
    s: S,
    /// The codes of each stretch.
    codes: [S::Ints; 8],
    subs: [S::Ints; 2],
    float_subs: [[f32; 2]; 2],
    scales: [S::Floats; 2],
    format: PhantomData<B>,
}

impl<S: Narrow, B: RowBlock> Unpacked<S, B> {
    #[inline(always)]
    pub fn new(s: S, block: &[u8], keys: &B::Keys) -> Self {
        Self {
            s,
            codes: B::unpack(s, block, keys),
            subs: B::subs(s, block, keys),
            float_subs: B::float_subs(block),
            scales: B::scales(s, block),
            format: PhantomData,
        }
    }

    #[inline(always)]
    pub fn add_to(&self, sum: S::Floats, x: XBlock) -> S::Floats {
        let (s, zero) = (self.s, self.s.splat(0));
        let dots = if B::HAS_FLOAT_SUBS {
            let mut own = s.splat_float(0.0);
            for (stretch, subs) in self.float_subs.into_iter().enumerate() {
                let x = s.load(&x.quants[stretch * STRETCH..]);
                let dot = s.convert(s.dot_signed(zero, self.codes[stretch], x));
                own = s.mul_add(s.splat_halves(subs), dot, own);
            }
            [s.bits(own), zero]
        } else if B::HAS_SUB_SCALES {
            let ([sub_scales, sub_mins], x_sums) = (self.subs, s.load(x.half_sums));
            let mut dot = s.mul(s.dot_16(zero, sub_scales, x_sums), s.splat(-B::OFFSET));
            unrolled!(stretch in B::STRETCHES => {
                let (codes, x) = (self.codes[stretch], s.load(&x.quants[stretch * STRETCH..]));
                dot = s.dot_scaled(dot, codes, x, (sub_scales, stretch), B::LARGEST.is_none());
            });
            [dot, s.dot_16(zero, sub_mins, x_sums)]
        } else {
            let x_sum = s.first_lane(x.sums[0]);
            let start = if B::OFFSET == 0 { zero } else { x_sum };
            let mut quants = [zero; 8];
            for (quants, x) in quants.iter_mut().zip(x.quants.chunks_exact(STRETCH)) {
                *quants = s.load(x);
            }
            let (codes, quants) = (&self.codes[..B::STRETCHES], &quants[..B::STRETCHES]);
            let dot = match B::LARGEST {
                Some(largest) => s.dot(start, codes, quants, largest),
                None => s.dot_signed(start, codes[0], quants[0]),
            };
            [dot, x_sum]
        };
        add_scaled::<S, B>(s, sum, self.scales, dots, x.scale)
    }
}
