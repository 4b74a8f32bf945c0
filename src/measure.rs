//! The sampling policy: how long a sample is, in what order candidates take theirs, and when to
//! stop.

use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::stats::Estimate;
use crate::support::Unsupported;

/// The fewest samples whose range is a 95% interval for their median.
pub const FEWEST_ROUNDS: usize = 6;

/// Something that can be timed.
pub trait Timed {
    /// Sets how many passes a run makes. Returns the number chosen, which is another where the
    /// cold rule or the memory needs it.
    fn set_passes(&mut self, wanted: usize) -> Result<usize>;

    /// Makes the passes, and returns the time that they took together. In a cold job none finds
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
    /// Calls `replay`, which times a number of replays of `passes` passes, until it takes `least`.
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

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The length that a sample aims at. It holds at least one pass.
    pub sample: Duration,
    min_rounds: usize,
    max_rounds: usize,
    /// A candidate has enough samples when half of its interval is within this share of its median.
    tight: f64,
    /// Whether all are sampled until all have enough, as it must where the device's speed drifts.
    together: bool,
    /// A candidate stops anyway when its own samples add up to this.
    budget: Duration,
}

impl Policy {
    /// For one tensor, on a device whose speed `drifts` or does not.
    pub fn tensor(sample: Duration, drifts: bool) -> Self {
        Self {
            sample,
            min_rounds: FEWEST_ROUNDS,
            max_rounds: 20,
            tight: if drifts { 0.02 } else { 0.005 },
            together: drifts,
            budget: 8 * sample,
        }
    }

    /// With this many rounds and no more: for a figure that is one of many, or that little rests on.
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
            min_rounds: FEWEST_ROUNDS,
            max_rounds: 12,
            together: true,
            budget: Duration::from_secs(3),
            ..self.headline()
        }
    }

    pub fn most_rounds(&self) -> u64 {
        self.max_rounds as u64
    }

    /// Warms `timed` up, and gives it as many passes as fill a sample. Returns their number.
    pub fn calibrate(&self, timed: &mut dyn Timed) -> Result<usize> {
        // The first run pays for loading code, and a short one for the clock: close in by steps.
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

    /// Samples the candidates in rounds, so that drift falls on all alike. Returns for each the
    /// microseconds a pass in every round, or the error that took it out of the rounds.
    pub fn sample(&self, candidates: &mut [Calibrated]) -> Vec<Result<Vec<f64>>> {
        let mut samples: Vec<Result<Vec<f64>>> =
            candidates.iter().map(|_| Ok(Vec::new())).collect();
        let mut spent = vec![Duration::ZERO; candidates.len()];
        for round in 0..self.max_rounds {
            let is_early = round < self.min_rounds;
            let may_go_on = |&i: &usize| samples[i].is_ok() && (is_early || spent[i] < self.budget);
            let is_loose = |times: &Vec<f64>| is_early || Estimate::of(times).spread() > self.tight;
            let is_unsettled = |&i: &usize| samples[i].iter().any(is_loose);
            let mut due = Vec::from_iter((0..candidates.len()).filter(may_go_on));
            if !due.iter().any(is_unsettled) {
                break;
            }
            due.retain(|i| self.together || is_unsettled(i));
            // Each round starts one candidate later, so that none is always first.
            let first = round % due.len();
            due.rotate_left(first);
            for index in due {
                let (candidate, Ok(times)) = (&mut candidates[index], &mut samples[index]) else {
                    continue;
                };
                match candidate.timed.run() {
                    Ok(time) => {
                        spent[index] += time;
                        times.push(time.as_secs_f64() * 1e6 / candidate.passes as f64);
                    }
                    Err(error) => samples[index] = Err(error),
                }
            }
        }
        samples
    }
}

/// Something timed, with the passes that [`Policy::calibrate`] gave it.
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

    fn race(kernels: &[fn(u32) -> Option<f64>]) -> Vec<Result<Vec<f64>>> {
        let policy = Policy::tensor(Duration::from_micros(600), false);
        let runs = &Cell::new(0);
        let new = |&pass| Virtual {
            pass,
            passes: 0,
            runs,
        };
        let mut kernels: Vec<_> = kernels.iter().map(new).collect();
        let candidates = kernels.iter_mut().map(|timed| {
            let passes = policy.calibrate(timed).unwrap();
            Calibrated { timed, passes }
        });
        policy.sample(&mut candidates.collect::<Vec<_>>())
    }

    fn median(samples: &Result<Vec<f64>>) -> f64 {
        crate::stats::median(samples.as_ref().unwrap())
    }

    #[test]
    fn the_clock_and_a_slow_first_run_leave_a_short_kernel_s_time_alone() {
        let samples = race(&[|run| Some(if run == 0 { 90_000.0 } else { 2.0 })]);
        assert!((2.0..2.025).contains(&median(&samples[0])));
    }

    #[test]
    fn steady_kernels_stop_early_and_noisy_ones_at_the_budget() {
        let samples = race(&[|_| Some(5.0), |run| Some(5.0 + f64::from(run % 3) / 10.0)]);
        let counts = Vec::from_iter(samples.iter().flatten().map(Vec::len));
        assert_eq!(counts[0], 6);
        // The budget is eight samples, and a sample falls a little short of its aim.
        assert!((8..=9).contains(&counts[1]), "{counts:?}");
    }

    #[test]
    fn a_slow_kernel_spends_no_other_s_budget() {
        let samples = race(&[|_| Some(9e4), |run| Some(5.0 + f64::from(run % 3) / 10.0)]);
        assert!(samples[1].as_ref().unwrap().len() >= 8);
    }

    #[test]
    fn drift_falls_on_both_candidates() {
        let drifting: fn(u32) -> Option<f64> = |run| Some(5.0 * (1.0 + f64::from(run) / 100.0));
        let samples = race(&[drifting, drifting]);
        assert!((median(&samples[0]) / median(&samples[1]) - 1.0).abs() < 0.005);
    }

    #[test]
    fn a_candidate_that_fails_leaves_the_others_their_samples() {
        let samples = race(&[|run| (run < 9).then_some(5.0), |_| Some(7.0)]);
        assert_eq!(samples[0].as_ref().unwrap_err().to_string(), "device lost");
        assert!((median(&samples[1]) - 7.0).abs() < 0.08);
    }
}
