//! simd: weights are unpacked to floats in vector registers, and multiplied with x in f32.

use std::marker::PhantomData;

use super::{Dot, Task, fetch, walk};
use crate::backend::cpu::activations::Scratch;
use crate::backend::cpu::blocks::{Float, RowBlock, STRETCH};
use crate::backend::cpu::chunks::{Chunks, each};
use crate::backend::cpu::simd::{MOST_LANES, Narrow, Simd};

pub fn run<S: Narrow, B: RowBlock>(task: Task, _: &mut Scratch) {
    let s = S::new();
    s.vectorize(
        #[inline(always)]
        || {
            let rows = task.weights.chunks_exact(task.x.len() / B::LEN * B::BYTES);
            for (row, y) in rows.zip(task.y) {
                *y = dot::<S, B>(s, row, task.x);
            }
        },
    );
}

#[inline(always)]
fn dot<S: Narrow, B: RowBlock>(s: S, row: &[u8], x: &[f32]) -> f32 {
    let mut sums = [s.splat_float(0.0); 4];
    for (block, x) in row.chunks_exact(B::BYTES).zip(x.chunks_exact(B::LEN)) {
        let ([scale, min], keys) = (B::scales(s, block), &B::keys(s, block));
        // The sub-scales and sub-mins of each stretch's first and second half.
        let mut subs = [[[1.0; 8]; 2]; 2];
        if B::HAS_SUB_SCALES {
            for (values, [first, second]) in B::subs(s, block, keys).into_iter().zip(&mut subs) {
                s.store(s.convert(s.sar(s.shl(values, 16), 16)), first);
                s.store(s.convert(s.sar(values, 16)), second);
            }
        }
        if B::HAS_FLOAT_SUBS {
            for (stretch, halves) in B::float_subs(block).into_iter().enumerate() {
                [subs[0][0][stretch], subs[0][1][stretch]] = halves;
            }
        }
        for (stretch, &codes) in B::unpack(s, block, keys)[..B::STRETCHES].iter().enumerate() {
            for (quarter, sum) in sums.iter_mut().enumerate() {
                let scale = s.times(scale, s.splat_float(subs[0][quarter / 2][stretch]));
                let min = s.times(min, s.splat_float(subs[1][quarter / 2][stretch]));
                let codes = s.convert(s.sub(s.quarter(codes, quarter), s.splat(B::OFFSET)));
                let weights = if B::HAS_MIN {
                    s.mul_add(scale, codes, min)
                } else {
                    s.times(scale, codes)
                };
                *sum = s.mul_add(
                    weights,
                    s.load_f32(&x[stretch * STRETCH + quarter * 8..]),
                    *sum,
                );
            }
        }
    }
    (s.sum(sums[0]) + s.sum(sums[1])) + (s.sum(sums[2]) + s.sum(sums[3]))
}

/// The float types have nothing to unpack, so this is their kernel on every rung above `scalar`.
pub fn run_floats<S: Simd, F: Float, const N: usize, const AHEAD: usize>(
    task: Task,
    _: &mut Scratch,
) {
    let s = S::new();
    let dot = FloatDot::<S, F>(s, task.x, PhantomData);
    s.vectorize(
        #[inline(always)]
        || walk::<_, N, AHEAD>(dot, task),
    );
}

struct FloatDot<'a, S, F>(S, &'a [f32], PhantomData<F>);

impl<S: Simd, F: Float> FloatDot<'_, S, F> {
    /// Weights in a step: four vectors, which alternate between two accumulators.
    const STEP: usize = 4 * S::LANES;

    #[inline(always)]
    fn step(&self, sums: &mut [S::Floats; 2], weights: &[u8], x: &[f32]) {
        let s = self.0;
        for at in 0..4 {
            let weights = F::load(s, &weights[at * S::LANES * F::BYTES..]);
            sums[at % 2] = s.mul_add(weights, s.load_f32(&x[at * S::LANES..]), sums[at % 2]);
        }
    }
}

impl<S: Simd, F: Float> Dot for FloatDot<'_, S, F> {
    type Sums = [S::Floats; 2];

    #[inline(always)]
    fn dot<const N: usize, const AHEAD: usize>(&mut self, rows: [&[u8]; N]) -> [Self::Sums; N] {
        let mut sums = [[self.0.splat_float(0.0); 2]; N];
        let count = self.1.len() / Self::STEP;
        let steps = Chunks::new(self.1, count, Self::STEP);
        let rest = &self.1[count * Self::STEP..];
        let chunks: [_; N] = each(|row| Chunks::new(rows[row], count, Self::STEP * F::BYTES));
        for index in 0..count {
            for (row, sums) in chunks.iter().zip(&mut sums) {
                let (weights, x) = (row.get(index), steps.get(index));
                fetch::<AHEAD>(weights);
                self.step(sums, weights, x);
            }
        }
        if !rest.is_empty() {
            let (mut weights, mut x) = ([0; 4 * 4 * MOST_LANES], [0.0; 4 * MOST_LANES]);
            let bytes = rest.len() * F::BYTES;
            x[..rest.len()].copy_from_slice(rest);
            for (row, sums) in rows.iter().zip(&mut sums) {
                weights[..bytes].copy_from_slice(&row[row.len() - bytes..]);
                self.step(sums, &weights, &x);
            }
        }
        sums
    }

    #[inline(always)]
    fn store(&self, [first, second]: Self::Sums, y: &mut [f32]) {
        y[0] = (self.0.sum(first) + self.0.sum(second)) * F::FACTOR;
    }
}
