//! The rows of each layer's attention, recurrent update or run of vector operations.

use super::benchmark::Benchmark;
use super::candidate::Candidate;
use super::diagnosis::diagnose;
use super::harness::KernelRef;
use super::tensors::Scheduler;
use super::{Harness, Log};
use crate::backend::Job;
use crate::model::MixerLayer;
use crate::record::{
    Cache, Conditions, DeviceKind, Dimensions, Kernel, Origin, Outcome, Row, Scenario, Subject,
    TensorInfo, Variant,
};
use crate::stats::MIN_ROUNDS;
use crate::step::{Kind, Step};
use crate::system::require_memory;

impl Harness {
    /// The kernels that take a step of this kind by itself: the rungs, the user's, and each build.
    pub fn mixing(&self, kind: Kind) -> Vec<&KernelRef> {
        let own =
            (self.mixers.iter()).filter(|own| own.kernel.role.as_deref() == Some(kind.role()));
        let is_build =
            |own: &&KernelRef| own.kernel.build.is_some() && own.kernel.variant == Variant::Plain;
        own.chain(self.entries.iter().filter(is_build)).collect()
    }

    /// Whether a kernel's back end can run attention and the delta net between its products.
    pub fn mixes(&self, kernel: &Kernel) -> bool {
        match kernel.origin {
            Origin::Ggml => true,
            Origin::Ladder | Origin::User => self.info.kind == DeviceKind::Cuda,
            _ => false,
        }
    }

    /// Why a step of this kind finds no kernel.
    pub fn without_mixers(&self, kind: Kind) -> String {
        match self.info.kind {
            DeviceKind::Cuda => format!("none of these kernels is for {}", kind.role()),
            _ => format!(
                "on this device only llama.cpp has a kernel for {}; name a build with --ggml",
                kind.role()
            ),
        }
    }

    /// A layer's step on generated values, or why it cannot be measured.
    pub fn mixer_step(&self, layer: &MixerLayer, at: Scenario) -> Result<Step, String> {
        let (form, bytes) = layer.sized(at)?;
        // The cache or state is made in this process, and sent to a worker.
        require_memory(3 * bytes as usize).map_err(|error| error.to_string())?;
        Ok(form.step(at))
    }
}

/// A row for each of `layers`, which have one form, and each kernel that takes such a step.
///
/// The layers share one generated cache, so each kernel is prepared once. Each layer gets its own
/// samples, and the output is checked after each layer's samples.
pub(super) fn rows(
    scheduler: &mut Scheduler,
    layers: &[&MixerLayer],
    at: Scenario,
    log: &Log,
) -> Vec<Row> {
    let (harness, first) = (scheduler.harness, layers[0]);
    let form = first.form.as_ref().ok();
    let type_name = form.map_or("unknown", |form| form.type_name(at));
    let bytes = first.sized(at).ok().map(|(_, bytes)| bytes);
    let row = |layer: &MixerLayer, cache, kernel: Option<&KernelRef>, outcome| Row {
        subject: Subject::Tensor(TensorInfo {
            name: layer.name.clone(),
            layer: Some(layer.layer),
            role: layer.kind.role().into(),
            dimensions: form.map_or(Dimensions::NONE, |form| form.dimensions(at)),
        }),
        type_name: type_name.into(),
        bytes,
        kernel: kernel.map(|entry| entry.kernel.name.clone()),
        conditions: Conditions::new(cache, harness.threads, at),
        outcome,
    };
    let entries = harness.mixing(first.kind);
    let step = match entries.is_empty() && form.is_some() {
        true => Err(harness.without_mixers(first.kind)),
        false => harness.mixer_step(first, at),
    };
    let step = match step {
        Ok(step) => step,
        Err(reason) => {
            let skipped =
                |layer: &&_| row(layer, Cache::Cold, None, Outcome::Skipped(reason.clone()));
            return layers.iter().map(skipped).collect();
        }
    };

    let mut rows = Vec::new();
    for cache in [Cache::Cold]
        .into_iter()
        .chain(scheduler.plan.hot.then_some(Cache::Hot))
    {
        let job = Job::of_mixer(&step, cache, harness.clock);
        let candidate = |entry: &&KernelRef| Candidate::uniform(harness, entry, &job);
        let benchmark = Benchmark {
            job: &job,
            inputs: &scheduler.inputs(0)[..1],
            references: &[],
            names: &[],
            sampler: match layers.len() {
                1 => harness.sampler,
                _ => harness.sampler.with_rounds(MIN_ROUNDS),
            },
            meter: scheduler.meter.as_ref().filter(|_| cache == Cache::Cold),
        };
        let (candidates, monitor) = (entries.iter().map(candidate), &mut scheduler.roof_monitor);
        let visits = benchmark.run_each(harness, monitor, candidates.collect(), layers.len());
        for (layer, outcomes) in layers.iter().zip(visits) {
            for (&entry, mut outcome) in entries.iter().zip(outcomes) {
                if let (Outcome::Ok(timing), Cache::Cold) = (&mut outcome, cache) {
                    timing.diagnosis = bytes.map(|bytes| diagnose(timing, bytes, 1, None));
                }
                rows.push(row(layer, cache, Some(entry), outcome));
            }
        }
        if cache == Cache::Cold {
            let results = entries.iter().zip(&rows);
            let results = results.map(|(entry, row)| (*entry, candidate(entry), &row.outcome));
            let name = format!(
                "{} {}",
                first.kind.role(),
                rows[0].subject.dimensions().unwrap_or(Dimensions::NONE)
            );
            scheduler.queue_pairs(&[], &job, (&name, type_name, at), results.collect(), log);
        }
    }
    rows
}
