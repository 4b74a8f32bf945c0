//! The commands' work: from a model and a device to a [`Run`].

mod ab;
mod benchmark;
mod candidate;
pub mod check;
mod decode;
mod diagnosis;
mod energy;
#[cfg(test)]
mod fake;
mod harness;
mod levels;
mod log;
mod mixers;
mod once;
mod paired;
mod question;
mod repeat;
mod roof;
mod select;
mod tensors;
#[cfg(test)]
mod tests;
mod token;
mod work;

use std::collections::HashSet;
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use itertools::iproduct;

use crate::model::{MixerLayer, Model, Tensor};
use crate::record::{KvCache, ModelInfo, Run, SCHEMA, Scenario, Settings};
use crate::step::Shape;
use crate::support::{Observer, grouped};

pub use ab::{AbPlan, StandIns, ab};
pub use decode::{DecodePlan, decode};
pub use harness::{Harness, Setup};
use log::Log;
pub use once::launch_each;
pub use paired::Effort;
use roof::RoofMonitor;
pub use select::{Batches, Filter, Layers};
use tensors::Scheduler;
use work::Work;

/// What to measure.
#[derive(Default)]
pub struct Plan {
    /// The name that the run is saved under.
    pub command: &'static str,
    /// One model, or the same one in each type that it is requantized to; none for the roof alone.
    pub models: Vec<Model>,
    pub requantized: Vec<String>,
    pub tensors: Filter,
    pub layers: Option<Layers>,
    pub batches: Batches,
    /// If this is not empty, each layer's attention or recurrent update is measured too. A batch
    /// then counts sequences, and `drafts` lists the numbers of tokens for each sequence.
    pub caches: Vec<KvCache>,
    pub drafts: Batches,
    /// Whether to time each tensor by itself.
    pub each_tensor: bool,
    /// Whether to add cache-hot rows: of the tensors with `each_tensor`, and otherwise of the token.
    pub hot: bool,
    pub token: bool,
    /// Whether to measure the energy of each shape and of the token.
    pub energy: bool,
    /// For comparing several builds, or several of the user's kernels, in pairs.
    pub effort: Effort,
    pub seed: u64,
}

impl Plan {
    /// Fails if a model's files have changed. Rows count only if this passes after they were measured.
    fn check_files(&self) -> Result<()> {
        self.models.iter().try_for_each(Model::check_files)
    }
}

/// The context of an error during a run: what was measured before it.
#[derive(Debug, thiserror::Error)]
#[error("the run stopped early")]
pub struct Unfinished(pub Box<Run>);

impl Unfinished {
    /// `error`, which stopped `run`, with the rows so far.
    fn keep(mut run: Run, error: anyhow::Error) -> anyhow::Error {
        run.interrupted = true;
        error.context(Self(Box::new(run)))
    }
}

/// Carries out `plan` on each setup in turn: one device, or a CPU with several thread counts.
/// When the observer interrupts, the run holds the rows so far.
pub fn measure(plan: &Plan, setups: &[Setup], observer: &dyn Observer) -> Result<Run> {
    measure_on(plan, setups.iter().map(Harness::open), observer)
}

fn measure_on(
    plan: &Plan,
    harnesses: impl IntoIterator<Item = Result<Harness>>,
    observer: &dyn Observer,
) -> Result<Run> {
    let selections = plan.models.iter().map(|model| select::tensors(model, plan));
    let selections = selections.collect::<Result<Vec<_>>>()?;
    plan.check_files()?;
    let mut run: Option<Run> = None;
    for harness in harnesses {
        let result = harness
            .and_then(|harness| measure_setup(plan, &selections, harness, &mut run, observer));
        if let Err(error) = result {
            return Err(match run.filter(|run| !run.roofs.is_empty()) {
                Some(run) => Unfinished::keep(run, error),
                None => error,
            });
        }
        if observer.interrupted() {
            break;
        }
    }
    let run = run.expect("there is at least one setup");
    Ok(Run {
        interrupted: observer.interrupted(),
        ..run
    })
}

/// Adds one harness's roof and rows to `run`. `selections` has the tensors of each of the plan's
/// models.
fn measure_setup(
    plan: &Plan,
    selections: &[Vec<&Tensor>],
    mut harness: Harness,
    run: &mut Option<Run>,
    observer: &dyn Observer,
) -> Result<()> {
    if !plan.each_tensor {
        harness.entries.retain(|entry| entry.kernel.competes());
        ensure!(
            !plan.token || !harness.entries.is_empty(),
            "cuBLAS takes no part in the token replay"
        );
    }
    if plan.caches.is_empty() || !plan.each_tensor {
        let role = harness.mixers.drain(..).find_map(|entry| entry.kernel.role);
        if let Some(role) = role.filter(|_| harness.entries.is_empty()) {
            bail!("these kernels are for {role}, which `qgemv model` times at a --depth");
        }
    }
    let run = run.get_or_insert_with(|| empty_run(plan, &harness));
    let mut log = Log { run, observer };
    let tensors = selections.iter().flatten();
    let shapes: HashSet<Shape> = tensors.flat_map(|tensor| tensor.shape()).collect();
    log.note_peers(&harness);
    log.note_weakened_builds(&harness, &shapes);
    harness.expect(shapes.iter().map(|shape| vec![shape.format]), plan.token);

    let meter = plan.energy.then(|| log.meter(&harness)).flatten();
    let roof_monitor = RoofMonitor::measure(&harness, &mut log)?;
    // Requantizing changes no layer's mixer.
    let mixers = plan.models.first().map(|model| select::mixers(model, plan));
    let mixers = mixers.unwrap_or_default();
    let forms = grouped(mixers.iter().copied(), |own| (own.kind, &own.form));
    let forms = Vec::from_iter(forms.into_iter().map(|(_, alike)| alike));
    let mut scheduler = Scheduler::new(&harness, roof_monitor, plan);
    scheduler.meter = meter;
    let result = measure_models(&mut scheduler, selections, (&mixers, &forms), &mut log);
    log.note_peers(&harness);
    scheduler.roof_monitor.conclude(log.run);
    log.note_rows();
    result
}

/// Measures every model. `mixers` are the chosen mixer layers, and `forms` groups them by form.
fn measure_models<'a>(
    scheduler: &mut Scheduler<'a>,
    selections: &'a [Vec<&'a Tensor>],
    (mixers, forms): (&'a [&'a MixerLayer], &'a [Vec<&'a MixerLayer>]),
    log: &mut Log,
) -> Result<()> {
    let plan = scheduler.plan;
    let mut measured = Vec::new();
    for (index, (model, tensors)) in plan.models.iter().zip(selections).enumerate() {
        let multiplies = !tensors.is_empty() && !scheduler.harness.entries.is_empty();
        // With a depth, the `token` command does not also replay the bare products.
        let is_bare = multiplies && (plan.each_tensor || plan.caches.is_empty());
        let mut visit = |scheduler: &mut _, log: &mut Log, each: Vec<Work<'a>>, depth| {
            measured.extend(repeat::first_visits(scheduler, &each, log)?);
            if plan.token && multiplies {
                let token = [Work::Token(tensors, depth)];
                measured.extend(repeat::first_visits(scheduler, &token, log)?);
            }
            anyhow::Ok(())
        };
        for batch in plan.batches.iter().filter(|_| is_bare) {
            scheduler.start(model, batch);
            let each = tensors.iter().copied().filter(|_| plan.each_tensor);
            visit(scheduler, log, each.map(Work::Tensor).collect(), None)?;
        }
        for (&kv, batch, draft) in iproduct!(&plan.caches, plan.batches.iter(), plan.drafts.iter())
        {
            let kv = Some(kv);
            let at = Scenario { kv, batch, draft };
            scheduler.start(model, at.tokens());
            let each = forms.iter().filter(|_| plan.each_tensor && index == 0);
            let each = each.map(|layers| Work::Mixers(layers, at));
            visit(scheduler, log, each.collect(), Some((mixers, at)))?;
            // A queued paired job holds on to its caches, which may be gigabytes, so compare now.
            scheduler.compare_pairs(log);
        }
        scheduler.compare_pairs(log);
    }
    repeat::what_was_disturbed(scheduler, measured, log)
}

fn empty_run(plan: &Plan, harness: &Harness) -> Run {
    let model = plan.models.first().map(|model| ModelInfo {
        name: model.name.clone(),
        weights: model.weights,
        token_bytes: plan.models.iter().map(Model::token_bytes).sum(),
        unsized_tensors: model.unsized_tensors(),
        repeats: (model.tensors.iter().filter(|t| t.uses() > 1))
            .map(|t| (t.name.clone(), t.uses()))
            .collect(),
    });
    // `decode` takes its tensors from the build's own graph.
    let listed = plan.models.first().filter(|_| plan.command != "decode");
    let guess = listed.and_then(|model| model.guess.clone());
    let mixers = harness.mixers.iter().filter(|_| !plan.caches.is_empty());
    Run {
        schema: SCHEMA,
        version: env!("CARGO_PKG_VERSION").to_owned(),
        command: plan.command.to_owned(),
        started: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |t| t.as_secs()),
        model,
        device: harness.info.clone(),
        settings: Settings {
            seed: plan.seed,
            clock: harness.clock,
            sample_us: harness.sampler.sample.as_micros() as f64,
            tensors: plan.tensors.patterns(),
            layers: plan.layers.as_ref().map(Layers::to_string),
            requantized: plan.requantized.clone(),
            generation: None,
        },
        peers: Vec::new(),
        kernels: (harness
            .entries
            .iter()
            .chain(mixers)
            .map(|e| e.kernel.clone()))
        .collect(),
        roofs: Vec::new(),
        device_states: Vec::new(),
        probes: Vec::new(),
        decodes: Vec::new(),
        pairings: None,
        warnings: Vec::from_iter(guess),
        interrupted: false,
        rows: Vec::new(),
    }
}
