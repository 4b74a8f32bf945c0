//! A context of libllama: its KV cache, and decoding into it.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;

use anyhow::{Result, bail, ensure};
use itertools::iproduct;

use super::api::Tensor;
use super::batch::{Submitter, Token};
use super::model::Model;
use super::params::{CacheLayout, EvalCallback};
use super::protocol::CHECKED_TOKENS;
use super::{failure, unconfirmed};
use crate::backend::Unsupported;
use crate::llama::ggml::Handle;
use crate::record::Scenario;

/// A callback that gets each node with `false` before the node is computed. If it returns true, the
/// graph is computed up to that node, and the callback gets the node again with `true`.
pub type Watcher<'a> = &'a mut dyn FnMut(&Tensor, bool) -> bool;

/// Passes the eval callback on to the watcher that `data` points to, if there is one.
unsafe extern "C" fn relay(node: *const c_void, ask: bool, data: *mut c_void) -> bool {
    // SAFETY: `data` is a context's cell, which `Context::watching` fills while its watcher is live.
    let (node, watcher) = unsafe { (&*node.cast(), (*data.cast::<*mut Watcher>()).as_mut()) };
    // Once a node has been computed, returning false would abort the graph.
    watcher.is_some_and(|watcher| watcher(node, !ask)) || !ask
}

/// The saved cache that a generation starts from.
pub struct Filled {
    pub depth: usize,
    pub whole: memmap2::MmapMut,
    /// The part of the state that a generation overwrites. Empty if removing the later cells is enough.
    pub partial: Vec<u8>,
}

pub struct Context<'a> {
    pub model: &'a Model,
    pub raw: Handle,
    pub memory: Handle,
    pub layout: CacheLayout,
    pub filled: Option<Filled>,
    /// The position at which the next step begins.
    pub next: Cell<usize>,
    submitter: Submitter,
    /// Points to a [`Watcher`], or is null.
    watcher: Box<Cell<*mut c_void>>,
}

impl Model {
    /// A context as llama-bench makes it, with `cells` tokens for each sequence of the batch.
    pub fn context(&self, cells: usize, draft: usize, watched: bool) -> Result<Context<'_>> {
        let layout = CacheLayout {
            cells,
            sequences: self.batch,
            unified: false,
            draft,
        };
        Context::new(self, layout, watched)
    }
}

impl<'a> Context<'a> {
    /// Makes a context. Only a `watched` context has an eval callback, and so can take a watcher.
    pub fn new(model: &'a Model, layout: CacheLayout, watched: bool) -> Result<Self> {
        let api = model.api;
        let watcher = Box::new(Cell::new(null_mut::<c_void>()));
        let callback = watched.then(|| (relay as EvalCallback, watcher.as_ptr().cast()));
        // SAFETY: the model and the pool are live, and the context keeps the callback's data.
        let context = unsafe {
            let mut params = (api.llama_context_default_params)().for_context(
                layout,
                model.cache_type,
                callback,
            )?;
            if (2..=Scenario::LONGEST_DRAFT).contains(&layout.draft)
                && model.library.function::<fn()>("llama_n_rs_seq").is_ok()
            {
                params = params.keeping_states(layout.draft - 1)?;
            }
            let raw = (api.llama_init_from_model)(model.raw, params);
            ensure!(
                !raw.is_null(),
                Unsupported(failure("llama.cpp cannot make a context"))
            );
            if let Some(threads) = &model.threads {
                (api.llama_set_n_threads)(raw, threads.count, threads.count);
                (api.llama_attach_threadpool)(raw, threads.pool, null_mut());
            }
            Self {
                model,
                raw,
                memory: (api.llama_get_memory)(raw),
                layout,
                filled: None,
                next: Cell::new(0),
                submitter: Submitter::new(model.library, raw)?,
                watcher,
            }
        };
        let why = "the model keeps no cache, so it does not generate token by token";
        ensure!(!context.memory.is_null(), Unsupported(why.into()));
        context.confirm_layout().map(|()| context)
    }

    fn confirm_layout(&self) -> Result<()> {
        let (api, wanted) = (self.model.api, self.layout);
        let [sequences, own, all] =
            [api.llama_n_seq_max, api.llama_n_ctx_seq, api.llama_n_ctx].map(|get| self.size(get));
        let effects = [
            ("n_seq_max", sequences == wanted.sequences),
            (
                "kv_unified",
                sequences == 1 || (own == all) == wanted.unified,
            ),
            // libllama rounds n_ctx up.
            (
                "n_ctx",
                (wanted.cells..2 * wanted.cells + 512).contains(&own),
            ),
        ];
        match effects.iter().find(|(_, had_effect)| !had_effect) {
            Some((field, _)) => bail!(unconfirmed(format!(
                "that setting `{field}` has its effect: the context has {sequences} sequences and \
                 {all} cells, of which a sequence can use {own}"
            ))),
            None => Ok(()),
        }
    }

    /// The answer of a function such as `llama_n_ctx`.
    pub fn size(&self, get: unsafe extern "C" fn(Handle) -> u32) -> usize {
        // SAFETY: the context is live.
        unsafe { get(self.raw) as usize }
    }

    /// Decodes a step in which each sequence's first `accepted` tokens continue its text. The rest are
    /// a rejected draft, and are rolled back. Returns false if llama.cpp could not roll them back.
    pub fn decode(&self, accepted: usize) -> Result<bool> {
        /// Added to a sequence's number to pick rejected tokens from a text that no sequence has.
        const REJECTED: usize = 64;
        let (start, sequences, draft) = (self.next.get(), self.layout.sequences, self.layout.draft);
        let token = |(sequence, index): (usize, usize)| {
            let text = sequence + REJECTED * usize::from(index >= accepted);
            Token {
                sequence: sequence as i32,
                wants_logits: index >= self.first_output(),
                ..self.model.token(start + index, text)
            }
        };
        self.submit(&Vec::from_iter(
            iproduct!(0..sequences, 0..draft).map(token),
        ))?;
        let roll_back = |sequence| self.truncate(sequence, start + accepted);
        let is_back = accepted == draft || (0..sequences).all(roll_back);
        self.next
            .set(start + if is_back { accepted } else { draft });
        Ok(is_back)
    }

    /// Decodes one step of [`Self::generate`] in a watched context, and shows its nodes to `watcher`.
    pub fn watch(&self, watcher: Watcher) -> Result<()> {
        self.watching(watcher, || self.generate(1))
    }

    pub fn watching(&self, mut watcher: Watcher, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.watcher.set((&raw mut watcher).cast());
        let result = work();
        self.watcher.set(null_mut());
        result
    }

    pub fn is_prompt(&self) -> bool {
        self.layout.draft > Scenario::LONGEST_DRAFT
    }

    /// The index of the first token in a step that has logits. A prompt has them only for its last few.
    fn first_output(&self) -> usize {
        usize::from(self.is_prompt()) * self.layout.draft.saturating_sub(CHECKED_TOKENS)
    }

    /// Decodes `steps` steps. Each keeps one token of its draft, so the cache grows as without drafts.
    pub fn generate(&self, steps: usize) -> Result<()> {
        let kept = if self.is_prompt() {
            self.layout.draft
        } else {
            1
        };
        (0..steps).try_for_each(|_| self.decode(kept).map(drop))
    }

    /// Decodes one batch and waits for it, as llama-bench does.
    pub fn submit(&self, tokens: &[Token]) -> Result<()> {
        let api = self.model.api;
        // SAFETY: the context is live.
        let status = unsafe {
            let status = self.submitter.submit(self.raw, tokens)?;
            (api.llama_synchronize)(self.raw);
            status
        };
        ensure!(
            status == 0,
            failure(&format!("llama.cpp failed to decode, with status {status}"))
        );
        let last = tokens.last().expect("a batch has a token");
        ensure!(
            self.last_position(last.sequence) == last.position,
            unconfirmed("that a batch's tokens reach their sequence and position in the cache")
        );
        Ok(())
    }

    /// The position of a sequence's last token, or -1 if the sequence is empty.
    pub fn last_position(&self, sequence: i32) -> i32 {
        // SAFETY: the memory lives as long as its context.
        unsafe { (self.model.api.llama_memory_seq_pos_max)(self.memory, sequence) }
    }

    /// The logits of the last batch's token at `index`.
    pub fn logits_of(&self, index: usize) -> Result<Vec<f32>> {
        // SAFETY: the context is live, and keeps a float for each token of the vocabulary.
        unsafe {
            let logits = (self.model.api.llama_get_logits_ith)(self.raw, index as i32);
            let why = "the model gives no logits";
            ensure!(!logits.is_null(), Unsupported(why.into()));
            Ok(std::slice::from_raw_parts(logits, self.model.vocabulary).to_vec())
        }
    }

    /// The logits of the last step's first `tokens` tokens, ordered by token and then by sequence.
    pub fn logits(&self, tokens: usize) -> Result<Vec<f32>> {
        let each = iproduct!(self.first_output()..tokens, 0..self.layout.sequences);
        let each =
            each.map(|(index, sequence)| self.logits_of(sequence * self.layout.draft + index));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        // SAFETY: it is ours, and freed once.
        unsafe { (self.model.api.llama_free)(self.raw) };
    }
}
