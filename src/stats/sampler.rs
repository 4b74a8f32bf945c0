//! Takes timing samples: how long each is, in what order the subjects take theirs, and when to stop.

use std::iter::zip;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::Estimate;
use crate::support::Unsupported;

/// The fewest samples whose range is a 95% interval for their median.
pub const MIN_ROUNDS: usize = 6;

/// How far a paired comparison may overrun its budget in a start that has only a few pairs so far.
const GRACE: Duration = Duration::from_millis(500);

/// Something that can be timed. A *pass* does its work once, and one sample times a run of passes.
pub trait Timed {
    /// Sets how many passes a run makes. Returns the number chosen, which differs from `wanted`
    /// where keeping the weights cold or a lack of memory requires that.
    fn set_passes(&mut self, wanted: usize) -> Result<usize>;

    /// Makes the passes, and returns the time that they took together. In a cold job no pass finds
    /// its weights in a cache, whatever ran before.
    fn run(&mut self) -> Result<Duration>;

    /// Keeps the device busy with cold passes and nothing else, for `least` or longer without a
    /// break, and returns as soon as they end.
    fn sustain(&mut self, _least: Duration) -> Result<Sustained> {
        bail!(Unsupported("it cannot run without a break".into()))
    }
}

/// Passes made back to back.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sustained {
    pub passes: usize,
    pub time: Duration,
}

impl Sustained {
    /// Calls `replay` with a growing count until one call lasts at least `least`. `replay` times
    /// that many replays of `passes` passes each.
    pub fn lasting(
        least: Duration,
        passes: usize,
        mut replay: impl FnMut(usize) -> Result<Duration>,
    ) -> Result<Self> {
        // The first replay pays for loading, and would make a poor estimate.
        replay(1)?;
        let mut replays = 1;
        loop {
            let time = replay(replays)?;
            if time >= least {
                let passes = replays * passes;
                return Ok(Self { passes, time });
            }
            // A short trial is good only for sizing a longer one.
            let aim = if time < least / 40 { 0.05 } else { 1.04 };
            let growth = aim * least.as_secs_f64() / time.as_secs_f64().max(1e-6);
            replays = (replays as f64 * growth).ceil() as usize;
        }
    }
}

/// For each subject, the microseconds of a pass in every round, or the error that stopped it.
pub type Samples = Vec<Result<Vec<f64>>>;

#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    /// The length that a sample aims at. A sample has at least one pass.
    pub sample: Duration,
    min_rounds: usize,
    pub max_rounds: usize,
    /// A subject has enough samples when half the interval of its median is within this share.
    tolerance: f64,
    /// A subject stops anyway once its samples add up to this. In paired mode all subjects share it.
    budget: Duration,
    mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    /// Each subject stops as soon as its own time is known.
    Separate,
    /// All go on until every time is known, so that a drifting device slows them all alike.
    Together,
    /// All go on until each one's ratio to the first subject, round by round, is known.
    Paired,
}

impl Sampler {
    /// A sampler for one tensor. `drifts` says whether the device's speed drifts.
    pub fn tensor(sample: Duration, drifts: bool) -> Self {
        let (tolerance, mode) = match drifts {
            true => (0.02, Mode::Together),
            false => (0.005, Mode::Separate),
        };
        Self {
            sample,
            min_rounds: MIN_ROUNDS,
            max_rounds: 20,
            tolerance,
            mode,
            budget: 8 * sample,
        }
    }

    /// Takes exactly this many rounds. That suits a figure that is one of many, or that matters little.
    pub fn with_rounds(self, rounds: usize) -> Self {
        Self {
            min_rounds: rounds,
            max_rounds: rounds,
            ..self
        }
    }

    /// For a figure that stands alone in a summary: a token, or the roof.
    pub fn headline(self) -> Self {
        Self {
            sample: Duration::from_millis(10),
            min_rounds: 9,
            max_rounds: 31,
            budget: Duration::from_millis(300),
            ..self
        }
    }

    /// For real decode, where a sample is a whole generation and the builds always take turns.
    pub fn generation(self) -> Self {
        Self {
            min_rounds: MIN_ROUNDS,
            max_rounds: 12,
            mode: Mode::Together,
            budget: Duration::from_secs(3),
            ..self.headline()
        }
    }

    /// For one start of the workers in a paired comparison. All subjects share the `budget`. Where the
    /// device `drifts`, starts differ so much that many short starts tell more than a few long ones.
    pub(super) fn paired(tolerance: f64, budget: Duration, drifts: bool) -> Self {
        Self {
            max_rounds: if drifts { 32 } else { 200 },
            tolerance,
            budget,
            mode: Mode::Paired,
            ..Self::tensor(Duration::ZERO, true)
        }
    }

    /// Warms `timed` up, and gives it as many passes as fill a sample. Returns their number.
    pub fn calibrate(&self, timed: &mut dyn Timed) -> Result<usize> {
        // The first run pays for loading code, and a short run for reading the clock. So approach
        // the sample's length in steps.
        let mut passes = timed.set_passes(1)?;
        timed.run()?;
        for aim in [self.sample / 4, self.sample] {
            let pass = timed.run()?.as_secs_f64().max(1e-9) / passes as f64;
            let wanted = ((aim.as_secs_f64() / pass).round() as usize).max(1);
            if wanted != passes {
                passes = timed.set_passes(wanted)?;
            }
            if pass >= self.sample.as_secs_f64() {
                break;
            }
        }
        Ok(passes)
    }

    /// Calibrates and samples the subjects. Fails if any subject fails.
    pub fn measure<'a>(
        &self,
        subjects: impl IntoIterator<Item = &'a mut dyn Timed>,
    ) -> Result<Vec<Vec<f64>>> {
        let calibrated = subjects.into_iter().map(|timed| {
            let passes = self.calibrate(timed)?;
            Ok(Calibrated { timed, passes })
        });
        let samples = self.sample(&mut calibrated.collect::<Result<Vec<_>>>()?);
        samples.into_iter().collect()
    }

    /// Samples the subjects in rounds. In a round each takes one sample, so drift
    /// falls on all alike, and samples with the same index are from the same moment.
    pub fn sample(&self, subjects: &mut [Calibrated]) -> Samples {
        self.sample_and_time(subjects).0
    }

    /// Like `sample`, but also returns the total time of all the samples.
    pub(super) fn sample_and_time(&self, subjects: &mut [Calibrated]) -> (Samples, Duration) {
        let mut samples: Samples = subjects.iter().map(|_| Ok(Vec::new())).collect();
        let mut spent = vec![Duration::ZERO; subjects.len()];
        for round in 0..self.max_rounds {
            let mut due = self.due(round, &samples, &spent);
            if due.is_empty() {
                break;
            }
            // No subject is always first. A verdict's interval needs the order to be random, and a
            // median is steadiest when the order is balanced.
            let first = round % due.len();
            match self.mode {
                Mode::Paired => fastrand::shuffle(&mut due),
                _ => due.rotate_left(first),
            }
            for index in due {
                let Calibrated { timed, passes } = &mut subjects[index];
                match timed.run() {
                    Ok(time) => {
                        spent[index] += time;
                        let us = time.as_secs_f64().max(1e-9) * 1e6 / *passes as f64;
                        samples[index].iter_mut().for_each(|times| times.push(us));
                    }
                    Err(error) => samples[index] = Err(error),
                }
            }
        }
        (samples, spent.iter().sum())
    }

    /// The stopping rule. Returns the subjects that take a sample in this round.
    fn due(&self, round: usize, samples: &Samples, spent: &[Duration]) -> Vec<usize> {
        let is_early = round < self.min_rounds;
        let times = |index: usize| {
            let spent = match self.mode {
                // Stalls can use up the budget, and leave so few pairs that most of them are stalled.
                Mode::Paired if round < 3 * MIN_ROUNDS => {
                    spent.iter().sum::<Duration>().saturating_sub(GRACE)
                }
                Mode::Paired => spent.iter().sum(),
                _ => spent[index],
            };
            let has_budget = is_early || spent < self.budget;
            samples[index].as_ref().ok().filter(|_| has_budget)
        };
        let figures = |index: usize| match self.mode {
            Mode::Paired if index == 0 => None,
            Mode::Paired => Some(zip(times(index)?, times(0)?).map(|(a, b)| a / b).collect()),
            _ => times(index).cloned(),
        };
        let is_unknown = |own: Vec<f64>| is_early || Estimate::of(&own).spread() > self.tolerance;
        let needs_more = |index: usize| figures(index).is_some_and(is_unknown);
        let all_go_on = self.mode != Mode::Separate && (0..samples.len()).any(needs_more);
        let is_due = |&index: &usize| needs_more(index) || all_go_on && times(index).is_some();
        (0..samples.len()).filter(is_due).collect()
    }
}

/// Something timed, with the passes that [`Sampler::calibrate`] gave it.
pub struct Calibrated<'a> {
    pub timed: &'a mut dyn Timed,
    pub passes: usize,
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// A kernel on virtual time: `pass` gives the microseconds of a pass from the number of runs
    /// that the device has made, and each run costs 6 us more.
    struct Virtual<'a> {
        pass: fn(u32) -> Option<f64>,
        passes: usize,
        runs: &'a Cell<u32>,
    }

    impl Timed for Virtual<'_> {
        fn set_passes(&mut self, wanted: usize) -> Result<usize> {
            self.passes = wanted;
            Ok(wanted)
        }

        fn run(&mut self) -> Result<Duration> {
            let pass = (self.pass)(self.runs.replace(self.runs.get() + 1));
            let pass = pass.ok_or_else(|| anyhow::anyhow!("device lost"))?;
            Ok(Duration::from_secs_f64(
                (6.0 + pass * self.passes as f64) / 1e6,
            ))
        }
    }

    fn sample_all(kernels: &[fn(u32) -> Option<f64>]) -> Samples {
        let sampler = Sampler::tensor(Duration::from_micros(600), false);
        let runs = &Cell::new(0);
        let new = |&pass| Virtual {
            pass,
            passes: 0,
            runs,
        };
        let mut kernels: Vec<_> = kernels.iter().map(new).collect();
        let candidates = kernels.iter_mut().map(|timed| {
            let passes = sampler.calibrate(timed).unwrap();
            Calibrated { timed, passes }
        });
        sampler.sample(&mut candidates.collect::<Vec<_>>())
    }

    fn median(samples: &Result<Vec<f64>>) -> f64 {
        crate::stats::median(samples.as_ref().unwrap())
    }

    #[test]
    fn the_clock_and_a_slow_first_run_leave_a_short_kernel_s_time_alone() {
        let samples = sample_all(&[|run| Some(if run == 0 { 90_000.0 } else { 2.0 })]);
        assert!((2.0..2.025).contains(&median(&samples[0])));
    }

    #[test]
    fn steady_kernels_stop_early_and_noisy_ones_at_the_budget() {
        let samples = sample_all(&[|_| Some(5.0), |run| Some(5.0 + f64::from(run % 3) / 10.0)]);
        let counts = Vec::from_iter(samples.iter().flatten().map(Vec::len));
        assert_eq!(counts[0], 6);
        // The budget is eight samples, and a sample falls a little short of its aim.
        assert!((8..=9).contains(&counts[1]), "{counts:?}");
    }

    #[test]
    fn a_slow_kernel_spends_no_other_s_budget() {
        let samples = sample_all(&[|_| Some(9e4), |run| Some(5.0 + f64::from(run % 3) / 10.0)]);
        assert!(samples[1].as_ref().unwrap().len() >= 8);
    }

    #[test]
    fn drift_falls_on_both_candidates() {
        let drifting: fn(u32) -> Option<f64> = |run| Some(5.0 * (1.0 + f64::from(run) / 100.0));
        let samples = sample_all(&[drifting, drifting]);
        assert!((median(&samples[0]) / median(&samples[1]) - 1.0).abs() < 0.005);
    }

    #[test]
    fn a_candidate_that_fails_leaves_the_others_their_samples() {
        let samples = sample_all(&[|run| (run < 9).then_some(5.0), |_| Some(7.0)]);
        assert_eq!(samples[0].as_ref().unwrap_err().to_string(), "device lost");
        assert!((median(&samples[1]) - 7.0).abs() < 0.08);
    }
}
