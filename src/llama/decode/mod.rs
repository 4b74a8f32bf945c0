//! One build's libllama with the model loaded, as a service in a worker.

mod api;
mod batch;
mod cache;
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
mod vet;

use std::collections::HashMap;
use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};

use self::context::Context;
use self::graph::{ExpertsRead, Graph, Place};
use self::model::Model;
use self::protocol::{Load, Request, Survey, Trace, checked_steps, steps_of};
use self::trace::Tracer;
use self::vet::Vet;
use crate::backend::Unsupported;
use crate::llama::ggml::{Seen, describe_peer, log};
use crate::record::Peer;
use crate::support::UNCONFIRMED;
use crate::worker::{Answer, Blobs, Service};

/// A message that says `what` went wrong, with the cause from llama.cpp's log.
fn failure(what: &str) -> String {
    let cause = log::first_error().unwrap_or("it gives no reason".into());
    format!("{what}: {cause}")
}

/// The error for a build that does not behave as qgemv guessed.
fn unconfirmed(what: impl Display) -> Unsupported {
    Unsupported(format!("{UNCONFIRMED} {what}"))
}

/// Checks in the graph that the guessed fields of `llama_model_params` put the weights where intended.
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
    tracer: Option<Tracer>,
    /// The experts that the survey saw being read, by the size of the draft.
    experts: HashMap<usize, ExpertsRead>,
}

impl Service for DecodeService {
    const NAME: &str = "decode";
    type Setup = Load;
    type Request = Request;

    fn environment(load: &Load) -> &[(String, String)] {
        &load.build.env
    }

    fn open(load: Load) -> Result<Self> {
        let model = Model::load(&load).map_err(|error| Unsupported(format!("{error:#}")))?;
        Ok(Self {
            load,
            model: Box::leak(Box::new(model)),
            timed: None,
            tracer: None,
            experts: HashMap::new(),
        })
    }

    fn answer(&mut self, request: Request, _: Blobs) -> Result<Answer> {
        if !matches!(request, Request::Generate) {
            // The device may have room for only one cache.
            self.timed = None;
        }
        let answer = match request {
            Request::Reference { tokens } => Answer::with(reference::compute(self.model, tokens)?),
            Request::Survey { draft } => Answer::with(self.survey(draft)?),
            Request::Serve => Answer::with(server::serve(self.model)?),
            Request::Check { draft } => Answer::with(self.check(draft)?),
            Request::WarmUp { draft } => Answer::of(self.warm_up(draft)?),
            Request::Generate => Answer::of(self.generate()?),
            Request::Trace { draft } => Answer::of(self.trace(draft)?),
        };
        self.model.rest();
        answer
    }
}

impl DecodeService {
    /// Makes a context with an empty cache, large enough even if no draft is rolled back.
    fn context(&self, draft: usize, watched: bool) -> Result<Context<'static>> {
        let generated = self.load.kv.depth + self.steps(draft) * draft;
        let cells = generated.max(steps_of(draft, checked_steps(draft) + 1) * draft);
        self.model.context(cells, draft, watched)
    }

    fn steps(&self, draft: usize) -> usize {
        steps_of(draft, self.load.steps)
    }

    /// Fills the context's cache. The survey has computed and saved it, so this only restores it.
    fn fill(&self, mut context: Context<'static>) -> Result<Context<'static>> {
        context.fill(
            self.load.kv.depth,
            &self.load.saved,
            &mut Vet::new(self.model),
        )?;
        Ok(context)
    }

    fn survey(&mut self, draft: usize) -> Result<(Survey, Vec<Vec<f32>>)> {
        let (mut context, mut vet) = (self.context(draft, true)?, Vet::new(self.model));
        let mut graph = nodes::describe(&context)?;
        confirm_places(self.model, &graph, true)?;
        context.fill(self.load.kv.depth, &self.load.saved, &mut vet)?;
        let counts = survey::count(&context, self.steps(draft), &mut vet)?;
        graph.set_experts_read(&counts.experts);
        self.experts.insert(draft, counts.experts);
        let survey = Survey {
            graph,
            cache_bytes: counts.cache_bytes,
            vetted: vet.conclude(),
        };
        Ok((survey, vec![counts.logits]))
    }

    fn check(&mut self, draft: usize) -> Result<(Peer, Vec<Vec<f32>>)> {
        let (context, checked) = (self.context(draft, false)?, checked_steps(draft));
        let (mut first, mut rolled_back, mut last) = (Vec::new(), Vec::new(), Vec::new());
        // A prompt skips this check, since the CPU reference covers fewer tokens than a prompt has.
        if !context.is_prompt() {
            for _ in 0..checked {
                first.extend(context.decode(draft).and(context.logits(draft))?);
            }
            rolled_back = between_rejections(&context)?;
        }
        let (context, steps) = (self.fill(context)?, self.steps(draft));
        // Rewind first, so that the checked logits come from a rewound cache, as in the timed samples.
        context.warm_up()?;
        context.generate(steps.saturating_sub(checked))?;
        for _ in 0..checked.min(steps) {
            last.extend(context.generate(1).and(context.logits(draft))?);
        }
        self.timed = Some(context);
        let seen = Seen {
            computed: true,
            ..Seen::default()
        };
        let peer = describe_peer(&self.load.build.label, &self.model.engine, seen);
        Ok((peer, vec![first, rolled_back, last]))
    }

    fn warm_up(&mut self, draft: usize) -> Result<()> {
        let context = self.fill(self.context(draft, false)?)?;
        let steps = self.steps(draft);
        self.timed.insert(context).generate(steps)
    }

    fn generate(&self) -> Result<Duration> {
        let context = self.timed.as_ref().context("not warmed up")?;
        // An untimed step wakes the threads, and the GPU after another build's turn.
        context.warm_up()?;
        let start = Instant::now();
        context.generate(self.steps(context.layout.draft))?;
        Ok(start.elapsed())
    }

    fn trace(&mut self, draft: usize) -> Result<Trace> {
        let mut tracer =
            (self.tracer.take()).map_or_else(|| trace::tracer(self.load.target), Ok)?;
        let context = self.fill(self.context(draft, true)?)?;
        let mut trace = trace::trace(&context, &mut tracer, self.load.steps)?;
        self.tracer = Some(tracer);
        let experts = self.experts.entry(draft).or_default();
        trace.graph.set_experts_read(experts);
        Ok(trace)
    }
}

/// The logits of the first tokens, decoded in steps that also have rejected tokens: in turn all but
/// one, only one, and half. Empty if there is no draft, or if llama.cpp cannot roll a draft back.
fn between_rejections(context: &Context) -> Result<Vec<f32>> {
    let (draft, mut logits) = (context.layout.draft, Vec::new());
    context.rewind()?;
    for accepted in [1, draft - 1, draft / 2].into_iter().cycle() {
        if draft == 1 || context.next.get() + accepted > checked_steps(draft) * draft {
            break;
        }
        if !context.decode(accepted)? {
            return Ok(Vec::new());
        }
        logits.extend(context.logits(accepted)?);
    }
    Ok(logits)
}
