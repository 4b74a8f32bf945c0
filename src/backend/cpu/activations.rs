//! x as int8 blocks, each as long as a block of the weights.

use bytemuck::{cast_slice, cast_slice_mut};

use super::blocks::Block;
use super::cache::LINE;

/// Values behind each of [`Quantized::short_sums`].
const SHORT_SPAN: usize = 16;

/// One thread's room for a quantized x. Each thread quantizes all of x for itself, which costs
/// less than a second barrier and reading another core's lines.
pub struct Scratch {
    quants: Vec<u8>,
    scales: Vec<f32>,
    sums: Vec<i32>,
    short_sums: Vec<i16>,
}

/// Some blocks of a quantized x.
#[derive(Clone, Copy)]
pub struct Quantized<'a> {
    /// Signed, within ±127.
    pub quants: &'a [u8],
    pub scales: &'a [f32],
    /// For each span of the format, the sum of its quants: times minus the offset if there is one,
    /// so that a dot product can start from it.
    pub sums: &'a [i32],
    /// For each 16 quants their sum, as the bytes of an i16.
    pub short_sums: &'a [u8],
}

impl Scratch {
    pub fn new(cols: usize) -> Self {
        // Ones, so that the pages are faulted in before anything is timed.
        Self {
            quants: vec![1; cols + LINE],
            scales: vec![1.0; cols / SHORT_SPAN],
            sums: vec![1; cols / SHORT_SPAN],
            short_sums: vec![1; cols / SHORT_SPAN],
        }
    }

    #[inline(always)]
    pub fn quantize<B: Block>(&mut self, x: &[f32]) -> Quantized<'_> {
        let aligned = self.quants.as_ptr().align_offset(LINE);
        let quants: &mut [i8] = cast_slice_mut(&mut self.quants[aligned..][..x.len()]);
        let scales = &mut self.scales[..x.len() / B::LEN];
        let blocks = x.chunks_exact(B::LEN).zip(quants.chunks_exact_mut(B::LEN));
        for ((x, quants), scale) in blocks.zip(&mut *scales) {
            *scale = quantize_block(x, quants);
        }
        let short_sums = &mut self.short_sums[..x.len() / SHORT_SPAN];
        for (sum, quants) in short_sums
            .iter_mut()
            .zip(quants.as_chunks::<SHORT_SPAN>().0)
        {
            // Unsigned bytes have an instruction for their sum.
            let raised: u32 = quants
                .iter()
                .map(|&quant| u32::from(quant as u8 ^ 128))
                .sum();
            *sum = (raised as i32 - 128 * SHORT_SPAN as i32) as i16;
        }
        let sums = &mut self.sums[..x.len() / B::SPAN];
        let factor = if B::OFFSET == 0 { 1 } else { -B::OFFSET };
        for (sum, parts) in sums
            .iter_mut()
            .zip(short_sums.chunks_exact(B::SPAN / SHORT_SPAN))
        {
            *sum = factor * parts.iter().map(|&part| i32::from(part)).sum::<i32>();
        }
        Quantized {
            quants: cast_slice(quants),
            scales,
            sums,
            short_sums: cast_slice(short_sums),
        }
    }
}

impl Quantized<'_> {
    /// One block. Its lengths are constants, so that indexing it needs no checks.
    #[inline(always)]
    pub fn block<B: Block>(self, index: usize) -> Self {
        Self {
            quants: nth(self.quants, index, B::LEN),
            scales: nth(self.scales, index, 1),
            sums: nth(self.sums, index, B::LEN / B::SPAN),
            short_sums: nth(self.short_sums, index, 2 * B::LEN / SHORT_SPAN),
        }
    }
}

/// Chunk number `index`, of `len` items.
#[inline(always)]
pub fn nth<T>(items: &[T], index: usize, len: usize) -> &[T] {
    &items[index * len..][..len]
}

/// Returns the scale.
#[inline(always)]
fn quantize_block(x: &[f32], quants: &mut [i8]) -> f32 {
    /// Adding this rounds a small float to the nearest integer, and leaves that in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // Magnitudes order as their bits do, and an integer maximum vectorizes and keeps a NaN.
    let largest = x
        .iter()
        .fold(0, |largest, value| largest.max(value.abs().to_bits()));
    let scale = (f32::from_bits(largest) / 127.0).clamp(f32::MIN_POSITIVE, f32::INFINITY);
    let inverse = scale.recip();
    for (quant, value) in quants.iter_mut().zip(x) {
        *quant = (value * inverse + ROUNDER).to_bits() as i8;
    }
    scale
}
