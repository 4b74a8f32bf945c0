//! The worker's side: one build's libllama with the model loaded, driven by requests.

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
use self::protocol::{CHECKED_TOKENS, Load, Request, Survey};
use crate::backend::Unsupported;
use crate::llama::ggml::{Seen, describe_peer, log};
use crate::record::{Generation, Peer};
use crate::worker::Parent;

/// Serves the parent until it goes away.
pub fn serve() -> Result<()> {
    let parent = Parent::connect()?;
    let Some((load, _)) = parent.receive::<Load>()? else {
        return Ok(());
    };
    let model = match Model::load(&load) {
        Ok(model) => model,
        Err(error) => {
            let refusal = Unsupported(format!("{error:#}"));
            return Ok(parent.reply::<()>(Err(refusal.into()))?);
        }
    };
    parent.reply(Ok(()))?;
    let mut driver = Driver {
        model: &model,
        generation: load.generation,
        timed: None,
        state: None,
        experts: ExpertsRead::new(),
    };
    while let Some((request, _)) = parent.receive()? {
        match request {
            Request::Reference => parent.reply_with_floats(reference::compute(&model)),
            Request::Survey => parent.reply(driver.survey()),
            Request::Serve => parent.reply_with_floats(server::serve(&model)),
            Request::WarmUp => parent.reply_with_floats(driver.warm_up(&load.label)),
            Request::Generate => parent.reply(driver.generate()),
            Request::Trace => {
                driver.timed = None;
                let trace = trace::trace(&model, load.target, load.generation, driver.state());
                model.rest();
                parent.reply(trace.map(|mut trace| {
                    trace.graph.set_experts_read(&driver.experts);
                    trace
                }))
            }
        }?;
    }
    Ok(())
}

/// `what` went wrong, with the cause from llama.cpp's log.
fn failure(what: &str) -> String {
    let cause = log::first_error().unwrap_or("it gives no reason".into());
    format!("{what}: {cause}")
}

/// The refusal of a build that does not behave as qgemv guessed.
fn unconfirmed(what: impl Display) -> Unsupported {
    Unsupported(format!(
        "with this libllama, qgemv could not establish {what}"
    ))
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

type Blobs = Vec<Vec<f32>>;

struct Driver<'a> {
    model: &'a Model,
    generation: Generation,
    /// The context that is checked and then timed. It has no callback.
    timed: Option<Context<'a>>,
    /// Of the filled cache, once it has been filled.
    state: Option<Vec<u8>>,
    experts: ExpertsRead,
}

impl Driver<'_> {
    fn state(&self) -> &[u8] {
        self.state.as_deref().unwrap_or_default()
    }

    /// Gives `context` the filled cache, which is computed only once.
    fn fill(&mut self, context: &Context) -> Result<()> {
        if self.state.is_none() {
            self.state = Some(context.fill(self.generation.depth)?);
        }
        context.rewind(self.state())
    }

    fn survey(&mut self) -> Result<Survey> {
        let Generation { tokens, depth } = self.generation;
        let context = self.model.context(self.generation.cells(), true)?;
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

    fn warm_up(&mut self, label: &str) -> Result<(Peer, Blobs)> {
        let Generation { tokens, depth } = self.generation;
        let cells = self.generation.cells().max(CHECKED_TOKENS);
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
        let peer = describe_peer(label, &self.model.engine, seen);
        Ok((peer, vec![first, last]))
    }

    fn generate(&self) -> Result<Duration> {
        let Generation { tokens, depth } = self.generation;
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
}
