//! libllama's two parameter structs, whose layouts change from month to month.
//!
//! Each struct is handled as the bytes of the build's defaults, and a field is found by its own and
//! its neighbours' default values. That is only a guess, so code that sets a field must also check
//! that it had its effect. A field is not set if its default will do, or if a function can set it.

use std::ffi::c_void;

use anyhow::{Context, Result, ensure};

use super::unconfirmed;
use crate::llama::ggml::Handle;
use crate::record::CacheType;

/// `ggml_backend_sched_eval_callback`.
pub type EvalCallback = unsafe extern "C" fn(*const c_void, bool, *mut c_void) -> bool;

/// Room for either struct. The C calling conventions pass a struct this large in memory, so the
/// callee ignores the bytes after the end of the real struct.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params([u64; 64]);

/// `struct llama_model_kv_override`.
#[repr(C, align(8))]
pub struct Override {
    tag: u32,
    key: [u8; 132],
    value: [u8; 128],
}

impl Override {
    /// The overrides that let a file without a tokenizer load, and the empty key that ends the list.
    pub fn no_tokenizer(architecture: &str, vocabulary: usize) -> [Self; 3] {
        const INTEGER: u32 = 0;
        const TEXT: u32 = 3;
        let size = (vocabulary as i64).to_ne_bytes();
        [
            Self::new(TEXT, "tokenizer.ggml.model", b"none"),
            Self::new(INTEGER, &format!("{architecture}.vocab_size"), &size),
            Self::new(INTEGER, "", &[]),
        ]
    }

    fn new(tag: u32, key: &str, value: &[u8]) -> Self {
        let key = &key.as_bytes()[..key.len().min(127)];
        Self {
            tag,
            key: std::array::from_fn(|index| key.get(index).copied().unwrap_or(0)),
            value: std::array::from_fn(|index| value.get(index).copied().unwrap_or(0)),
        }
    }
}

/// What a context's KV cache holds.
#[derive(Clone, Copy)]
pub struct CacheLayout {
    /// The tokens that a sequence has room for.
    pub cells: usize,
    pub sequences: usize,
    /// Whether the sequences share those cells, as in llama-server, or each has its own.
    pub unified: bool,
    /// The tokens that a sequence has in a step. All but the first may be rolled back.
    pub draft: usize,
}

impl Params {
    /// Sets `llama_model_params` to use `devices`, a list that ends with null. libllama's defaults
    /// then put every layer on those devices.
    pub fn for_model(
        mut self,
        devices: &[Handle],
        overrides: Option<&[Override; 3]>,
        repack: bool,
    ) -> Result<Self> {
        let missing = |field| unconfirmed(format!("where llama_model_params has `{field}`"));
        ensure!(self.0[..2] == [0, 0], missing("devices"));
        self.0[0] = devices.as_ptr() as u64;
        // Four null pointers, of which `kv_overrides` is the last, come before the flags.
        let ends_pointers = |words: &[u64]| words[..4] == [0; 4] && words[4] != 0;
        let flags = self.0[..16].windows(5).position(ends_pointers);
        let flags = flags.with_context(|| missing("kv_overrides"))? + 4;
        self.0[flags - 1] = overrides.map_or(0, |overrides| overrides.as_ptr() as u64);
        // After `vocab_only` and `use_mmap`, the first flag that is set is `use_extra_bufts`.
        let later = &mut bytemuck::bytes_of_mut(&mut self.0[flags])[2..];
        if let Some(use_extra_bufts) = later.iter_mut().find(|flag| **flag == 1) {
            *use_extra_bufts = repack.into();
        }
        Ok(self)
    }

    /// Sets `llama_context_params`. As in llama-bench and llama-server, a layer with a sliding
    /// window keeps little more than that window.
    pub fn for_context(
        mut self,
        layout: CacheLayout,
        cache_type: CacheType,
        callback: Option<(EvalCallback, *mut c_void)>,
    ) -> Result<Self> {
        const N_SEQ_MAX: usize = 3;
        const BOTH_F16: u64 = 1 << 32 | 1;
        /// `embeddings`, `offload_kqv`, `no_perf`, `op_offload`, `swa_full` and `kv_unified`.
        const FLAGS: [u8; 6] = [0, 1, 1, 1, 1, 0];
        let missing = |field| unconfirmed(format!("where llama_context_params has `{field}`"));
        ensure!(self.integers()[N_SEQ_MAX] == 1, missing("n_seq_max"));
        // `cb_eval` and its data come just before `type_k` and `type_v`.
        let mut triples = self.0[..32].windows(3);
        let cb_eval = triples.position(|words| words == [0, 0, BOTH_F16]);
        let cb_eval = cb_eval.with_context(|| missing("cb_eval"))?;
        let mut later = self.0[cb_eval..][..16]
            .iter_mut()
            .map(bytemuck::bytes_of_mut);
        let flags = later.find(|bytes| bytes.starts_with(&FLAGS));
        let flags = flags.with_context(|| missing("swa_full"))?;
        (flags[4], flags[5]) = (0, layout.unified.into());

        let caches = if layout.unified { 1 } else { layout.sequences };
        self.integers()[0] = (layout.cells * caches).try_into()?;
        self.integers()[N_SEQ_MAX] = layout.sequences.try_into()?;
        self.0[cb_eval + 2] = BOTH_F16 * u64::from(cache_type.format().id);
        if let Some((callback, data)) = callback {
            self.0[cb_eval] = callback as usize as u64;
            self.0[cb_eval + 1] = data as u64;
        }
        Ok(self)
    }

    /// Sets `n_rs_seq`, the earlier states that a recurrent layer keeps, in a build that has it.
    pub fn keeping_states(mut self, count: usize) -> Result<Self> {
        const N_RS_SEQ: usize = 4;
        ensure!(
            self.integers()[N_RS_SEQ] == 0,
            unconfirmed("where llama_context_params has `n_rs_seq`")
        );
        self.integers()[N_RS_SEQ] = count.try_into()?;
        Ok(self)
    }

    fn integers(&mut self) -> &mut [u32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Default parameters that start with `words`, followed by junk that stands for the stack's contents.
    fn defaults(words: &[u64]) -> Params {
        Params(std::array::from_fn(|index| {
            words.get(index).copied().unwrap_or(0xdead)
        }))
    }

    #[test]
    fn the_model_s_fields_are_found_in_an_old_and_a_new_layout() {
        let (layers, devices) = (0x1_ffff_ffff, [std::ptr::null_mut()]);
        let overrides = Override::no_tokenizer("llama", 5);
        let old = [0, 0, layers, 0, 0, 0, 0, 0, 0x0100_0000_0100];
        let new = [0, 0, layers, u64::MAX, 0, 0, 0, 0, 0, 0x01_0000];
        for (words, flags) in [(&old[..], 0x0100), (&new[..], 0)] {
            let params = defaults(words).for_model(&devices, Some(&overrides), false);
            let set = params.unwrap().0;
            let wanted = [overrides.as_ptr() as u64, flags];
            assert_eq!(set[words.len() - 2..words.len()], wanted);
        }
    }

    const SHARED: CacheLayout = CacheLayout {
        cells: 256,
        sequences: 4,
        unified: true,
        draft: 1,
    };

    #[test]
    fn the_context_s_flags_are_found_behind_new_fields() {
        for between in [2, 4] {
            let start = [512, 1 << 32, 7, 0, 0, 1 << 32 | 1];
            let words = [&start[..], &vec![0; between], &[0x01_0101_0100]].concat();
            let set = defaults(&words)
                .for_context(SHARED, CacheType::Q8_0, None)
                .unwrap()
                .0;
            assert_eq!(set[..2], [256, 4 << 32]);
            assert_eq!(set[5], 8 << 32 | 8);
            assert_eq!(set[words.len() - 1], 0x0100_0101_0100);
        }
    }

    #[test]
    fn an_unknown_layout_is_refused_with_the_field_s_name() {
        assert!(defaults(&[]).for_model(&[], None, true).is_err());
        let no_flags = defaults(&[512, 1 << 32, 7, 0, 0, 1 << 32 | 1]);
        let error = no_flags
            .for_context(SHARED, CacheType::F16, None)
            .err()
            .unwrap();
        assert!(error.to_string().contains("`swa_full`"), "{error}");
    }
}
