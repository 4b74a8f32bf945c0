//! Shared, immutable weight bytes: a stretch of a mapped file, or a buffer.

use std::fs::File;
use std::io::{self, Write};
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;

use crate::system::process::SharedFile;

enum Store {
    Mapped(PathBuf, Mmap),
    Shared(SharedFile, Mmap),
    Owned(Vec<u8>),
}

/// A file's path and a byte range in it, or no path and the address range of a buffer.
pub type Identity = (Option<PathBuf>, Range<usize>);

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

    /// Moves a buffer into a file that a worker can map, so that the bytes need not be sent for
    /// every job. Bytes that are mapped already stay as they are.
    pub fn shared(self) -> io::Result<Self> {
        if self.origin().is_some() {
            return Ok(self);
        }
        let mut shared = SharedFile::new()?;
        shared.file.write_all(&self)?;
        // SAFETY: nothing writes to the file again.
        let map = unsafe { Mmap::map(&shared.file)? };
        let (range, store) = (0..map.len(), Arc::new(Store::Shared(shared, map)));
        Ok(Self { store, range })
    }

    /// A key that is equal for two `Bytes` that view the same storage, as long as both are alive.
    pub fn identity(&self) -> Identity {
        let start = self.as_ptr().addr();
        let in_file = |(path, range): (&Path, _)| (Some(path.to_owned()), range);
        (self.origin()).map_or((None, start..start + self.len()), in_file)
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
            Store::Mapped(path, _) | Store::Shared(SharedFile { path, .. }, _) => {
                Some((path, self.range.clone()))
            }
            Store::Owned(_) => None,
        }
    }
}

impl Default for Bytes {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        let range = 0..bytes.len();
        let store = Arc::new(Store::Owned(bytes));
        Self { store, range }
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.store {
            Store::Mapped(_, map) | Store::Shared(_, map) => &map[self.range.clone()],
            Store::Owned(bytes) => &bytes[self.range.clone()],
        }
    }
}
