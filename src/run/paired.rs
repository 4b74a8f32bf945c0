//! Times kernels against a baseline in pairs of samples: builds of ggml, or `--cu` variants.

use std::time::{Duration, Instant};

use itertools::Itertools;

use super::benchmark::{Benchmark, Ready};
use super::candidate::Candidate;
use super::harness::KernelRef;
use super::{Harness, Log, RoofMonitor};
use crate::backend::{Job, Workload};
use crate::record::{
    DeviceKind, Kernel, Origin, Outcome, Pairing, Pairings, Run, Scenario, Variant,
};
use crate::stats::{self, Criteria, Executor, SampleFn, Start};
use crate::support::distinct;
use crate::verify::{Input, Reference};

/// The length that a sample would have at the roof, unless one pass is longer.
const SAMPLE_AT_ROOF_US: f64 = 400.0;

/// Replaces `SAMPLE_AT_ROOF_US` where a sample includes the wait for its first submission.
const FROM_IDLE_AT_ROOF_US: f64 = 2000.0;

/// A kernel below this share of the roof gets fewer passes, so that its samples do not grow longer.
const SLOW_SHARE: f64 = 0.4;

/// How precise and how long a paired comparison may be. `None` takes the device's default.
#[derive(Clone, Copy, Default)]
pub struct Effort {
    pub precision_pct: Option<f64>,
    pub time: Option<Duration>,
    pub fail_slower_pct: f64,
}

/// A job, and the kernels that are compared on it.
#[derive(Clone)]
pub struct PairedJob {
    pub job: Job,
    /// For each product, its reference under each of [`Input::pair`].
    pub references: Vec<Vec<Reference>>,
    /// The baseline comes first.
    pub sides: Vec<Result<Candidate, Outcome>>,
}

/// Kernels that are compared with each other. The first is the baseline.
pub struct KernelGroup<'a> {
    pub variant: Variant,
    pub sides: Vec<&'a KernelRef>,
}

impl<'a> KernelGroup<'a> {
    /// A group of the builds' kernels for each variant, and separate groups of the user's kernels.
    pub fn among(harness: &'a Harness) -> Vec<Self> {
        let entries = || harness.entries.iter().chain(&harness.mixers);
        let is_compared = |kernel: &&Kernel| matches!(kernel.origin, Origin::Ggml | Origin::User);
        // A user's kernel may choose its layout by a macro, and is still compared with the others.
        let kind = |kernel: &Kernel| match kernel.origin {
            Origin::User if !kernel.fuses() => (Origin::User, Variant::Plain),
            origin => (origin, kernel.variant),
        };
        let kinds = distinct(entries().map(|e| &e.kernel).filter(is_compared).map(kind));
        let of_kind = |own: (Origin, Variant)| Self {
            variant: own.1,
            sides: entries().filter(|e| kind(&e.kernel) == own).collect(),
        };
        let groups = kinds.into_iter().map(of_kind);
        groups.filter(|group| group.sides.len() > 1).collect()
    }

    /// A line for each side but the baseline, with no samples yet.
    pub fn lines(
        &self,
        run: &Run,
        subject: &str,
        type_name: &str,
        job: (Scenario, u64),
    ) -> Vec<Pairing> {
        let names = Vec::from_iter(self.sides.iter().map(|side| &*side.kernel.name));
        lines(run, (subject, type_name, self.variant), job, &names)
    }
}

/// A line for each of `names` but the first, which is the baseline, on a job that reads `bytes`.
pub(super) fn lines(
    run: &Run,
    (subject, type_name, variant): (&str, &str, Variant),
    (at, bytes): (Scenario, u64),
    names: &[&str],
) -> Vec<Pairing> {
    let roof = run.roofs.last().expect("the roof comes first");
    let line = |new: &&str| Pairing {
        subject: subject.into(),
        type_name: type_name.into(),
        variant,
        batch: at.batch,
        draft: at.draft,
        kv: at.kv,
        threads: roof.threads,
        base: names[0].into(),
        new: (*new).into(),
        bytes,
        roof_gbps: roof.read_gbps,
        change: None,
        exclusion: None,
        starts_us: Vec::new(),
        repeat: None,
    };
    names[1..].iter().map(line).collect()
}

/// Compares the lines of each job, and adds them to the run.
pub(super) fn compare(
    executor: &mut dyn Executor,
    mut jobs: Vec<Vec<Pairing>>,
    effort: Effort,
    log: &mut Log,
) {
    let kind = log.run.device.kind;
    let criteria = Criteria::new(kind.drifts(), effort.precision_pct, effort.fail_slower_pct);
    let (first_job, further_job) = match kind {
        DeviceKind::Cuda => (17.5, 0.49),
        _ => (38.0, 3.0),
    };
    let seconds = first_job + further_job * jobs.len().saturating_sub(1) as f64;
    let time = effort.time.unwrap_or(Duration::from_secs_f64(seconds));
    stats::compare(executor, &mut jobs, criteria, time, log.observer);
    let pairings = (log.run.pairings).get_or_insert(Pairings::new(criteria.thresholds, Vec::new()));
    pairings.lines.extend(jobs.concat());
}

/// Runs `compare` on a harness's kernels. `make` builds a job when it is first needed, and the time
/// allowed counts from `began`.
pub(super) fn compare_kernels(
    (harness, monitor): (&Harness, &mut RoofMonitor),
    jobs: Vec<Vec<Pairing>>,
    make: &mut dyn FnMut(usize) -> PairedJob,
    (effort, began): (Effort, Instant),
    log: &mut Log,
) {
    let mut executor = KernelExecutor {
        harness,
        monitor,
        make,
        jobs: vec![None; jobs.len()],
        held: (Vec::new(), std::ptr::null()),
        seed: log.run.settings.seed,
        roof_gbps: log.run.roofs.last().map_or(0.0, |roof| roof.read_gbps),
        share: 1.0,
        began,
        from_idle: false,
    };
    compare(&mut executor, jobs, effort, log);
    log.note_idle_starts(executor.from_idle);
}

struct KernelExecutor<'a> {
    harness: &'a Harness,
    monitor: &'a mut RoofMonitor,
    make: &'a mut dyn FnMut(usize) -> PairedJob,
    /// The jobs made so far, and whether each has passed on the exact x, which is checked only once.
    jobs: Vec<Option<(PairedJob, bool)>>,
    /// The last job's workloads, and the address of its first weights. While the workloads live, a
    /// back end need not upload the same weights again for another batch.
    held: (Vec<Box<dyn Workload>>, *const u8),
    seed: u64,
    roof_gbps: f64,
    /// The baseline's share of the roof in the last job, which is the guess for the next.
    share: f64,
    began: Instant,
    /// Whether a sample has included the host's work.
    from_idle: bool,
}

impl Executor for KernelExecutor<'_> {
    fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn restart(&mut self) {
        let mut backends = Vec::from_iter(&self.harness.backends);
        fastrand::shuffle(&mut backends);
        backends.iter().for_each(|backend| backend.restart());
        self.held.0.clear();
        // `peer` waits until a worker has started. All were restarted above, so they start in parallel.
        backends.iter().for_each(|backend| _ = backend.peer());
    }

    fn prepare(&mut self, job: usize) {
        let mut paired = (self.make)(job);
        paired.job.is_brief = true;
        self.jobs[job] = Some((paired, false));
    }

    fn run(&mut self, job: usize, sample: SampleFn) -> Start {
        let (paired, checked) = self.jobs[job].as_mut().expect("it has been prepared");
        let (job, sides) = (&paired.job, paired.sides.clone());
        if sides[0].is_err() || sides[1..].iter().all(Result::is_err) {
            return (sides.into_iter().map(|side| side.map(|_| Vec::new()))).collect();
        }
        // Where the roof drifts, read it again, since its first figure may come from a slow moment.
        self.monitor
            .sample(&mut [], self.harness.sampler.with_rounds(3));
        let weights =
            (job.products.first()).map_or(std::ptr::null(), |first| first.weights.as_ptr());
        if self.held.1 != weights || !job.mixers.is_empty() {
            self.held.0.clear();
        }
        let first = usize::from(std::mem::replace(checked, true));
        let benchmark = Benchmark {
            job,
            inputs: &Input::pair(job.x_len(), self.seed)[first..],
            references: &Vec::from_iter(paired.references.iter().map(|each| &each[first..])),
            names: &[],
            sampler: self.harness.sampler,
            meter: None,
        };
        let sample_us = match self.harness.info.kind {
            DeviceKind::Ggml => FROM_IDLE_AT_ROOF_US,
            _ => SAMPLE_AT_ROOF_US,
        };
        let pass_at_roof_us = job.read_bytes() as f64 / (self.roof_gbps * 1e3);
        let passes = sample_us * (self.share / SLOW_SHARE).min(1.0) / pass_at_roof_us;
        let sampled = benchmark.paired(self.harness, sides, passes.ceil() as usize, sample);
        if let Ok([us, ..]) = sampled[0].as_ref().map(|base| &base.samples[..]) {
            self.share = pass_at_roof_us / us;
        }
        self.held = (Vec::new(), weights);
        let keep = |ready: Ready| {
            self.from_idle |= ready.from_idle;
            self.held.0.push(ready.workload);
            ready.samples
        };
        sampled.into_iter().map_ok(keep).collect()
    }
}
