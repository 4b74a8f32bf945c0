//! One build's libllama with the model loaded, as a service in a worker.

mod api;
mod batch;
mod context;
pub mod graph;
mod model;
mod nodes;
mod params;
pub mod protocol;
mod reference;
mod server;
mod survey;
mod trace;

use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};

use self::context::Context;
use self::graph::{ExpertsRead, Graph, Place};
use self::model::Model;
use self::protocol::{CHECKED_TOKENS, Load, Request, Survey, Trace};
use crate::backend::Unsupported;
use crate::llama::ggml::{Seen, describe_peer, log};
use crate::record::{Generation, Peer};
use crate::support::UNCONFIRMED;
use crate::worker::{Answer, Blobs, Service};

/// `what` went wrong, with the cause from llama.cpp's log.
fn failure(what: &str) -> String {
    let cause = log::first_error().unwrap_or("it gives no reason".into());
    format!("{what}: {cause}")
}

/// The refusal of a build that does not behave as qgemv guessed.
fn unconfirmed(what: impl Display) -> Unsupported {
    Unsupported(format!("{UNCONFIRMED} {what}"))
}

/// Makes sure from the graph that the model's parameters put the weights where they were to go.
fn confirm_places(model: &Model, graph: &Graph, repack: bool) -> Result<()> {
    let any_in = |place| graph.gemvs().any(|gemv| gemv.place == place);
    ensure!(
        !any_in(Place::OtherDevice) && any_in(Place::Device) == model.threads.is_none(),
        unconfirmed("that setting `devices` puts the weights on the chosen device")
    );
    ensure!(
        repack || !any_in(Place::Repacked),
        unconfirmed("that turning `use_extra_bufts` off keeps weights from being repacked")
    );
    Ok(())
}

pub struct DecodeService {
    load: Load,
    model: &'static Model,
    /// The context that is checked and then timed. It has no callback.
    timed: Option<Context<'static>>,
    /// Of the filled cache, once it has been filled.
    state: Option<Vec<u8>>,
    experts: ExpertsRead,
}

impl Service for DecodeService {
    const NAME: &str = "decode";
    type Setup = Load;
    type Request = Request;

    fn open(load: Load) -> Result<Self> {
        let model = Model::load(&load).map_err(|error| Unsupported(format!("{error:#}")))?;
        Ok(Self {
            load,
            model: Box::leak(Box::new(model)),
            timed: None,
            state: None,
            experts: ExpertsRead::new(),
        })
    }

    fn answer(&mut self, request: Request, _: Blobs) -> Result<Answer> {
        match request {
            Request::Reference => Answer::with(reference::compute(self.model)?),
            Request::Survey => Answer::of(self.survey()?),
            Request::Serve => Answer::with(server::serve(self.model)?),
            Request::WarmUp => Answer::with(self.warm_up()?),
            Request::Generate => Answer::of(self.generate()?),
            Request::Trace => Answer::of(self.trace()?),
        }
    }
}

impl DecodeService {
    fn state(&self) -> &[u8] {
        self.state.as_deref().unwrap_or_default()
    }

    /// Gives `context` the filled cache, which is computed only once.
    fn fill(&mut self, context: &Context) -> Result<()> {
        if self.state.is_none() {
            self.state = Some(context.fill(self.load.generation.depth)?);
        }
        context.rewind(self.state())
    }

    fn survey(&mut self) -> Result<Survey> {
        let Generation { tokens, depth } = self.load.generation;
        let context = self.model.context(self.load.generation.cells(), true)?;
        let mut graph = nodes::describe(&context, 0)?;
        confirm_places(self.model, &graph, true)?;
        self.fill(&context)?;
        let counts = survey::count(&context, depth..depth + tokens)?;
        self.experts = counts.experts;
        graph.set_experts_read(&self.experts);
        Ok(Survey {
            graph,
            cache_bytes: counts.cache_bytes,
        })
    }

    fn warm_up(&mut self) -> Result<(Peer, Vec<Vec<f32>>)> {
        let Generation { tokens, depth } = self.load.generation;
        let cells = self.load.generation.cells().max(CHECKED_TOKENS);
        let context = self.model.context(cells, false)?;
        let logits_of = |positions: std::ops::Range<usize>| -> Result<Vec<f32>> {
            let each = positions.map(|position| context.decode(position).and(context.logits()));
            Ok(each.collect::<Result<Vec<_>>>()?.concat())
        };
        let first = logits_of(0..CHECKED_TOKENS)?;
        self.fill(&context)?;
        let tail = depth + tokens.saturating_sub(CHECKED_TOKENS);
        context.generate(depth..tail)?;
        let last = logits_of(tail..depth + tokens)?;
        self.model.rest();
        self.timed = Some(context);
        let seen = Seen {
            computed: true,
            ..Seen::default()
        };
        let peer = describe_peer(&self.load.build.label, &self.model.engine, seen);
        Ok((peer, vec![first, last]))
    }

    fn generate(&self) -> Result<Duration> {
        let Generation { tokens, depth } = self.load.generation;
        let context = self.timed.as_ref().context("not warmed up")?;
        // An untimed token wakes the threads, and the GPU after another build's turn.
        context.rewind(self.state())?;
        context.decode(depth)?;
        context.rewind(self.state())?;
        let start = Instant::now();
        context.generate(depth..depth + tokens)?;
        let time = start.elapsed();
        self.model.rest();
        Ok(time)
    }

    fn trace(&mut self) -> Result<Trace> {
        self.timed = None;
        let mut trace = trace::trace(self.model, &self.load, self.state())?;
        trace.graph.set_experts_read(&self.experts);
        Ok(trace)
    }
}
