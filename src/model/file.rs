//! One of a model's files, which is mapped when its weights are first needed.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::bytes::Bytes;

pub struct ModelFile {
    path: PathBuf,
    map: OnceLock<Result<Bytes, String>>,
}

impl ModelFile {
    pub fn new(path: PathBuf) -> Self {
        let map = OnceLock::new();
        Self { path, map }
    }

    pub fn bytes(&self, range: Range<usize>) -> Result<Bytes, String> {
        let path = self.path.display();
        let map = || Bytes::map(&self.path).map_err(|e| format!("cannot map {path}: {e}"));
        let map = self.map.get_or_init(map).as_ref()?;
        match range.end <= map.len() {
            true => Ok(map.slice(range)),
            false => Err(format!("{path} has changed since it was opened")),
        }
    }
}
