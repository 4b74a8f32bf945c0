//! Correctness alone: every kernel on every awkward case.

use std::collections::HashSet;

use anyhow::Result;

use super::candidate::{Candidate, Prepared, TOO_EARLY, prepare};
use super::harness::{Harness, KernelRef};
use crate::backend::{Precision, Unsupported};
use crate::quant::{F8_E4M3, Format};
use crate::record::{Cache, Kernel, Outcome, Variant};
use crate::step::{Kind, Node, Op, Shape, Step};
use crate::support::{LACKING, Observer, TOO_OLD, UNBUILT, Unit, shell_line};
use crate::verify::cases::Case;
use crate::verify::{Reference, Task, Trial, first_format, is_extreme, judge, judge_node};

/// One kernel on one case.
pub struct CaseResult {
    pub kernel: Kernel,
    pub format: &'static Format,
    pub case: String,
    pub batch: usize,
    /// Whether stock llama.cpp fails this case too, in this type and on this back end.
    pub extreme: bool,
    /// Whether the case is the same for any type of weights.
    pub any_type: bool,
    /// `None` if the kernel passed.
    pub outcome: Option<Outcome>,
}

impl CaseResult {
    /// The command that runs this case again. `flags` name the device and the kernel's code.
    pub fn command(&self, flags: &[String]) -> String {
        let (kernel, format, batch) =
            (&*self.kernel.name, self.format.name, self.batch.to_string());
        let start = ["qgemv", "check", "--kernel", kernel, "--type", format];
        let words = start
            .into_iter()
            .chain(["--case", &self.case, "--batch", &batch]);
        shell_line(words.map(String::from).chain(flags.iter().cloned()))
    }

    pub fn is_fault(&self) -> bool {
        self.outcome.as_ref().is_some_and(Outcome::is_fault)
    }

    /// Whether qgemv could not make the case for this build, so that nothing is known of it.
    pub fn is_unbuilt(&self) -> bool {
        matches!(&self.outcome, Some(Outcome::Skipped(reason)) if reason.starts_with(UNBUILT))
    }

    /// Whether the build lacks the feature that the case is about.
    pub fn is_lacking(&self) -> bool {
        let says_so = |reason: &str| reason.starts_with(TOO_OLD) || reason.starts_with(LACKING);
        matches!(&self.outcome, Some(Outcome::Skipped(reason)) if says_so(reason))
    }

    /// Whether this result fails the whole check. Only qgemv's own kernels must pass an extreme case.
    pub fn is_fatal(&self) -> bool {
        self.is_fault() && (self.kernel.origin.is_ours() || !self.extreme)
    }
}

/// Runs the cases until they end or the observer interrupts.
pub fn check(
    harness: &Harness,
    kernels: &[&KernelRef],
    cases: &[Case],
    seed: u64,
    observer: &dyn Observer,
) -> Vec<CaseResult> {
    observer.stage("cases", cases.len() as u64, Unit::Items);
    let any_fuses = kernels.iter().any(|entry| entry.kernel.fuses());
    let taken =
        (cases.iter()).filter(|case| !case.is_for_builds() && (any_fuses || !case.is_fused()));
    harness.expect(taken.flat_map(Case::launches), true);
    let (mut results, backend) = (Vec::new(), harness.info.backend());
    for case in cases.iter().take_while(|_| !observer.interrupted()) {
        let role = case.mixer_kind().map(Kind::role);
        let takes = |entry: &&KernelRef| match entry.kernel.fuses() {
            // A build's fused kernel would only repeat what its plain or repacked kernel does here.
            fuses if case.is_for_builds() => {
                let is_needless =
                    fuses || case.is_mixer() && entry.kernel.variant != Variant::Plain;
                entry.kernel.build.is_some() && !is_needless
            }
            _ if entry.kernel.build.is_none() && entry.kernel.role.as_deref() != role => false,
            _ if entry.kernel.role.is_some() => true,
            // Among the kernels that fuse, only kernel files that declare batches take a batch.
            true if case.batch() > 1 => {
                let answer = || harness.backends[entry.backend].supports(entry.index, case.shape);
                entry.kernel.build.is_none() && !answer().is_err_and(|e| e.is::<Unsupported>())
            }
            true => true,
            false => !case.is_fused(),
        };
        let entries: Vec<&KernelRef> = kernels.iter().copied().filter(takes).collect();
        let ends = match entries.first().map(|_| case.node(seed)) {
            None => Vec::new(),
            Some(None) => check_each(harness, &entries, case.trial(seed)),
            Some(Some(node)) => {
                Vec::from_iter(entries.iter().map(|e| check_node(harness, e, &node)))
            }
        };
        results.extend(entries.iter().zip(ends).map(|(entry, result)| CaseResult {
            kernel: entry.kernel.clone(),
            format: case.format,
            case: case.name.clone(),
            batch: case.batch(),
            extreme: is_extreme(case, &backend, &harness.info.arch),
            any_type: case.is_mixer(),
            outcome: result.err(),
        }));
        observer.advance(1);
    }
    results
}

/// The cases that none of `kernels` was given. Cases that are only for builds of llama.cpp are
/// listed only if `kernels` includes a build.
pub fn untaken<'a>(
    kernels: &[&KernelRef],
    cases: &'a [Case],
    results: &[CaseResult],
) -> Vec<&'a Case> {
    let has_build = kernels.iter().any(|entry| entry.kernel.build.is_some());
    let taken: HashSet<_> = (results.iter())
        .map(|result| (result.format.name, &*result.case, result.batch))
        .collect();
    let due = (cases.iter()).filter(|case| has_build || !case.is_for_builds());
    due.filter(|case| !taken.contains(&(case.format.name, &case.name, case.batch())))
        .collect()
}

fn check_node(harness: &Harness, entry: &KernelRef, node: &Node) -> Result<(), Outcome> {
    let (backend, format) = (&harness.backends[entry.backend], first_format(node));
    let shape = node.weights.unwrap_or(Shape::dense(format, 64, 512));
    // A GPU also chooses its kernel by the strides, so no probe of a plain shape shows its rounding.
    let precision = backend
        .supports(entry.index, shape)?
        .max(match harness.threads {
            Some(_) => Precision::F32,
            None if format == &F8_E4M3 => Precision::Fp8,
            None => Precision::Half,
        });
    judge_node(&backend.compute(entry.index, node)?, node, precision).map_err(Outcome::Wrong)
}

/// Runs a trial with each of `entries`, and returns for each what kept it from passing, if anything.
fn check_each(harness: &Harness, entries: &[&KernelRef], trial: Trial) -> Vec<Result<(), Outcome>> {
    let (mut job, inputs) = trial;
    (job.cache, job.clock) = (Cache::Hot, harness.clock);
    let candidates = entries.iter().map(|e| Candidate::uniform(harness, e, &job));
    let prepared = prepare(harness, &job, candidates.collect(), false);

    // For each product, its reference under each input; none unless its step is direct.
    let mut references = vec![Vec::new(); job.products.len()];
    let xs: Vec<&[f32]> = inputs.iter().map(|input| &input.x[..]).collect();
    let direct = job.steps(&[]).into_iter().filter(Step::is_direct);
    for product in direct.flat_map(|step| step.own_products()) {
        references[product] = Reference::of(&job.products[product], &xs);
    }

    let check = |(prepared, entry): (Prepared, &&KernelRef)| {
        let (mut candidate, mut workload) = prepared?;
        let (products, steps) = (&job.products, job.steps(&candidate.fusions));
        // ggml's GELU has 11 bits: a table of f16 on a CPU, and the fast tanh on CUDA.
        if entry.kernel.build.is_some() && steps.iter().any(|step| step.find(Op::Gelu).is_some()) {
            (candidate.precisions.iter_mut()).for_each(|own| *own = Precision::Half.max(*own));
        }
        // In a second pass, a launch that ran too early would find the right x left by the first.
        workload.set_passes(1)?;
        for (index, input) in inputs.iter().enumerate() {
            workload.load(&input.x)?;
            workload.compute()?;
            let task = Task {
                products,
                steps: &steps,
                precisions: &candidate.precisions,
                input,
                references: references.iter().map(|each| each.get(index)).collect(),
            };
            judge(&workload.output()?, &task).map_err(|fault| {
                Outcome::Wrong(match (products.len(), steps.len(), fault.product) {
                    (1, 1, _) => fault.what,
                    (all, _, at) if at < all => format!("product {at}, {}", fault.what),
                    (_, _, at) => format!("result {at}, {}", fault.what),
                })
            })?;
            if index == 0 && workload.run_late()? {
                judge(&workload.output()?, &task).map_err(|_| Outcome::Wrong(TOO_EARLY.into()))?;
            }
        }
        Ok(())
    };
    prepared.into_iter().zip(entries).map(check).collect()
}
