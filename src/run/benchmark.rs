//! Several kernels on one job: each is checked, timed in rounds with the others, and checked again.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use itertools::{Itertools, chain};

use super::Harness;
use super::candidate::{Candidate, Prepared, TOO_EARLY, prepare};
use super::energy::{Meter, NO_ENERGY};
use super::roof::RoofMonitor;
use crate::backend::{Job, Timed, Workload};
use crate::record::{Outcome, Timing};
use crate::stats::{self, Calibrated, SampleFn, Sampler, median};
use crate::support::distinct;
use crate::verify::{Input, Passed, Reference, Task, judge};

/// The note of a row whose samples often include the host's work, which slows a candidate unfairly.
pub const FROM_IDLE: &str = "timed from an idle GPU";

/// If fewer than this share of the samples start from an idle GPU, they cannot move the median far.
const MANY_IDLE_STARTS: f64 = 0.25;

/// A job, with the inputs and the references that its results are checked against.
pub struct Benchmark<'a> {
    pub job: &'a Job,
    /// The last input is the one that is timed.
    pub inputs: &'a [Input],
    /// For each product, its reference under each input.
    pub references: &'a [&'a [Reference]],
    /// The names that notes use for each product and then each mixer. Empty except in a token replay.
    pub names: &'a [&'a str],
    pub sampler: Sampler,
    /// If set, measures the energy of each candidate that passes.
    pub meter: Option<&'a Meter<'a>>,
}

/// A candidate that has passed its checks so far.
pub struct Ready {
    candidate: Candidate,
    pub workload: Box<dyn Workload>,
    passes: usize,
    /// The microseconds of a pass in each round. Sampling sets this, `nmse` and `from_idle`.
    pub samples: Vec<f64>,
    nmse: Option<f64>,
    /// Whether many samples included the host's work.
    pub from_idle: bool,
    passed: Rc<Passed>,
}

/// Samples the candidates that are still ready. A candidate that fails gets an outcome instead.
fn take_samples(all: &mut [Result<Ready, Outcome>], sample: SampleFn) {
    let subjects = all.iter_mut().flatten().map(|ready| Calibrated {
        timed: &mut *ready.workload,
        passes: ready.passes,
    });
    let samples = sample(&mut Vec::from_iter(subjects));
    for (result, samples) in all.iter_mut().filter(|own| own.is_ok()).zip(samples) {
        match (samples, &mut *result) {
            (Ok(samples), Ok(ready)) => ready.samples = samples,
            (Err(error), _) => *result = Err(error.into()),
            (_, Err(_)) => {}
        }
    }
}

impl Benchmark<'_> {
    /// Checks and samples the `sides` of a comparison, with about `passes` in a sample.
    pub fn paired(
        &self,
        harness: &Harness,
        sides: Vec<Result<Candidate, Outcome>>,
        passes: usize,
        sample: SampleFn,
    ) -> Vec<Result<Ready, Outcome>> {
        let prepared = prepare(harness, self.job, sides, Some(passes));
        let ready = |prepared: Prepared| {
            self.calibrate_and_check(harness, prepared?, |timed| timed.set_passes(passes), true)
        };
        let mut all = Vec::from_iter(prepared.into_iter().map(ready));
        if all[0].is_ok() {
            take_samples(&mut all, sample);
        }
        let checked = |mut ready: Ready| self.check_again(&mut ready).map(|()| ready);
        all.into_iter().map(|own| checked(own?)).collect()
    }

    /// Checks and times the candidates, and returns an outcome for each.
    pub fn run(
        &self,
        harness: &Harness,
        roof_monitor: &mut RoofMonitor,
        candidates: Vec<Result<Candidate, Outcome>>,
    ) -> Vec<Outcome> {
        self.run_each(harness, roof_monitor, candidates, 1)
            .remove(0)
    }

    /// Like `run`, but samples the same workloads `visits` times, and returns each visit's outcomes.
    pub fn run_each(
        &self,
        harness: &Harness,
        roof_monitor: &mut RoofMonitor,
        mut candidates: Vec<Result<Candidate, Outcome>>,
        visits: usize,
    ) -> Vec<Vec<Outcome>> {
        if candidates.iter().all(Result::is_err) {
            return vec![candidates.into_iter().filter_map(Result::err).collect(); visits];
        }
        let count = candidates.len();
        candidates.extend(self.readers(harness, &candidates).into_iter().map(Ok));
        let prepared = prepare(harness, self.job, candidates, None);
        let calibrate_and_check = |(index, prepared): (usize, Prepared)| {
            let (candidate, workload) = prepared?;
            let like = candidate
                .identity(self.job)
                .filter(|_| self.names.is_empty());
            let known = like.and_then(|like| harness.passes.borrow().get(&like).copied());
            let calibrate = |timed: &mut dyn Timed| match known {
                Some(passes) => timed.set_passes(passes),
                None => self.sampler.calibrate(timed),
            };
            let ready =
                self.calibrate_and_check(harness, (candidate, workload), calibrate, index < count)?;
            (harness.passes.borrow_mut()).extend(like.map(|like| (like, ready.passes)));
            Ok(ready)
        };
        let mut all = Vec::from_iter(prepared.into_iter().enumerate().map(calibrate_and_check));
        let mut visit = |index| {
            take_samples(&mut all, &mut |all| roof_monitor.sample(all, self.sampler));
            let (all, readers) = all.split_at_mut(count);
            let read_times: HashMap<usize, f64> = (readers.iter().flatten())
                .map(|reader| (reader.candidate.bytes, median(&reader.samples)))
                .collect();
            let finish = |ready: &mut Ready| {
                self.check_again(ready)?;
                let timing = Timing {
                    read_us: read_times.get(&ready.candidate.bytes).copied(),
                    ..self.timing(ready, roof_monitor)
                };
                if index == 0 {
                    self.metered(ready, timing)
                } else {
                    Ok(timing)
                }
            };
            let outcome = |own: &mut Result<Ready, Outcome>| match own
                .as_mut()
                .map_err(|end| end.clone())
                .and_then(finish)
            {
                Ok(timing) => Outcome::Ok(Box::new(timing)),
                Err(end) => {
                    *own = Err(end.clone());
                    end
                }
            };
            all.iter_mut().map(outcome).collect()
        };
        (0..visits).map(&mut visit).collect()
    }

    /// A read-only kernel for each number of bytes that one of `candidates` reads.
    fn readers(
        &self,
        harness: &Harness,
        candidates: &[Result<Candidate, Outcome>],
    ) -> Vec<Candidate> {
        let mut wanted: HashSet<usize> = candidates.iter().flatten().map(|e| e.bytes).collect();
        let reader = |entry| {
            let reader = (!wanted.is_empty()).then(|| Candidate::uniform(harness, entry, self.job));
            reader?.ok().filter(|reader| wanted.remove(&reader.bytes))
        };
        // The read-only kernels read only weights, so a job with mixers gets none.
        let readers = harness
            .readers
            .iter()
            .filter(|_| self.job.mixers.is_empty());
        readers.filter_map(reader).collect()
    }

    /// Sizes the samples, and only then checks: what is checked is what will be timed.
    fn calibrate_and_check(
        &self,
        harness: &Harness,
        (candidate, mut workload): (Candidate, Box<dyn Workload>),
        calibrate: impl Fn(&mut dyn Timed) -> anyhow::Result<usize>,
        checked: bool,
    ) -> Result<Ready, Outcome> {
        workload.load(&self.inputs[0].x)?;
        let passes = calibrate(&mut *workload)?;
        let mut ready = Ready {
            candidate,
            workload,
            passes,
            samples: Vec::new(),
            nmse: None,
            from_idle: false,
            passed: Rc::clone(&harness.passed),
        };
        for (index, input) in self.inputs.iter().enumerate().filter(|_| checked) {
            ready.workload.load(&input.x)?;
            ready.workload.run()?;
            self.check(&mut ready, index, None)?;
            // The first input has the tightest bounds.
            if index == 0 && ready.workload.run_late()? {
                self.check(&mut ready, index, Some(TOO_EARLY))?;
            }
        }
        Ok(ready)
    }

    /// Checks the last sample's output, and records its NMSE and whether many samples began from idle.
    fn check_again(&self, ready: &mut Ready) -> Result<(), Outcome> {
        ready.nmse = self.check(ready, self.inputs.len() - 1, None)?;
        ready.from_idle = ready.workload.idle_starts()? > MANY_IDLE_STARTS;
        Ok(())
    }

    /// Checks what the last run left, under input number `input`, and returns its NMSE. A known
    /// `cause` replaces the description of a wrong result.
    fn check(
        &self,
        ready: &mut Ready,
        input: usize,
        cause: Option<&str>,
    ) -> Result<Option<f64>, Outcome> {
        let output = ready.workload.output()?;
        let task = Task {
            products: &self.job.products,
            steps: &self.job.steps(&ready.candidate.fusions),
            precisions: &ready.candidate.precisions,
            input: &self.inputs[input],
            references: self.references.iter().map(|each| each.get(input)).collect(),
        };
        let with_mixers = |nmse: Option<f64>| {
            let of_mixers = ready.passed.judge_mixers(&output, self.job, &task)?;
            Ok(nmse.into_iter().chain(of_mixers).reduce(f64::max))
        };
        judge(&output, &task)
            .and_then(with_mixers)
            .map_err(|fault| {
                let what = cause.map_or(fault.what, String::from);
                let what = chain([what], self.reference_notes()).join("; ");
                Outcome::Wrong(match self.names.get(fault.product) {
                    Some(name) => format!("{name}: {what}"),
                    None => what,
                })
            })
    }

    fn reference_notes(&self) -> Vec<String> {
        distinct((self.job.shapes()).filter_map(|shape| shape.format.reference_note()))
    }

    fn timing(&self, ready: &Ready, roof: &RoofMonitor) -> Timing {
        let mut time = stats::timing(ready.samples.clone(), ready.passes, roof.rate.gbps);
        roof.hold(&mut time);
        let from_idle = ready.from_idle.then(|| FROM_IDLE.to_owned());
        Timing {
            nmse: ready.nmse,
            note: chain(from_idle, self.reference_notes()).join("; "),
            resources: ready.workload.resources(),
            ..time
        }
    }

    /// Adds the energy to `timing`, or a note on why there is none. The sustained run is checked
    /// too.
    fn metered(&self, ready: &mut Ready, mut timing: Timing) -> Result<Timing, Outcome> {
        let Some(meter) = self.meter else {
            return Ok(timing);
        };
        let energy = meter.measure(&mut *ready.workload, timing.us);
        match energy.map_err(Outcome::from) {
            Ok(energy) => {
                self.check(ready, self.inputs.len() - 1, None)?;
                timing.energy = Some(energy);
            }
            Err(Outcome::Skipped(reason)) => timing.add_note(&format!("{NO_ENERGY}: {reason}")),
            Err(fault) => return Err(fault),
        }
        Ok(timing)
    }
}
