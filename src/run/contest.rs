//! Several kernels on one job: each is checked, timed in rounds with the others, and checked again.

use std::collections::{HashMap, HashSet};

use super::Bench;
use super::energy::{Meter, NO_ENERGY};
use super::entrant::{Entrant, Prepared, prepare, setback};
use super::roof::Yardstick;
use crate::backend::{Job, Workload};
use crate::measure::{Policy, Rival};
use crate::record::{Cache, Outcome, Rate, Timing};
use crate::stats::{Estimate, median};
use crate::verify::{Input, Reference, judge};

/// From this multiple of the roof up, a cold row gets its note however noisy it is.
const WELL_ABOVE: f64 = 1.01;

/// The note of a cold row that is [`WELL_ABOVE`] the roof, or above it beyond the noise of both.
pub const ABOVE_ROOF: &str = "faster than the roof";

/// The note of a row whose samples often include the host's work, which slows a rival unfairly.
pub const FROM_IDLE: &str = "timed from an idle GPU";

/// Fewer of the samples than this share cannot move their median far.
const MANY_IDLE_STARTS: f64 = 0.25;

/// A job, and what it must give.
pub struct Contest<'a> {
    pub job: &'a Job,
    /// The last is the one that is timed.
    pub inputs: &'a [Input],
    /// For each product, its reference under each input.
    pub references: &'a [&'a [Reference]],
    /// For each product, what a note calls it; none for a job of one.
    pub names: &'a [&'a str],
    pub policy: Policy,
    /// To measure the energy of each entrant that passes.
    pub meter: Option<&'a Meter<'a>>,
}

/// An entrant that has passed its checks so far.
struct Runner {
    entrant: Entrant,
    workload: Box<dyn Workload>,
    passes: usize,
}

impl Contest<'_> {
    /// One outcome for each entrant.
    pub fn hold(
        &self,
        bench: &Bench,
        yardstick: &mut Yardstick,
        mut entrants: Vec<Result<Entrant, Outcome>>,
    ) -> Vec<Outcome> {
        if entrants.iter().all(Result::is_err) {
            return entrants.into_iter().filter_map(Result::err).collect();
        }
        let count = entrants.len();
        entrants.extend(self.readers(bench, &entrants).into_iter().map(Ok));
        let prepared = prepare(bench, self.job, entrants).into_iter().enumerate();
        let qualify = |(index, prepared): (usize, Prepared)| self.qualify(prepared?, index < count);
        let mut runners: Vec<Result<Runner, Outcome>> = prepared.map(qualify).collect();

        let rivals = runners.iter_mut().flatten().map(|runner| Rival {
            timed: &mut *runner.workload,
            passes: runner.passes,
        });
        let (samples, roof) = yardstick.sample(rivals.collect(), self.policy);
        let mut samples = samples.into_iter();
        let sampled = runners.into_iter().map(|runner| {
            let runner = runner?;
            let samples = samples.next().expect("every rival was sampled");
            Ok((runner, samples.map_err(setback)?))
        });
        let mut sampled: Vec<Result<(Runner, Vec<f64>), Outcome>> = sampled.collect();

        let readers = sampled.split_off(count).into_iter().flatten();
        let read_times: HashMap<usize, f64> = readers
            .map(|(reader, samples)| (reader.entrant.bytes, median(&samples)))
            .collect();
        let finish = |sampled: Result<(Runner, _), Outcome>| {
            let (mut runner, samples) = sampled?;
            let read_us = read_times.get(&runner.entrant.bytes).copied();
            let timing = self.finish(&mut runner, samples, read_us, &roof)?;
            self.metered(&mut runner, timing)
        };
        let outcome = |timing: Result<Timing, Outcome>| {
            timing.map_or_else(|outcome| outcome, |timing| Outcome::Ok(Box::new(timing)))
        };
        sampled.into_iter().map(finish).map(outcome).collect()
    }

    /// A read-only kernel for each number of bytes that one of `entrants` reads.
    fn readers(&self, bench: &Bench, entrants: &[Result<Entrant, Outcome>]) -> Vec<Entrant> {
        let mut wanted: HashSet<usize> = entrants.iter().flatten().map(|e| e.bytes).collect();
        let mut readers = Vec::new();
        for entry in &bench.readers {
            if !wanted.is_empty()
                && let Ok(reader) = Entrant::uniform(bench, entry.backend, entry.index, self.job)
                && wanted.remove(&reader.bytes)
            {
                readers.push(reader);
            }
        }
        readers
    }

    /// Sizes the samples, and only then checks: what is checked is what will be timed.
    fn qualify(
        &self,
        (entrant, mut workload): (Entrant, Box<dyn Workload>),
        checked: bool,
    ) -> Result<Runner, Outcome> {
        workload.load(&self.inputs[0].x).map_err(setback)?;
        let passes = self.policy.calibrate(&mut *workload).map_err(setback)?;
        let mut runner = Runner {
            entrant,
            workload,
            passes,
        };
        for (index, input) in self.inputs.iter().enumerate().filter(|_| checked) {
            runner.workload.load(&input.x).map_err(setback)?;
            runner.workload.run().map_err(setback)?;
            self.check(&mut runner, index)?;
        }
        Ok(runner)
    }

    /// Checks what the last run left, under input number `input`, and returns its NMSE.
    fn check(&self, runner: &mut Runner, input: usize) -> Result<Option<f64>, Outcome> {
        let output = runner.workload.output().map_err(setback)?;
        let references: Vec<_> = self.references.iter().map(|each| &each[input]).collect();
        let (precisions, exact) = (&runner.entrant.precisions, self.inputs[input].exact);
        judge(&output, &self.job.products, &references, precisions, exact).map_err(|fault| {
            Outcome::Wrong(match self.names.get(fault.product) {
                Some(name) => format!("{name}: {}", fault.what),
                None => fault.what,
            })
        })
    }

    fn finish(
        &self,
        runner: &mut Runner,
        samples: Vec<f64>,
        read_us: Option<f64>,
        roof: &Rate,
    ) -> Result<Timing, Outcome> {
        let nmse = self.check(runner, self.inputs.len() - 1)?;
        let time = Estimate::of(&samples);
        let gbps = |us: f64| runner.entrant.bytes as f64 / us / 1e3;
        let above_roof = self.job.cache == Cache::Cold
            && (gbps(time.high) > roof.gbps_high || gbps(time.median) > WELL_ABOVE * roof.gbps);
        let from_idle = runner.workload.idle_starts().map_err(setback)? > MANY_IDLE_STARTS;
        let notes = [(above_roof, ABOVE_ROOF), (from_idle, FROM_IDLE)];
        let notes = notes
            .into_iter()
            .filter_map(|(due, note)| due.then_some(note));
        Ok(Timing {
            us: time.median,
            us_low: time.low,
            us_high: time.high,
            samples_us: samples,
            passes: runner.passes,
            roof_gbps: roof.gbps,
            read_us,
            nmse,
            note: Vec::from_iter(notes).join("; "),
            resources: runner.workload.resources(),
            ..Timing::default()
        })
    }

    /// Adds the energy to `timing`, or a note on why there is none. The stint is checked too.
    fn metered(&self, runner: &mut Runner, mut timing: Timing) -> Result<Timing, Outcome> {
        let Some(meter) = self.meter else {
            return Ok(timing);
        };
        match meter
            .measure(&mut *runner.workload, timing.us)
            .map_err(setback)
        {
            Ok(energy) => {
                self.check(runner, self.inputs.len() - 1)?;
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
