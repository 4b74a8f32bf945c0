//! The worker's side: one build's libllama with the model loaded, driven by requests.

mod api;
mod llama;
mod nodes;
mod params;
mod reference;
mod trace;

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};

use self::llama::{Context, Model};
use super::graph::{ExpertsRead, Graph};
use super::protocol::{CHECKED_TOKENS, Load, Request};
use crate::backend::ggml::{Seen, describe_peer};
use crate::backend::worker::Parent;
use crate::record::{Generation, Peer};

pub use llama::NO_ROOM;

/// Serves the parent until it goes away.
pub fn serve() -> Result<()> {
    let parent = Parent::connect()?;
    let Some((load, _)) = parent.receive::<Load>()? else {
        return Ok(());
    };
    let model = match Model::load(&load) {
        Ok(model) => model,
        Err(error) => return Ok(parent.reply::<()>(Err(error))?),
    };
    parent.reply(Ok(()))?;
    let mut driver = Driver {
        model: &model,
        generation: load.generation,
        timed: None,
        state: Vec::new(),
        experts: ExpertsRead::new(),
    };
    while let Some((request, _)) = parent.receive()? {
        match request {
            Request::Reference => parent.reply_with_floats(reference::compute(&model)),
            Request::WarmUp => parent.reply_with_floats(driver.warm_up(&load.label)),
            Request::Generate => parent.reply(driver.generate()),
            Request::Trace => {
                driver.timed = None;
                let trace = trace::trace(&model, load.target, load.generation, &driver.state);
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

type Blobs = Vec<Vec<f32>>;

struct Driver<'a> {
    model: &'a Model,
    generation: Generation,
    /// The context that is checked and then timed. It has no callback.
    timed: Option<Context<'a>>,
    /// Of the filled cache.
    state: Vec<u8>,
    experts: ExpertsRead,
}

impl Driver<'_> {
    fn warm_up(&mut self, label: &str) -> Result<((Peer, Graph), Blobs)> {
        let Generation { tokens, depth } = self.generation;
        let cells = self.generation.cells().max(CHECKED_TOKENS);
        let watched = self.model.context(cells, true)?;
        let mut graph = nodes::describe(&watched, 0)?;
        if self.model.batch > 1 && graph.nodes.iter().any(|node| node.op == "MUL_MAT_ID") {
            watched.fill(depth)?;
            self.experts = nodes::count_experts(&watched, depth..depth + tokens)?;
            graph.set_experts_read(&self.experts);
        }
        drop(watched);
        let context = self.model.context(cells, false)?;
        let logits_of = |positions: std::ops::Range<usize>| -> Result<Vec<f32>> {
            let each = positions.map(|position| context.decode(position).and(context.logits()));
            Ok(each.collect::<Result<Vec<_>>>()?.concat())
        };
        let first = logits_of(0..CHECKED_TOKENS)?;
        self.state = context.fill(depth)?;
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
        Ok(((peer, graph), vec![first, last]))
    }

    fn generate(&self) -> Result<Duration> {
        let Generation { tokens, depth } = self.generation;
        let context = self.timed.as_ref().context("not warmed up")?;
        // An untimed token wakes the threads, and the GPU after another build's turn.
        context.rewind(&self.state)?;
        context.decode(depth)?;
        context.rewind(&self.state)?;
        let start = Instant::now();
        context.generate(depth..depth + tokens)?;
        let time = start.elapsed();
        self.model.rest();
        Ok(time)
    }
}
