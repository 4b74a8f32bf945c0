//! repack: rows are interleaved so that each lane of a vector works on a row of its own.
//!
//! In ggml's layout a vector holds one block, whose scale costs as much to apply as its codes do to
//! multiply. Here one conversion and one multiply scale a block in every row of a tile. The
//! products also add up in narrow integers, and a row needs no final sum across lanes.

use std::hint::black_box;
use std::marker::PhantomData;

use super::{Dot, Task, add_scaled, fetch, walk};
use crate::backend::cpu::activations::{Quantized, Scratch, XBlock};
use crate::backend::cpu::blocks::{InTile, STRETCH, TileBlock};
use crate::backend::cpu::chunks::{Chunks, each, nth};
use crate::backend::cpu::simd::{MOST_LANES, Simd};

pub fn run<S: Simd, B: TileBlock, const N: usize, const AHEAD: usize>(
    task: Task,
    scratch: &mut Scratch,
) {
    let s = S::new();
    s.vectorize(
        #[inline(always)]
        || {
            let x = scratch.quantize::<_, B>(S::Narrow::new(), &[task.x]);
            walk::<_, N, AHEAD>(TileDot::<S, B>(s, x, PhantomData), task);
        },
    );
}

struct TileDot<'a, S, B>(S, Quantized<'a>, PhantomData<B>);

impl<S: Simd, B: TileBlock> Dot for TileDot<'_, S, B> {
    const ROWS: usize = S::LANES;
    type Sums = S::Floats;

    #[inline(always)]
    fn dot<const N: usize, const AHEAD: usize>(&mut self, groups: [&[u8]; N]) -> [S::Floats; N] {
        let Self(s, x, _) = *self;
        let groups: [_; N] = each(|at| Chunks::new(groups[at], x.blocks, S::LANES * B::BYTES));
        let mut sums = [s.splat_float(0.0); N];
        for index in 0..x.blocks {
            let x = x.block(index);
            let mut dots = [[s.splat(0); 2]; N];
            let tiles: [_; N] = each(|stream| groups[stream].get(index));
            unrolled!(stretch in B::STRETCHES => {
                unrolled!(stream in N => {
                    let (tile, dots) = (&tiles[stream][..S::LANES * B::BYTES], &mut dots[stream]);
                    // Prefetch a little at a time, since a burst stalls the arithmetic behind it.
                    fetch::<AHEAD>(nth(tile, stretch, tile.len() / B::STRETCHES));
                    if const { B::STRETCHES <= 2 } {
                        Unpacked::<S, B>::new(InTile::new(s, tile), stretch).add_to(dots, x);
                    } else {
                        // The nested call makes the compiler optimize one stretch by itself before
                        // inlining it. For a whole block, compile time grows with the square of the code.
                        s.vectorize(#[inline(always)] || {
                            let tile = InTile::new(s, &tile[..S::LANES * B::BYTES]);
                            Unpacked::<S, B>::new(tile, stretch).add_to(dots, x);
                        });
                    }
                    // Without this, the compiler hoists a whole block's prefetches and loads, and spills.
                    if B::STRETCHES > 2 && S::LANES == MOST_LANES {
                        black_box(dots);
                    }
                });
                // With few registers, loads are the limit. One `black_box` for all streams lets
                // them share their loads of x.
                if B::STRETCHES > 2 && S::LANES < MOST_LANES {
                    black_box(&mut dots);
                }
            });
            unrolled!(stream in N => {
                let scales = B::tile_scales(InTile::new(s, tiles[stream]));
                sums[stream] = add_scaled::<S, B>(s, sums[stream], scales, dots[stream], x.scale);
            });
        }
        sums
    }

    #[inline(always)]
    fn store(&self, sums: S::Floats, y: &mut [f32]) {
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
    /// One vector for each quad, with four codes in each row's lane.
    codes: [S::Ints; 8],
    /// The sub-scale and the sub-min of each half.
    subs: [[S::Ints; 2]; 2],
    format: PhantomData<B>,
}

impl<S: Simd, B: TileBlock> Unpacked<S, B> {
    /// How many sub-scales a stretch has.
    const SPANS: usize = 1 + (B::SPAN < STRETCH || B::HAS_FLOAT_SUBS) as usize;

    #[inline(always)]
    pub fn new(tile: InTile<S>, stretch: usize) -> Self {
        let (s, first) = (tile.s, stretch * Self::SPANS);
        let mut codes = [s.splat(0); 8];
        unrolled!(quad in 8 => { codes[quad] = B::tile_codes(InTile { quad, ..tile }, stretch); });
        Self {
            s,
            stretch,
            codes,
            subs: [
                B::tile_subs(tile, first),
                B::tile_subs(tile, first + Self::SPANS - 1),
            ],
            format: PhantomData,
        }
    }

    /// Adds to each row's dot product, and to its sum of mins.
    #[inline(always)]
    pub fn add_to(&self, dots: &mut [S::Ints; 2], x: XBlock) {
        self.add_span(dots, 0, x);
        if const { Self::SPANS == 2 } {
            self.add_span(dots, 1, x);
        }
    }

    #[inline(always)]
    fn add_span(&self, [dot, mins]: &mut [S::Ints; 2], half: usize, x: XBlock) {
        let (s, first) = (self.s, self.stretch * STRETCH + half * STRETCH / 2);
        // If a span is longer than a stretch, only its first stretch adds the span's sum of x.
        let x_sum = s.splat(x.sums[first / B::SPAN] * i32::from(first.is_multiple_of(B::SPAN)));
        let start = if B::OFFSET == 0 { s.splat(0) } else { x_sum };
        let codes = nth(&self.codes, half, 8 / Self::SPANS);
        let sum = s.dot_quads(start, codes, &x.quants[first..], B::LARGEST);
        let [sub_scale, sub_min] = self.subs[half];
        if B::HAS_FLOAT_SUBS {
            *dot = s.bits(s.mul_add(s.convert(sum), s.cast(sub_scale), s.cast(*dot)));
        } else {
            *dot = s.add(*dot, s.mul(sum, sub_scale));
            *mins = s.add(*mins, s.mul(x_sum, sub_min));
        }
    }
}
