//! Which lines are sampled after each start of the workers, until all are settled or time is up.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::estimate::FEWEST_STARTS;
use super::{Rule, Sampler};
use crate::record::{Outcome, Pairing, Setback};
use crate::support::{Observer, Unit};

/// The share of the time that is planned. The rest is for ending the workers and writing results.
const PLANNED: f64 = 0.98;

/// The lines of one job: each of its other sides against the first.
pub type Heat = Range<usize>;

/// For the base and then each line of a heat, a time in each round, or what took it out.
pub type Samples = Vec<Result<Vec<f64>, Outcome>>;

/// Where heats are run.
pub trait Arena {
    /// The time since the comparison began.
    fn elapsed(&self) -> Duration;

    /// Replaces the workers.
    fn restart(&mut self) {}

    /// Does what a heat needs only once, before its first samples.
    fn admit(&mut self, _heat: usize) {}

    /// Samples a heat in fresh buffers.
    fn sample(&mut self, heat: usize, sampler: &mut Sampler) -> Samples;
}

/// What is known of the cost of a heat.
#[derive(Clone, Copy, Default)]
struct Cost {
    visit: Duration,
    /// The part of a visit that is not samples.
    set_up: Duration,
}

/// Fills `lines` with samples and changes. A heat is begun only if `time` allows it, and those
/// before it, enough starts; but the first always is. Lines may come with samples.
pub fn compare(
    arena: &mut dyn Arena,
    (lines, heats): (&mut [Pairing], &[Heat]),
    rule: Rule,
    time: Duration,
    observer: &dyn Observer,
) {
    let mut sampler = Sampler {
        rng: Rng::new(),
        enough: rule.enough,
        patience: Duration::ZERO,
        spent: Duration::ZERO,
    };
    let mut costs = vec![Cost::default(); heats.len()];
    let (mut last, mut restarting) = (Cost::default(), Duration::ZERO);
    let starts = |lines: &[Pairing]| lines.iter().map(|l| l.starts_us.len()).max().unwrap_or(0);
    for round in 0.. {
        rule.estimate(lines);
        let is_open = |&heat: &usize| {
            !lines[heats[heat].clone()]
                .iter()
                .all(|l| rule.is_settled(l))
        };
        let open = Vec::from_iter((0..heats.len()).filter(is_open));
        // The starts that a heat which has been begun still needs.
        let owed = |lines: &[Pairing], heat: usize| match starts(&lines[heats[heat].clone()]) {
            0 => 0,
            made => FEWEST_STARTS.saturating_sub(made) as u32,
        };
        observer.stage(
            &format!("start {}", round + 1),
            open.len() as u64,
            Unit::Items,
        );
        let mut is_fresh = round == 0;
        let mut visited = false;
        for &heat in open.iter().take_while(|_| !observer.interrupted()) {
            let debts = open
                .iter()
                .map(|&heat| costs[heat].visit * owed(lines, heat));
            let debt = debts.sum::<Duration>() + restarting * (FEWEST_STARTS as u32 - 1);
            let is_new = starts(&lines[heats[heat].clone()]) == 0;
            let cost = if is_new { last } else { costs[heat] };
            let needed = match owed(lines, heat) {
                _ if is_new => debt + cost.visit * FEWEST_STARTS as u32,
                0 => debt + cost.visit,
                _ => cost.visit + restarting * u32::from(!is_fresh),
            };
            observer.advance(1);
            // An estimate may be a quarter short.
            let is_first = is_new && round == 0 && !visited;
            if arena.elapsed() + needed.mul_f64(1.25) > time.mul_f64(PLANNED) && !is_first {
                continue;
            }
            if !std::mem::replace(&mut is_fresh, true) {
                let before = arena.elapsed();
                arena.restart();
                restarting = arena.elapsed() - before;
            }
            if is_new {
                arena.admit(heat);
            }
            // Sampling for as long as it took to get there wastes at most half, whichever of the
            // two noises is the larger.
            sampler.patience = cost.set_up + restarting / open.len() as u32;
            sampler.spent = Duration::ZERO;
            let before = arena.elapsed();
            let samples = arena.sample(heat, &mut sampler);
            let visit = arena.elapsed() - before;
            if record(&mut lines[heats[heat].clone()], samples) {
                let set_up = visit.saturating_sub(sampler.spent);
                last = Cost { visit, set_up };
                costs[heat] = last;
            }
            visited = true;
        }
        if !visited {
            break;
        }
    }
    rule.estimate(lines);
}

/// Adds a start to the lines of a heat. Returns whether any of them has gained samples.
pub fn record(lines: &mut [Pairing], samples: Samples) -> bool {
    let (base, others) = samples.split_first().expect("a heat has a base");
    let mut gained = false;
    for (line, new) in lines.iter_mut().zip(others) {
        let setback = match (base, new) {
            (Err(outcome), new) if !new.as_ref().is_err_and(Outcome::is_fault) => {
                Setback::new(false, outcome)
            }
            (_, Err(outcome)) => Setback::new(true, outcome),
            (base, Ok(new)) => {
                let pairs = base.iter().flatten().zip(new).map(|(&a, &b)| [a, b]);
                let pairs = Vec::from_iter(pairs);
                gained |= !pairs.is_empty();
                line.starts_us.extend((!pairs.is_empty()).then_some(pairs));
                continue;
            }
        };
        line.setback.get_or_insert(setback);
    }
    gained
}
