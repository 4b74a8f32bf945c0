//! int8: x is quantized, and meets the codes in integer dot products of 32 weights.

use std::marker::PhantomData;

use super::Task;
use super::{Dot, fetch, walk};
use crate::backend::cpu::activations::{Quantized, Scratch, XBlock};
use crate::backend::cpu::blocks::{Block, InRow, STRETCH};
use crate::backend::cpu::chunks::Chunks;
use crate::backend::cpu::simd::Narrow;

/// Takes `N` rows at a time, and prefetches `AHEAD` bytes on.
pub fn run<S: Narrow, B: Block, const N: usize, const AHEAD: usize>(
    task: Task,
    scratch: &mut Scratch,
) {
    let s = S::new();
    s.vectorize(
        #[inline(always)]
        || {
            let dot = RowDot::<S, B>(s, scratch.quantize::<S, B>(s, task.x), PhantomData);
            walk::<_, N, AHEAD>(dot, task);
        },
    );
}

#[derive(Clone, Copy)]
struct RowDot<'a, S, B>(S, Quantized<'a>, PhantomData<B>);

impl<S: Narrow, B: Block> Dot for RowDot<'_, S, B> {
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
                *sum = add_block::<S, B>(s, *sum, block, x);
            }
        }
        sums
    }

    #[inline(always)]
    fn store(self, sums: S::Floats, y: &mut [f32]) {
        y[0] = self.0.sum(sums);
    }
}

#[inline(always)]
pub fn add_block<S: Narrow, B: Block>(s: S, sum: S::Floats, block: &[u8], x: XBlock) -> S::Floats {
    let (source, zero) = (InRow(s, block), s.splat(0));
    let (dot, mins) = if B::HAS_SUB_SCALES {
        let [sub_scales, sub_mins] = B::row_subs(s, block);
        let x_sums = s.load(x.half_sums);
        let mut dot = s.mul(s.dot_16(zero, sub_scales, x_sums), s.splat(-B::OFFSET));
        for stretch in 0..B::STRETCHES {
            let (codes, x) = (
                B::codes(s, source, stretch),
                s.load(&x.quants[stretch * STRETCH..]),
            );
            let pairs = match B::LARGEST {
                Some(_) => s.pairs(codes, x),
                None => s.pairs_signed(codes, x),
            };
            dot = s.dot_16(dot, pairs, s.spread_pair(sub_scales, stretch));
        }
        (dot, s.dot_16(zero, sub_mins, x_sums))
    } else {
        let (codes, x_sum) = (B::codes(s, source, 0), s.first_lane(x.sums[0]));
        let start = if B::OFFSET == 0 { zero } else { x_sum };
        let dot = match B::LARGEST {
            Some(largest) => s.dot(start, [codes], [s.load(x.quants)], largest),
            None => s.dot_signed(start, codes, s.load(x.quants)),
        };
        (dot, x_sum)
    };
    super::add_scaled::<S, B>(s, sum, source, [dot, mins], x.scale)
}
