//! x as int8 blocks, each as long as a block of the weights.

use bytemuck::cast_slice;

use super::blocks::{Block, STRETCH};
use super::cache::LINE;
use super::chunks::{Chunks, nth};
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
    /// A batch's columns, block by block.
    interleaved: Vec<f32>,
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
            interleaved: vec![1.0; if batch > 1 { cols } else { 0 }],
        }
    }

    /// Block `b` of column `c` becomes block `b * xs.len() + c`.
    #[inline(always)]
    pub fn quantize_columns<S: Narrow, B: Block>(&mut self, s: S, xs: &[&[f32]]) -> Quantized<'_> {
        let mut all = std::mem::take(&mut self.interleaved);
        let len = xs.len() * xs[0].len();
        for (place, blocks) in all[..len].chunks_exact_mut(xs.len() * B::LEN).enumerate() {
            for (block, x) in blocks.chunks_exact_mut(B::LEN).zip(xs) {
                block.copy_from_slice(nth(x, place, B::LEN));
            }
        }
        self.fill::<S, B>(s, &all[..len]);
        self.interleaved = all;
        self.view::<B>(len / B::LEN)
    }

    #[inline(always)]
    pub fn quantize<S: Narrow, B: Block>(&mut self, s: S, x: &[f32]) -> Quantized<'_> {
        self.fill::<S, B>(s, x);
        self.view::<B>(x.len() / B::LEN)
    }

    #[inline(always)]
    fn fill<S: Narrow, B: Block>(&mut self, s: S, x: &[f32]) {
        let aligned = self.quants.as_ptr().align_offset(LINE);
        let quants = &mut self.quants[aligned..];
        for (x, scale) in x.chunks_exact(B::LEN).zip(&mut self.scales) {
            // The floor keeps the inverse finite, and unlike `max` it lets a NaN through.
            *scale = (s.largest_magnitude(x) / 127.0).clamp(f32::MIN_POSITIVE, f32::INFINITY);
        }
        let stretches = x
            .chunks_exact(STRETCH)
            .zip(quants.chunks_exact_mut(STRETCH));
        for (index, ((x, quants), sums)) in stretches.zip(&mut self.half_sums).enumerate() {
            *sums = s.round_to_bytes(x, self.scales[index / B::STRETCHES].recip(), quants);
        }
        let factor = if B::OFFSET == 0 { 1 } else { -B::OFFSET };
        let spans = self.half_sums[..x.len() / STRETCH]
            .as_flattened()
            .chunks_exact(B::SPAN / HALF);
        for (sum, halves) in self.sums.iter_mut().zip(spans) {
            *sum = factor * halves.iter().map(|&half| i32::from(half)).sum::<i32>();
        }
    }

    #[inline(always)]
    fn view<B: Block>(&self, blocks: usize) -> Quantized<'_> {
        let quants = &self.quants[self.quants.as_ptr().align_offset(LINE)..];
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
