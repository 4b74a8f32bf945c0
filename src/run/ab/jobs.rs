//! Checks the new build for a line of `ab`, and makes the job that is timed.

use std::collections::HashMap;

use super::AbPlan;
use super::lines::{Line, Work};
use crate::backend::Job;
use crate::model::Tensor;
use crate::quant::{Format, Q4_0};
use crate::record::{Exclusion, Outcome, Part, Variant};
use crate::run::Harness;
use crate::run::candidate::Candidate;
use crate::run::check::{CaseResult, check};
use crate::run::harness::KernelRef;
use crate::run::paired::PairedJob;
use crate::step::{Kind, Product, Shape};
use crate::support::Silent;
use crate::system::require_memory;
use crate::verify::cases::{Case, at_batches, cases};
use crate::verify::{Input, Reference};

/// Larger cases of `check` are left out: the timed shapes are as large, and are checked too.
const MOST_CASE_WEIGHTS: usize = 5 << 20;

/// The prefix of the long-cache cases. They are left out because they take longer than all others
/// together, and `--depth` checks what it times.
const DEEP_CASES: &str = "attention-32k";

/// Some extreme cases fail by a race, so two copies of one build can differ in them. Such a case
/// counts only if the base passes it and the new build fails it in this many more trials.
const EXTREME_TRIALS: usize = 4;

/// Builds the jobs, and keeps what the batches of a type share.
pub(super) struct JobBuilder<'a> {
    harness: &'a Harness,
    plan: &'a AbPlan,
    /// The indices of the base and the new build among the harness's back ends.
    builds: [usize; 2],
    /// What [`Self::check`] found for each type and part.
    faults: HashMap<(&'static Format, Part), Vec<CaseResult>>,
    /// The cases about features that both builds lack, each with the reason.
    pub left_out: Vec<(String, String)>,
    /// The cases that both builds fail, each with the command that repeats it.
    pub both_fail: Vec<(String, String)>,
    /// The product of each shape with its references, which for a dense shape are at the largest batch.
    products: HashMap<Shape, Result<(Product, Vec<Reference>), String>>,
}

impl<'a> JobBuilder<'a> {
    pub fn new(harness: &'a Harness, plan: &'a AbPlan, builds: [usize; 2]) -> Self {
        Self {
            harness,
            plan,
            builds,
            faults: HashMap::new(),
            left_out: Vec::new(),
            both_fail: Vec::new(),
            products: HashMap::new(),
        }
    }

    /// The job, and if the new build did not pass a case, the command that repeats that case.
    pub fn job(&mut self, line: &Line) -> (PairedJob, Option<String>) {
        let (harness, plan) = (self.harness, self.plan);
        let candidate = |side: &&KernelRef| Candidate::with_fallback(harness, side, line.shapes());
        let mut sides = Vec::from_iter(line.group.sides.iter().map(candidate));
        let mut command = None;
        if sides[1].is_ok()
            && let Some(result) = self.fault(line)
        {
            let is_excused = result.extreme && result.is_fault();
            let excused = match is_excused {
                true => ", which `check` lists as excused but the base passes",
                false => "",
            };
            let note = |what: &str| format!("case {}{excused}: {what}", result.case);
            sides[1] = Err(match result.outcome.as_ref().expect("it did not pass") {
                Outcome::Wrong(what) => Outcome::Wrong(note(what)),
                Outcome::Skipped(why) => Outcome::Skipped(note(why)),
                other => Outcome::Failed(note(other.note())),
            });
            // `check` would exit with 0 on such a case, so the line is repeated by `ab`.
            command = (!is_excused).then(|| command_of(result, plan));
        }
        let mut paired = PairedJob {
            job: Job::cold(Vec::new(), harness.clock),
            references: Vec::new(),
            sides,
        };
        if paired.sides.iter().all(Result::is_ok)
            && let Err(outcome) = self.fill(line, &mut paired)
        {
            paired.sides[0] = Err(outcome);
        }
        (paired, command)
    }

    /// Adds a line's products or mixer to its job, or returns why neither build can run the job.
    fn fill(&mut self, line: &Line, paired: &mut PairedJob) -> Result<(), Outcome> {
        for tensor in line.tensors() {
            let (product, references) = self
                .product(tensor, line.at.batch)
                .map_err(Outcome::Failed)?;
            paired.job.products.push(product);
            paired.references.push(references);
        }
        if let Work::Mixer(form) = line.work {
            // The cache is made in this process, and sent to two workers.
            require_memory(4 * form.read_bytes(line.at).map_err(Outcome::Skipped)? as usize)?;
            paired.job.add_mixer(&form.step(line.at), 0);
            let candidate = |side: &&KernelRef| Candidate::uniform(self.harness, side, &paired.job);
            paired.sides = line.group.sides.iter().map(candidate).collect();
        }
        Ok(())
    }

    /// Runs the cases of a type and part. Returns those that keep the new build from passing, the
    /// worst first.
    fn check(&mut self, format: &'static Format, part: Part) -> Vec<CaseResult> {
        let run = |cases: &[Case], backend: usize| {
            let kernels = (self.harness.competing()).filter(|entry| entry.backend == backend);
            let seed = self.plan.common.seed;
            check(self.harness, &Vec::from_iter(kernels), cases, seed, &Silent)
        };
        let mut small = cases(format);
        small.retain(|case| !case.large && case.weights() <= MOST_CASE_WEIGHTS);
        small.retain(|case| part_of(case) == part && !case.name.starts_with(DEEP_CASES));
        // A gated activation has no type, and follows dense products and experts alike.
        small.retain(|case| !case.is_gate());
        small.extend((cases(&Q4_0).into_iter()).filter(|case| case.is_gate() && part.is_product()));
        // A case that takes no batch runs as it is, whatever batches are timed.
        let (mut all, others): (Vec<_>, Vec<_>) = small
            .into_iter()
            .partition(|case| case.in_batch(2).is_none());
        all.splice(..0, at_batches(&others, &self.plan.tokens()));
        let [base, new] = self.builds;
        let mut results = run(&all, new);
        results.retain(|result| result.is_fault() || result.is_unbuilt() || result.is_lacking());

        all.retain(|case| results.iter().any(|own| own.case == case.name));
        let of_base = run(&all, base);
        let mut faults = Vec::new();
        for result in results {
            let key = |own: &CaseResult| (own.case.clone(), own.kernel.variant, own.batch);
            let outcome_in = |results: &[CaseResult]| {
                let same = results.iter().find(|other| key(other) == key(&result));
                same.map(|other| other.outcome.clone())
            };
            let differs_again = |_| {
                let case = all.iter().filter(|case| case.name == result.case).cloned();
                let case = Vec::from_iter(case);
                matches!(outcome_in(&run(&case, base)), Some(None))
                    && outcome_in(&run(&case, new))
                        .flatten()
                        .as_ref()
                        .is_some_and(is_sure)
            };
            let base_passes = matches!(outcome_in(&of_base), Some(None));
            let in_base = outcome_in(&of_base).flatten();
            match &result.outcome {
                // An extreme case is excused, unless the base shows that it can be passed here.
                Some(own) if result.extreme && own.is_fault() => {
                    if base_passes && (0..EXTREME_TRIALS).all(differs_again) {
                        faults.push(result);
                    }
                }
                // A case whose feature the new build lacks is left out only if the base does not pass it.
                Some(why) if result.is_lacking() && in_base.is_some() => {
                    self.left_out.push((result.case, why.note().to_owned()));
                }
                Some(own) if is_sure(own) && in_base.as_ref().is_some_and(is_sure) => {
                    let command = command_of(&result, self.plan);
                    self.both_fail.push((result.case, command));
                }
                _ => faults.push(result),
            }
        }
        faults.sort_by_key(|own| !own.outcome.as_ref().is_some_and(is_sure));
        faults
    }

    /// The first case of `check` that the new build fails in a line's type and batch, or on which
    /// it could not be checked. Faults of its fused kernel count against its plain kernel. The
    /// cases of attention, the delta net and gates are the same for every type, and count against
    /// every line of their part.
    fn fault(&mut self, line: &Line) -> Option<&CaseResult> {
        let format = line.shapes().next().map_or(&Q4_0, |shape| shape.format);
        let part = line.part();
        if !self.faults.contains_key(&(format, part)) {
            let found = self.check(format, part);
            self.faults.insert((format, part), found);
        }
        let is_timed = |batch: &usize| part.is_product() && self.plan.tokens().contains(batch);
        let repacks = |variant| variant == Variant::Repacked;
        let counts = |result: &&CaseResult| {
            result.any_type
                || (result.batch == line.at.batch || !is_timed(&result.batch))
                    && repacks(result.kernel.variant) == repacks(line.group.variant)
        };
        self.faults[&(format, part)].iter().find(counts)
    }

    fn product(
        &mut self,
        tensor: &Tensor,
        batch: usize,
    ) -> Result<(Product, Vec<Reference>), String> {
        let (shape, seed) = (tensor.shape()?, self.plan.common.seed);
        let largest = self.plan.tokens().pop().filter(|_| shape.experts.is_none());
        let references = |product: &Product| {
            let [exact, timed] = Input::pair(product.shape.x_len(), seed);
            let references = Reference::of(product, &[&exact.x, &timed.x]);
            references[0].require_finite().map(|()| references)
        };
        let make = || {
            let mut product = self.harness.product(tensor, largest.unwrap_or(1), seed)?;
            product.weights = product
                .weights
                .shared()
                .map_err(|error| format!("{error:#}"))?;
            Ok((product.clone(), references(&product)?))
        };
        let (product, known) = self.products.entry(shape).or_insert_with(make).clone()?;
        let product = product.in_batch(batch, seed);
        // A smaller batch of a dense product is the first columns of a larger one.
        let first = |reference: &Reference| Reference {
            y: reference.y[..product.shape.y_len()].to_vec(),
        };
        let own = match shape.experts {
            None => known.iter().map(first).collect(),
            Some(_) => references(&product)?,
        };
        Ok((product, own))
    }
}

fn part_of(case: &Case) -> Part {
    match case.mixer_kind() {
        Some(Kind::Recurrence) => Part::State,
        Some(Kind::Vectors) => Part::Dense,
        _ if case.is_mixer() => Part::Attention,
        _ if case.has_experts() => Part::Experts,
        _ => Part::Dense,
    }
}

/// Whether the outcome is a fault of the build, and not a lack of memory.
fn is_sure(outcome: &Outcome) -> bool {
    Exclusion::new(true, outcome).blames_new()
}

fn command_of(result: &CaseResult, plan: &AbPlan) -> String {
    let (start, flags) = &plan.check_command;
    format!("{start}{}", result.command(flags))
}
