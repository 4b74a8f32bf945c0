//! Shared, immutable weight bytes: a stretch of a mapped file, or a buffer.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;

enum Store {
    Mapped(PathBuf, Mmap),
    Owned(Vec<u8>),
}

/// A byte slice that is cheap to clone and keeps its storage alive.
#[derive(Clone)]
pub struct Bytes {
    store: Arc<Store>,
    range: Range<usize>,
}

impl Bytes {
    /// Maps a whole file, read-only.
    pub fn map(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // SAFETY: the mapping is never written. As for every reader that maps a model, the file
        // must not be changed by another process meanwhile.
        let map = unsafe { Mmap::map(&file)? };
        let range = 0..map.len();
        let store = Arc::new(Store::Mapped(path.to_owned(), map));
        Ok(Self { store, range })
    }

    /// The part of these bytes in `range`, which must lie within them.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len());
        Self {
            store: Arc::clone(&self.store),
            range: self.range.start + range.start..self.range.start + range.end,
        }
    }

    /// The file and the stretch of it that these bytes map, so that another process can too.
    pub fn origin(&self) -> Option<(&Path, Range<usize>)> {
        match &*self.store {
            Store::Mapped(path, _) => Some((path, self.range.clone())),
            Store::Owned(_) => None,
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        let range = 0..bytes.len();
        let store = Arc::new(Store::Owned(bytes));
        Self { store, range }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.store {
            Store::Mapped(_, map) => &map[self.range.clone()],
            Store::Owned(bytes) => &bytes[self.range.clone()],
        }
    }
}
