//! Where a worker's memory lies on a GPU.
//!
//! The driver gives the same pages to the same sequence of requests, in every new process. On an
//! H100 that made one of two equal builds 0.9% faster after each of four starts.

use anyhow::Result;

const PAGE_BYTES: usize = 2 << 20;
const MOST_PAGES: usize = 32;

/// Takes a random number of pages for the life of this process, which moves all that it allocates
/// later. One by one they fill the gaps that a single block would leave for the same small buffers.
pub fn shift<Buffer>(allocate: impl Fn(usize) -> Result<Buffer>) {
    let pages = (0..fastrand::usize(..MOST_PAGES)).map_while(|_| allocate(PAGE_BYTES).ok());
    pages.for_each(std::mem::forget);
}
