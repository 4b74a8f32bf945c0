//! The parent process's handle on a worker that has one build's libllama with the model loaded.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::logits::{Expected, Logits};
use crate::backend::{Target, cpu};
use crate::llama::decode::protocol::{
    CHECKED_TOKENS, Load, Request, Served, Survey, Trace, Vetted, steps_of,
};
use crate::llama::{Build, DecodeService};
use crate::model::{Model, Tensor};
use crate::record::{KvCache, Peer};
use crate::stats::Timed;
use crate::support::{Observer, Unit};
use crate::system::process::SharedFile;
use crate::system::process::path_for_child;
use crate::worker::{Worker, wire};

/// What all of a session's generations share.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub model: &'a Model,
    pub target: Target,
    pub steps: usize,
    pub kv: KvCache,
    pub batch: usize,
}

/// One build in a worker. The first request loads the model, and so does the next after an error or
/// [`Self::close`]. A request ends with `Interrupted` as soon as the observer asks for that.
pub struct Session<'a> {
    worker: Worker<'a, DecodeService>,
    observer: &'a dyn Observer,
    setting: Setting<'a>,
    /// The state of the filled cache. The first worker computes it, and later workers restore it.
    saved: SharedFile,
    /// The tokens that each sequence has in a step of the latest generation.
    draft: usize,
    served: Option<(Served, Vec<Vec<f32>>)>,
}

impl<'a> Session<'a> {
    pub fn new(build: &Build, setting: Setting<'a>, observer: &'a dyn Observer) -> Result<Self> {
        Self::with_layout(build, setting, true, observer)
    }

    /// The logits of the build's CPU back end for the first `tokens` tokens, with no repacked
    /// weights. The inner error says why that back end is wrong.
    pub fn reference(
        build: &Build,
        setting: Setting<'a>,
        tokens: usize,
        observer: &'a dyn Observer,
    ) -> Result<Result<Expected, String>> {
        let target = setting.target;
        let threads = target.threads().unwrap_or_else(cpu::default_threads);
        let on_cpu = Setting {
            target: Target::Cpu { threads },
            ..setting
        };
        let session = Self::with_layout(build, on_cpu, false, observer)?;
        let (vetted, mut logits) = session.call::<Vetted>(Request::Reference { tokens })?;
        // Only a GPU rounds x to 8-bit floats.
        logits.truncate(if target.threads().is_some() { 3 } else { 5 });
        let noisy = logits.split_off(1);
        let expected = || Expected::new(logits.remove(0), &noisy, setting.batch);
        Ok(vetted.fault.map_or_else(expected, Err))
    }

    fn with_layout(
        build: &Build,
        setting: Setting<'a>,
        repack: bool,
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        let Setting { model, target, .. } = setting;
        // A name such as /dev/stdin means another file to the worker. A link to a shard is not
        // followed, since llama.cpp finds the other shards by its name.
        let path = match &model.files[..] {
            [only] => only.canonicalize()?,
            shards => shards[0].clone(),
        };
        let saved = SharedFile::new()?;
        let located = |tensor: &Tensor| {
            let weights = tensor.product(0).ok().map(|product| product.weights);
            let origin = weights.as_ref().and_then(|weights| weights.origin());
            let place =
                origin.and_then(|(path, range)| Some((path_for_child(path)?.into(), range.start)));
            (tensor.name.clone(), place)
        };
        let load = Load {
            build: build.clone(),
            target,
            model: path.into(),
            vocabulary: model.bare_vocabulary.clone(),
            tensors: model.tensors.iter().map(located).collect(),
            steps: setting.steps,
            kv: setting.kv,
            saved: saved.path.clone(),
            batch: setting.batch,
            repack,
        };
        Ok(Self {
            worker: Worker::interruptible(load, target, observer)?,
            observer,
            setting,
            saved,
            draft: 1,
            served: None,
        })
    }

    /// Whether the worker is running, and so holds memory on the device.
    pub fn is_open(&self) -> bool {
        self.worker.child().is_some()
    }

    pub fn begin_loading(&mut self) {
        if !self.is_open() {
            self.worker.restart();
        }
    }

    pub fn close(&mut self) {
        self.worker.stop();
    }

    /// The number of steps in a generation.
    pub fn steps(&self) -> usize {
        steps_of(self.draft, self.setting.steps)
    }

    /// Finds what a step reads, gets the logits to check, and leaves the session ready to be timed.
    pub fn examine(&mut self, draft: usize) -> Result<(Peer, Survey, Logits)> {
        let stage = |name: &str| self.observer.stage(name, 1, Unit::Items);
        self.draft = draft;
        stage("loading");
        self.worker.open()?;
        match self.setting.kv.depth {
            depth @ 1.. if self.saved.file.metadata()?.len() == 0 => {
                stage(&format!("filling the cache with {depth} tokens"))
            }
            _ => stage("checking"),
        }
        let (survey, vetted) = self.call(Request::Survey { draft })?;
        stage("checking");
        let served = self
            .served
            .take()
            .map_or_else(|| self.call(Request::Serve), Ok);
        let served = served.context("with several sequences in one cache, as in llama-server")?;
        let (Served { uses, kv_rows }, served) = self.served.insert(served);
        let (served, kv_rows) = (uses.iter().cloned().zip(served.clone()).collect(), *kv_rows);
        let (peer, logits) = self.call(Request::Check { draft })?;
        let [first, rolled_back, last] = logits
            .try_into()
            .ok()
            .context("the worker sent no logits")?;
        let logits = Logits {
            draft,
            first,
            rolled_back,
            last,
            vetted: vetted.concat(),
            served,
            kv_rows,
        };
        Ok((peer, survey, logits))
    }

    /// Makes a session that has been closed ready to be timed again.
    pub fn warm_up(&mut self, draft: usize) -> Result<()> {
        self.draft = draft;
        self.call(Request::WarmUp { draft }).map(|((), _)| ())
    }

    /// Traces a generation. Close the session before timing it again, since tracing slows the process.
    pub fn trace(&mut self, draft: usize) -> Result<Trace> {
        self.draft = draft;
        Ok(self.call(Request::Trace { draft })?.0)
    }

    fn call<T: DeserializeOwned>(&self, request: Request) -> Result<(T, Vec<Vec<f32>>)> {
        let Setting {
            model,
            steps,
            kv,
            batch,
            ..
        } = self.setting;
        // No request decodes more than this: the cache, the steps, and what a trace or a server adds.
        let tokens = (kv.depth + (steps + 50 * CHECKED_TOKENS) * self.draft) * batch;
        let bytes = model.token_bytes() as f64 * tokens as f64;
        let deadline = self.worker.timeouts.reading(bytes);
        let (answer, blobs) = self.worker.call(&request, &[], deadline)?;
        Ok((answer, wire::floats(&blobs)))
    }
}

/// A pass is one step. A run is the whole generation, and counts as one item of progress.
impl Timed for Session<'_> {
    fn set_passes(&mut self, _wanted: usize) -> Result<usize> {
        Ok(self.steps())
    }

    fn run(&mut self) -> Result<Duration> {
        self.observer.advance(1);
        Ok(self.call(Request::Generate)?.0)
    }
}
