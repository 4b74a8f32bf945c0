//! A build's own table of types, with its decoders and quantizers.

use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::api::{NAMED_TYPES, TYPE_F16, TYPE_F32};
use super::library::{Handle, Library, text};
use super::log;
use crate::quant::foreign::TypeEntry;
use crate::system::functions;
use crate::system::process::SharedFile;

/// A bound above the type ids of any fork.
const MOST_TYPES: u32 = 1024;

type Decode = unsafe extern "C" fn(*const u8, *mut f32, i64);

/// The start of `ggml_type_traits`. No function returns `decode`, so the layout is confirmed by
/// comparing the fields before it with the functions that return them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Traits {
    name: *const c_char,
    block_len: usize,
    _interleave: usize,
    block_bytes: usize,
    _is_quantized: u8,
    decode: Option<Decode>,
}

/// `gguf_init_params`.
#[repr(C)]
pub struct GgufParams {
    no_alloc: bool,
    context: *mut Handle,
}

functions! {
    Api, "":
    fn gguf_init_from_file(*const c_char, GgufParams) -> Handle;
    fn gguf_free(Handle);
    fn ggml_type_name(u32) -> *const c_char;
    fn ggml_blck_size(u32) -> usize;
    fn ggml_type_size(u32) -> usize;
    fn ggml_get_type_traits(u32) -> *const Traits;
    fn ggml_quantize_requires_imatrix(u32) -> bool;
    fn ggml_quantize_chunk(u32, *const f32, *mut u8, i64, i64, i64, *const f32) -> usize;
}

pub struct TypeTable {
    api: &'static Api,
    entries: Vec<(TypeEntry, Option<Decode>)>,
}

impl TypeTable {
    /// Reads the build's types, and starts to listen to its log.
    pub fn read(base: Library) -> Result<Self> {
        let api = Api::bind(base)?;
        let ids = log::listen_after(base, || readable_ids(api))??;
        let entries = ids.into_iter().map(|id| entry(api, id));
        let entries = entries.collect::<Result<_>>()?;
        let types = Self { api, entries };
        for (id, name) in NAMED_TYPES {
            ensure!(
                (types.entries()).any(|listed| listed.id == id && listed.name == name),
                "cannot establish how this ggml numbers its types: type {id} is not {name}"
            );
        }
        let halves = [half::f16::ONE, half::f16::NEG_ONE].map(half::f16::to_bits);
        let decoded = types.decode(TYPE_F16, bytemuck::cast_slice(&halves));
        ensure!(
            decoded.is_ok_and(|floats| floats == [1.0, -1.0]),
            "cannot establish where ggml_type_traits has to_float: that of f16 does not decode"
        );
        Ok(types)
    }

    pub fn entries(&self) -> impl Iterator<Item = &TypeEntry> {
        self.entries.iter().map(|entry| &entry.0)
    }

    fn entry(&self, id: u32) -> Result<&(TypeEntry, Option<Decode>)> {
        let entry = self.entries.iter().find(|entry| entry.0.id == id);
        entry.with_context(|| format!("this ggml has no type {id}"))
    }

    pub fn decode(&self, id: u32, blocks: &[u8]) -> Result<Vec<f32>> {
        let (listed, decode) = self.entry(id)?;
        let decode = decode.context("it has no to_float")?;
        let mut weights = vec![f32::NAN; blocks.len() / listed.block_bytes * listed.block_len];
        // SAFETY: both hold that many weights.
        unsafe { decode(blocks.as_ptr(), weights.as_mut_ptr(), weights.len() as i64) };
        Ok(weights)
    }

    /// Quantizes rows of `cols` weights. A type that needs an importance matrix gets a uniform one.
    pub fn quantize(&self, id: u32, cols: usize, weights: &[f32]) -> Result<Vec<u8>> {
        let (listed, _) = self.entry(id)?;
        let quantize = self.api.ggml_quantize_chunk;
        // SAFETY: the id is in the table.
        let needs_importance = unsafe { (self.api.ggml_quantize_requires_imatrix)(id) };
        let importance = needs_importance.then(|| vec![1.0; cols]);
        let row_bytes = cols / listed.block_len * listed.block_bytes;
        let mut blocks = vec![0; weights.len() / cols * row_bytes];
        let rows = weights
            .par_chunks(cols)
            .zip(blocks.par_chunks_mut(row_bytes));
        rows.try_for_each(|(weights, blocks)| {
            let importance = importance
                .as_deref()
                .map_or(std::ptr::null(), <[_]>::as_ptr);
            let (from, to) = (weights.as_ptr(), blocks.as_mut_ptr());
            // SAFETY: all three hold a row, and llama-quantize calls it from many threads too.
            let bytes = unsafe { quantize(id, from, to, 0, 1, cols as i64, importance) };
            ensure!(
                bytes == row_bytes,
                "a row took {bytes} bytes, not {row_bytes}"
            );
            Ok(())
        })?;
        Ok(blocks)
    }
}

/// The type ids that the build has. No function says how many there are, and asking about one past the
/// last is undefined. But the GGUF reader checks a tensor's type, so it is shown a header with each id.
fn readable_ids(api: &Api) -> Result<Vec<u32>> {
    let SharedFile { path, file, .. } = &SharedFile::new()?;
    let path = CString::new(path.clone().into_os_string().into_vec())?;
    let reads = |id: u32, length: u64| -> Result<bool> {
        // Version 3, one tensor and no metadata; then the tensor's name, length, type and offset.
        let [version, dimensions, id] = [3, 1, id].map(u32::to_ne_bytes);
        let [one, zero, length] = [1, 0, length].map(u64::to_ne_bytes);
        let head: [&[u8]; 4] = [b"GGUF", &version, &one, &zero];
        let tensor: [&[u8]; 6] = [&one, b"t", &dimensions, &length, &id, &zero];
        file.write_all_at(&[head.concat(), tensor.concat(), vec![0; 32]].concat(), 0)?;
        let (no_alloc, context) = (true, std::ptr::null_mut());
        // SAFETY: the path is a C string, and what is opened is freed once.
        unsafe {
            let opened = (api.gguf_init_from_file)(path.as_ptr(), GgufParams { no_alloc, context });
            if !opened.is_null() {
                (api.gguf_free)(opened);
            }
            Ok(!opened.is_null())
        }
    };
    // A length of 0 is a whole number of blocks in any type, but the oldest builds refuse it.
    let length = if reads(TYPE_F32, 0)? { 0 } else { 256 };
    ensure!(
        reads(TYPE_F32, length)? && !reads(MOST_TYPES, length)?,
        "cannot establish which types this ggml has: its GGUF reader does not tell f32 from type \
         {MOST_TYPES}"
    );
    let ids = (0..MOST_TYPES).map(|id| Ok(reads(id, length)?.then_some(id)));
    ids.filter_map(Result::transpose).collect()
}

/// One of the build's types, with its decoder.
fn entry(api: &Api, id: u32) -> Result<(TypeEntry, Option<Decode>)> {
    // SAFETY: the build has this type, and any bytes are a `Traits`.
    let (name, block_len, block_bytes, traits) = unsafe {
        let (len, bytes) = ((api.ggml_blck_size)(id), (api.ggml_type_size)(id));
        (
            (api.ggml_type_name)(id),
            len,
            bytes,
            *(api.ggml_get_type_traits)(id),
        )
    };
    ensure!(
        (traits.name, traits.block_len, traits.block_bytes) == (name, block_len, block_bytes),
        "cannot establish the layout of ggml_type_traits: for type {id} it disagrees with \
         ggml_type_name, ggml_blck_size or ggml_type_size"
    );
    let listed = TypeEntry {
        id,
        // SAFETY: it is null or a static C string.
        name: unsafe { text(name) }.unwrap_or_default(),
        block_len,
        block_bytes,
        has_decoder: traits.decode.is_some(),
    };
    Ok((listed, traits.decode))
}
