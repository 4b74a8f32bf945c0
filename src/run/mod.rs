//! The commands' work: from a model and a device to a [`Run`].

mod bench;
pub mod check;
mod contest;
mod diagnosis;
mod energy;
#[cfg(test)]
mod fake;
mod once;
mod roof;
mod select;
mod tensors;
mod token;

use std::time::SystemTime;

use anyhow::{Result, ensure};

use crate::model::Model;
use crate::observer::{Observer, Unit};
use crate::record::{ModelInfo, Run, SCHEMA, Settings};
use bench::Entry;
pub use bench::{Bench, Setup};
use energy::{Meter, NO_ENERGY};
pub use once::launch_each;
use roof::Yardstick;
pub use select::{Filter, Layers};
use tensors::Survey;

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
    /// Whether to time each tensor by itself,
    pub each_tensor: bool,
    /// and cache-hot as well as cold.
    pub hot: bool,
    pub token: bool,
    /// Whether to measure the energy of each shape and of the token.
    pub energy: bool,
    pub seed: u64,
}

/// Carries out `plan` on each setup in turn: one device, or a CPU with several thread counts.
/// When the observer interrupts, the run holds the rows so far.
pub fn measure(plan: &Plan, setups: &[Setup], observer: &dyn Observer) -> Result<Run> {
    measure_on(plan, setups.iter().map(Bench::open), observer)
}

fn measure_on(
    plan: &Plan,
    benches: impl IntoIterator<Item = Result<Bench>>,
    observer: &dyn Observer,
) -> Result<Run> {
    let selections = plan.models.iter().map(|model| select::tensors(model, plan));
    let selections = selections.collect::<Result<Vec<_>>>()?;
    let mut run = None;
    for bench in benches {
        let mut bench = bench?;
        if !plan.each_tensor {
            bench.entries.retain(Entry::contends);
            ensure!(
                !bench.entries.is_empty(),
                "cuBLAS takes no part in the token replay"
            );
        }
        let run = run.get_or_insert_with(|| blank(plan, &bench));
        let mut log = Log { run, observer };
        log.note_peers(&bench);
        let shapes = selections
            .iter()
            .flatten()
            .flat_map(|tensor| tensor.shape());
        bench.expect(shapes.map(|shape| shape.format));

        let meter = plan.energy.then(|| log.meter(&bench)).flatten();
        let (roof, yardstick) = Yardstick::measure(&bench, &mut log)?;
        log.run.roofs.push(roof);
        let mut survey = Survey::new(&bench, yardstick, plan);
        survey.meter = meter;
        for (model, tensors) in plan.models.iter().zip(&selections) {
            survey.start_model();
            if plan.each_tensor {
                survey.each_tensor(tensors, &mut log);
            }
            if plan.token && !observer.interrupted() {
                token::replay(&mut survey, model, tensors, &mut log);
            }
        }
        log.note_peers(&bench);
        if observer.interrupted() {
            log.run.interrupted = true;
            break;
        }
    }
    Ok(run.expect("there is at least one setup"))
}

fn blank(plan: &Plan, bench: &Bench) -> Run {
    let model = plan.models.first().map(|model| ModelInfo {
        name: model.name.clone(),
        weights: model.weights,
        token_bytes: plan.models.iter().map(Model::token_bytes).sum(),
        unsized_tensors: model
            .gemvs()
            .iter()
            .filter(|t| t.read_bytes().is_none())
            .count(),
    });
    Run {
        schema: SCHEMA,
        version: env!("CARGO_PKG_VERSION").to_owned(),
        command: plan.command.to_owned(),
        started: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |t| t.as_secs()),
        model,
        device: bench.info.clone(),
        settings: Settings {
            seed: plan.seed,
            clock: bench.clock,
            sample_us: bench.policy.sample.as_micros() as f64,
            tensors: plan.tensors.patterns(),
            layers: plan.layers.as_ref().map(Layers::to_string),
            requantized: plan.requantized.clone(),
        },
        peers: Vec::new(),
        kernels: bench.entries.iter().map(|e| e.kernel.clone()).collect(),
        roofs: Vec::new(),
        conditions: Vec::new(),
        probes: Vec::new(),
        warnings: Vec::new(),
        interrupted: false,
        rows: Vec::new(),
    }
}

/// The run so far, and who is watching it.
struct Log<'a> {
    run: &'a mut Run,
    observer: &'a dyn Observer,
}

impl<'a> Log<'a> {
    /// Saves and shows a warning, once.
    fn warn(&mut self, message: String) {
        if !self.run.warnings.contains(&message) {
            self.observer.warn(&message);
            self.run.warnings.push(message);
        }
    }

    /// A meter for the device, or a warning that says why there is none.
    fn meter(&mut self, bench: &Bench) -> Option<Meter<'a>> {
        self.observer.stage("idle power", 1, Unit::Items);
        let counter = bench.device.energy_counter();
        let meter = counter.and_then(|counter| Meter::new(counter, self.observer));
        meter
            .map_err(|why| self.warn(format!("{NO_ENERGY}s: {why:#}")))
            .ok()
    }

    fn note_peers(&mut self, bench: &Bench) {
        self.run.peers = bench.peers();
        for peer in self.run.peers.clone() {
            for warning in peer.warnings {
                self.warn(format!("{}: {warning}", peer.label));
            }
        }
    }

    /// Reads the device's state. A reading like the last one is not kept.
    fn note_conditions(&mut self, bench: &Bench) {
        let Some(now) = bench.device.conditions() else {
            return;
        };
        if now.other_processes > 0 {
            self.warn("another process is using the device, so times may be too long".into());
        }
        for reason in &now.throttle {
            self.warn(format!("the device's clocks were held down: {reason}"));
        }
        if self.run.conditions.last() != Some(&now) {
            self.run.conditions.push(now);
        }
    }
}
