//! The parent's side: one build with the model loaded, in a worker.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::graph::Graph;
use super::logits::{self, Expected, Logits};
use super::protocol::{CHECKED_TOKENS, Load, Request, Sample, Trace};
use crate::backend::worker::{External, Process, Timeouts};
use crate::backend::{Target, cpu};
use crate::measure::Timed;
use crate::model::Model;
use crate::record::{Generation, Peer};

/// A build of llama.cpp, as `--ggml` names it.
#[derive(Clone, Debug)]
pub struct Build {
    pub label: String,
    pub folder: PathBuf,
}

impl From<Build> for External {
    fn from(Build { label, folder }: Build) -> Self {
        Self::Ggml { label, folder }
    }
}

/// After an error it is of no further use.
pub struct Session {
    process: Process,
    /// For any one request.
    deadline: Duration,
    tokens: usize,
}

impl Session {
    /// For a generation, and the sequences in its batch.
    pub fn open(
        build: &Build,
        model: &Model,
        target: Target,
        work: (Generation, usize),
    ) -> Result<Self> {
        Self::start(build, model, target, work, true)
    }

    /// The logits of the build's CPU back end, on the file's own layout. The inner error says why
    /// that back end is wrong.
    pub fn reference(
        build: &Build,
        model: &Model,
        target: Target,
        batch: usize,
    ) -> Result<Result<Expected, String>> {
        let threads = target.threads().unwrap_or_else(cpu::default_threads);
        let generation = Generation {
            tokens: CHECKED_TOKENS,
            depth: 0,
        };
        let cpu = Target::Cpu { threads };
        let mut session = Self::start(build, model, cpu, (generation, batch), false)?;
        let (samples, mut logits) = session.call::<Vec<Sample>>(Request::Reference)?;
        let noisy = logits.split_off(1);
        let products = logits::check_products(model, &samples);
        Ok(products.and_then(|()| Expected::new(logits.remove(0), &noisy, batch)))
    }

    fn start(
        build: &Build,
        model: &Model,
        target: Target,
        (generation, batch): (Generation, usize),
        repack: bool,
    ) -> Result<Self> {
        // A name such as /dev/stdin means another file to the worker. A link to a shard is not
        // followed, since llama.cpp finds the other shards by its name.
        let path = match &model.files[..] {
            [only] => only.canonicalize()?,
            shards => shards[0].clone(),
        };
        let load = Load {
            label: build.label.clone(),
            folder: build.folder.clone().into(),
            target,
            model: path.into(),
            vocabulary: model.bare_vocabulary.clone(),
            generation,
            batch,
            repack,
        };
        let timeouts = Timeouts::from_env(target)?;
        let mut process = Process::start(&["--decode"]).context("cannot start a worker")?;
        process.call::<()>(&load, &[], timeouts.opening())?;
        // No request decodes more than the cache, and as many tokens again as a trace takes.
        let tokens = (generation.cells() + 10 * CHECKED_TOKENS) * batch;
        Ok(Self {
            process,
            deadline: timeouts.reading(model.token_bytes() as f64 * tokens as f64),
            tokens: generation.tokens,
        })
    }

    /// Generates once, which must be done before the session is timed.
    pub fn warm_up(&mut self) -> Result<(Peer, Graph, Logits)> {
        let ((peer, graph), logits) = self.call(Request::WarmUp)?;
        let [first, last] = logits
            .try_into()
            .ok()
            .context("the worker sent no logits")?;
        Ok((peer, graph, Logits { first, last }))
    }

    /// Comes last, since a process is slower once it has been traced.
    pub fn trace(mut self) -> Result<Trace> {
        Ok(self.call(Request::Trace)?.0)
    }

    fn call<T: DeserializeOwned>(&mut self, request: Request) -> Result<(T, Vec<Vec<f32>>)> {
        let (answer, blobs) = self.process.call(&request, &[], self.deadline)?;
        let floats = blobs.iter().map(|blob| bytemuck::pod_collect_to_vec(blob));
        Ok((answer, floats.collect()))
    }
}

/// A pass is a step, and a run the whole generation.
impl Timed for Session {
    fn set_passes(&mut self, _wanted: usize) -> Result<usize> {
        Ok(self.tokens)
    }

    fn run(&mut self) -> Result<Duration> {
        Ok(self.call(Request::Generate)?.0)
    }
}
