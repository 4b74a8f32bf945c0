//! A whole paired comparison on a simulated machine, with virtual time.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;

use crate::record::{Answer, Pairing, Pairings, Variant, Verdict};
use crate::stats::*;
use crate::support::{Silent, normal};

/// How a machine's times stray, each as a share.
#[derive(Clone, Copy)]
struct Noise {
    drifts: bool,
    sample: f64,
    placement: f64,
    /// The slowdown that half of all placements suffer, in the first line only.
    slow_mode: f64,
    /// The chance that a sample takes up to eight times as long.
    stalls: f64,
    /// The amplitude of a slow wave that moves every time.
    wave: f64,
}

const BUSY_CPU: Noise = Noise {
    drifts: true,
    sample: 0.05,
    placement: 0.01,
    slow_mode: 0.0,
    stalls: 0.08,
    wave: 0.4,
};

/// The noise of an H100.
const GPU: Noise = Noise {
    drifts: false,
    sample: 0.003,
    placement: 0.0022,
    slow_mode: 0.0,
    stalls: 0.01,
    wave: 0.02,
};

struct Machine {
    noise: Noise,
    /// For each line, how much slower its new kernel is.
    slowdowns: Vec<f64>,
    /// The machine's random numbers, and the seconds that have passed.
    state: RefCell<(Rng, f64)>,
}

struct Kernel<'a>(&'a Machine, f64);

impl Timed for Kernel<'_> {
    fn set_passes(&mut self, _: usize) -> Result<usize> {
        Ok(1)
    }

    fn run(&mut self) -> Result<Duration> {
        let (noise, (rng, now)) = (self.0.noise, &mut *self.0.state.borrow_mut());
        let stall = if rng.f64() < noise.stalls { 7.0 } else { 0.0 };
        let strays = noise.sample * f64::from(normal(rng)) + noise.wave * now.sin();
        let seconds = self.1 * strays.exp() * (1.0 + stall * rng.f64());
        *now += seconds;
        Ok(Duration::from_secs_f64(seconds))
    }
}

impl Executor for Machine {
    fn elapsed(&self) -> Duration {
        Duration::from_secs_f64(self.state.borrow().1)
    }

    fn restart(&mut self) {
        self.state.get_mut().1 += if self.noise.drifts { 0.2 } else { 0.4 };
    }

    fn run(&mut self, job: usize, sample: SampleFn) -> Start {
        let ((rng, now), noise) = (self.state.get_mut(), self.noise);
        let pass = if noise.drifts { 0.01 } else { 0.004 };
        *now += if noise.drifts { 0.5 } else { 0.05 };
        let placed = |slowdown: f64| {
            let is_slow = noise.slow_mode > 0.0 && job == 0 && rng.bool();
            let pass = pass * (1.0 + f64::from(is_slow) * noise.slow_mode);
            pass * (1.0 + slowdown) * (1.0 + noise.placement * f64::from(normal(rng)))
        };
        let mut kernels = [0.0, self.slowdowns[job]]
            .map(placed)
            .map(|s| Kernel(self, s));
        let mut sides = kernels
            .each_mut()
            .map(|timed| Calibrated { timed, passes: 1 });
        let samples = sample(&mut sides).into_iter();
        samples.map(|times| Ok(times.unwrap())).collect()
    }
}

/// Runs a comparison, and returns its result and the virtual seconds that it took.
fn simulate(noise: Noise, slowdowns: &[f64], limit: f64, time: u64, seed: u64) -> (Pairings, f64) {
    let line = Pairing {
        repeat: None,
        subject: "token".into(),
        type_name: "q4_0".into(),
        variant: Variant::Plain,
        batch: 1,
        draft: 1,
        kv: None,
        threads: None,
        base: "base".into(),
        new: "new".into(),
        bytes: 1,
        roof_gbps: 1.0,
        change: None,
        exclusion: None,
        starts_us: Vec::new(),
    };
    let mut jobs = vec![vec![line]; slowdowns.len()];
    fastrand::seed(!seed);
    let mut machine = Machine {
        noise,
        slowdowns: slowdowns.to_vec(),
        state: RefCell::new((Rng::with_seed(seed), 0.0)),
    };
    let criteria = Criteria::new(noise.drifts, None, limit);
    let time = Duration::from_secs(time);
    compare(&mut machine, &mut jobs, criteria, time, &Silent);
    let (thresholds, lines) = (criteria.thresholds, jobs.concat());
    (
        Pairings::new(thresholds, lines),
        machine.elapsed().as_secs_f64(),
    )
}

fn called(pairings: &Pairings, verdicts: &[Verdict]) -> Vec<usize> {
    let is_called = |line: &Pairing| line.change.is_some_and(|c| verdicts.contains(&c.verdict));
    let lines = pairings.lines.iter().enumerate();
    lines
        .filter(|(_, l)| is_called(l))
        .map(|(i, _)| i)
        .collect()
}

#[test]
fn an_unchanged_kernel_passes_through_stalls_and_drift() {
    for (noise, limit) in [(BUSY_CPU, 3.0), (GPU, 0.0)] {
        let runs = Vec::from_iter((0..100).map(|seed| simulate(noise, &[0.0], limit, 25, seed).0));
        let moved = |run: &&Pairings| !called(run, &[Verdict::Slower, Verdict::Faster]).is_empty();
        assert!(runs.iter().filter(moved).count() <= 1);
        let passed = |run: &&Pairings| run.answer() == Some(Answer::NoRegression);
        assert!(runs.iter().filter(passed).count() >= if noise.drifts { 85 } else { 95 });
    }
}

#[test]
fn a_line_whose_starts_fall_into_two_modes_is_not_called_changed() {
    let noise = Noise {
        sample: 0.01,
        placement: 0.003,
        slow_mode: 0.06,
        ..BUSY_CPU
    };
    let is_moved = |&seed: &u64| {
        let run = simulate(noise, &[0.0; 4], 0.0, 50, seed).0;
        !called(&run, &[Verdict::Slower, Verdict::Faster]).is_empty()
    };
    let moved = (0..300).filter(is_moved).count();
    assert!(moved < 3, "{moved}");
}

#[test]
fn one_start_that_doubles_a_time_on_a_cpu_is_no_change() {
    let verdict = |ratios: &[f64]| {
        let mut jobs = [simulate(GPU, &[0.0], 0.0, 1, 1).0.lines];
        jobs[0][0].starts_us = ratios.iter().map(|&new| vec![[1.0, new]; 9]).collect();
        Criteria::new(true, None, 0.0).estimate(&mut jobs);
        jobs[0][0].change.unwrap().verdict
    };
    for ratios in [&[2.0][..], &[0.5], &[2.0, 1.0], &[2.0, 1.0, 1.0]] {
        assert_eq!(verdict(ratios), Verdict::Unclear, "{ratios:?}");
    }
    assert_eq!(verdict(&[2.0, 2.0]), Verdict::Slower);

    // A real change gets its second start even if the time is up.
    let (run, _) = simulate(BUSY_CPU, &[1.0], 0.0, 0, 1);
    assert_eq!(called(&run, &[Verdict::Slower]), [0]);
    assert_eq!(run.lines[0].starts_us.len(), 2);
}

#[test]
fn a_small_slowdown_is_found_and_lies_in_its_interval() {
    for (noise, slowdown, limit) in [(BUSY_CPU, 0.05, 3.0), (GPU, 0.01, 0.0)] {
        let is_found = |&seed: &u64| {
            let run = simulate(noise, &[slowdown], limit, 25, seed).0;
            let change = run.lines[0].change.unwrap();
            run.answer() == Some(Answer::Regression)
                && (change.pct_low..change.pct_high).contains(&(100.0 * slowdown))
        };
        assert!((0..100).filter(is_found).count() >= 93);
    }
}

#[test]
fn time_that_cannot_settle_every_line_still_finds_a_slowdown() {
    let noise = Noise {
        placement: 0.012,
        ..BUSY_CPU
    };
    let is_found = |&seed: &u64| {
        simulate(noise, &[0.05; 7], 0.0, 42, seed).0.answer() == Some(Answer::Regression)
    };
    let found = (0..100).filter(is_found).count();
    assert!(found >= 90, "{found}");
}

#[test]
fn a_worker_that_is_killed_for_memory_is_no_regression() {
    let mut run = simulate(GPU, &[0.0], 0.0, 25, 1).0;
    let killed = crate::record::Outcome::Failed("the worker was killed (SIGKILL)".into());
    add_start(&mut run.lines, vec![Ok(vec![1.0]), Err(killed)]);
    assert_eq!(run.answer(), Some(Answer::CannotTell));
}

#[test]
fn builds_that_cannot_take_turns_for_lack_of_memory_are_no_pass() {
    let mut run = simulate(GPU, &[0.0, 0.0], 0.0, 25, 1).0;
    assert_ne!(run.answer(), Some(Answer::CannotTell));
    let apart = || Err(crate::record::Outcome::Skipped(crate::record::APART.into()));
    add_start(&mut run.lines[..1], vec![apart(), apart()]);
    assert_eq!(run.answer(), Some(Answer::CannotTell));
}

#[test]
fn one_slow_line_of_two_hundred_is_called_and_no_other() {
    let mut slowdowns = [0.0; 200];
    slowdowns[77] = 0.015;
    for seed in 0..3 {
        let (run, seconds) = simulate(GPU, &slowdowns, 0.0, 85, seed);
        assert_eq!(called(&run, &[Verdict::Slower, Verdict::Faster]), [77]);
        assert_eq!(called(&run, &[Verdict::Same]).len(), 199);
        assert!(seconds < 85.0);
    }
}

#[test]
fn too_little_time_goes_to_some_lines_and_leaves_no_verdict_on_the_others() {
    let (run, seconds) = simulate(BUSY_CPU, &[0.0; 50], 0.0, 20, 1);
    assert!(seconds < 20.0, "{seconds}");
    let starts = Vec::from_iter(run.lines.iter().map(|line| line.starts_us.len()));
    assert!(starts[0] >= 3 && starts[49] == 0, "{starts:?}");
    assert_eq!(run.answer(), Some(Answer::CannotTell));
}

#[test]
fn on_a_gpu_a_change_far_beyond_any_placement_needs_one_start() {
    let (run, _) = simulate(GPU, &[-0.5], 0.0, 25, 1);
    assert_eq!(called(&run, &[Verdict::Faster]), [0]);
    assert_eq!(run.lines[0].starts_us.len(), 1);
}
