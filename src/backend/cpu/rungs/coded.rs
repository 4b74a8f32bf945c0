//! The rungs of the formats that unpack to scales and small integers. Unpacking takes most of their
//! time, so they take one row at a time and are not repacked.

use super::batch::{AHEAD, Batch, MOST_COLUMNS};
use super::{Task, fetch};
use crate::backend::cpu::activations::Scratch;
use crate::backend::cpu::blocks::{Q8_0, STRETCH};
use crate::backend::cpu::simd::Narrow;
use crate::quant::unpacked::{Coded, Stretch};

/// With `INT8`, x is quantized in blocks of 32. Weights are prefetched `FETCHED` bytes on.
pub fn run<S: Narrow, C: Coded, const INT8: bool, const FETCHED: usize>(
    task: Task,
    scratch: &mut Scratch,
) {
    let s = S::new();
    s.vectorize(
        #[inline(always)]
        || {
            let quantized = match INT8 {
                true => Some(scratch.quantize::<S, Q8_0>(s, &[task.x])),
                false => None,
            };
            let rows = task.weights.chunks_exact(task.x.len() / C::LEN * C::BYTES);
            for (row, y) in rows.zip(task.y) {
                let mut total = s.splat_float(0.0);
                for (number, block) in row.chunks_exact(C::BYTES).enumerate() {
                    fetch::<FETCHED>(block);
                    let mut sum = s.splat_float(0.0);
                    for index in 0..C::LEN / STRETCH {
                        let Stretch { sub_scales, codes } = C::stretch(block, index);
                        let (codes, at) = (s.join(codes), number * C::LEN / STRETCH + index);
                        if let Some(x) = quantized {
                            let x = x.block(at);
                            let dot = s.dot_signed(s.splat(0), codes, s.load(x.quants));
                            let scales =
                                s.times(s.splat_halves(sub_scales), s.splat_float(x.scale));
                            sum = s.mul_add(scales, s.convert(dot), sum);
                            continue;
                        }
                        for quarter in 0..4 {
                            let scale = s.splat_float(sub_scales[quarter / 2]);
                            let weights = s.times(scale, s.convert(s.quarter(codes, quarter)));
                            let x = s.load_f32(&task.x[at * STRETCH + 8 * quarter..]);
                            sum = s.mul_add(weights, x, sum);
                        }
                    }
                    total = s.mul_add(s.splat_float(C::scale(block)), sum, total);
                }
                *y = s.sum(total);
            }
        },
    );
}

/// The same for several tokens: each stretch is unpacked once, and meets every column.
pub fn batch<S: Narrow, C: Coded>(
    Batch {
        weights, xs, ys, ..
    }: Batch,
    scratch: &mut Scratch,
) {
    let s = S::new();
    s.vectorize(
        #[inline(always)]
        || {
            let x = scratch.quantize::<S, Q8_0>(s, xs);
            let rows = weights.chunks_exact(xs[0].len() / C::LEN * C::BYTES);
            for (number, row) in rows.enumerate() {
                let sums = &mut [s.splat_float(0.0); MOST_COLUMNS][..xs.len()];
                let mut at = 0;
                for block in row.chunks_exact(C::BYTES) {
                    fetch::<AHEAD>(block);
                    let scale = s.splat_float(C::scale(block));
                    for index in 0..C::LEN / STRETCH {
                        let Stretch { sub_scales, codes } = C::stretch(block, index);
                        let codes = s.join(codes);
                        let scales = s.times(scale, s.splat_halves(sub_scales));
                        for sum in &mut *sums {
                            let x = x.block(at);
                            let dot = s.dot_signed(s.splat(0), codes, s.load(x.quants));
                            let scales = s.times(scales, s.splat_float(x.scale));
                            *sum = s.mul_add(scales, s.convert(dot), *sum);
                            at += 1;
                        }
                    }
                }
                for (y, sum) in ys.iter_mut().zip(sums) {
                    y[number] = s.sum(*sum);
                }
            }
        },
    );
}
