//! repack: rows are interleaved so that each lane of a vector works on a row of its own.
//!
//! In ggml's layout a vector holds one block, whose scale costs as much to apply as its codes do
//! to multiply. Here one conversion and one multiply serve a block of every row of a tile, the
//! products add up in narrow integers, and no sum across lanes ends a row.

use std::marker::PhantomData;
use std::sync::atomic::{Ordering, compiler_fence};

use super::Task;
use super::{Dot, add_scaled, fetch, walk};
use crate::backend::cpu::activations::{Quantized, Scratch, XBlock};
use crate::backend::cpu::blocks::{Block, InTile, STRETCH};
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
                scratch.quantize::<_, B>(S::Narrow::new(), task.x),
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
            for_stretches!(stretch in B => {
                for (group, dots) in groups.iter().zip(&mut dots) {
                    let tile = InTile::new(s, &group.get(index)[..S::LANES * B::BYTES]);
                    // A little at a time, since a burst of prefetches stalls the arithmetic behind
                    // it. Without the fence the compiler gathers a whole block's into one.
                    fetch::<AHEAD>(nth(tile.tile, stretch, tile.tile.len() / B::STRETCHES));
                    compiler_fence(Ordering::SeqCst);
                    add_stretch::<S, B>(dots, tile, stretch, x);
                }
            });
            for ((group, dots), sum) in groups.iter().zip(dots).zip(&mut sums) {
                *sum = add_scaled::<S, B>(s, *sum, InTile::new(s, group.get(index)), dots, x.scale);
            }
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

#[inline(always)]
pub fn add_stretch<S: Simd, B: Block>(
    dots: &mut [S::Ints; 2],
    tile: InTile<S>,
    stretch: usize,
    x: XBlock,
) {
    if const { B::SPAN == STRETCH } {
        add_span::<S, B, 8>(dots, tile, stretch, x);
    } else {
        add_span::<S, B, 4>(dots, tile, 2 * stretch, x);
        add_span::<S, B, 4>(dots, tile, 2 * stretch + 1, x);
    }
}

/// Adds a span of `QUADS` times four weights to each row's dot product, and to its sum of mins.
#[inline(always)]
fn add_span<S: Simd, B: Block, const QUADS: usize>(
    [dot, mins]: &mut [S::Ints; 2],
    tile: InTile<S>,
    span: usize,
    x: XBlock,
) {
    let (s, x_sum) = (tile.s, tile.s.splat(x.sums[span]));
    let (mut codes, mut quants) = ([x_sum; QUADS], [x_sum; QUADS]);
    for index in 0..QUADS {
        let quad = span * QUADS + index;
        codes[index] = B::codes(
            s,
            InTile {
                quad: quad % 8,
                ..tile
            },
            quad / 8,
        );
        quants[index] = s.splat(bytemuck::pod_read_unaligned(nth(x.quants, quad, 4)));
    }
    let mut sum = if B::OFFSET == 0 { s.splat(0) } else { x_sum };
    match B::LARGEST {
        Some(largest) => sum = s.dot(sum, codes, quants, largest),
        None => {
            for index in 0..QUADS {
                sum = s.dot_signed(sum, codes[index], quants[index]);
            }
        }
    }
    let [sub_scale, sub_min] = B::tile_subs(s, tile, span);
    *dot = s.add(*dot, s.mul(sum, sub_scale));
    *mins = s.add(*mins, s.mul(x_sum, sub_min));
}
