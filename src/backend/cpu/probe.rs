//! The measurement primitives of the CPU probes. What to measure, and what the figures mean, is in
//! [`crate::probe`].

use std::cell::Cell;
use std::hint::black_box;
use std::ptr;
use std::time::Instant;

pub use super::cache::LINE;

/// The loads in a sample: few enough that some sample runs without being preempted.
const STEPS: usize = 1 << 14;
const SAMPLES: usize = 4;

/// A cache line, whose first word is the address of the next in a cycle.
type Line = [usize; LINE / size_of::<usize>()];

/// Each of `0..count` once, from 0, in an order that no prefetcher can follow.
fn scrambled(count: usize) -> impl Iterator<Item = usize> {
    let range = count.next_power_of_two();
    let half = range.ilog2() / 2 + 1;
    let mix = move |index: usize| (index ^ index >> half).wrapping_mul(0x9e37_79b1) & (range - 1);
    let order = (0..range).map(move |index| mix(mix(mix(index))));
    order.filter(move |&index| index < count)
}

/// Returns the latency of a dependent load in nanoseconds, by chasing pointers through `lines`.
pub fn latency_ns(lines: &mut [Line]) -> f64 {
    let links = Cell::from_mut(lines).as_slice_of_cells();
    let link = |line: usize| links[line].as_ptr().cast::<usize>();
    for (line, next) in scrambled(links.len()).zip(scrambled(links.len()).skip(1).chain([0])) {
        links[line].set([link(next).expose_provenance(); _]);
    }
    let sample = |_| {
        // Warm up with independent loads. During a slow pointer chase, other tenants would evict
        // the lines from a shared cache.
        black_box(scrambled(links.len()).fold(0, |sum, line| sum ^ links[line].get()[0]));
        let start = Instant::now();
        let mut at = black_box(link(0).cast_const());
        for _ in 0..STEPS {
            // SAFETY: every line starts with the address of one of `lines`.
            at = ptr::with_exposed_provenance(unsafe { at.read() });
        }
        black_box(at);
        1e9 * start.elapsed().as_secs_f64() / STEPS as f64
    };
    (0..SAMPLES).map(sample).fold(f64::INFINITY, f64::min)
}

/// Reads whole groups of four aligned lines, with so few instructions that L1 is the limit.
pub fn read(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { read_avx2(bytes) };
    }
    let words = bytemuck::cast_slice::<u8, u64>(bytes);
    black_box(words.iter().fold(0, |sum, word| sum ^ word));
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn read_avx2(bytes: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm256_setzero_si256, _mm256_xor_si256 as xor};
    let mut sum = _mm256_setzero_si256();
    for &[a, b, c, d, e, f, g, h] in bytemuck::cast_slice::<u8, [__m256i; 8]>(bytes) {
        sum = xor(
            sum,
            xor(xor(xor(a, b), xor(c, d)), xor(xor(e, f), xor(g, h))),
        );
    }
    black_box(sum);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scrambled_order_starts_at_zero_and_visits_every_line_once() {
        for count in [64, 100, 5000] {
            let mut order = Vec::from_iter(scrambled(count));
            assert!(order[0] == 0 && !order.is_sorted());
            order.sort_unstable();
            assert_eq!(order, Vec::from_iter(0..count));
        }
    }
}
