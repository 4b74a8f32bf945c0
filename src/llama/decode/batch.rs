//! Handing tokens to libllama.

use std::ffi::c_int;
use std::ptr::null;

use anyhow::{Result, ensure};

use super::unconfirmed;
use crate::llama::ggml::{Handle, Library};
use crate::system::functions;

/// One token of a batch.
#[derive(Clone, Copy)]
pub struct Token {
    pub id: i32,
    pub position: i32,
    pub sequence: i32,
    pub wants_logits: bool,
}

/// `struct llama_batch`.
#[repr(C)]
pub struct Batch {
    n_tokens: i32,
    token: *const i32,
    embd: *const f32,
    pos: *const i32,
    n_seq_id: *const i32,
    seq_id: *const *const i32,
    logits: *const i8,
}

functions! {
    Opaque, "llama_":
    fn batch_ext_init(Handle) -> Handle;
    fn batch_ext_free(Handle);
    fn batch_ext_clear(Handle);
    fn batch_ext_add_token(Handle, i32, i32) -> i32;
    fn batch_ext_set_pos(Handle, i32, *const i32) -> bool;
    fn batch_ext_set_output_logits(Handle, i32, bool) -> bool;
    fn process(Handle, c_int, Handle) -> i32;
}

functions! {
    Plain, "llama_":
    fn decode(Handle, Batch) -> i32;
}

/// How a context is given tokens: through the same interface that the build's own llama-bench uses.
pub enum Submitter {
    /// A `llama_batch_ext`, which is set only through functions, so no layout has to be guessed.
    Opaque(&'static Opaque, Handle),
    Plain(&'static Plain),
}

impl Submitter {
    /// # Safety
    /// `context` must be live, and belong to `llama`.
    pub unsafe fn new(llama: Library, context: Handle) -> Result<Self> {
        Ok(match Opaque::bind(llama) {
            // SAFETY: the caller answers for the context.
            Ok(api) => Self::Opaque(api, unsafe { (api.batch_ext_init)(context) }),
            Err(_) => Self::Plain(Plain::bind(llama)?),
        })
    }

    /// Starts to decode `tokens`, and returns libllama's status.
    ///
    /// # Safety
    /// `context` must be the one that this was made for.
    pub unsafe fn submit(&self, context: Handle, tokens: &[Token]) -> Result<i32> {
        /// A value of `enum llama_process_type`.
        const DECODE: c_int = 1;
        match *self {
            // SAFETY: the batch is live, and a text token has one position.
            Self::Opaque(api, batch) => unsafe {
                (api.batch_ext_clear)(batch);
                for (index, token) in (0..).zip(tokens) {
                    ensure!(
                        (api.batch_ext_add_token)(batch, token.sequence, token.id) == index
                            && (api.batch_ext_set_pos)(batch, index, &token.position)
                            && (api.batch_ext_set_output_logits)(batch, index, token.wants_logits),
                        unconfirmed("how to add a token to a llama_batch_ext")
                    );
                }
                Ok((api.process)(context, DECODE, batch))
            },
            Self::Plain(api) => {
                let column = |field: fn(&Token) -> i32| Vec::from_iter(tokens.iter().map(field));
                let (ids, positions) = (column(|token| token.id), column(|token| token.position));
                let lengths = column(|_| 1);
                let lists = Vec::from_iter(tokens.iter().map(|token| &raw const token.sequence));
                let wanted = Vec::from_iter(tokens.iter().map(|token| token.wants_logits.into()));
                let batch = Batch {
                    n_tokens: tokens.len() as i32,
                    token: ids.as_ptr(),
                    embd: null(),
                    pos: positions.as_ptr(),
                    n_seq_id: lengths.as_ptr(),
                    seq_id: lists.as_ptr(),
                    logits: wanted.as_ptr(),
                };
                // SAFETY: each array has an element for each token, and outlives the call.
                Ok(unsafe { (api.decode)(context, batch) })
            }
        }
    }
}

impl Drop for Submitter {
    fn drop(&mut self) {
        if let Self::Opaque(api, batch) = *self {
            // SAFETY: the batch is ours, and freed once.
            unsafe { (api.batch_ext_free)(batch) };
        }
    }
}
