//! A build's own table of types, with its decoders and quantizers.

use std::ffi::{c_char, c_void};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::library::{Library, text};
use crate::quant::foreign::Listed;

/// More than any fork's ids, and than any type's weights or bytes in a block.
const MOST_TYPES: usize = 1024;
const MOST_IN_BLOCK: usize = 1 << 16;

type Decode = unsafe extern "C" fn(*const u8, *mut f32, i64);
type Quantize = unsafe extern "C" fn(u32, *const f32, *mut u8, i64, i64, i64, *const f32) -> usize;

/// The start of `ggml_type_traits`, which has not changed since there is a libggml-base.
#[derive(Clone, Copy)]
#[repr(C)]
struct Traits {
    name: *const c_char,
    block_len: usize,
    interleave: usize,
    block_bytes: usize,
    is_quantized: u8,
    decode: Option<Decode>,
}

pub struct Types {
    base: Library,
    entries: Vec<(Listed, Option<Decode>)>,
}

impl Types {
    /// ggml does not say how many types it has, and a debug build aborts if it is asked about one
    /// more. So this walks the table itself, as far as it looks like one.
    pub fn read(base: Library) -> Result<Self> {
        type Get = unsafe extern "C" fn(u32) -> *const Traits;
        // SAFETY: ggml.h declares it so, and every ggml has types 0 and 1.
        let [first, second] = unsafe {
            let get = base.function::<Get>("ggml_get_type_traits")?;
            [get(0), get(1)]
        };
        let stride = second.addr().wrapping_sub(first.addr());
        let mut entries = Vec::new();
        for id in 0..MOST_TYPES {
            let place = first.wrapping_byte_add(id.wrapping_mul(stride));
            if !is_in_library(place) || !is_in_library(place.wrapping_add(1)) {
                break;
            }
            // SAFETY: it lies in a library's memory, and any bytes are a `Traits`.
            let traits = unsafe { place.read_unaligned() };
            let sizes = [traits.block_len, traits.interleave, traits.block_bytes];
            let is_sound = |pointer: *const c_void| pointer.is_null() || is_in_library(pointer);
            let decode = traits.decode.map_or(std::ptr::null(), |f| f as _);
            if sizes.iter().any(|&size| size > MOST_IN_BLOCK)
                || traits.is_quantized > 1
                || ![traits.name.cast(), decode].into_iter().all(is_sound)
            {
                break;
            }
            // SAFETY: it is null, or points into a library.
            let name = unsafe { text(traits.name) };
            // Ids that are withdrawn or unused have no size.
            if let Some(name) = name.filter(|_| traits.block_len * traits.block_bytes > 0) {
                let listed = Listed {
                    id: id as u32,
                    name,
                    block_len: traits.block_len,
                    block_bytes: traits.block_bytes,
                    has_decoder: traits.decode.is_some(),
                };
                entries.push((listed, traits.decode));
            }
        }
        Ok(Self { base, entries })
    }

    pub fn listed(&self) -> impl Iterator<Item = &Listed> {
        self.entries.iter().map(|entry| &entry.0)
    }

    fn entry(&self, id: u32) -> Result<&(Listed, Option<Decode>)> {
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

    /// A type that needs an importance matrix gets one in which all columns count alike.
    pub fn quantize(&self, id: u32, cols: usize, weights: &[f32]) -> Result<Vec<u8>> {
        let (listed, _) = self.entry(id)?;
        // SAFETY: ggml.h declares them so, and the id is in the table.
        let (quantize, needs_importance) = unsafe {
            type Ask = unsafe extern "C" fn(u32) -> bool;
            let ask = (self.base).function::<Ask>("ggml_quantize_requires_imatrix")?;
            (
                self.base.function::<Quantize>("ggml_quantize_chunk")?,
                ask(id),
            )
        };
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

fn is_in_library<T>(pointer: *const T) -> bool {
    let mut found = std::mem::MaybeUninit::uninit();
    // SAFETY: this compares the address with those of the libraries, and fills `found`.
    unsafe { libc::dladdr(pointer.cast(), found.as_mut_ptr()) != 0 }
}
