//! The top rungs for a batch. Each block is unpacked once and multiplied with every token's x, or
//! *column*.

use super::{Task, add_scaled, fetch, int8, repack};
use crate::backend::cpu::activations::Scratch;
use crate::backend::cpu::blocks::{InTile, RowBlock, STRETCH, TileBlock};
use crate::backend::cpu::chunks::nth;
use crate::backend::cpu::simd::{Narrow, Simd};
use crate::quant::Format;

pub const MOST_COLUMNS: usize = 8;

/// Bytes to prefetch ahead. One stream is enough for this much arithmetic.
const AHEAD: usize = 4096;

/// A [`Task`] with an x and a y for each of several tokens.
pub struct Batch<'a, 'b> {
    pub format: &'static Format,
    pub weights: &'a [u8],
    pub xs: &'a [&'a [f32]],
    pub ys: &'a mut [&'b mut [f32]],
}

/// The `rows` rung for a batch.
pub fn rows<S: Narrow, B: RowBlock>(batch: Batch, scratch: &mut Scratch) {
    let (weights, xs, ys) = (batch.weights, batch.xs, batch.ys);
    let s = S::new();
    s.vectorize(
        #[inline(always)]
        || {
            let x = scratch.quantize::<S, B>(s, xs);
            let row_bytes = B::BYTES * xs[0].len() / B::LEN;
            for (index, row) in weights.chunks_exact(row_bytes).enumerate() {
                let sums = &mut [s.splat_float(0.0); MOST_COLUMNS][..xs.len()];
                for (place, block) in row.chunks_exact(B::BYTES).enumerate() {
                    fetch::<AHEAD>(block);
                    let block = int8::Unpacked::<S, B>::new(s, block, &B::keys(s, block));
                    for (column, sum) in (place * xs.len()..).zip(&mut *sums) {
                        *sum = block.add_to(*sum, x.block(column));
                    }
                }
                for (y, sum) in ys.iter_mut().zip(sums) {
                    y[index] = s.sum(*sum);
                }
            }
        },
    );
}

/// The `repack` rung for a batch.
pub fn tiles<S: Simd, B: TileBlock>(batch: Batch, scratch: &mut Scratch) {
    let (weights, xs, ys) = (batch.weights, batch.xs, batch.ys);
    /// One more than needed. If the compiler saw at most eight columns, it would unroll them and spill.
    const ROOM: usize = MOST_COLUMNS + 1;
    let s = S::new();
    s.vectorize(
        #[inline(always)]
        || {
            let x = scratch.quantize::<_, B>(S::Narrow::new(), xs);
            let tile_bytes = S::LANES * B::BYTES;
            let groups = weights.chunks_exact(tile_bytes * xs[0].len() / B::LEN);
            for (index, group) in groups.enumerate() {
                let sums = &mut [s.splat_float(0.0); ROOM][..xs.len()];
                let dots = &mut [[s.splat(0); 2]; ROOM][..xs.len()];
                for (place, tile) in group.chunks_exact(tile_bytes).enumerate() {
                    let tile = InTile::new(s, tile);
                    let scales = B::tile_scales(tile);
                    unrolled!(stretch in B::STRETCHES => {
                        fetch::<AHEAD>(nth(tile.tile, stretch, tile_bytes / B::STRETCHES));
                        let unpacked = repack::Unpacked::<S, B>::new(tile, stretch);
                        for column in 0..xs.len() {
                            let x = x.block(place * xs.len() + column);
                            let mut own = if stretch == 0 { [s.splat(0); 2] } else { dots[column] };
                            unpacked.add_to(&mut own, x);
                            if (stretch + 1) * STRETCH < B::LEN {
                                dots[column] = own;
                            } else {
                                sums[column] = add_scaled::<S, B>(s, sums[column], scales, own, x.scale);
                            }
                        }
                    });
                }
                for (y, sums) in ys.iter_mut().zip(sums) {
                    let end = y.len().min((index + 1) * S::LANES);
                    repack::store(s, *sums, &mut y[index * S::LANES..end]);
                }
            }
        },
    );
}

/// Runs a batch of a float type, which has nothing to unpack. `run` multiplies a few rows with each
/// column in turn, while those rows are in the core's own cache.
pub fn by_column(run: fn(Task, &mut Scratch), batch: Batch, scratch: &mut Scratch) {
    /// Rows at a time, which divide evenly among three streams or four.
    const ROWS: usize = 12;
    let format = batch.format;
    let row_bytes = format.row_bytes(batch.xs[0].len());
    for (index, weights) in batch.weights.chunks(ROWS * row_bytes).enumerate() {
        for (x, y) in batch.xs.iter().zip(&mut *batch.ys) {
            let y = &mut y[index * ROWS..][..weights.len() / row_bytes];
            let task = Task {
                format,
                weights,
                x,
                y,
            };
            run(task, scratch);
        }
    }
}
