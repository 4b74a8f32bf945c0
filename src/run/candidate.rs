//! The kernels that are to run a job, and making them ready, for a benchmark or a check.

use anyhow::Error;
use itertools::Itertools;

use super::harness::{Harness, Identity, KernelRef};
use crate::backend::{Assignment, Job, Precision, Unsupported, Workload};
use crate::record::{DeviceKind, Outcome};
use crate::step::{Fusion, Shape};

/// The note of a kernel that is right in a normal run, but wrong in [`Workload::run_late`].
pub const TOO_EARLY: &str =
    "it touches x, y or another result before the previous launch has ended";

/// A kernel for each product of a job, all from one back end.
#[derive(Clone)]
pub struct Candidate {
    pub backend: usize,
    assignment: Assignment,
    pub precisions: Vec<Precision>,
    pub fusions: Vec<Fusion>,
    /// The weight bytes that one pass reads.
    pub bytes: usize,
}

impl Candidate {
    /// Makes a candidate from a kernel for each shape, or returns why some kernel cannot run its shape.
    pub fn new(
        harness: &Harness,
        backend: usize,
        assignment: impl Iterator<Item = (usize, Shape)>,
    ) -> Result<Self, Outcome> {
        let runner = &harness.backends[backend];
        let assignment = Vec::from_iter(assignment);
        let read_bytes = |&(_, shape): &_| runner.reads(shape).read_bytes();
        let bytes = assignment.iter().map(read_bytes).sum();
        // A kernel that fuses runs the whole job, so the first kernel's fusions apply throughout.
        let fusions = match assignment.first() {
            Some(&(kernel, _)) => runner.fusions(kernel)?,
            None => Vec::new(),
        };
        let supported = |(kernel, shape)| anyhow::Ok((kernel, runner.supports(kernel, shape)?));
        let (assignment, precisions) = assignment.into_iter().map(supported).try_collect()?;
        Ok(Self {
            backend,
            assignment,
            precisions,
            fusions,
            bytes,
        })
    }

    /// The key under which the calibration is cached. `None` unless the job is a single product.
    pub fn identity(&self, job: &Job) -> Option<Identity> {
        let [kernel] = self.assignment[..] else {
            return None;
        };
        Some((
            self.backend,
            kernel,
            job.products
                .first()
                .filter(|_| job.mixers.is_empty())?
                .shape,
            job.cache,
        ))
    }

    /// The candidate that runs each of `shapes` with an entry's kernel, or else with its fallback.
    pub fn with_fallback(
        harness: &Harness,
        entry: &KernelRef,
        shapes: impl Iterator<Item = Shape>,
    ) -> Result<Self, Outcome> {
        let kernel = |shape| harness.kernel_for(entry, shape).unwrap_or(entry.index);
        let assignment = shapes.map(|shape| (kernel(shape), shape));
        Self::new(harness, entry.backend, assignment)
    }

    /// The candidate that runs every product of `job`, or its one mixer, with one kernel.
    pub fn uniform(harness: &Harness, entry: &KernelRef, job: &Job) -> Result<Self, Outcome> {
        let assignment = job.shapes().map(|shape| (entry.index, shape));
        let mut candidate = Self::new(harness, entry.backend, assignment)?;
        (candidate.assignment).extend(job.products.is_empty().then_some(entry.index));
        Ok(candidate)
    }
}

/// The outcome that a back end's error stands for.
impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        match error.downcast::<Unsupported>() {
            Ok(Unsupported(reason)) => Self::Skipped(reason),
            Err(error) => Self::Failed(format!("{error:#}")),
        }
    }
}

/// A candidate with its workload, or the outcome that rules it out.
pub type Prepared = Result<(Candidate, Box<dyn Workload>), Outcome>;

/// Prepares the candidates of each back end together, so that they share their weights.
///
/// `paired` has the passes in a sample of a paired comparison, which prepares each job many times.
/// There the back ends take their memory in random order, and with CUDA they work side by side.
pub fn prepare(
    harness: &Harness,
    job: &Job,
    candidates: Vec<Result<Candidate, Outcome>>,
    paired: Option<usize>,
) -> Vec<Prepared> {
    let mut batches = Vec::from_iter(harness.backends.iter().map(|_| Vec::new().into_iter()));
    let mut order = Vec::from_iter(harness.backends.iter().enumerate());
    if paired.is_some() {
        fastrand::shuffle(&mut order);
    }
    let (mut begun, together) = (Vec::new(), harness.info.kind == DeviceKind::Cuda);
    for (index, backend) in order {
        let own = candidates.iter().flatten().filter(|e| e.backend == index);
        let assignments = Vec::from_iter(own.map(|candidate| candidate.assignment.clone()));
        match paired {
            _ if assignments.is_empty() => {}
            Some(_) if together => begun.push((index, backend.begin(job, assignments, paired))),
            _ => batches[index] = backend.prepare(job, &assignments).into_iter(),
        }
    }
    for (index, finish) in begun {
        batches[index] = finish().into_iter();
    }
    let claim = |candidate: Result<Candidate, Outcome>| {
        let candidate = candidate?;
        let workload = batches[candidate.backend].next();
        let workload = workload.expect("a back end answers every assignment");
        Ok((candidate, workload?))
    };
    candidates.into_iter().map(claim).collect()
}
