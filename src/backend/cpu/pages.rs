//! Memory on huge pages, for the weights and the roof alike.

use std::ops::{Deref, DerefMut};

use anyhow::Result;
use memmap2::MmapMut;

use crate::backend::Unsupported;
use crate::system::{HUGE_PAGE, advise_huge_pages, require_address_space, require_pages};

/// A buffer that starts on a huge page, and grows in place up to its capacity.
pub struct Pages {
    map: MmapMut,
    start: usize,
    len: usize,
}

impl Pages {
    /// Reserves address space, but uses no memory yet.
    pub fn with_capacity(capacity: usize) -> Result<Self> {
        require_address_space(capacity)?;
        let map = MmapMut::map_anon(capacity.next_multiple_of(HUGE_PAGE) + HUGE_PAGE)
            .map_err(|error| Unsupported(format!("cannot map {} MiB: {error}", capacity >> 20)))?;
        advise_huge_pages(map.as_ptr(), map.len());
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        Ok(Self { map, start, len: 0 })
    }

    pub fn capacity(&self) -> usize {
        self.map.len() - HUGE_PAGE
    }

    /// Grows the buffer to at least `len` bytes, or fails if memory is short. Write the new bytes
    /// before growing another buffer, since the system counts only written pages as used.
    pub fn grow(&mut self, len: usize) -> Result<()> {
        assert!(len <= self.capacity());
        if len > self.len {
            require_pages(len - self.len)?;
            self.len = len;
        }
        Ok(())
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.start..][..self.len]
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.start..][..self.len]
    }
}
