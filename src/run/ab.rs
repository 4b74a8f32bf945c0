//! `ab`: checks a new build of ggml, and times it against its base.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};

use super::candidate::Candidate;
use super::check::{CaseResult, check};
use super::harness::KernelRef;
use super::paired::{KernelGroup, PairedJob, compare_kernels};
use super::tensors::dimensions;
use super::{DecodePlan, Harness, Log, Plan, RoofMonitor, Setup, Unfinished, decode, empty_run};
use crate::backend::Job;
use crate::model::{HEAD, Tensor};
use crate::quant::{Format, Q4_0};
use crate::record::{Outcome, Row, Run, Variant};
use crate::step::{Product, Shape};
use crate::support::{Observer, Silent, distinct, grouped};
use crate::verify::cases::{Case, at_batches, cases};
use crate::verify::{Input, Reference};

/// Larger cases of `check` are left out: the timed shapes are as large, and are checked too.
const MOST_CASE_WEIGHTS: usize = 5 << 20;

/// One type at one batch, under one variant of the builds.
struct Line<'a> {
    /// One of each shape.
    tensors: &'a [&'a Tensor],
    batch: usize,
    group: &'a KernelGroup<'a>,
}

impl Line<'_> {
    fn shapes(&self) -> impl Iterator<Item = Shape> {
        let shapes = self.tensors.iter().flat_map(|tensor| tensor.shape());
        shapes.map(|shape| shape.in_batch(self.batch))
    }
}

/// Compares the two builds of `setup` on the tensors of the plan's model that are in `formats`, and
/// then in real decode if that is planned. `--time` counts from `began`.
pub fn ab(
    (plan, formats): (&Plan, &[&'static Format]),
    setup: &Setup,
    real: Option<&DecodePlan>,
    observer: &dyn Observer,
) -> Result<Run> {
    let began = Instant::now();
    plan.check_files()?;
    let gemvs = plan.models[0].gemvs();
    let types = shapes_by_type(&gemvs, formats);
    ensure!(
        !types.is_empty(),
        "the model has no tensor of these types that can be measured"
    );

    let harness = Harness::open(setup)?;
    let mut run = empty_run(plan, &harness);
    let mut log = Log {
        run: &mut run,
        observer,
    };
    let mut monitor = RoofMonitor::measure(&harness, &mut log)?;
    for tensor in &gemvs {
        let warning = match tensor.shape() {
            Ok(shape) => shape.format.reference_note(),
            Err(why) => Some(format!("{} is left out: {why}", tensor.type_name)),
        };
        warning.into_iter().for_each(|warning| log.warn(warning));
    }
    compare((&harness, &mut monitor), plan, &types, began, &mut log);
    monitor.conclude(log.run);
    log.note_device_state(&harness);
    log.note_peers(&harness);
    drop((monitor, harness));

    let real = real.filter(|_| !observer.interrupted());
    let decoded = plan
        .check_files()
        .and_then(|()| real.map(|real| decode(real, observer)).transpose());
    match decoded {
        Ok(Some(decoded)) => {
            let is_refused = |row: &Row| matches!(row.outcome, Outcome::Skipped(_));
            if let [first, _] = &decoded.rows[..]
                && decoded.rows.iter().all(is_refused)
            {
                let error = anyhow!("neither build decodes the model: {}", first.outcome.note());
                return Err(Unfinished::keep(run, error));
            }
            add_decode(&mut run, decoded);
        }
        Ok(None) => {}
        Err(error) => return Err(Unfinished::keep(run, error)),
    }
    run.interrupted = observer.interrupted();
    Ok(run)
}

/// For each type, a tensor of each shape. The head is left out of a type that the layers have too:
/// once beside one of each, it would outweigh them all, though it is a small part of a token.
fn shapes_by_type<'a>(gemvs: &[&'a Tensor], formats: &[&'static Format]) -> Vec<Vec<&'a Tensor>> {
    let measurable = gemvs.iter().filter_map(|&t| Some((t.shape().ok()?, t)));
    let wanted = measurable.filter(|(shape, _)| formats.contains(&shape.format));
    let firsts = grouped(wanted, |&(shape, _)| shape).into_iter();
    let types = grouped(firsts.map(|(_, alike)| alike[0]), |(shape, _)| shape.format);
    let of_type = |(_, own): (_, Vec<(Shape, &'a Tensor)>)| {
        let tensors = own.iter().map(|&(_, tensor)| tensor);
        (tensors.filter(|tensor| tensor.role != HEAD || own.len() == 1)).collect()
    };
    types.into_iter().map(of_type).collect()
}

fn compare(
    (harness, monitor): (&Harness, &mut RoofMonitor),
    plan: &Plan,
    types: &[Vec<&Tensor>],
    began: Instant,
    log: &mut Log,
) {
    let mut groups = KernelGroup::among(harness);
    groups.retain(|group| group.variant != Variant::Fused);
    let mut lines = Vec::new();
    for tensors in types {
        for group in &groups {
            let at = |batch| Line {
                tensors,
                batch,
                group,
            };
            // A type that neither build repacks has been compared as it is.
            let is_own = |side: &&KernelRef| {
                let backend = &harness.backends[side.backend];
                at(1)
                    .shapes()
                    .any(|shape| backend.supports(side.index, shape).is_ok())
            };
            if group.variant == Variant::Plain || group.sides.iter().any(is_own) {
                lines.extend(plan.batches.iter().map(at));
            }
        }
    }
    let pairings = |line: &Line| {
        let name = |tensor: &&Tensor| dimensions(tensor).to_string();
        let subject = Vec::from_iter(line.tensors.iter().map(name)).join(" ");
        let bytes: usize = line.shapes().map(|shape| shape.read_bytes()).sum();
        let type_name = &line.tensors[0].type_name;
        (line.group).lines(log.run, &subject, type_name, (line.batch, bytes as u64))
    };
    let jobs = Vec::from_iter(lines.iter().map(pairings));
    let mut builder = JobBuilder {
        harness,
        plan,
        builds: [0, 1].map(|side| groups[0].sides[side].backend),
        faults: HashMap::new(),
        left_out: Vec::new(),
        products: HashMap::new(),
    };
    let make = &mut |job: usize| builder.job(&lines[job]);
    compare_kernels((harness, monitor), jobs, make, (plan.effort, began), log);
    for (reason, cases) in grouped(builder.left_out, |(_, reason)| reason.clone()) {
        let cases = distinct(cases.iter().map(|(case, _)| case.as_str())).join(", ");
        log.warn(format!(
            "the new build was not checked on {cases}: {reason}"
        ));
    }
}

/// Builds the jobs, and keeps what the batches of a type share.
struct JobBuilder<'a> {
    harness: &'a Harness,
    plan: &'a Plan,
    /// The base and the new build, among the harness's back ends.
    builds: [usize; 2],
    /// What [`Self::check`] found for each type.
    faults: HashMap<&'static Format, Vec<CaseResult>>,
    /// The cases about features that both builds lack, each with the reason.
    left_out: Vec<(String, String)>,
    /// By shape, with their references at the largest batch if they are dense.
    products: HashMap<Shape, Result<(Product, Vec<Reference>), String>>,
}

impl JobBuilder<'_> {
    fn job(&mut self, line: &Line) -> PairedJob {
        let harness = self.harness;
        let candidate = |side: &&KernelRef| Candidate::with_fallback(harness, side, line.shapes());
        let mut sides = Vec::from_iter(line.group.sides.iter().map(candidate));
        if sides[1].is_ok()
            && let Some(fault) = self.fault(line)
        {
            sides[1] = Err(fault);
        }
        let mut products = Vec::new();
        if sides.iter().all(Result::is_ok) {
            let made = line
                .tensors
                .iter()
                .map(|tensor| self.product(tensor, line.batch));
            match made.collect() {
                Ok(made) => products = made,
                Err(why) => sides[0] = Err(Outcome::Skipped(why)),
            }
        }
        let (products, references) = products.into_iter().unzip();
        PairedJob {
            job: Job::cold(products, harness.clock),
            references,
            sides,
        }
    }

    /// The cases of a type that keep the new build from passing, the faults first. The first type
    /// to be checked also answers for attention and the gated delta net, at `first_batch`.
    fn check(&mut self, format: &'static Format, first_batch: usize) -> Vec<CaseResult> {
        let run = |cases: &[Case], backend: usize| {
            let kernels = (self.harness.competing()).filter(|entry| entry.backend == backend);
            check(
                self.harness,
                &Vec::from_iter(kernels),
                cases,
                self.plan.seed,
                &Silent,
            )
        };
        let mut small = cases(format);
        small.retain(|case| {
            !case.extreme && !case.is_mixer() && case.weights() <= MOST_CASE_WEIGHTS
        });
        let mut all = at_batches(&small, &Vec::from_iter(self.plan.batches.iter()));
        let [base, new] = self.builds;
        let mut results = run(&all, new);
        if self.faults.is_empty() {
            let mixers = Vec::from_iter(cases(&Q4_0).into_iter().filter(Case::is_mixer));
            let batch = first_batch;
            results.extend((run(&mixers, new).into_iter()).map(|own| CaseResult { batch, ..own }));
            all.extend(mixers);
        }

        // A feature that the new build lacks is only left out if the base lacks it too.
        all.retain(|case| {
            results
                .iter()
                .any(|own| own.is_lacking() && own.case == case.name)
        });
        let mut in_base = run(&all, base);
        in_base.retain(|result| result.outcome.is_none());
        let base_passes = |own: &CaseResult| {
            let mut same = in_base.iter().filter(|other| other.case == own.case);
            same.any(|other| other.kernel.variant == own.kernel.variant)
        };
        for result in results.extract_if(.., |own| own.is_lacking() && !base_passes(own)) {
            let reason = result.outcome.map(|outcome| outcome.note().to_owned());
            self.left_out
                .push((result.case, reason.unwrap_or_default()));
        }
        results.retain(|result| result.is_fatal() || result.is_unbuilt() || result.is_lacking());
        results.sort_by_key(|result| !result.is_fatal());
        results
    }

    /// The first case of `check` that the new build fails in this type and batch, or on which it
    /// could not be checked. Those of its fused kernel count against the plain one.
    fn fault(&mut self, line: &Line) -> Option<Outcome> {
        let format = line.shapes().next()?.format;
        if !self.faults.contains_key(format) {
            let found = self.check(format, line.batch);
            self.faults.insert(format, found);
        }
        let repacks = |variant| variant == Variant::Repacked;
        let fault = self.faults[format].iter().find(|fault| {
            fault.batch == line.batch
                && repacks(fault.kernel.variant) == repacks(line.group.variant)
        })?;
        let note = |note| format!("case {}: {note}", fault.case);
        Some(match fault.outcome.as_ref()? {
            Outcome::Wrong(what) => Outcome::Wrong(note(what.as_str())),
            Outcome::Skipped(why) => Outcome::Skipped(note(why.as_str())),
            other => Outcome::Failed(note(other.note())),
        })
    }

    fn product(
        &mut self,
        tensor: &Tensor,
        batch: usize,
    ) -> Result<(Product, Vec<Reference>), String> {
        let (shape, seed) = (tensor.shape()?, self.plan.seed);
        let references = |product: &Product| {
            let [exact, timed] = Input::pair(product.shape.x_len(), seed);
            let references = Reference::of(product, &[&exact.x, &timed.x]);
            references[0].require_finite().map(|()| references)
        };
        let make = || {
            let largest = (self.plan.batches.iter().max()).filter(|_| shape.experts.is_none());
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

fn add_decode(run: &mut Run, decoded: Run) {
    run.settings.generation = decoded.settings.generation;
    (run.rows, run.decodes) = (decoded.rows, decoded.decodes);
    if let Some((own, more)) = run.pairings.as_mut().zip(decoded.pairings) {
        own.lines.extend(more.lines);
    }
    for warning in decoded.warnings {
        if !run.warnings.contains(&warning) {
            run.warnings.push(warning);
        }
    }
}
