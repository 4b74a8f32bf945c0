//! The cold rule: no timed launch finds its weights in a cache.
//!
//! The weights are stored as a *ring* of copies, and each pass reads the next copy. A full ring is
//! large enough for a sample to cycle through it any number of times. With a *short* ring, a sample
//! must first empty the caches, and then read no copy twice.

use std::num::NonZeroU16;

use anyhow::{Context, Result};

use crate::record::Cache;
use crate::step::Shape;

/// The fewest launches in a full ring. Overlapping launches would share L2 lines if they read one copy.
pub const FEWEST_LAUNCHES: usize = 6;

/// Bytes between copies in host memory. This is more than any kernel or hardware prefetcher reads
/// ahead, so no pass prefetches the next pass's weights.
pub const HOST_GAP: usize = 16 << 10;

/// The bytes that must be read to evict everything older from a last-level cache of this size.
pub fn cold_bytes(cache_bytes: usize) -> usize {
    10 * cache_bytes
}

/// The last-level cache size from `QGEMV_LLC_MIB`, for a CPU or a device that only ggml can drive.
pub fn given_cache_bytes() -> Result<Option<usize>> {
    let Some(text) = std::env::var_os("QGEMV_LLC_MIB").filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let mib: Option<NonZeroU16> = text.to_str().and_then(|text| text.parse().ok());
    let mib = mib.context("QGEMV_LLC_MIB must be a number of MiB from 1 to 65535")?;
    Ok(Some(usize::from(mib.get()) << 20))
}

/// How many copies fit in the 30% of free memory that one ring may take. The rest is left for the
/// other layouts and back ends in the same benchmark.
pub fn room(free_bytes: usize, copy_bytes: usize) -> usize {
    free_bytes / 10 * 3 / copy_bytes
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    pub copies: usize,
    /// Whether the ring has too few copies to stay cold when a sample cycles through it.
    pub short: bool,
}

impl Ring {
    /// Sizes a ring for passes over `shapes`. It has at most `most` copies, but always at least one.
    pub fn new(cache: Cache, shapes: &[Shape], cache_bytes: usize, most: usize) -> Self {
        let read_bytes = shapes.iter().map(Shape::read_bytes).sum();
        Self::of_pass(cache, (shapes.len(), read_bytes), cache_bytes, most)
    }

    /// Sizes a ring as `new` does, from the number of launches in a pass and the bytes that they read.
    pub fn of_pass(
        cache: Cache,
        (launches, read_bytes): (usize, usize),
        cache_bytes: usize,
        most: usize,
    ) -> Self {
        let whole = match cache {
            Cache::Hot => 1,
            _ => (cold_bytes(cache_bytes).div_ceil(read_bytes.max(1)))
                .max(FEWEST_LAUNCHES.div_ceil(launches.max(1))),
        };
        let copies = whole.min(most).max(1);
        Self {
            copies,
            short: copies < whole,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::F32;

    #[test]
    fn a_ring_spans_ten_caches_and_six_launches_or_says_that_it_is_short() {
        for (launches, mib, most, copies, short) in [
            (1, 9, 1000, 56, false),
            (1, 1, 100, 100, true),
            (1, 1100, 1000, 6, false),
            (1, 1100, 3, 3, true),
            (1, 1100, 0, 1, true),
            (4, 200, 1000, 2, false),
            (225, 16, 0, 1, false),
        ] {
            let shapes = vec![Shape::dense(&F32, mib, 1 << 18); launches];
            let ring = |cache| Ring::new(cache, &shapes, 50 << 20, most);
            assert_eq!(ring(Cache::Cold), Ring { copies, short }, "{mib} MiB");
            assert_eq!(
                (ring(Cache::Hot).copies, ring(Cache::Hot).short),
                (1, false)
            );
        }
    }
}
