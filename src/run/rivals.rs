//! Kernels that are rivals, timed against each other in pairs: builds of ggml, or `--cu` variants.

use std::time::{Duration, Instant};

use super::benchmark::Benchmark;
use super::candidate::Candidate;
use super::harness::KernelRef;
use super::{Harness, Log, RoofMonitor};
use crate::backend::{Job, Workload};
use crate::paired::{self, Arena, Rule, Sampler, Samples};
use crate::record::{DeviceKind, Kernel, Origin, Outcome, Pairing, Pairings, Run, Variant};
use crate::support::distinct;
use crate::verify::{Input, Reference};

/// What a sample would take at the roof, unless one pass is longer.
const SAMPLE_AT_ROOF_US: f64 = 400.0;

/// The same where a sample includes the wait for its first submission.
const FROM_IDLE_AT_ROOF_US: f64 = 2000.0;

/// Kernels below this share of the roof get fewer passes, and not longer samples.
const SLOW_SHARE: f64 = 0.4;

/// How far to take a paired comparison. `None` leaves it to the device.
#[derive(Clone, Copy, Default)]
pub struct Effort {
    pub precision_pct: Option<f64>,
    pub time: Option<Duration>,
    pub fail_slower_pct: f64,
}

impl Effort {
    pub(super) fn rule(self, run: &Run) -> Rule {
        let drifts = run.device.kind.drifts();
        Rule::new(drifts, self.precision_pct, self.fail_slower_pct)
    }

    /// For this many jobs.
    pub(super) fn time(self, run: &Run, jobs: usize) -> Duration {
        let (first, further) = match run.device.kind {
            DeviceKind::Cuda => (9.0, 0.49),
            _ => (28.0, 3.0),
        };
        let seconds = first + further * jobs.saturating_sub(1) as f64;
        self.time.unwrap_or(Duration::from_secs_f64(seconds))
    }
}

/// A job, and the kernels that meet on it.
pub struct Contest {
    pub job: Job,
    /// For each product, its reference under each of [`Input::pair`].
    pub references: Vec<Vec<Reference>>,
    /// The base first.
    pub sides: Vec<Result<Candidate, Outcome>>,
}

/// Entries of a harness, of which the first is the base of the others.
pub struct Rivals<'a> {
    pub variant: Variant,
    pub sides: Vec<&'a KernelRef>,
}

impl<'a> Rivals<'a> {
    /// For each variant, the builds' kernels, and apart from them the user's.
    pub fn among(harness: &'a Harness) -> Vec<Self> {
        let entries = || harness.entries.iter();
        let is_rival = |kernel: &&Kernel| matches!(kernel.origin, Origin::Ggml | Origin::User);
        // A user's kernel may choose its layout by a macro, and is a rival all the same.
        let kind = |kernel: &Kernel| match kernel.origin {
            Origin::User if !kernel.fuses() => (Origin::User, Variant::Plain),
            origin => (origin, kernel.variant),
        };
        let kinds = distinct(entries().map(|e| &e.kernel).filter(is_rival).map(kind));
        let of_kind = |own: (Origin, Variant)| Self {
            variant: own.1,
            sides: entries().filter(|e| kind(&e.kernel) == own).collect(),
        };
        let groups = kinds.into_iter().map(of_kind);
        groups.filter(|group| group.sides.len() > 1).collect()
    }

    /// A line for each side but the base, with no samples yet.
    pub fn lines(
        &self,
        run: &Run,
        subject: &str,
        type_name: &str,
        job: (usize, u64),
    ) -> Vec<Pairing> {
        let names = Vec::from_iter(self.sides.iter().map(|side| &*side.kernel.name));
        lines(run, (subject, type_name, self.variant), job, &names)
    }
}

/// A line for each of `names` but the first, for a job of this batch and these bytes.
pub(super) fn lines(
    run: &Run,
    (subject, type_name, variant): (&str, &str, Variant),
    (batch, bytes): (usize, u64),
    names: &[&str],
) -> Vec<Pairing> {
    let roof = run.roofs.last().expect("the roof comes first");
    let line = |new: &&str| Pairing {
        subject: subject.into(),
        type_name: type_name.into(),
        variant,
        batch,
        threads: roof.threads,
        base: names[0].into(),
        new: (*new).into(),
        bytes,
        roof_gbps: roof.read_gbps,
        change: None,
        setback: None,
        starts_us: Vec::new(),
    };
    names[1..].iter().map(line).collect()
}

/// Compares each heat's lines in `arena`, and adds them to the run.
pub(super) fn settle(
    arena: &mut dyn Arena,
    heats: Vec<Vec<Pairing>>,
    effort: Effort,
    log: &mut Log,
) {
    let (rule, time) = (effort.rule(log.run), effort.time(log.run, heats.len()));
    let mut end = 0;
    let place = |lines: &Vec<Pairing>| {
        end += lines.len();
        end - lines.len()..end
    };
    let (places, mut lines) = (Vec::from_iter(heats.iter().map(place)), heats.concat());
    paired::compare(arena, (&mut lines, &places), rule, time, log.observer);
    let pairings = log.run.pairings.get_or_insert(Pairings {
        aim: rule.aim,
        lines: Vec::new(),
    });
    pairings.lines.extend(lines);
}

/// Contests on a harness, each made when it is first needed.
pub struct Contests<'a, F> {
    harness: &'a Harness,
    monitor: &'a mut RoofMonitor,
    make: F,
    made: Vec<Option<Contest>>,
    /// Whether each has passed on the exact x, which need not be repeated.
    checked: Vec<bool>,
    /// The last contest's workloads, and where its first weights lie. While they live, a back end
    /// need not upload the same weights again for another batch.
    held: (Vec<Box<dyn Workload>>, *const u8),
    seed: u64,
    roof_gbps: f64,
    /// The base's share of the roof in the last contest, which is the guess for the next.
    share: f64,
    began: Instant,
    /// Whether a sample has included the host's work.
    pub from_idle: bool,
}

impl<'a, F: FnMut(usize) -> Contest> Contests<'a, F> {
    pub fn new(
        (harness, monitor): (&'a Harness, &'a mut RoofMonitor),
        run: &Run,
        count: usize,
        began: Instant,
        make: F,
    ) -> Self {
        Self {
            harness,
            monitor,
            make,
            made: (0..count).map(|_| None).collect(),
            checked: vec![false; count],
            held: (Vec::new(), std::ptr::null()),
            seed: run.settings.seed,
            roof_gbps: run.roofs.last().map_or(0.0, |roof| roof.read_gbps),
            share: 1.0,
            began,
            from_idle: false,
        }
    }
}

impl<F: FnMut(usize) -> Contest> Arena for Contests<'_, F> {
    fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn restart(&mut self) {
        let mut backends = Vec::from_iter(&self.harness.backends);
        fastrand::shuffle(&mut backends);
        backends.iter().for_each(|backend| backend.restart());
        self.held.0.clear();
        // Each answers once it has started, and they start side by side.
        backends.iter().for_each(|backend| _ = backend.peer());
    }

    fn admit(&mut self, heat: usize) {
        self.made[heat] = Some((self.make)(heat));
    }

    fn sample(&mut self, heat: usize, sampler: &mut Sampler) -> Samples {
        let contest = self.made[heat].as_ref().expect("it has been admitted");
        let (job, sides) = (&contest.job, contest.sides.clone());
        if sides[0].is_err() || sides[1..].iter().all(Result::is_err) {
            return (sides.into_iter().map(|side| side.map(|_| Vec::new()))).collect();
        }
        // Where the roof drifts, its first figure may come from a slow moment.
        self.monitor
            .sample(Vec::new(), self.harness.policy.with_rounds(3));
        let weights = job.products[0].weights.as_ptr();
        if self.held.1 != weights {
            self.held.0.clear();
        }
        let first = usize::from(std::mem::replace(&mut self.checked[heat], true));
        let benchmark = Benchmark {
            job,
            inputs: &Input::pair(job.x_len(), self.seed)[first..],
            references: &Vec::from_iter(contest.references.iter().map(|each| &each[first..])),
            names: &[],
            policy: self.harness.policy,
            meter: None,
        };
        let sample_us = match self.harness.info.kind {
            DeviceKind::Ggml => FROM_IDLE_AT_ROOF_US,
            _ => SAMPLE_AT_ROOF_US,
        };
        let pass_at_roof_us = job.read_bytes() as f64 / (self.roof_gbps * 1e3);
        let passes = sample_us * (self.share / SLOW_SHARE).min(1.0) / pass_at_roof_us;
        let paired = benchmark.paired(self.harness, sides, passes.ceil() as usize, sampler);
        if let Ok([us, ..]) = paired.samples[0].as_deref() {
            self.share = pass_at_roof_us / us;
        }
        self.held = (paired.workloads, weights);
        self.from_idle |= paired.from_idle;
        paired.samples
    }
}
