//! GGUF files, good and bad, built without qgemv's writer and read without its reader.

use std::collections::BTreeMap;
use std::path::Path;

pub const Q4_0: u32 = 2;
pub const U32: u32 = 4;
pub const STRING: u32 = 8;
pub const ARRAY: u32 = 9;

/// The bytes that every tensor of a [`Gguf`] has room for: 8 rows of 64 in q4_0.
const SLOT: u64 = 288;

#[derive(Clone, Default)]
pub struct Gguf {
    keys: Vec<Vec<u8>>,
    tensors: Vec<Vec<u8>>,
}

pub fn string(text: impl AsRef<[u8]>) -> Vec<u8> {
    let text = text.as_ref();
    [&(text.len() as u64).to_le_bytes(), text].concat()
}

pub fn array(kind: u32, count: u64, items: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &count.to_le_bytes(), items].concat()
}

impl Gguf {
    pub fn key(mut self, key: &str, kind: u32, value: &[u8]) -> Self {
        self.keys
            .push([&string(key)[..], &kind.to_le_bytes(), value].concat());
        self
    }

    pub fn count(self, key: &str, count: u32) -> Self {
        self.key(key, U32, &count.to_le_bytes())
    }

    /// Marks the file as shard `index`, from 0, of `count`.
    pub fn shard(self, index: u32, count: u32) -> Self {
        self.count("split.no", index).count("split.count", count)
    }

    /// Adds a q4_0 matrix of 8 rows of 64.
    pub fn matrix(self, name: &str) -> Self {
        self.tensor(name, Q4_0, &[64, 8])
    }

    pub fn tensor(self, name: &str, kind: u32, dims: &[u64]) -> Self {
        let offset = SLOT * self.tensors.len() as u64;
        self.tensor_at(name, kind, dims, offset)
    }

    pub fn tensor_at(mut self, name: &str, kind: u32, dims: &[u64], offset: u64) -> Self {
        let mut entry = string(name);
        entry.extend((dims.len() as u32).to_le_bytes());
        entry.extend(dims.iter().flat_map(|dim| dim.to_le_bytes()));
        entry.extend(kind.to_le_bytes());
        entry.extend(offset.to_le_bytes());
        self.tensors.push(entry);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut file = b"GGUF\x03\0\0\0".to_vec();
        file.extend((self.tensors.len() as u64).to_le_bytes());
        file.extend((self.keys.len() as u64).to_le_bytes());
        file.extend(self.keys.iter().chain(&self.tensors).flatten());
        file.resize(file.len().next_multiple_of(32), 0);
        file.extend((0..SLOT * self.tensors.len() as u64).map(|index| (index % 61) as u8));
        file
    }
}

/// Each tensor's type id and bytes, by name, as gguf-rs finds them.
pub fn tensors(path: &Path) -> BTreeMap<String, (u32, Vec<u8>)> {
    let model = gguf_rs::get_gguf_container(path.to_str().unwrap())
        .unwrap()
        .decode()
        .unwrap();
    let data = std::fs::read(path)
        .unwrap()
        .split_off(model.data_offset() as usize);
    let tensors = model.tensors().iter().map(|tensor| {
        let bytes = &data[tensor.offset as usize..][..tensor.size as usize];
        (tensor.name.clone(), (tensor.kind, bytes.to_vec()))
    });
    tensors.collect()
}

/// The same for a file with f8_e4m3 matrices. gguf-rs lacks that type, so they are first marked
/// as i8, which has the same size.
pub fn tensors_with_f8(path: &Path) -> BTreeMap<String, (u32, Vec<u8>)> {
    const F8_E4M3: u8 = 43;
    const I8: u8 = 24;
    let mut bytes = std::fs::read(path).unwrap();
    for end in 0..bytes.len() {
        if bytes[..end].ends_with(b".weight") {
            // The name is followed by the rank, the dimensions and the type.
            let kind = end + 4 + 8 * usize::from(bytes[end]);
            if bytes[kind] == F8_E4M3 {
                bytes[kind] = I8;
            }
        }
    }
    let copy = path.with_extension("i8");
    std::fs::write(&copy, bytes).unwrap();
    tensors(&copy)
}
