//! Several kernels on one job: each is checked, timed in rounds with the others, and checked again.

use std::collections::{HashMap, HashSet};

use super::Harness;
use super::candidate::{Candidate, Prepared, TOO_EARLY, outcome_of, prepare, prepare_in_order};
use super::energy::{Meter, NO_ENERGY};
use super::roof::RoofMonitor;
use crate::backend::{Job, Timed, Workload};
use crate::measure::{Calibrated, Policy};
use crate::paired::{Sampler, Samples};
use crate::record::{Cache, Outcome, Rate, Timing};
use crate::stats::{Estimate, median};
use crate::support::distinct;
use crate::verify::{Input, Reference, Task, judge};

/// From this multiple of the roof up, a cold row gets its note however noisy it is.
const WELL_ABOVE: f64 = 1.01;

/// The note of a cold row that is [`WELL_ABOVE`] the roof, or above it beyond the noise of both.
pub const ABOVE_ROOF: &str = "faster than the roof";

/// The note of a row whose samples often include the host's work, which slows a candidate unfairly.
pub const FROM_IDLE: &str = "timed from an idle GPU";

/// Fewer of the samples than this share cannot move their median far.
const MANY_IDLE_STARTS: f64 = 0.25;

/// A job, and what it must give.
pub struct Benchmark<'a> {
    pub job: &'a Job,
    /// The last is the one that is timed.
    pub inputs: &'a [Input],
    /// For each product, its reference under each input.
    pub references: &'a [&'a [Reference]],
    /// For each product, what a note calls it; none for a job of one.
    pub names: &'a [&'a str],
    pub policy: Policy,
    /// To measure the energy of each candidate that passes.
    pub meter: Option<&'a Meter<'a>>,
}

/// A candidate that has passed its checks so far.
struct Ready {
    candidate: Candidate,
    workload: Box<dyn Workload>,
    passes: usize,
}

fn calibrated(all: &mut [Result<Ready, Outcome>]) -> Vec<Calibrated<'_>> {
    let ready = all.iter_mut().flatten().map(|ready| Calibrated {
        timed: &mut *ready.workload,
        passes: ready.passes,
    });
    ready.collect()
}

/// What one start of the workers gave.
pub struct PairedStart {
    pub samples: Samples,
    pub workloads: Vec<Box<dyn Workload>>,
    pub from_idle: bool,
}

impl Benchmark<'_> {
    /// Samples `sides` against the first, with about `passes` in a sample.
    pub fn paired(
        &self,
        harness: &Harness,
        sides: Vec<Result<Candidate, Outcome>>,
        passes: usize,
        sampler: &mut Sampler,
    ) -> PairedStart {
        // Which side takes its memory first is left to chance too.
        let prepared = prepare_in_order(harness, self.job, sides, sampler.rng.bool());
        let ready = |prepared: Prepared| {
            self.calibrate_and_check(prepared?, |timed| timed.set_passes(passes), true)
        };
        let mut all_ready = Vec::from_iter(prepared.into_iter().map(ready));
        let mut times = match all_ready[0].is_ok() {
            true => sampler.rounds(&mut calibrated(&mut all_ready)).into_iter(),
            false => Vec::new().into_iter(),
        };
        let (mut workloads, mut from_idle) = (Vec::new(), false);
        let finish = |ready: Result<Ready, Outcome>| {
            let mut ready = ready?;
            let times = times.next().unwrap_or(Ok(Vec::new())).map_err(outcome_of)?;
            self.check(&mut ready, self.inputs.len() - 1)?;
            from_idle |= ready.workload.idle_starts().map_err(outcome_of)? > MANY_IDLE_STARTS;
            workloads.push(ready.workload);
            Ok(times)
        };
        PairedStart {
            samples: all_ready.into_iter().map(finish).collect(),
            workloads,
            from_idle,
        }
    }

    /// One outcome for each candidate.
    pub fn run(
        &self,
        harness: &Harness,
        roof_monitor: &mut RoofMonitor,
        mut candidates: Vec<Result<Candidate, Outcome>>,
    ) -> Vec<Outcome> {
        if candidates.iter().all(Result::is_err) {
            return candidates.into_iter().filter_map(Result::err).collect();
        }
        let count = candidates.len();
        candidates.extend(self.readers(harness, &candidates).into_iter().map(Ok));
        let prepared = prepare(harness, self.job, candidates)
            .into_iter()
            .enumerate();
        let calibrate_and_check = |(index, prepared): (usize, Prepared)| {
            let (candidate, workload) = prepared?;
            let like = candidate
                .identity(self.job)
                .filter(|_| self.names.is_empty());
            let known = like.and_then(|like| harness.passes.borrow().get(&like).copied());
            let calibrate = |timed: &mut dyn Timed| match known {
                Some(passes) => timed.set_passes(passes),
                None => self.policy.calibrate(timed),
            };
            let ready =
                self.calibrate_and_check((candidate, workload), calibrate, index < count)?;
            (harness.passes.borrow_mut()).extend(like.map(|like| (like, ready.passes)));
            Ok(ready)
        };
        let mut all_ready: Vec<Result<Ready, Outcome>> =
            prepared.map(calibrate_and_check).collect();

        let (samples, roof) = roof_monitor.sample(calibrated(&mut all_ready), self.policy);
        let mut samples = samples.into_iter();
        let sampled = all_ready.into_iter().map(|ready| {
            let ready = ready?;
            let samples = samples.next().expect("every candidate was sampled");
            Ok((ready, samples.map_err(outcome_of)?))
        });
        let mut sampled: Vec<Result<(Ready, Vec<f64>), Outcome>> = sampled.collect();

        let readers = sampled.split_off(count).into_iter().flatten();
        let read_times: HashMap<usize, f64> = readers
            .map(|(reader, samples)| (reader.candidate.bytes, median(&samples)))
            .collect();
        let finish = |sampled: Result<(Ready, _), Outcome>| {
            let (mut ready, samples) = sampled?;
            let read_us = read_times.get(&ready.candidate.bytes).copied();
            let timing = self.finish(&mut ready, samples, read_us, &roof)?;
            self.metered(&mut ready, timing)
        };
        let outcome = |timing: Result<Timing, Outcome>| {
            timing.map_or_else(|outcome| outcome, |timing| Outcome::Ok(Box::new(timing)))
        };
        sampled.into_iter().map(finish).map(outcome).collect()
    }

    /// A read-only kernel for each number of bytes that one of `candidates` reads.
    fn readers(
        &self,
        harness: &Harness,
        candidates: &[Result<Candidate, Outcome>],
    ) -> Vec<Candidate> {
        let mut wanted: HashSet<usize> = candidates.iter().flatten().map(|e| e.bytes).collect();
        let mut readers = Vec::new();
        for entry in &harness.readers {
            if !wanted.is_empty()
                && let Ok(reader) =
                    Candidate::uniform(harness, entry.backend, entry.index, self.job)
                && wanted.remove(&reader.bytes)
            {
                readers.push(reader);
            }
        }
        readers
    }

    /// Sizes the samples, and only then checks: what is checked is what will be timed.
    fn calibrate_and_check(
        &self,
        (candidate, mut workload): (Candidate, Box<dyn Workload>),
        calibrate: impl Fn(&mut dyn Timed) -> anyhow::Result<usize>,
        checked: bool,
    ) -> Result<Ready, Outcome> {
        workload.load(&self.inputs[0].x).map_err(outcome_of)?;
        let passes = calibrate(&mut *workload).map_err(outcome_of)?;
        let mut ready = Ready {
            candidate,
            workload,
            passes,
        };
        for (index, input) in self.inputs.iter().enumerate().filter(|_| checked) {
            ready.workload.load(&input.x).map_err(outcome_of)?;
            ready.workload.run().map_err(outcome_of)?;
            self.check(&mut ready, index)?;
            // The first input has the tightest bounds.
            if index == 0 && ready.workload.run_late().map_err(outcome_of)? {
                self.check_with(&mut ready, index, |_| TOO_EARLY.into())?;
            }
        }
        Ok(ready)
    }

    /// Checks what the last run left, under input number `input`, and returns its NMSE.
    fn check(&self, ready: &mut Ready, input: usize) -> Result<Option<f64>, Outcome> {
        self.check_with(ready, input, |what| what)
    }

    /// The same, with a fault put in other words.
    fn check_with(
        &self,
        ready: &mut Ready,
        input: usize,
        reword: fn(String) -> String,
    ) -> Result<Option<f64>, Outcome> {
        let output = ready.workload.output().map_err(outcome_of)?;
        let task = Task {
            products: &self.job.products,
            steps: &self.job.steps(&ready.candidate.fusions),
            precisions: &ready.candidate.precisions,
            input: &self.inputs[input],
            references: self.references.iter().map(|each| each.get(input)).collect(),
        };
        judge(&output, &task).map_err(|fault| {
            let notes = [reword(fault.what)]
                .into_iter()
                .chain(self.reference_notes());
            let what = Vec::from_iter(notes).join("; ");
            Outcome::Wrong(match self.names.get(fault.product) {
                Some(name) => format!("{name}: {what}"),
                None => what,
            })
        })
    }

    fn reference_notes(&self) -> Vec<String> {
        distinct((self.job.shapes()).filter_map(|shape| shape.format.reference_note()))
    }

    fn finish(
        &self,
        ready: &mut Ready,
        samples: Vec<f64>,
        read_us: Option<f64>,
        roof: &Rate,
    ) -> Result<Timing, Outcome> {
        let nmse = self.check(ready, self.inputs.len() - 1)?;
        let time = Estimate::of(&samples);
        let gbps = |us: f64| ready.candidate.bytes as f64 / us / 1e3;
        let above_roof = self.job.cache == Cache::Cold
            && (gbps(time.high) > roof.gbps_high || gbps(time.median) > WELL_ABOVE * roof.gbps);
        let from_idle = ready.workload.idle_starts().map_err(outcome_of)? > MANY_IDLE_STARTS;
        let notes = [(above_roof, ABOVE_ROOF), (from_idle, FROM_IDLE)];
        let notes = notes
            .into_iter()
            .filter_map(|(due, note)| due.then_some(note.to_owned()))
            .chain(self.reference_notes());
        Ok(Timing {
            us: time.median,
            us_low: time.low,
            us_high: time.high,
            samples_us: samples,
            passes: ready.passes,
            roof_gbps: roof.gbps,
            read_us,
            nmse,
            note: Vec::from_iter(notes).join("; "),
            resources: ready.workload.resources(),
            ..Timing::default()
        })
    }

    /// Adds the energy to `timing`, or a note on why there is none. The sustained run is checked
    /// too.
    fn metered(&self, ready: &mut Ready, mut timing: Timing) -> Result<Timing, Outcome> {
        let Some(meter) = self.meter else {
            return Ok(timing);
        };
        match meter
            .measure(&mut *ready.workload, timing.us)
            .map_err(outcome_of)
        {
            Ok(energy) => {
                self.check(ready, self.inputs.len() - 1)?;
                timing.energy = Some(energy);
            }
            Err(Outcome::Skipped(reason)) => {
                let separator = if timing.note.is_empty() { "" } else { "; " };
                timing.note += &format!("{separator}{NO_ENERGY}: {reason}");
            }
            Err(fault) => return Err(fault),
        }
        Ok(timing)
    }
}
