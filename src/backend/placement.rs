//! Randomizes where a worker's buffers lie in GPU memory.
//!
//! In every new process, the driver gives the same pages to the same sequence of allocations. On an
//! H100 that made one of two identical builds 0.9% faster in each of four worker starts.

use anyhow::Result;

const PAGE_BYTES: usize = 2 << 20;
const MOST_PAGES: usize = 32;

/// Leaks a random number of pages, which moves all of this process's later allocations. The pages are
/// allocated one by one, since a single block would leave the same gaps for the same small buffers.
pub fn shift<Buffer>(allocate: impl Fn(usize) -> Result<Buffer>) {
    let pages = (0..fastrand::usize(..MOST_PAGES)).map_while(|_| allocate(PAGE_BYTES).ok());
    pages.for_each(std::mem::forget);
}
