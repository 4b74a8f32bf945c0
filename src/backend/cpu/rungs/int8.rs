//! int8: x is quantized, and meets the codes in integer dot products of 32 weights.

use std::marker::PhantomData;

use super::{Dot, Task, add_scaled, fetch, walk};
use crate::backend::cpu::activations::{Quantized, Scratch, XBlock};
use crate::backend::cpu::blocks::{RowBlock, STRETCH};
use crate::backend::cpu::chunks::Chunks;
use crate::backend::cpu::simd::Narrow;

/// Takes `N` rows at a time, and prefetches `AHEAD` bytes on.
pub fn run<S: Narrow, B: RowBlock, const N: usize, const AHEAD: usize>(
    task: Task,
    scratch: &mut Scratch,
) {
    let s = S::new();
    s.vectorize(
        #[inline(always)]
        || {
            let dot = RowDot::<S, B>(s, scratch.quantize::<S, B>(s, &[task.x]), PhantomData);
            walk::<_, N, AHEAD>(dot, task);
        },
    );
}

#[derive(Clone, Copy)]
struct RowDot<'a, S, B>(S, Quantized<'a>, PhantomData<B>);

impl<S: Narrow, B: RowBlock> Dot for RowDot<'_, S, B> {
    type Sums = S::Floats;

    #[inline(always)]
    fn dot<const N: usize, const AHEAD: usize>(self, rows: [&[u8]; N]) -> [S::Floats; N] {
        let Self(s, x, _) = self;
        let rows = rows.map(
            #[inline(always)]
            |row| Chunks::new(row, x.blocks, B::BYTES),
        );
        let mut sums = [s.splat_float(0.0); N];
        for index in 0..x.blocks {
            let x = x.block(index);
            for (row, sum) in rows.iter().zip(&mut sums) {
                let block = &row.get(index)[..B::BYTES];
                fetch::<AHEAD>(block);
                *sum = Unpacked::<S, B>::new(s, block).add_to(*sum, x);
            }
        }
        sums
    }

    #[inline(always)]
    fn store(self, sums: S::Floats, y: &mut [f32]) {
        y[0] = self.0.sum(sums);
    }
}

/// One block of a row.
pub struct Unpacked<S: Narrow, B> {
    s: S,
    /// For each stretch.
    codes: [S::Ints; 8],
    subs: [S::Ints; 2],
    float_subs: Option<[[f32; 2]; 2]>,
    scales: [S::Floats; 2],
    format: PhantomData<B>,
}

impl<S: Narrow, B: RowBlock> Unpacked<S, B> {
    #[inline(always)]
    pub fn new(s: S, block: &[u8]) -> Self {
        Self {
            s,
            codes: B::unpack(s, block),
            subs: B::subs(s, block),
            float_subs: B::float_subs(block),
            scales: B::scales(s, block),
            format: PhantomData,
        }
    }

    #[inline(always)]
    pub fn add_to(&self, sum: S::Floats, x: XBlock) -> S::Floats {
        let (s, zero) = (self.s, self.s.splat(0));
        if let Some(subs) = self.float_subs {
            let mut own = s.splat_float(0.0);
            for (stretch, subs) in subs.into_iter().enumerate() {
                let x = s.load(&x.quants[stretch * STRETCH..]);
                let dot = s.convert(s.dot_signed(zero, self.codes[stretch], x));
                own = s.mul_add(s.splat_halves(subs), dot, own);
            }
            return s.mul_add(s.times(self.scales[0], s.splat_float(x.scale)), own, sum);
        }
        let dots = if B::HAS_SUB_SCALES {
            let ([sub_scales, sub_mins], x_sums) = (self.subs, s.load(x.half_sums));
            let mut dot = s.mul(s.dot_16(zero, sub_scales, x_sums), s.splat(-B::OFFSET));
            for stretch in 0..B::STRETCHES {
                let (codes, x) = (self.codes[stretch], s.load(&x.quants[stretch * STRETCH..]));
                let pairs = match B::LARGEST {
                    Some(_) => s.pairs(codes, x),
                    None => s.pairs_signed(codes, x),
                };
                dot = s.dot_16(dot, pairs, s.spread_pair(sub_scales, stretch));
            }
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
