//! Reads one file's header and checks it against the file's size.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::cursor::Cursor;
use super::table::fork_hint;
use super::{DEFAULT_ALIGNMENT, MAGIC, Metadata, TensorInfo, foreign, metadata};
use crate::quant::Types;

const MAX_TENSORS: u64 = 1 << 16;
const MAX_KEYS: u64 = 1 << 16;

pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
}

impl Header {
    /// Reads the header, and makes sure that every tensor lies within the file. It does not map the
    /// file, so that a damaged header is reported even where mapping would fail.
    pub fn read(path: &Path, types: &Types) -> Result<Self> {
        let (mut header, end) = Self::parse(path, types)?;
        let alignment = header.metadata.count("general.alignment")?;
        let alignment = alignment.unwrap_or(DEFAULT_ALIGNMENT);
        ensure!(alignment != 0, "general.alignment is zero");
        ensure!(
            alignment.is_power_of_two(),
            "general.alignment is {alignment}, not a power of two"
        );
        let data_start = end.next_multiple_of(alignment);
        let file_bytes = header.metadata.file.metadata()?.len();
        locate(&mut header.tensors, data_start, alignment, file_bytes)?;
        Ok(header)
    }

    /// The header of a file that need not hold its tensors. Their extents are left empty.
    pub fn read_alone(path: &Path, types: &Types) -> Result<Self> {
        Ok(Self::parse(path, types)?.0)
    }

    /// The header, and where it ends.
    fn parse(path: &Path, types: &Types) -> Result<(Self, u64)> {
        let (file, file_bytes) = open(path)?;
        let mut cursor = Cursor::new(&file, file_bytes);
        cursor.skip(MAGIC.len() as u64)?;
        check_version(cursor.u32()?)?;
        let tensors = cursor.count("tensor count", MAX_TENSORS)?;
        let keys = cursor.count("metadata key count", MAX_KEYS)?;
        let index = metadata::index(&mut cursor, keys)?;
        let tensors = (0..tensors)
            .map(|_| TensorInfo::read(&mut cursor, types))
            .collect::<Result<_>>()?;
        let end = cursor.position();
        let metadata = Metadata { file, index };
        Ok((Self { metadata, tensors }, end))
    }
}

/// Sets the extent of each tensor, and makes sure that they lie apart and within the file.
fn locate(
    tensors: &mut [TensorInfo],
    data_start: u64,
    alignment: u64,
    file_bytes: u64,
) -> Result<()> {
    let start = |info: &TensorInfo| data_start.saturating_add(info.offset);
    let end = |info: &TensorInfo| start(info).saturating_add(info.bytes.unwrap_or(1));
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort_by_key(|info| info.offset);
    let needed = tensors.last().map_or(0, |info| end(info));
    let mut previous: Option<&TensorInfo> = None;
    for info in &tensors {
        let TensorInfo { name, offset, .. } = &**info;
        // Tensors are contiguous: in a truncated file, the first incomplete one starts within
        // one alignment of the end. An offset beyond that is damage.
        let may_be_cut = start(info).saturating_sub(alignment) < file_bytes
            || previous.is_some_and(|previous| previous.bytes.is_none());
        ensure!(
            may_be_cut,
            "tensor {name} has offset {offset}, past the end of the file"
        );
        ensure!(
            offset.is_multiple_of(alignment),
            "tensor {name} has offset {offset}, not a multiple of the alignment, {alignment}"
        );
        if let Some(previous) = previous.replace(info) {
            ensure!(
                end(previous) <= start(info),
                "tensors {} and {name} overlap{}",
                previous.name,
                fork_hint(previous.kind.as_ref())
            );
        }
        ensure!(
            end(info) <= file_bytes,
            "the data is cut short: the file has {file_bytes} of {needed} bytes; an incomplete download?"
        );
    }

    // A tensor of an unknown type is taken to reach to the next one.
    let mut next = file_bytes;
    for info in tensors.into_iter().rev() {
        let end = info.bytes.map_or(next, |_| end(info));
        next = start(info);
        info.extent = next as usize..end as usize;
    }
    Ok(())
}

/// Opens a file that starts as GGUF does, and gives its size.
fn open(path: &Path) -> Result<(File, u64)> {
    let status = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!("no such file"),
        status => status?,
    };
    ensure!(!status.is_dir(), "it is a folder; name a .gguf file");
    ensure!(
        status.is_file(),
        "it is a pipe or a device, which cannot be mapped; save it to a file"
    );
    let file = File::open(path)?;
    let mut start = vec![0; status.len().min(64) as usize];
    file.read_exact_at(&mut start, 0)?;
    ensure!(start.starts_with(MAGIC), foreign::describe(&start));
    Ok((file, status.len()))
}

fn check_version(version: u32) -> Result<()> {
    match (version, version.swap_bytes()) {
        (2 | 3, _) => Ok(()),
        (_, 1..=3) => bail!("it is big-endian; llama.cpp's gguf_convert_endian.py converts it"),
        _ => bail!("it is GGUF version {version}, and qgemv reads versions 2 and 3"),
    }
}
