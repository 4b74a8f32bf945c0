//! `ab`: checks a new build of ggml, and times it against its base.

mod jobs;
mod lines;

use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use itertools::{Itertools, chain};

use self::jobs::JobBuilder;
use super::paired::{KernelGroup, compare_kernels};
use super::{Batches, DecodePlan, Harness, Log, Plan, RoofMonitor, Setup, Unfinished};
use super::{decode, empty_run};
use crate::model::{Form, Tensor};
use crate::quant::Format;
use crate::record::{DISPUTED, KvCache, Outcome, Part, Row, Run, Scenario, Variant};
use crate::support::{Observer, distinct, grouped};

/// What to compare.
pub struct AbPlan {
    /// The plan's one model has the tensors to time.
    pub common: Plan,
    pub formats: Vec<&'static Format>,
    pub stand_ins: StandIns,
    pub parts: Vec<Part>,
    /// Draft lengths: tokens of one sequence in a step. They are timed at the smallest batch only.
    pub drafts: Batches,
    /// The KV caches for the lines of attention.
    pub caches: Vec<KvCache>,
    /// Real decode and prompt processing.
    pub real: Option<DecodePlan>,
    /// The text to put before a `qgemv check` command for the new build, and the flags to put after it.
    pub check_command: (String, Vec<String>),
}

/// What is timed for a part that the model does not have.
pub struct StandIns {
    pub experts: Vec<Tensor>,
    /// Attention, and the gated delta net.
    pub mixers: [Form; 2],
}

impl AbPlan {
    /// Finds bad input before any time is spent.
    pub fn check(&self) -> Result<()> {
        self.common.check_files()?;
        let wants_products = self.parts.iter().any(|part| part.is_product());
        ensure!(
            !wants_products || !lines::shapes_by_type(self).is_empty(),
            "the model has no tensor of these types that can be measured"
        );
        let mut builds = self.real.iter().flat_map(|real| &real.builds);
        builds.try_for_each(|build| build.require_llama())
    }

    /// The batch sizes of the products. A product treats a draft's tokens like as many sequences.
    fn tokens(&self) -> Vec<usize> {
        self.scenarios()
            .map(Scenario::tokens)
            .sorted()
            .dedup()
            .collect()
    }

    fn scenarios(&self) -> impl Iterator<Item = Scenario> {
        let batches = self.common.batches.iter();
        let first = batches.clone().next().unwrap_or(1);
        let drafts = (self.drafts.iter()).filter(|&draft| draft > 1);
        let steps = chain(
            batches.map(|batch| (batch, 1)),
            drafts.map(move |draft| (first, draft)),
        );
        steps.map(|(batch, draft)| Scenario {
            kv: None,
            batch,
            draft,
        })
    }
}

/// Compares the two builds of `setup` step by step, and then in real decode if that is planned.
pub fn ab(plan: &AbPlan, setup: &Setup, observer: &dyn Observer) -> Result<Run> {
    let began = Instant::now();
    let harness = Harness::open(setup)?;
    let mut run = empty_run(&plan.common, &harness);
    let mut log = Log {
        run: &mut run,
        observer,
    };
    let mut monitor = RoofMonitor::measure(&harness, &mut log)?;
    for tensor in plan.common.models[0].gemvs() {
        let warning = match tensor.shape() {
            Ok(shape) => shape.format.reference_note(),
            Err(why) => Some(format!("{} is left out: {why}", tensor.type_name)),
        };
        warning.into_iter().for_each(|warning| log.warn(warning));
    }
    for why in (plan.common.models[0].mixers.iter()).filter_map(|layer| layer.form.as_ref().err()) {
        log.warn(format!(
            "some of the model's layers are not timed by themselves: {why}"
        ));
    }
    compare((&harness, &mut monitor), plan, began, &mut log);
    monitor.conclude(log.run);
    log.note_device_state(&harness);
    log.note_peers(&harness);
    drop((monitor, harness));

    let real = plan.real.as_ref().filter(|_| !observer.interrupted());
    let decoded = (plan.common.check_files())
        .and_then(|()| real.map(|real| decode(real, observer)).transpose());
    match decoded.and_then(|decoded| decoded.map_or(Ok(()), |own| add_decode(&mut run, own))) {
        Ok(()) => Ok(Run {
            interrupted: observer.interrupted(),
            ..run
        }),
        Err(error) => Err(Unfinished::keep(run, error)),
    }
}

/// Compares the builds on every line but those of real decode. `--time` counts from `began`.
fn compare(
    (harness, monitor): (&Harness, &mut RoofMonitor),
    plan: &AbPlan,
    began: Instant,
    log: &mut Log,
) {
    let mut groups = KernelGroup::among(harness);
    groups.retain(|group| group.variant != Variant::Fused);
    let lines = lines::all(plan, harness, &groups);
    let jobs = Vec::from_iter(lines.iter().map(|line| line.pairings(log.run)));
    let builds = [0, 1].map(|side| groups[0].sides[side].backend);
    let mut builder = JobBuilder::new(harness, plan, builds);
    let mut commands = vec![None; lines.len()];
    let make = &mut |index: usize| {
        let job;
        (job, commands[index]) = builder.job(&lines[index]);
        job
    };
    compare_kernels(
        (harness, monitor),
        jobs,
        make,
        (plan.common.effort, began),
        log,
    );
    let pairings = log.run.pairings.as_mut().expect("they have been compared");
    for (line, command) in pairings.lines.iter_mut().zip(commands) {
        line.repeat = command;
    }
    pairings.both_fail = builder.both_fail;
    for (reason, cases) in grouped(builder.left_out, |(_, reason)| reason.clone()) {
        let cases = distinct(cases.iter().map(|(case, _)| case.as_str()));
        let (first, more) = (cases[0], cases.len() - 1);
        log.warn(match more {
            0 => format!("the new build was not checked on {first}: {reason}"),
            _ => {
                format!("the new build was not checked on {first} and {more} more cases: {reason}")
            }
        });
    }
}

/// Adds the results of real decode to `run`. A model that both builds refuse, or crash on, is an
/// error: it is bad input and no regression.
fn add_decode(run: &mut Run, decoded: Run) -> Result<()> {
    let is_refused = |row: &Row| matches!(row.outcome, Outcome::Skipped(_) | Outcome::Failed(_));
    if let [first, _, ..] = &decoded.rows[..]
        && decoded.rows.iter().all(is_refused)
        && !first.outcome.note().starts_with(DISPUTED)
    {
        return Err(anyhow!(
            "neither build decodes the model: {}",
            first.outcome.note()
        ));
    }
    run.settings.generation = decoded.settings.generation;
    (run.rows, run.decodes) = (decoded.rows, decoded.decodes);
    if let Some((own, more)) = run.pairings.as_mut().zip(decoded.pairings) {
        own.lines.extend(more.lines);
    }
    run.warnings = distinct(chain(std::mem::take(&mut run.warnings), decoded.warnings));
    Ok(())
}
