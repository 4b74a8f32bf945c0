//! Correctness alone: every kernel on every awkward case.

use anyhow::Result;

use super::candidate::{Candidate, Prepared, TOO_EARLY, outcome_of, prepare};
use super::harness::{Harness, KernelRef};
use crate::backend::{Job, Precision, Unsupported};
use crate::quant::Format;
use crate::record::{Cache, Kernel, Outcome};
use crate::step::{Op, Step};
use crate::support::{Observer, UNBUILT, Unit};
use crate::verify::cases::Case;
use crate::verify::{Input, Reference, Task, Trial, judge};

/// One kernel on one case.
pub struct CaseResult {
    pub kernel: Kernel,
    pub format: &'static Format,
    pub case: String,
    pub batch: usize,
    pub extreme: bool,
    /// `None` if it passed.
    pub outcome: Option<Outcome>,
}

impl CaseResult {
    pub fn is_fault(&self) -> bool {
        self.outcome.as_ref().is_some_and(Outcome::is_fault)
    }

    /// Whether qgemv could not make the case for this build, so that nothing is known of it.
    pub fn is_unbuilt(&self) -> bool {
        matches!(&self.outcome, Some(Outcome::Skipped(reason)) if reason.starts_with(UNBUILT))
    }

    /// Whether this fails the whole check. Only our kernels must pass an extreme case.
    pub fn is_fatal(&self) -> bool {
        self.is_fault() && (self.kernel.origin.is_ours() || !self.extreme)
    }
}

/// Runs the cases until they end or the observer interrupts.
pub fn check(
    harness: &Harness,
    cases: &[Case],
    seed: u64,
    observer: &dyn Observer,
) -> Vec<CaseResult> {
    check_kernels(
        harness,
        &Vec::from_iter(harness.competing()),
        cases,
        seed,
        observer,
    )
}

pub(super) fn check_kernels(
    harness: &Harness,
    kernels: &[&KernelRef],
    cases: &[Case],
    seed: u64,
    observer: &dyn Observer,
) -> Vec<CaseResult> {
    observer.stage("cases", cases.len() as u64, Unit::Items);
    let any_fuses = kernels.iter().any(|entry| entry.kernel.fuses());
    let taken = cases.iter().filter(|case| any_fuses || !case.is_fused());
    harness.expect(taken.flat_map(Case::launches), true);
    let mut results = Vec::new();
    for case in cases.iter().take_while(|_| !observer.interrupted()) {
        let takes = |entry: &&KernelRef| match entry.kernel.fuses() {
            // Of those that fuse, only kernel files that say so take a batch.
            true if case.batch() > 1 => {
                let answer = || harness.backends[entry.backend].supports(entry.index, case.shape);
                entry.kernel.build.is_none() && !answer().is_err_and(|e| e.is::<Unsupported>())
            }
            true => true,
            false => !case.is_fused(),
        };
        let entries: Vec<&KernelRef> = kernels.iter().copied().filter(takes).collect();
        let ends = match entries.is_empty() {
            true => Vec::new(),
            false => check_each(harness, &entries, case.trial(seed)),
        };
        results.extend(entries.iter().zip(ends).map(|(entry, result)| CaseResult {
            kernel: entry.kernel.clone(),
            format: case.format,
            case: case.name.clone(),
            batch: case.batch(),
            extreme: case.extreme,
            outcome: result.err(),
        }));
        observer.advance(1);
    }
    results
}

/// For each of `entries`, what kept it from passing.
fn check_each(harness: &Harness, entries: &[&KernelRef], trial: Trial) -> Vec<Result<(), Outcome>> {
    let job = Job {
        products: trial.products,
        cache: Cache::Hot,
        clock: harness.clock,
        chained: trial.chained,
        required: trial.required,
    };
    let candidate =
        |entry: &&KernelRef| Candidate::uniform(harness, entry.backend, entry.index, &job);
    let prepared = prepare(harness, &job, entries.iter().map(candidate).collect());
    let checker = Checker::new(&job, &trial.inputs);
    let check = |(each, entry): (_, &&KernelRef)| checker.check(each, &entry.kernel);
    prepared.into_iter().zip(entries).map(check).collect()
}

struct Checker<'a> {
    job: &'a Job,
    inputs: &'a [Input],
    /// For each product, its reference under each input; none unless its step is direct.
    references: Vec<Vec<Reference>>,
}

impl<'a> Checker<'a> {
    fn new(job: &'a Job, inputs: &'a [Input]) -> Self {
        let xs: Vec<&[f32]> = inputs.iter().map(|input| &input.x[..]).collect();
        let of_step = |step: Step| {
            let (direct, xs) = (step.is_direct(), &xs);
            job.products[step.own_products()]
                .iter()
                .map(move |product| match direct {
                    true => Reference::of(product, xs),
                    false => Vec::new(),
                })
        };
        Self {
            job,
            inputs,
            references: job.steps(&[]).into_iter().flat_map(of_step).collect(),
        }
    }

    fn check(&self, prepared: Prepared, kernel: &Kernel) -> Result<(), Outcome> {
        let (mut candidate, mut workload) = prepared?;
        let (products, steps) = (&self.job.products, self.job.steps(&candidate.fusions));
        // ggml's GELU has 11 bits: a table of f16 on a CPU, and the fast tanh on CUDA.
        if kernel.build.is_some() && steps.iter().any(|step| step.find(Op::Gelu).is_some()) {
            (candidate.precisions.iter_mut()).for_each(|own| *own = Precision::Half.max(*own));
        }
        // In a second pass, a launch that ran too early would find the right x left by the first.
        workload.set_passes(1).map_err(outcome_of)?;
        for (index, input) in self.inputs.iter().enumerate() {
            workload.load(&input.x).map_err(outcome_of)?;
            workload.compute().map_err(outcome_of)?;
            let task = Task {
                products,
                steps: &steps,
                precisions: &candidate.precisions,
                input,
                references: self.references.iter().map(|each| each.get(index)).collect(),
            };
            judge(&workload.output().map_err(outcome_of)?, &task).map_err(|fault| {
                Outcome::Wrong(match (products.len(), steps.len()) {
                    (1, 1) => fault.what,
                    (all, _) if fault.product < all => {
                        format!("product {}, {}", fault.product, fault.what)
                    }
                    _ => format!("result {}, {}", fault.product, fault.what),
                })
            })?;
            if index == 0 && workload.run_late().map_err(outcome_of)? {
                let output = workload.output().map_err(outcome_of)?;
                judge(&output, &task).map_err(|_| Outcome::Wrong(TOO_EARLY.into()))?;
            }
        }
        Ok(())
    }
}
