//! The token replay: all of a token's GEMVs in order, from the resident model.

use std::collections::{HashMap, HashSet};
use std::iter::{repeat, zip};

use itertools::{Itertools, izip};

use super::candidate::Candidate;
use super::diagnosis::diagnose;
use super::harness::{BEST, KernelRef};
use super::tensors::Scheduler;
use super::{Harness, Log};
use crate::backend::{Job, cold};
use crate::model::{MixerLayer, Tensor, in_token_order, type_name};
use crate::record::{
    Cache, Conditions, Kernel, ModelInfo, Origin, Outcome, Row, Scenario, Subject, Variant,
};
use crate::step::{Fusion, Kind, Link, Product, Shape};
use crate::support::Unit;

/// A kernel that supports less than this share of the token's bytes is left out, because every
/// kernel replays only the tensors that all of them support.
const LEAST_SHARE: f64 = 0.5;

const NO_RUNG: &str = "no rung is ok on one of the tensors";

/// Replays a token of the scheduler's model and batch, and returns its rows, or none if
/// interrupted. With a `depth`, the token also includes the mixers of the given layers.
pub(super) fn replay(
    scheduler: &mut Scheduler,
    selected: &[&Tensor],
    depth: Option<(&[&MixerLayer], Scenario)>,
    log: &mut Log,
) -> Vec<Row> {
    let (harness, model, batch) = (scheduler.harness, scheduler.model(), scheduler.batch);
    let measurable = in_token_order(selected)
        .into_iter()
        .filter_map(|t| Some((t, t.shape().ok()?.in_batch(batch))));
    let mut members: Vec<(&Tensor, Shape)> = measurable.collect();
    let left_out = keep_common(scheduler, &mut members);
    let (layers, at) = depth.unwrap_or((&[], scheduler.scenario()));
    let mut layers = layers.to_vec();
    layers.retain(|own| own.kind != Kind::Vectors);
    let mut limits = Vec::from_iter(keep_what_fits(scheduler, &mut members, (&mut layers, at)));

    log.observer
        .stage("token", members.len() as u64 + 1, Unit::Items);
    let (mut tensors, mut products) = (Vec::<&Tensor>::new(), Vec::new());
    let mut first_refusal = None;
    for (tensor, _) in members {
        if log.observer.interrupted() {
            return Vec::new();
        }
        match scheduler.product(tensor) {
            Ok(product) => {
                let link = tensors
                    .last()
                    .map_or(Link::Follows, |last| tensor.link(last));
                products.push(Product { link, ..product });
                tensors.push(tensor);
            }
            Err(why) => _ = first_refusal.get_or_insert(format!("without {}: {why}", tensor.name)),
        }
        log.observer.advance(1);
    }
    limits.extend(first_refusal);
    let mut job = scheduler.job(products, Cache::Cold);
    let mut step_names = Vec::from_iter(tensors.iter().map(|tensor| tensor.name.as_str()));
    limits.extend(add_mixers(
        harness,
        &mut job,
        &mut step_names,
        (&tensors, &layers, at),
    ));
    let lacking = |kernel: &Kernel| {
        let first = job.mixers.first().filter(|_| !harness.mixes(kernel))?;
        Some(Outcome::Skipped(harness.without_mixers(first.step.kind)))
    };

    let candidate =
        |(entry, out): (&KernelRef, Option<Outcome>)| match lacking(&entry.kernel).or(out) {
            Some(outcome) => Err(outcome),
            None if tensors.is_empty() => {
                let why = limits
                    .first()
                    .map_or("no tensor can be replayed", String::as_str);
                Err(Outcome::Skipped(why.into()))
            }
            None => Candidate::with_fallback(harness, entry, job.shapes()),
        };
    let mut candidates: Vec<_> = harness.competing().zip(left_out).map(candidate).collect();
    let mut names = Vec::from_iter(harness.competing().map(|e| e.kernel.name.as_str()));
    let rungs = harness.entries.iter().filter(|e| is_bare_rung(&e.kernel));
    if let [first, _, ..] = Vec::from_iter(rungs)[..]
        && !tensors.is_empty()
        && lacking(&first.kernel).is_none()
    {
        let fastest = |(&tensor, shape)| Some((scheduler.fastest(tensor, shape)?, shape));
        let assignment: Option<Vec<_>> = tensors.iter().zip(job.shapes()).map(fastest).collect();
        candidates.push(match assignment {
            Some(assignment) => Candidate::new(harness, first.backend, assignment.into_iter()),
            None => Err(Outcome::Skipped(NO_RUNG.into())),
        });
        names.push(BEST);
        list_best(&mut log.run.kernels);
    }

    let mut caches = vec![Cache::Cold];
    caches.extend((scheduler.plan.hot && !scheduler.plan.each_tensor).then_some(Cache::Hot));
    let mut results = Vec::new();
    for cache in caches {
        let job = Job {
            cache,
            ..job.clone()
        };
        let mut outcomes = scheduler.run_benchmark(&tensors, &job, candidates.clone(), &step_names);
        if cache == Cache::Cold {
            let results = izip!(harness.competing(), candidates.clone(), &outcomes);
            let subject = (Subject::Token.name(), &*type_name(&tensors), at);
            scheduler.queue_pairs(&tensors, &job, subject, results.collect(), log);
        }
        for (outcome, candidate) in outcomes.iter_mut().zip(&candidates) {
            if let (Outcome::Ok(timing), Ok(candidate)) = (outcome, candidate) {
                let own = Some(timing.note.clone()).filter(|note| !note.is_empty());
                let notes = extra_work(&job, candidate).into_iter().chain(own);
                timing.note = Vec::from_iter(notes).join("; ");
            }
        }
        if names.last() == Some(&BEST) {
            prefer_one_rung(harness, &mut outcomes);
        }
        results.extend(izip!(names.iter().copied(), repeat(cache), outcomes));
    }
    let slice = log.run.model.as_ref().and_then(ModelInfo::slice);
    limits.extend(slice.map(|slice| format!("only {slice}")));
    let (replayed, whole) = (job.read_bytes() as u64, model.token_bytes());
    let of_one: usize = job.shapes().map(|s| s.in_batch(1).read_bytes()).sum();
    if (of_one as u64) < whole {
        let share = 100.0 * of_one as f64 / whole as f64;
        let of = slice.map_or("a token", |_| "the slice");
        limits.insert(0, format!("{:.1}% of {of}'s bytes", share.min(99.9)));
    }
    let type_name = type_name(&tensors);
    let row = |(kernel, cache, mut outcome): (&str, Cache, Outcome)| {
        if let Outcome::Ok(timing) = &mut outcome {
            let own = Some(timing.note.clone()).filter(|note| !note.is_empty());
            timing.note = [limits.clone(), Vec::from_iter(own)].concat().join("; ");
            let diagnosis = || diagnose(timing, replayed, job.launches(), None);
            timing.diagnosis = (cache == Cache::Cold).then(diagnosis);
            timing.resources = None;
            timing.token_bytes = Some(of_one as u64).filter(|&bytes| bytes < replayed);
        }
        Row {
            subject: Subject::Token,
            type_name: type_name.clone(),
            bytes: Some(replayed),
            kernel: Some(kernel.to_owned()),
            conditions: Conditions::new(cache, harness.threads, at),
            outcome,
        }
    };
    results.into_iter().map(row).collect()
}

/// Puts each layer's mixer among the job's products, which are `tensors`, and adds to their `names`.
/// Returns a note if any has to be left out.
fn add_mixers<'a>(
    harness: &Harness,
    job: &mut Job,
    names: &mut Vec<&'a str>,
    (tensors, layers, at): (&[&Tensor], &[&'a MixerLayer], Scenario),
) -> Option<String> {
    let places = |&layer: &&'a MixerLayer| zip(layer.places(tensors), repeat(layer));
    let uses = layers.iter().flat_map(places).sorted_by_key(|own| own.0);
    let (mut steps, mut refusal) = (HashMap::new(), None);
    for (after, layer) in uses {
        match steps
            .entry(&layer.form)
            .or_insert_with(|| harness.mixer_step(layer, at))
        {
            Ok(step) => {
                job.add_mixer(step, after);
                names.push(&layer.name);
            }
            Err(why) => {
                _ = refusal.get_or_insert(format!("without {} and its like: {why}", layer.name))
            }
        }
    }
    refusal
}

fn is_bare_rung(kernel: &Kernel) -> bool {
    kernel.origin.is_ours() && !kernel.fuses()
}

/// Gives `best`, the last of `outcomes`, the time of any one rung that beats the mix of rungs. The
/// mix can lose, since launches of different kernels do not overlap.
fn prefer_one_rung(harness: &Harness, outcomes: &mut [Outcome]) {
    let Some((Outcome::Ok(best), others)) = outcomes.split_last_mut() else {
        return;
    };
    for (KernelRef { kernel, .. }, outcome) in harness.competing().zip(others) {
        if let Outcome::Ok(timing) = outcome
            && is_bare_rung(kernel)
            && timing.us < best.us
        {
            best.clone_from(timing);
        }
    }
}

/// A note that lists what a fused kernel's time includes besides products. `None` if that is at
/// most the activations, which ggml fuses too.
fn extra_work(job: &Job, candidate: &Candidate) -> Option<String> {
    let steps = job.steps(&candidate.fusions);
    let applied: HashSet<_> = (steps.iter().flat_map(|step| step.fusions())).collect();
    let work = [
        (Fusion::Addends, "residuals"),
        (Fusion::Gate, "activations"),
        (Fusion::Norm, "norms"),
        (Fusion::Sum, "sums of experts"),
        (Fusion::Router, "choice of experts"),
    ];
    let done = work.iter().filter(|work| applied.contains(&work.0));
    let done = Vec::from_iter(done.map(|work| work.1));
    let is_more = !matches!(done[..], [] | ["activations"]);
    is_more.then(|| format!("includes {}", done.join(", ")))
}

fn bytes(members: &[(&Tensor, Shape)]) -> usize {
    members.iter().map(|(_, shape)| shape.read_bytes()).sum()
}

/// Keeps the tensors that every kernel in the replay supports. Returns, for each competing kernel,
/// the outcome that keeps it out of the replay, if any.
fn keep_common(scheduler: &Scheduler, members: &mut Vec<(&Tensor, Shape)>) -> Vec<Option<Outcome>> {
    let harness = scheduler.harness;
    let all = members.clone();
    let bare = harness.competing().any(|entry| !entry.kernel.fuses());
    let mut admit = |entry: &KernelRef| {
        let supports = |shape| harness.backends[entry.backend].supports(entry.index, shape);
        let errors = members
            .iter()
            .filter_map(|&(_, shape)| supports(shape).err());
        // A fault, such as a compile error for one type, must not pass for a limit of the kernel.
        if let Some(fault) = errors.map(Outcome::from).find(Outcome::is_fault) {
            return Some(fault);
        }
        let mut shared = members.clone();
        shared.retain(|&(_, shape)| harness.kernel_for(entry, shape).is_ok());
        let takes_part = shared.iter().any(|&(_, shape)| supports(shape).is_ok());
        // A fused rung that lacks experts must not take them out of the bare kernels' token.
        let shortens = bare && entry.kernel.fuses() && shared.len() < members.len();
        if takes_part && !shortens && bytes(&shared) as f64 >= LEAST_SHARE * bytes(&all) as f64 {
            *members = shared;
            return None;
        }
        let refusal = members.iter().find_map(|&(_, shape)| supports(shape).err());
        refusal.map(Outcome::from)
    };
    harness.competing().map(&mut admit).collect()
}

/// Drops layers from the end until the device holds the rest. Returns a note if it had to.
fn keep_what_fits(
    scheduler: &Scheduler,
    members: &mut Vec<(&Tensor, Shape)>,
    (layers, at): (&mut Vec<&MixerLayer>, Scenario),
) -> Option<String> {
    let harness = scheduler.harness;
    // Each back end holds the weights as they are, and perhaps repacked, and pads them to a ring.
    let repacks = |entry: &KernelRef| harness.backends[entry.backend].repacks(entry.index);
    let layouts = |entry: &KernelRef| [(entry.backend, false), (entry.backend, repacks(entry))];
    let mut images: HashSet<_> = harness.competing().flat_map(layouts).collect();
    images.extend(harness.readers.first().map(|e| (e.backend, false)));
    let free = harness.device.free_bytes().ok()? / 10 * 9 / images.len();
    let room = free
        .saturating_sub(cold::cold_bytes(harness.info.cache_bytes))
        .max(free / 2);
    let mut stored = 0;
    let fitting = members.iter().position(|(tensor, shape)| {
        stored += shape.stored_bytes();
        let reached = layers.iter().filter(|own| Some(own.layer) <= tensor.layer);
        let carried = reached.filter_map(|own| Some(own.sized(at).ok()?.1 as usize * own.uses()));
        stored + carried.sum::<usize>() > room
    })?;
    let cut_layer = members[fitting].0.layer;
    let whole_layers = members
        .iter()
        .position(|(tensor, _)| tensor.layer == cut_layer);
    members.truncate(whole_layers.filter(|&count| count > 0).unwrap_or(fitting));
    layers.retain(|own| {
        members
            .iter()
            .any(|(tensor, _)| tensor.layer >= Some(own.layer))
    });
    Some(match members.last() {
        Some((last, _)) => format!(
            "the model does not fit in memory: replayed up to {}",
            last.name
        ),
        None => "not even the first tensor fits in memory".to_owned(),
    })
}

fn list_best(kernels: &mut Vec<Kernel>) {
    if kernels.iter().all(|kernel| kernel.origin != Origin::Best) {
        let about = "the fastest rung for each tensor, or for all if that is faster";
        kernels.push(Kernel::new(BEST, about, Origin::Best, Variant::Plain));
    }
}
