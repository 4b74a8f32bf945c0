//! x as int8 blocks, each as long as a block of the weights.

use bytemuck::cast_slice;

use super::blocks::{RowBlock, STRETCH};
use super::cache::LINE;
use super::chunks::Chunks;
use super::simd::Narrow;

/// Values behind each of [`XBlock::half_sums`].
const HALF: usize = STRETCH / 2;

/// One thread's room for a quantized x. Each thread quantizes all of x for itself, which costs
/// less than a second barrier and reading another core's lines.
pub struct Scratch {
    quants: Vec<u8>,
    scales: Vec<f32>,
    sums: Vec<i32>,
    half_sums: Vec<[i16; 2]>,
}

#[derive(Clone, Copy)]
pub struct Quantized<'a> {
    pub blocks: usize,
    quants: Chunks<'a, u8>,
    scales: Chunks<'a, f32>,
    sums: Chunks<'a, i32>,
    half_sums: Chunks<'a, [i16; 2]>,
}

/// One block of a quantized x.
#[derive(Clone, Copy)]
pub struct XBlock<'a> {
    /// Signed, within ±127.
    pub quants: &'a [u8],
    pub scale: f32,
    /// For each span of the format, the sum of its quants: times minus the offset if there is one,
    /// so that a dot product can start from it.
    pub sums: &'a [i32],
    /// For each half of a stretch the sum of its quants, as the bytes of an i16.
    pub half_sums: &'a [u8],
}

impl Scratch {
    pub fn new(cols: usize, batch: usize) -> Self {
        let cols = cols * batch;
        // Ones, so that the pages are faulted in before anything is timed.
        Self {
            quants: vec![1; cols + LINE],
            scales: vec![1.0; cols / STRETCH],
            sums: vec![1; cols / HALF],
            half_sums: vec![[1; 2]; cols / STRETCH],
        }
    }

    /// Block `b` of column `c` becomes block `b * xs.len() + c`.
    #[inline(always)]
    pub fn quantize<S: Narrow, B: RowBlock>(&mut self, s: S, xs: &[&[f32]]) -> Quantized<'_> {
        let aligned = self.quants.as_ptr().align_offset(LINE);
        let blocks = xs.len() * xs[0].len() / B::LEN;
        let quants = &mut self.quants[aligned..];
        for (column, x) in xs.iter().enumerate() {
            let places =
                || (x.chunks_exact(B::LEN).enumerate()).map(|(b, x)| (b * xs.len() + column, x));
            for (index, x) in places() {
                // The floor keeps the inverse finite, and unlike `max` it lets a NaN through.
                let scale = s.largest_magnitude(x) / 127.0;
                self.scales[index] = scale.clamp(f32::MIN_POSITIVE, f32::INFINITY);
            }
            for (index, x) in places() {
                let factor = self.scales[index].recip();
                for (at, x) in (index * B::STRETCHES..).zip(x.chunks_exact(STRETCH)) {
                    self.half_sums[at] = s.round_to_bytes(x, factor, &mut quants[at * STRETCH..]);
                }
            }
        }
        let factor = if B::OFFSET == 0 { 1 } else { -B::OFFSET };
        let spans = self.half_sums[..blocks * B::STRETCHES]
            .as_flattened()
            .chunks_exact(B::SPAN / HALF);
        for (sum, halves) in self.sums.iter_mut().zip(spans) {
            *sum = factor * halves.iter().map(|&half| i32::from(half)).sum::<i32>();
        }
        Quantized {
            blocks,
            quants: Chunks::new(quants, blocks, B::LEN),
            scales: Chunks::new(&self.scales, blocks, 1),
            sums: Chunks::new(&self.sums, blocks, B::LEN / B::SPAN),
            half_sums: Chunks::new(&self.half_sums, blocks, B::STRETCHES),
        }
    }
}

impl<'a> Quantized<'a> {
    #[inline(always)]
    pub fn block(&self, index: usize) -> XBlock<'a> {
        XBlock {
            quants: self.quants.get(index),
            scale: self.scales.get(index)[0],
            sums: self.sums.get(index),
            half_sums: cast_slice(self.half_sums.get(index)),
        }
    }
}
