//! Quantizes x to int8, in blocks as long as those of the weights.

use bytemuck::cast_slice;

use super::blocks::{RowBlock, STRETCH};
use super::cache::LINE;
use super::chunks::Chunks;
use super::simd::Narrow;

/// The number of quants that each of [`XBlock::half_sums`] adds up.
const HALF: usize = STRETCH / 2;

/// One thread's buffers for a quantized x. Each thread quantizes all of x for itself, which costs
/// less than a second barrier and reading another core's cache lines.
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
    /// Signed bytes, within ±127.
    pub quants: &'a [u8],
    pub scale: f32,
    /// The sum of the quants in each span. If the weights' format has an offset, the sum is
    /// multiplied by minus that offset, so that a dot product can start from it.
    pub sums: &'a [i32],
    /// The sum of the quants in each half of a stretch, as the bytes of an i16.
    pub half_sums: &'a [u8],
}

impl Scratch {
    pub fn new(cols: usize, batch: usize) -> Self {
        let cols = cols * batch;
        // Fill with ones, not zeros, so that the pages are faulted in before anything is timed.
        Self {
            quants: vec![1; cols + LINE],
            scales: vec![1.0; cols / STRETCH],
            sums: vec![1; cols / HALF],
            half_sums: vec![[1; 2]; cols / STRETCH],
        }
    }

    /// Quantizes the x of each token in `xs`. Block `b` of token `c` becomes block `b * xs.len() + c`.
    #[inline(always)]
    pub fn quantize<S: Narrow, B: RowBlock>(&mut self, s: S, xs: &[&[f32]]) -> Quantized<'_> {
        let blocks = xs.len() * xs[0].len() / B::LEN;
        let start = self.quants.as_ptr().align_offset(LINE);
        match B::LEN {
            32 => self.round::<S, 32>(s, xs, start),
            64 => self.round::<S, 64>(s, xs, start),
            128 => self.round::<S, 128>(s, xs, start),
            _ => self.round::<S, 256>(s, xs, start),
        }
        self.add_spans::<B>(blocks);
        Quantized {
            blocks,
            quants: Chunks::new(&self.quants[start..], blocks, B::LEN),
            scales: Chunks::new(&self.scales, blocks, 1),
            sums: Chunks::new(&self.sums, blocks, B::LEN / B::SPAN),
            half_sums: Chunks::new(&self.half_sums, blocks, B::STRETCHES),
        }
    }

    /// Fills in the quants, scales and half sums. All kernels with blocks of `LEN` share this code.
    #[inline(never)]
    fn round<S: Narrow, const LEN: usize>(&mut self, s: S, xs: &[&[f32]], start: usize) {
        let (quants, scales) = (&mut self.quants[start..], &mut self.scales[..]);
        let half_sums = &mut self.half_sums[..];
        s.vectorize(
            #[inline(always)]
            move || {
                for (column, x) in xs.iter().enumerate() {
                    let places = || {
                        (x.chunks_exact(LEN).enumerate()).map(|(b, x)| (b * xs.len() + column, x))
                    };
                    for (index, x) in places() {
                        // The lower bound keeps the inverse finite. Unlike `max`, `clamp` lets a
                        // NaN through.
                        let scale = s.largest_magnitude(x) / 127.0;
                        scales[index] = scale.clamp(f32::MIN_POSITIVE, f32::INFINITY);
                    }
                    for (index, x) in places() {
                        let factor = scales[index].recip();
                        for (at, x) in (index * (LEN / STRETCH)..).zip(x.chunks_exact(STRETCH)) {
                            half_sums[at] =
                                s.round_to_bytes(x, factor, &mut quants[at * STRETCH..]);
                        }
                    }
                }
            },
        );
    }

    #[inline(never)]
    fn add_spans<B: RowBlock>(&mut self, blocks: usize) {
        let factor = if B::OFFSET == 0 { 1 } else { -B::OFFSET };
        let halves = self.half_sums[..blocks * B::STRETCHES].as_flattened();
        for (sum, halves) in self
            .sums
            .iter_mut()
            .zip(halves.chunks_exact(B::SPAN / HALF))
        {
            *sum = factor * halves.iter().map(|&half| i32::from(half)).sum::<i32>();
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
