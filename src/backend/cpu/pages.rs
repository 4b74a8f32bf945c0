//! Memory on huge pages, for the weights and the roof alike.

use std::ops::{Deref, DerefMut};

use anyhow::Result;
use memmap2::MmapMut;

use crate::backend::Unsupported;
use crate::linux::{HUGE_PAGE, Memory, advise_huge_pages};

/// Left to the rest of the process, and to the file pages that weights are copied from.
const RESERVE: usize = 64 << 20;

/// Bytes that can be taken now.
pub fn free_bytes() -> Result<usize> {
    Ok(Memory::now()?.free.saturating_sub(RESERVE))
}

/// A buffer that starts on a huge page, and grows in place up to its capacity.
pub struct Pages {
    map: MmapMut,
    start: usize,
    len: usize,
}

impl Pages {
    /// Takes address space, but no memory yet.
    pub fn with_capacity(capacity: usize) -> Result<Self> {
        let map = MmapMut::map_anon(capacity.next_multiple_of(HUGE_PAGE) + HUGE_PAGE)
            .map_err(|error| Unsupported(format!("cannot map {} MiB: {error}", capacity >> 20)))?;
        advise_huge_pages(map.as_ptr(), map.len());
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        Ok(Self { map, start, len: 0 })
    }

    pub fn capacity(&self) -> usize {
        self.map.len() - HUGE_PAGE
    }

    /// Makes it at least `len` long, if there is room. The caller writes the new bytes before it
    /// grows another buffer, since the system counts only pages that were written.
    pub fn grow(&mut self, len: usize) -> Result<()> {
        assert!(len <= self.capacity());
        if len > self.len {
            let (needed, free) = (len - self.len, free_bytes()?);
            if needed > free {
                let (needed, free) = (needed.div_ceil(1 << 20), free >> 20);
                return Err(Unsupported(format!(
                    "needs {needed} MiB of memory, and {free} are free"
                ))
                .into());
            }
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
