//! Keeps a machine's drift out of the rows: measures the work in a mixed order, and measures again
//! what was disturbed. On a steady device everything is measured once, in order.

use std::iter::zip;

use anyhow::Result;

use super::Log;
use super::levels::{Levels, alike};
use super::tensors::Scheduler;
use super::work::Work;
use crate::model::Model;
use crate::record::Row;
use crate::stats::median;
use crate::support::Unit;

/// A row is measured again if its share of the roof is further than this from the median of its shape.
/// The kernel does the same work on every tensor of a shape, so a real difference will show again.
const ALIKE: f64 = 0.04;

/// The most times that a row is measured again.
const MOST_SWEEPS: usize = 8;

/// No sweep is begun once the rows have been measured again this many times on average.
const MOST_ON_AVERAGE: usize = 2;

/// A piece of work, and the range of its rows in the run.
pub(super) struct Measured<'a> {
    work: Work<'a>,
    model: &'a Model,
    batch: usize,
    rows: std::ops::Range<usize>,
}

/// Measures each piece of work, and adds the rows to the run in the order given. Where the device drifts,
/// the pieces are measured in a random order, so that a slow spell does not hit adjacent layers.
pub(super) fn first_visits<'a>(
    scheduler: &mut Scheduler<'a>,
    all: &[Work<'a>],
    log: &mut Log,
) -> Result<Vec<Measured<'a>>> {
    let mut order = Vec::from_iter(0..all.len());
    if scheduler.harness.info.kind.drifts() {
        fastrand::Rng::with_seed(scheduler.plan.seed).shuffle(&mut order);
    }
    if let Some(Work::Tensor(_) | Work::Mixers(..)) = all.first() {
        log.observer.stage("tensors", all.len() as u64, Unit::Items);
    }
    let (mut rows, observer) = (vec![Vec::new(); all.len()], log.observer);
    let mut order = order.into_iter().take_while(|_| !observer.interrupted());
    let result = order.try_for_each(|index| {
        let own = all[index].measure(scheduler, log);
        scheduler.plan.check_files()?;
        log.note_device_state(scheduler.harness);
        rows[index] = own;
        observer.advance(1);
        Ok(())
    });
    let add = |(&work, rows): (&Work<'a>, Vec<Row>)| {
        let first = log.run.rows.len();
        log.run.rows.extend(rows);
        Measured {
            work,
            model: scheduler.model(),
            batch: scheduler.batch,
            rows: first..log.run.rows.len(),
        }
    };
    let measured = zip(all, rows).map(add).collect();
    result.map(|()| measured)
}

/// Measures again the rows that were timed while the roof sagged, and those that stand apart from
/// the rest of their shape. This comes last, since a slow start only shows once it has ended.
pub(super) fn what_was_disturbed<'a>(
    scheduler: &mut Scheduler<'a>,
    measured: Vec<Measured<'a>>,
    log: &mut Log,
) -> Result<()> {
    let (harness, observer) = (scheduler.harness, log.observer);
    let first = (measured.first()).map_or(log.run.rows.len(), |own| own.rows.start);
    // For each row of this harness, what each of its measurements gave.
    let mut visits = Vec::from_iter(log.run.rows[first..].iter().map(|row| vec![row.clone()]));
    let mut budget = MOST_ON_AVERAGE * visits.len();
    // Whether a disturbance may yet pass, for tensors and for tokens. A program that shares a core
    // stretches every one of a token's long samples, and few of a tensor's.
    let mut may_pass = [true; 2];
    for _ in 0..MOST_SWEEPS {
        if !harness.info.kind.drifts() || budget == 0 || observer.interrupted() {
            break;
        }
        scheduler.roof_monitor.survey_again(harness, log)?;
        let levels = scheduler.roof_monitor.levels(log.run);
        let mut due = stand_apart(&log.run.rows[first..], levels);
        for (due, row) in zip(&mut due, &log.run.rows[first..]) {
            *due |= may_pass[usize::from(row.is_token())] && is_disturbed(row, levels);
        }
        let due_in = |own: &Measured| Vec::from_iter(own.rows.clone().filter(|at| due[at - first]));
        let open = Vec::from_iter(measured.iter().filter(|own| !due_in(own).is_empty()));
        if open.is_empty() {
            break;
        }
        observer.stage(
            "measuring disturbed rows again",
            open.len() as u64,
            Unit::Items,
        );
        for own in open.into_iter().take_while(|_| !observer.interrupted()) {
            observer.advance(1);
            let (may_pass, sampler) = match own.work {
                Work::Token(..) => (&mut may_pass[1], harness.sampler.headline()),
                _ => (&mut may_pass[0], harness.sampler),
            };
            if *may_pass && !scheduler.roof_monitor.await_quiet(sampler) {
                *may_pass = false;
                break;
            }
            let old = Vec::from_iter(due_in(own).into_iter().map(|at| log.run.rows[at].clone()));
            scheduler.start(own.model, own.batch);
            let again = own.work.measure_again(scheduler, &old, log);
            scheduler.plan.check_files()?;
            for (at, old) in zip(due_in(own), &old) {
                let is_same = |row: &&Row| {
                    (&row.subject, &row.kernel, row.conditions, row.bytes)
                        == (&old.subject, &old.kernel, old.conditions, old.bytes)
                };
                visits[at - first].extend(again.iter().find(is_same).cloned());
                log.run.rows[at] = typical(&visits[at - first], levels).clone();
                budget = budget.saturating_sub(1);
            }
        }
    }
    Ok(())
}

fn is_disturbed(row: &Row, levels: Levels) -> bool {
    row.timing().is_some_and(|own| levels.is_disturbed(own))
}

fn share(row: &Row, levels: Levels) -> Option<f64> {
    Some(row.gbps()? / levels.roof_of(row.timing()?))
}

/// The undisturbed rows with their shares of the roof, or all timed rows if none is undisturbed.
fn trusted<'a>(rows: impl Iterator<Item = &'a Row>, levels: Levels) -> Vec<(f64, &'a Row)> {
    let timed = rows.filter_map(|row| Some((share(row, levels)?, row)));
    let (slow, quiet): (Vec<_>, Vec<_>) = timed.partition(|own| is_disturbed(own.1, levels));
    if quiet.is_empty() { slow } else { quiet }
}

/// For each row, whether it differs from the others of its shape, type, kernel and conditions.
fn stand_apart(rows: &[Row], levels: Levels) -> Vec<bool> {
    let mut apart = vec![false; rows.len()];
    for alike in alike(rows) {
        let known = trusted(alike.iter().map(|&at| &rows[at]), levels);
        let usual = median(&Vec::from_iter(known.iter().map(|own| own.0)));
        for at in alike {
            apart[at] =
                share(&rows[at], levels).is_some_and(|own| (own / usual).ln().abs() > ALIKE);
        }
    }
    apart
}

/// Picks the measurement that stands for a row: a fault if there was one, or else the median of
/// the trusted ones by share of the roof. Taking the fastest would flatter every repeated row, so of
/// two in the middle it takes the later one.
fn typical(visits: &[Row], levels: Levels) -> &Row {
    if let Some(fault) = visits.iter().find(|row| row.outcome.is_fault()) {
        return fault;
    }
    let known = trusted(visits.iter(), levels);
    // A token's kernels are ranked against each other, so they must all come from one visit.
    if visits[0].is_token() {
        return known[known.len() - 1].1;
    }
    let mut order = Vec::from_iter(0..known.len());
    order.sort_by(|&a, &b| known[a].0.total_cmp(&known[b].0));
    known[order[known.len() / 2].max(order[(known.len() - 1) / 2])].1
}
