//! Schedules a paired comparison. A *start* is one lifetime of the worker processes, with fresh
//! buffers. Each start samples some of the jobs, until all have a verdict or the time is up. A job
//! has a baseline, and a line for each candidate that is compared with the baseline.

use std::time::Duration;

use super::starts::MIN_STARTS;
use super::{Calibrated, Criteria, Sampler, Samples};
use crate::record::{Change, Exclusion, Outcome, Pairing, Verdict};
use crate::support::{Observer, Unit};

/// The share of the time that is planned. The rest is for ending the workers and writing results.
const PLANNED: f64 = 0.98;

/// A job may take this many times as long as its last sampling suggests.
const OVERRUN: f64 = 1.25;

/// A job may need this many times as many further starts as its interval suggests.
const MISJUDGED: f64 = 1.5;

/// What one start of the workers gave a job: for the baseline and then for each candidate, its time
/// in every round, or the outcome that excluded it.
pub type Start = Vec<Result<Vec<f64>, Outcome>>;

/// Samples a job's kernels in turns. The baseline must come first.
pub type SampleFn<'a> = &'a mut dyn FnMut(&mut [Calibrated]) -> Samples;

/// Runs the jobs of a comparison.
pub trait Executor {
    /// The time since the comparison began.
    fn elapsed(&self) -> Duration;

    /// Replaces the workers.
    fn restart(&mut self) {}

    /// Does the work that a job needs only once, before its first samples.
    fn prepare(&mut self, _job: usize) {}

    /// Sets a job up in fresh buffers, and passes its kernels to `sample`.
    fn run(&mut self, job: usize, sample: SampleFn) -> Start;
}

/// How long a job took when it last ran.
#[derive(Clone, Copy, Default)]
struct Cost {
    total: Duration,
    /// The part that was not spent on samples.
    set_up: Duration,
}

/// Samples the lines of each job and estimates their changes. Lines may already have samples.
///
/// A job is begun only if the time left covers the minimum number of starts for it and for the jobs
/// already begun. Even when the time is up, the first job gets one start, and a line whose only start
/// suggests a change gets a second to confirm it.
pub fn compare(
    executor: &mut dyn Executor,
    jobs: &mut [Vec<Pairing>],
    criteria: Criteria,
    time: Duration,
    observer: &dyn Observer,
) {
    let mut costs = vec![Cost::default(); jobs.len()];
    let (mut last_cost, mut restart_time) = (Cost::default(), Duration::ZERO);
    let starts = |lines: &[Pairing]| lines.iter().map(|l| l.starts_us.len()).max().unwrap_or(0);
    let starts_missing = |lines: &[Pairing]| match starts(lines) {
        0 => 0,
        made => MIN_STARTS.saturating_sub(made) as u32,
    };
    for start in 1.. {
        criteria.estimate(jobs);
        let is_open = |&job: &usize| !jobs[job].iter().all(|line| criteria.is_settled(line));
        let mut open = Vec::from_iter((0..jobs.len()).filter(is_open));
        // If the time left cannot settle every job, it goes to the jobs that are nearest to a verdict.
        let to_go = |&job: &usize| {
            let more = jobs[job].iter().map(|line| criteria.starts_to_go(line));
            costs[job].total.as_secs_f64() * more.fold(0.0, f64::max)
        };
        let mut ranked =
            Vec::from_iter(open.extract_if(.., |job| starts(&jobs[*job]) >= MIN_STARTS));
        ranked.sort_by(|a, b| to_go(a).total_cmp(&to_go(b)));
        let mut left = time.saturating_sub(executor.elapsed()).as_secs_f64();
        let fits = |job: &&usize| {
            left -= MISJUDGED * to_go(job);
            left > 0.0
        };
        ranked.truncate(ranked.iter().take_while(fits).count().max(1));
        open.append(&mut ranked);
        open.sort_by_key(|&job| (starts(&jobs[job]) == 0, job));
        observer.stage(&format!("start {start}"), open.len() as u64, Unit::Items);
        let mut any_ran = false;
        for &job in open.iter().take_while(|_| !observer.interrupted()) {
            observer.advance(1);
            let begun = (open.iter()).map(|&job| costs[job].total * starts_missing(&jobs[job]));
            let reserved = begun.sum::<Duration>() + restart_time * (MIN_STARTS as u32 - 1);
            let (is_new, must_restart) = (starts(&jobs[job]) == 0, start > 1 && !any_ran);
            let cost = if is_new { last_cost } else { costs[job] };
            let needed = match starts_missing(&jobs[job]) {
                _ if is_new => reserved + cost.total * MIN_STARTS as u32,
                0 => reserved + cost.total,
                _ => cost.total + restart_time * u32::from(must_restart),
            };
            let is_first = is_new && start == 1 && !any_ran;
            let is_due = is_first || jobs[job].iter().any(awaits_confirmation);
            if executor.elapsed() + needed.mul_f64(OVERRUN) > time.mul_f64(PLANNED) && !is_due {
                continue;
            }
            if must_restart {
                let before = executor.elapsed();
                executor.restart();
                restart_time = executor.elapsed() - before;
            }
            if is_new {
                executor.prepare(job);
            }
            // Sampling for as long as the set-up took wastes at most half of the time, whether the
            // noise within a start or the noise between starts is the larger.
            let budget = cost.set_up + restart_time / open.len() as u32;
            let sampler = Sampler::paired(criteria.tolerance(), budget, criteria.drifts);
            let (before, mut sampling) = (executor.elapsed(), Duration::ZERO);
            let samples = executor.run(job, &mut |kernels| {
                let samples;
                (samples, sampling) = sampler.sample_and_time(kernels);
                samples
            });
            let total = executor.elapsed() - before;
            if add_start(&mut jobs[job], samples) {
                let set_up = total.saturating_sub(sampling);
                last_cost = Cost { total, set_up };
                costs[job] = last_cost;
            }
            any_ran = true;
        }
        if !any_ran {
            break;
        }
    }
}

/// Whether a line's only start gave an interval without zero, and yet no verdict.
fn awaits_confirmation(line: &Pairing) -> bool {
    let seems_changed = |own: Change| own.pct_low > 0.0 || own.pct_high < 0.0;
    let open = line.change.filter(|own| own.verdict == Verdict::Unclear);
    line.starts_us.len() == 1 && line.exclusion.is_none() && open.is_some_and(seems_changed)
}

/// Adds a start to the lines of a job. Returns whether any of them gained samples.
pub fn add_start(lines: &mut [Pairing], start: Start) -> bool {
    let (base, candidates) = start.split_first().expect("a job has a baseline");
    let mut gained = false;
    for (line, new) in lines.iter_mut().zip(candidates) {
        let exclusion = match (base, new) {
            (Err(outcome), new) if !new.as_ref().is_err_and(Outcome::is_fault) => {
                Exclusion::new(false, outcome)
            }
            // A fault that the baseline has too is no regression.
            (Err(outcome), Err(new)) if outcome.status() == new.status() => {
                Exclusion::new(false, outcome)
            }
            (_, Err(outcome)) => Exclusion::new(true, outcome),
            (base, Ok(new)) => {
                let pairs = base.iter().flatten().zip(new).map(|(&a, &b)| [a, b]);
                let pairs = Vec::from_iter(pairs);
                gained |= !pairs.is_empty();
                line.starts_us.extend((!pairs.is_empty()).then_some(pairs));
                continue;
            }
        };
        line.exclusion.get_or_insert(exclusion);
    }
    gained
}
