//! The kernels that are to run a job, and making them ready, for a contest or a check.

use anyhow::Error;

use super::Bench;
use crate::backend::{Backend, Job, Lineup, Precision, Unsupported, Workload};
use crate::matrix::Shape;
use crate::record::Outcome;

const TOO_EARLY: &str =
    "it reads x before the previous launch has ended, as `qgemv check --case chain` shows";

/// A kernel for each product of a job, all from one back end.
#[derive(Clone)]
pub struct Entrant {
    pub backend: usize,
    lineup: Lineup,
    pub precisions: Vec<Precision>,
    /// Weight bytes that one of its passes reads.
    pub bytes: usize,
}

impl Entrant {
    /// The entrant, or the outcome of one that cannot run all of `shapes`.
    pub fn new(
        bench: &Bench,
        backend: usize,
        lineup: impl Iterator<Item = (usize, Shape)>,
    ) -> Result<Self, Outcome> {
        let runner = bench.backends()[backend];
        let lineup = Vec::from_iter(lineup);
        let too_early = |&(kernel, shape): &(usize, Shape)| {
            bench.too_early.contains(&(backend, kernel, shape.format))
        };
        if lineup.iter().any(too_early) {
            return Err(Outcome::Wrong(TOO_EARLY.into()));
        }
        let bytes = lineup
            .iter()
            .map(|&(_, shape)| runner.reads(shape).read_bytes())
            .sum();
        let supported = lineup
            .into_iter()
            .map(|(kernel, shape)| Ok((kernel, runner.supports(kernel, shape)?)));
        let (lineup, precisions) = supported.collect::<Result<_, _>>().map_err(setback)?;
        Ok(Self {
            backend,
            lineup,
            precisions,
            bytes,
        })
    }

    /// The entrant that runs every product of `job` with one kernel.
    pub fn uniform(
        bench: &Bench,
        backend: usize,
        kernel: usize,
        job: &Job,
    ) -> Result<Self, Outcome> {
        Self::new(bench, backend, job.shapes().map(|shape| (kernel, shape)))
    }
}

/// The outcome that a back end's error stands for.
pub fn setback(error: Error) -> Outcome {
    match error.downcast::<Unsupported>() {
        Ok(Unsupported(reason)) => Outcome::Skipped(reason),
        Err(error) => Outcome::Failed(format!("{error:#}")),
    }
}

/// An entrant with its workload, or the outcome that has already put it out.
pub type Prepared = Result<(Entrant, Box<dyn Workload>), Outcome>;

/// Prepares the entrants of each back end together, so that they share their weights.
pub fn prepare(bench: &Bench, job: &Job, entrants: Vec<Result<Entrant, Outcome>>) -> Vec<Prepared> {
    let batch = |(index, backend): (usize, &dyn Backend)| {
        let own = entrants.iter().flatten().filter(|e| e.backend == index);
        let lineups: Vec<Lineup> = own.map(|entrant| entrant.lineup.clone()).collect();
        match lineups.as_slice() {
            [] => Vec::new().into_iter(),
            lineups => backend.prepare(job, lineups).into_iter(),
        }
    };
    let mut batches: Vec<_> = bench
        .backends()
        .into_iter()
        .enumerate()
        .map(batch)
        .collect();
    let claim = |entrant: Result<Entrant, Outcome>| {
        let entrant = entrant?;
        let workload = batches[entrant.backend].next();
        let workload = workload.expect("a back end answers every lineup");
        Ok((entrant, workload.map_err(setback)?))
    };
    entrants.into_iter().map(claim).collect()
}
