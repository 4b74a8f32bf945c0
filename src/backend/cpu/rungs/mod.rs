//! The rungs, a file each, and the walk over a thread's rows that they share.

pub mod batch;
pub mod int8;
pub mod read;
pub mod repack;
pub mod scalar;
pub mod simd;

use super::blocks::RowBlock;
use super::simd::Simd;
use crate::quant::Format;

/// A prefetch distance in bytes. Prefetches at a multiple of this distance go to L2, and others to L1.
pub const FAR: usize = 2048;

/// The prefetch distance where [`long_prefetch_pays`]. These prefetches go to L1.
pub const LONG: usize = 3072;

/// One thread's part of one matrix: whole groups of rows, and at least one.
pub struct Task<'a> {
    pub format: &'static Format,
    pub weights: &'a [u8],
    pub x: &'a [f32],
    pub y: &'a mut [f32],
}

/// The product of x with groups of rows.
pub trait Dot {
    /// Rows in a group.
    const ROWS: usize = 1;
    type Sums: Copy;

    /// Multiplies `N` groups in lockstep, and prefetches `AHEAD` bytes ahead in each unless that is 0.
    fn dot<const N: usize, const AHEAD: usize>(&mut self, groups: [&[u8]; N]) -> [Self::Sums; N];

    /// Writes the results of one group; the last of a matrix may have fewer rows.
    fn store(&self, sums: Self::Sums, y: &mut [f32]);
}

/// Cuts a thread's groups into `N` runs and takes one group from each at a time, so that memory
/// sees `N` long streams. A run that would pass the end repeats the last group.
#[inline(always)]
fn walk<D: Dot, const N: usize, const AHEAD: usize>(mut dot: D, task: Task) {
    let count = task.y.len().div_ceil(D::ROWS);
    let (group_bytes, run) = (task.weights.len() / count, count.div_ceil(N));
    for step in 0..run {
        let indices: [usize; N] =
            std::array::from_fn(|stream| (stream * run + step).min(count - 1));
        let groups = indices.map(|index| &task.weights[index * group_bytes..][..group_bytes]);
        for (index, sums) in indices.into_iter().zip(dot.dot::<N, AHEAD>(groups)) {
            let end = task.y.len().min((index + 1) * D::ROWS);
            dot.store(sums, &mut task.y[index * D::ROWS..end]);
        }
    }
}

/// Whether these are 512-bit vectors on an AMD core. There, prefetching far ahead in several
/// streams reads much more slowly than leaving one stream to the hardware.
#[inline(always)]
pub fn prefetch_is_costly<S: Simd>() -> bool {
    // Only AMD's processors have SSE4a.
    #[cfg(target_arch = "x86_64")]
    return S::LANES == super::simd::Avx512::LANES && is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether an AMD core is a Zen 5 or later. Its hardware prefetcher falls behind on tiles with
/// sub-scales, and two streams that prefetch [`LONG`] ahead are fastest for all tiles and for floats.
pub fn long_prefetch_pays() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512vp2intersect");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Prefetches a range as long as `bytes` that starts `AHEAD` bytes after the start of `bytes`.
#[inline(always)]
fn fetch<const AHEAD: usize>(bytes: &[u8]) {
    const { assert!(AHEAD < crate::backend::cold::HOST_GAP / 2) };
    if AHEAD > 0 {
        for line in 0..bytes.len().div_ceil(super::cache::LINE) {
            let offset = AHEAD + line * super::cache::LINE;
            super::cache::prefetch(
                bytes.as_ptr().wrapping_add(offset),
                AHEAD.is_multiple_of(FAR),
            );
        }
    }
}

/// Scales a block's dot product and its sum of mins, and adds them to `sum`. `dot` holds the bits
/// of a float if the format has float sub-scales, and otherwise an integer.
#[inline(always)]
fn add_scaled<S: Simd, B: RowBlock>(
    s: S,
    sum: S::Floats,
    [scale, min]: [S::Floats; 2],
    [dot, mins]: [S::Ints; 2],
    x_scale: f32,
) -> S::Floats {
    let dot = match B::HAS_FLOAT_SUBS {
        true => s.cast(dot),
        false => s.convert(dot),
    };
    let x_scale = s.splat_float(x_scale);
    if B::HAS_MIN {
        let mins = s.times(min, s.convert(mins));
        s.mul_add(s.mul_add(scale, dot, mins), x_scale, sum)
    } else {
        s.mul_add(s.times(scale, x_scale), dot, sum)
    }
}
