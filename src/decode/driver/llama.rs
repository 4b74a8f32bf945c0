//! A model in a build's libllama, and contexts that decode it.

use std::cell::Cell;
use std::ffi::{CString, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};

use anyhow::{Result, bail, ensure};

use super::api::{Api, Batch, Tensor};
use super::params::{EvalCallback, Override};
use crate::backend::Target;
use crate::backend::ggml::{Engine, Handle, Libraries, Threads, log};
use crate::decode::protocol::Load;

/// Told of each node before it is computed, with `false`. If it returns true, the graph is computed
/// up to there and it is told again, with `true`.
pub type Watcher<'a> = &'a mut dyn FnMut(&Tensor, bool) -> bool;

/// Lasts as long as the process.
pub struct Model {
    pub api: &'static Api,
    pub engine: Engine,
    raw: Handle,
    vocabulary: usize,
    /// Sequences in every context.
    pub batch: usize,
    /// On the CPU.
    threads: Option<Threads>,
}

impl Model {
    pub fn load(load: &Load) -> Result<Self> {
        let folder = Path::new(&load.folder);
        let engine = Engine::open(folder, load.target)?;
        let cpu = Libraries::open(folder, "cpu")?;
        let api = Api::bind(Libraries::llama(folder)?)?;
        let (threads, device) = match load.target {
            Target::Cpu { threads } => (
                Some(Threads::start(cpu.base, cpu.backend, threads)?),
                null_mut(),
            ),
            _ => (None, engine.device),
        };
        let devices = [device, null_mut()];
        let path = CString::new(load.model.as_bytes())?;
        let overrides = (load.vocabulary.as_ref())
            .map(|(architecture, size)| Override::no_tokenizer(architecture, *size));
        // SAFETY: registries are never freed, and what the parameters point to outlives the call.
        let raw = unsafe {
            (api.llama_log_set)(log::hear, null_mut());
            // Back ends that are built to be loaded would be sought beside qgemv.
            if (api.ggml_backend_reg_count)() == 0 {
                if !device.is_null() {
                    (api.ggml_backend_register)(engine.libraries.registry()?);
                }
                (api.ggml_backend_register)(cpu.registry()?);
            }
            (api.llama_backend_init)();
            // Such as that of a GPU back end which is linked in, and finds no device.
            log::clear_errors();
            let params = (api.llama_model_default_params)();
            let params = params.for_model(&devices, overrides.as_ref(), load.repack)?;
            (api.llama_model_load_from_file)(path.as_ptr(), params)
        };
        if raw.is_null() {
            bail!(failure("llama.cpp refuses the model"));
        }
        // SAFETY: the model is live.
        let vocabulary = unsafe { (api.llama_vocab_n_tokens)((api.llama_model_get_vocab)(raw)) };
        ensure!(vocabulary > 0, "the model has no vocabulary");
        Ok(Self {
            api,
            engine,
            raw,
            vocabulary: vocabulary as usize,
            batch: load.batch,
            threads,
        })
    }

    pub fn window(&self) -> u64 {
        // SAFETY: the model is live.
        unsafe { (self.api.llama_model_n_swa)(self.raw) }.max(0) as u64
    }

    /// Stops the CPU's threads from spinning while another build has its turn.
    pub fn rest(&self) {
        self.threads.iter().for_each(Threads::rest);
    }

    /// A context for `cells` tokens a sequence. Only one that is `watched` has an eval callback.
    pub fn context(&self, cells: usize, watched: bool) -> Result<Context<'_>> {
        let api = self.api;
        let watcher = Box::new(Cell::new(null_mut::<c_void>()));
        let callback = watched.then(|| (relay as EvalCallback, watcher.as_ptr().cast()));
        let threads = self.threads.as_ref();
        let count = threads.map(|threads| threads.count as u32);
        // SAFETY: the model and the pool are live, and the context keeps the callback's data.
        unsafe {
            let params = (api.llama_context_default_params)();
            let params =
                params.for_context((cells.try_into()?, self.batch as u32), count, callback)?;
            let raw = (api.llama_init_from_model)(self.raw, params);
            if raw.is_null() {
                bail!(failure("llama.cpp cannot make a context"));
            }
            if let Some(threads) = threads {
                (api.llama_attach_threadpool)(raw, threads.pool, null_mut());
            }
            Ok(Context {
                model: self,
                raw,
                watcher,
            })
        }
    }

    /// Any token will do, as in llama-bench, but every build must get the same.
    fn token(&self, position: usize, sequence: usize) -> i32 {
        ((position * 7919 + sequence * 104_729 + 1) % self.vocabulary) as i32
    }
}

/// How a message begins when memory ran out.
pub const NO_ROOM: &str = "the model does not fit";

/// `what` went wrong, with the cause from llama.cpp's log.
fn failure(what: &str) -> String {
    let cause = log::first_error().unwrap_or("it gives no reason".into());
    let no_room = cause.contains("alloc") || cause.contains("out of memory");
    format!("{}: {cause}", if no_room { NO_ROOM } else { what })
}

/// Passes the eval callback on to the watcher that `data` points to, if there is one.
unsafe extern "C" fn relay(node: *const c_void, ask: bool, data: *mut c_void) -> bool {
    // SAFETY: `data` is a context's cell, which `Context::watch` fills while its watcher is live.
    let (node, watcher) = unsafe { (&*node.cast(), (*data.cast::<*mut Watcher>()).as_mut()) };
    // After a node, false would end the graph.
    watcher.is_some_and(|watcher| watcher(node, !ask)) || !ask
}

pub struct Context<'a> {
    pub model: &'a Model,
    raw: Handle,
    /// Points to a [`Watcher`], or is null.
    watcher: Box<Cell<*mut c_void>>,
}

impl Context<'_> {
    /// Decodes each sequence's token at `position` and waits for them, as llama-bench does.
    pub fn decode(&self, position: usize) -> Result<()> {
        let count = self.model.batch;
        let tokens = Vec::from_iter((0..count).map(|own| self.model.token(position, own)));
        let sequences = Vec::from_iter(0..count as i32);
        let lists = Vec::from_iter(sequences.iter().map(std::ptr::from_ref));
        let (lengths, wanted) = (vec![1; count], vec![1; count]);
        let batch = Batch {
            n_tokens: count as i32,
            token: tokens.as_ptr(),
            embd: null(),
            pos: null(),
            n_seq_id: lengths.as_ptr(),
            seq_id: lists.as_ptr(),
            logits: wanted.as_ptr(),
        };
        // SAFETY: each array has `count` elements, and outlives the call.
        unsafe { self.submit(batch) }
    }

    /// [`Self::decode`] in a watched context.
    pub fn watch(&self, position: usize, mut watcher: Watcher) -> Result<()> {
        self.watcher.set((&raw mut watcher).cast());
        let result = self.decode(position);
        self.watcher.set(null_mut());
        result
    }

    /// Decodes each of `positions` by itself.
    pub fn generate(&self, mut positions: Range<usize>) -> Result<()> {
        positions.try_for_each(|position| self.decode(position))
    }

    /// # Safety
    /// The batch's arrays must be live.
    unsafe fn submit(&self, batch: Batch) -> Result<()> {
        let api = self.model.api;
        // SAFETY: the context is live.
        let status = unsafe {
            let status = (api.llama_decode)(self.raw, batch);
            (api.llama_synchronize)(self.raw);
            status
        };
        if status != 0 {
            bail!(failure(&format!("llama_decode returned {status}")));
        }
        Ok(())
    }

    /// Those of the last step, sequence by sequence.
    pub fn logits(&self) -> Result<Vec<f32>> {
        let mut all = Vec::new();
        for sequence in 0..self.model.batch as i32 {
            // SAFETY: the context is live, and keeps a float for each token of the vocabulary.
            unsafe {
                let logits = (self.model.api.llama_get_logits_ith)(self.raw, sequence);
                ensure!(!logits.is_null(), "the model gives no logits");
                all.extend(std::slice::from_raw_parts(logits, self.model.vocabulary));
            }
        }
        Ok(all)
    }

    /// Fills an empty cache with a prompt of `depth` tokens, a copy for each sequence. Returns its
    /// state for [`Self::rewind`].
    pub fn fill(&self, depth: usize) -> Result<Vec<u8>> {
        self.rewind(&[])?;
        if depth == 0 {
            return Ok(Vec::new());
        }
        let api = self.model.api;
        let mut prompt: Vec<i32> = (0..depth).map(|at| self.model.token(at, 0)).collect();
        // SAFETY: the context is live, and llama.cpp writes no more than the length given.
        unsafe {
            for tokens in prompt.chunks_mut((api.llama_n_batch)(self.raw) as usize) {
                self.submit((api.llama_batch_get_one)(
                    tokens.as_mut_ptr(),
                    tokens.len() as i32,
                ))?;
            }
            let mut state = vec![0; (api.llama_state_seq_get_size)(self.raw, 0)];
            let saved =
                (api.llama_state_seq_get_data)(self.raw, state.as_mut_ptr(), state.len(), 0);
            ensure!(saved > 0, failure("llama.cpp cannot save its cache"));
            self.rewind(&state).map(|()| state)
        }
    }

    /// Puts the cache back to a saved state, or with none empties it.
    pub fn rewind(&self, state: &[u8]) -> Result<()> {
        let api = self.model.api;
        // SAFETY: the context is live, and llama.cpp reads no more than the length given.
        let restored = unsafe {
            (api.llama_memory_clear)((api.llama_get_memory)(self.raw), false);
            let restore = |sequence| {
                (api.llama_state_seq_set_data)(self.raw, state.as_ptr(), state.len(), sequence) > 0
            };
            state.is_empty() || (0..self.model.batch as i32).all(restore)
        };
        ensure!(restored, failure("llama.cpp cannot restore its cache"));
        Ok(())
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        // SAFETY: it is ours, and freed once.
        unsafe { (self.model.api.llama_free)(self.raw) };
    }
}
