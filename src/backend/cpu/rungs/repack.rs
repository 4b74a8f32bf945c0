//! repack: rows are interleaved so that each lane of a vector works on a row of its own.
//!
//! In ggml's layout a vector holds one block, whose scale costs as much to apply as its codes do
//! to multiply. Here one conversion and one multiply serve a block of every row of a tile, the
//! products add up in narrow integers, and no sum across lanes ends a row.

use std::hint::black_box;
use std::marker::PhantomData;

use super::{Dot, Task, add_scaled, fetch, scales, walk};
use crate::backend::cpu::activations::{Quantized, Scratch, XBlock};
use crate::backend::cpu::blocks::{Block, InTile, RowBlock, STRETCH};
use crate::backend::cpu::chunks::{Chunks, nth};
use crate::backend::cpu::simd::{MOST_LANES, Simd};

pub fn run<S: Simd, B: Block, const N: usize, const AHEAD: usize>(
    task: Task,
    scratch: &mut Scratch,
) {
    let s = S::new();
    s.vectorize(
        #[inline(always)]
        || {
            let dot = TileDot::<S, B>(
                s,
                scratch.quantize::<_, B>(S::Narrow::new(), &[task.x]),
                PhantomData,
            );
            walk::<_, N, AHEAD>(dot, task);
        },
    );
}

#[derive(Clone, Copy)]
struct TileDot<'a, S, B>(S, Quantized<'a>, PhantomData<B>);

impl<S: Simd, B: Block> Dot for TileDot<'_, S, B> {
    const ROWS: usize = S::LANES;
    type Sums = S::Floats;

    #[inline(always)]
    fn dot<const N: usize, const AHEAD: usize>(self, groups: [&[u8]; N]) -> [S::Floats; N] {
        let Self(s, x, _) = self;
        let groups = groups.map(
            #[inline(always)]
            |group| Chunks::new(group, x.blocks, S::LANES * B::BYTES),
        );
        let mut sums = [s.splat_float(0.0); N];
        for index in 0..x.blocks {
            let x = x.block(index);
            let mut dots = [[s.splat(0); 2]; N];
            let tiles = groups.map(
                #[inline(always)]
                |group| group.get(index),
            );
            unrolled!(stretch in B::STRETCHES => {
                unrolled!(stream in N => {
                    let tile = InTile::new(s, &tiles[stream][..S::LANES * B::BYTES]);
                    // A little at a time, since a burst of prefetches stalls the arithmetic behind
                    // it.
                    fetch::<AHEAD>(nth(tile.tile, stretch, tile.tile.len() / B::STRETCHES));
                    Unpacked::<S, B>::new(tile, stretch).add_to(&mut dots[stream], x);
                    // Or the compiler would gather a whole block's prefetches and loads, and spill.
                    if B::HAS_SUB_SCALES {
                        black_box(&mut dots[stream]);
                    }
                });
            });
            unrolled!(stream in N => {
                let scales = scales::<S, B>(s, InTile::new(s, tiles[stream]));
                sums[stream] = add_scaled::<S, B>(s, sums[stream], scales, dots[stream], x.scale);
            });
        }
        sums
    }

    #[inline(always)]
    fn store(self, sums: S::Floats, y: &mut [f32]) {
        store(self.0, sums, y);
    }
}

/// Writes a group's results; the last of a matrix may have fewer rows than lanes.
#[inline(always)]
pub fn store<S: Simd>(s: S, sums: S::Floats, y: &mut [f32]) {
    if y.len() == S::LANES {
        return s.store(sums, y);
    }
    let mut all = [0.0; MOST_LANES];
    s.store(sums, &mut all);
    y.copy_from_slice(&all[..y.len()]);
}

/// One stretch of each row of a tile.
pub struct Unpacked<S: Simd, B> {
    s: S,
    stretch: usize,
    /// Four weights in each.
    codes: [S::Ints; 8],
    /// The sub-scale and the sub-min of each half.
    subs: [[S::Ints; 2]; 2],
    format: PhantomData<B>,
}

impl<S: Simd, B: Block> Unpacked<S, B> {
    const SPANS: usize = STRETCH / B::SPAN;

    #[inline(always)]
    pub fn new(tile: InTile<S>, stretch: usize) -> Self {
        let (s, first) = (tile.s, stretch * Self::SPANS);
        let mut codes = [s.splat(0); 8];
        for (quad, codes) in codes.iter_mut().enumerate() {
            *codes = B::codes(s, InTile { quad, ..tile }, stretch);
        }
        Self {
            s,
            stretch,
            codes,
            subs: [
                B::tile_subs(s, tile, first),
                B::tile_subs(s, tile, first + Self::SPANS - 1),
            ],
            format: PhantomData,
        }
    }

    /// Adds to each row's dot product, and to its sum of mins.
    #[inline(always)]
    pub fn add_to(&self, dots: &mut [S::Ints; 2], x: XBlock) {
        if const { Self::SPANS == 1 } {
            self.add_span::<8>(dots, 0, x);
        } else {
            self.add_span::<4>(dots, 0, x);
            self.add_span::<4>(dots, 1, x);
        }
    }

    #[inline(always)]
    fn add_span<const QUADS: usize>(&self, [dot, mins]: &mut [S::Ints; 2], half: usize, x: XBlock) {
        let (s, span) = (self.s, self.stretch * Self::SPANS + half);
        let x_sum = s.splat(x.sums[span]);
        let (mut codes, mut quants) = ([x_sum; QUADS], [x_sum; QUADS]);
        for index in 0..QUADS {
            codes[index] = self.codes[half * QUADS + index];
            let four = nth(x.quants, span * QUADS + index, 4);
            quants[index] = s.splat(bytemuck::pod_read_unaligned(four));
        }
        let mut sum = if B::OFFSET == 0 { s.splat(0) } else { x_sum };
        match B::LARGEST {
            Some(largest) => sum = s.dot(sum, &codes, &quants, largest),
            None => {
                for index in 0..QUADS {
                    sum = s.dot_signed(sum, codes[index], quants[index]);
                }
            }
        }
        let [sub_scale, sub_min] = self.subs[half];
        *dot = s.add(*dot, s.mul(sum, sub_scale));
        *mins = s.add(*mins, s.mul(x_sum, sub_min));
    }
}
