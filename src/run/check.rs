//! Correctness alone: every kernel on every awkward case.

use std::collections::HashSet;

use anyhow::Result;

use super::bench::{Bench, Entry};
use super::entrant::{Entrant, Prepared, prepare, setback};
use crate::backend::{Job, Output};
use crate::matrix::Shape;
use crate::observer::{Observer, Unit};
use crate::quant::Format;
use crate::record::{Cache, Kernel, Origin, Outcome};
use crate::verify::cases::{Case, Trial};
use crate::verify::{Input, Reference, judge};

/// One kernel on one case.
pub struct Verdict {
    pub kernel: Kernel,
    pub format: &'static Format,
    pub case: String,
    pub extreme: bool,
    /// `None` if it passed.
    pub setback: Option<Outcome>,
}

impl Verdict {
    pub fn is_fault(&self) -> bool {
        self.setback.as_ref().is_some_and(Outcome::is_fault)
    }

    /// Whether this fails the whole check. Only our kernels must pass an extreme case.
    pub fn is_fatal(&self) -> bool {
        self.is_fault() && (self.kernel.origin.is_ours() || !self.extreme)
    }
}

/// Runs the cases until they end or the observer interrupts.
pub fn check(bench: &Bench, cases: &[Case], seed: u64, observer: &dyn Observer) -> Vec<Verdict> {
    observer.stage("cases", cases.len() as u64, Unit::Items);
    bench.expect(cases.iter().map(|case| case.format));
    let entries: Vec<&Entry> = bench.contenders().collect();
    let mut verdicts = Vec::new();
    for case in cases.iter().take_while(|_| !observer.interrupted()) {
        let results = examine(bench, &entries, case.trial(seed));
        verdicts.extend(entries.iter().zip(results).map(|(entry, result)| Verdict {
            kernel: entry.kernel.clone(),
            format: case.format,
            case: case.name.clone(),
            extreme: case.extreme,
            setback: result.err(),
        }));
        observer.advance(1);
    }
    verdicts
}

/// The user's kernels that overlap launches of these shapes, and are right alone but wrong in a
/// chain. Under the constant x of a measurement they would pass, with a time that is too short.
pub(super) fn too_early(
    bench: &Bench,
    shapes: &HashSet<Shape>,
    seed: u64,
) -> HashSet<(usize, usize, &'static Format)> {
    let mut found = HashSet::new();
    for format in HashSet::<_>::from_iter(shapes.iter().map(|shape| shape.format)) {
        let overlaps = |entry: &&Entry| {
            let backend = bench.backends()[entry.backend];
            let mut own = shapes.iter().filter(|shape| shape.format == format);
            entry.kernel.origin == Origin::User && own.any(|&s| backend.overlaps(entry.index, s))
        };
        let suspects: Vec<&Entry> = bench.contenders().filter(overlaps).collect();
        if suspects.is_empty() {
            continue;
        }
        let chain = Case::chain(format);
        let mut link = chain.trial(seed);
        link.products.truncate(1);
        let alone = examine(bench, &suspects, link);
        let chained = examine(bench, &suspects, chain.trial(seed));
        for (entry, results) in suspects.iter().zip(alone.into_iter().zip(chained)) {
            if let (Ok(()), Err(Outcome::Wrong(_))) = results {
                found.insert((entry.backend, entry.index, format));
            }
        }
    }
    found
}

/// For each of `entries`, what kept it from passing.
fn examine(bench: &Bench, entries: &[&Entry], trial: Trial) -> Vec<Result<(), Outcome>> {
    let job = Job {
        products: trial.products,
        cache: Cache::Hot,
        clock: bench.clock,
        chained: trial.chained,
    };
    let entrant = |entry: &&Entry| Entrant::uniform(bench, entry.backend, entry.index, &job);
    let prepared = prepare(bench, &job, entries.iter().map(entrant).collect());
    let exam = Exam::new(&job, &trial.inputs);
    prepared.into_iter().map(|each| exam.take(each)).collect()
}

struct Exam<'a> {
    job: &'a Job,
    inputs: &'a [Input],
    /// For each product, its reference under each input.
    references: Vec<Vec<Reference>>,
}

impl<'a> Exam<'a> {
    fn new(job: &'a Job, inputs: &'a [Input]) -> Self {
        let xs: Vec<&[f32]> = inputs.iter().map(|input| &input.x[..]).collect();
        let references = job.products.iter().map(|p| Reference::of(p, &xs)).collect();
        Self {
            job,
            inputs,
            references,
        }
    }

    fn take(&self, prepared: Prepared) -> Result<(), Outcome> {
        let (entrant, mut workload) = prepared?;
        // In a second pass, a launch that ran too early would find the right x left by the first.
        workload.set_passes(1).map_err(setback)?;
        for (index, input) in self.inputs.iter().enumerate() {
            workload.load(&input.x).map_err(setback)?;
            workload.run().map_err(setback)?;
            let output = workload.output().map_err(setback)?;
            let chained = self.chained_references(&output);
            let direct = self.references.iter().map(|each| &each[index]);
            let direct = direct.take(self.references.len() - chained.len());
            let references: Vec<_> = direct.chain(&chained).collect();
            let (products, precisions) = (&self.job.products, &entrant.precisions);
            judge(&output, products, &references, precisions, input.exact).map_err(|fault| {
                Outcome::Wrong(match products.len() {
                    1 => fault.what,
                    _ => format!("product {}, {}", fault.product, fault.what),
                })
            })?;
        }
        Ok(())
    }

    /// In a chain, what each product after the first must make of the y that the one before left.
    fn chained_references(&self, output: &Output) -> Vec<Reference> {
        let links = self.job.products[1..].iter().zip(&output.y);
        let links = links.filter(|_| self.job.chained);
        links
            .flat_map(|(product, x)| Reference::of(product, &[x]))
            .collect()
    }
}
