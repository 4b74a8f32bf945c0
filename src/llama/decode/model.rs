//! A model in a build's libllama.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;

use anyhow::{Result, ensure};

use super::api::Api;
use super::batch::Token;
use super::params::Override;
use super::{failure, unconfirmed};
use crate::backend::Target;
use crate::llama::decode::protocol::{Load, Tensors};
use crate::llama::ggml::{Engine, Handle, Libraries, Library, Threads, log};
use crate::record::CacheType;

/// A loaded model, which lasts as long as the process.
pub struct Model {
    pub library: Library,
    pub api: &'static Api,
    pub engine: Engine,
    /// The build's CPU device.
    pub cpu: Handle,
    pub raw: Handle,
    pub tensors: Tensors,
    pub vocabulary: usize,
    /// Sequences that are decoded side by side.
    pub batch: usize,
    pub cache_type: CacheType,
    /// ggml's thread pool, if the model runs on the CPU.
    pub threads: Option<Threads>,
}

impl Model {
    pub fn load(load: &Load) -> Result<Self> {
        let folder = &load.build.folder;
        let engine = Engine::open(folder, load.target)?;
        let cpu = Libraries::open(folder, "cpu")?;
        let library = Libraries::llama(folder)?;
        let api = Api::bind(library)
            .map_err(|why| super::unconfirmed(format!("how to decode: {why}")))?;
        let (threads, device) = match load.target {
            Target::Cpu { threads } => (Some(Threads::start(cpu.backend, threads)?), null_mut()),
            _ => (None, engine.device),
        };
        let devices = [device, null_mut()];
        let path = CString::new(load.model.as_bytes())?;
        let overrides = (load.vocabulary.as_ref())
            .map(|(architecture, size)| Override::no_tokenizer(architecture, *size));
        // SAFETY: registries are never freed, and what the parameters point to outlives the call.
        let raw = unsafe {
            (api.llama_log_set)(log::hear, null_mut());
            // Register loadable back ends by hand, or libllama would look for them beside qgemv.
            if (api.ggml_backend_reg_count)() == 0 {
                if !device.is_null() {
                    (api.ggml_backend_register)(engine.libraries.registry()?);
                }
                (api.ggml_backend_register)(cpu.registry()?);
            }
            (api.llama_backend_init)();
            // Drop harmless errors, such as that of a linked-in GPU back end that finds no device.
            log::clear_errors();
            let params = (api.llama_model_default_params)();
            let params = params.for_model(&devices, overrides.as_ref(), load.repack)?;
            (api.llama_model_load_from_file)(path.as_ptr(), params)
        };
        ensure!(!raw.is_null(), failure("llama.cpp refuses the model"));
        // SAFETY: the model is live, and the CPU's registry has one device.
        let (vocabulary, has_encoder, cpu) = unsafe {
            (
                (api.llama_vocab_n_tokens)((api.llama_model_get_vocab)(raw)).max(0) as usize,
                (api.llama_model_has_encoder)(raw),
                (api.ggml_backend_reg_dev_get)(cpu.registry()?, 0),
            )
        };
        ensure!(
            (load.vocabulary.as_ref()).is_none_or(|(_, size)| *size == vocabulary),
            unconfirmed("that `kv_overrides` gives a model without a tokenizer its vocabulary")
        );
        ensure!(vocabulary > 0, "the model has no vocabulary");
        ensure!(
            !has_encoder,
            "the model has an encoder, and `decode` runs only a decoder"
        );
        Ok(Self {
            library,
            api,
            engine,
            cpu,
            raw,
            tensors: load.tensors.clone(),
            vocabulary,
            batch: load.batch,
            cache_type: load.kv.cache_type,
            threads,
        })
    }

    /// The context length that the model was trained with.
    pub fn longest_text(&self) -> usize {
        // SAFETY: the model is live.
        unsafe { (self.api.llama_model_n_ctx_train)(self.raw) }.max(0) as usize
    }

    /// The tokens that a layer with a sliding window attends to; 0 if there is none.
    pub fn window(&self) -> usize {
        // SAFETY: the model is live.
        unsafe { (self.api.llama_model_n_swa)(self.raw) }.max(0) as usize
    }

    /// Stops the CPU's threads from spinning while another build has its turn.
    pub fn rest(&self) {
        self.threads.iter().for_each(Threads::rest);
    }

    /// The token at `position` in a sequence's text. Any token will do, as in llama-bench, but
    /// every build must get the same tokens.
    pub fn token(&self, position: usize, sequence: usize) -> Token {
        Token {
            id: ((position * 7919 + sequence * 104_729 + 1) % self.vocabulary) as i32,
            position: position as i32,
            sequence: sequence as i32,
            wants_logits: true,
        }
    }
}
