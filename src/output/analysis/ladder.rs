//! Each kernel over all the tensors of a type, and the types against each other.

use std::cmp::Reverse;

use super::timings::{ByKernel, KernelTimings, Total};
use super::{ShapeResult, distinct, grouped};
use crate::record::{Kernel, Run};

pub struct Ladder<'a> {
    pub type_name: &'a str,
    /// How many tensors any kernel timed, and their bytes.
    pub tensors: usize,
    pub bytes: u64,
    pub rungs: Vec<LadderRow<'a>>,
}

pub struct LadderRow<'a> {
    pub kernel: &'a Kernel,
    pub faulty: bool,
    pub best: bool,
    pub cold: Option<Total>,
    pub hot: Option<Total>,
    pub gain: Option<f64>,
    pub versus: Vec<Option<f64>>,
}

impl<'a> Ladder<'a> {
    pub(super) fn all(
        run: &'a Run,
        cold: &ByKernel<'a>,
        hot: &ByKernel<'a>,
        builds: &[&str],
    ) -> Vec<Self> {
        let tensors = run.rows.iter().filter(|row| row.is_tensor());
        let types = distinct(tensors.map(|row| row.type_name.as_str()));
        let [cold, hot] = [cold, hot].map(|all| move |name| all.only(|row| row.type_name == name));
        let ladder = |name| Self::of(run, name, &cold(name), &hot(name), builds);
        let mut ladders: Vec<_> = types.into_iter().map(ladder).collect();
        ladders.retain(|ladder| !ladder.rungs.is_empty());
        ladders.sort_by_key(|ladder| Reverse(ladder.bytes));
        ladders
    }

    fn of(
        run: &Run,
        type_name: &'a str,
        cold: &ByKernel<'a>,
        hot: &ByKernel<'a>,
        builds: &[&str],
    ) -> Self {
        let baseline = cold.0.iter().find(|entry| entry.timings.total().is_some());
        let best = cold.fastest(|_| true).map(|entry| entry.kernel);
        let faults = (run.rows.iter()).filter(|row| row.outcome.is_fault() && row.is_tensor());
        let faults = faults.filter(|row| row.type_name == type_name);
        let faulted_here = distinct(faults.map(|row| row.kernel_name()));
        let by_kernel = cold;
        let rung = |(cold, hot): (&KernelTimings<'a>, &KernelTimings)| LadderRow {
            kernel: cold.kernel,
            faulty: cold.faulty,
            best: best == Some(cold.kernel),
            cold: cold.timings.total(),
            hot: hot.timings.total(),
            gain: baseline.and_then(|baseline| cold.timings.speedup_over(&baseline.timings)),
            versus: by_kernel.versus(cold, builds),
        };
        let took_part = |rung: &LadderRow| {
            rung.cold.or(rung.hot).is_some() || faulted_here.contains(&&*rung.kernel.name)
        };
        let timed = cold.timings(Kernel::competes).total();
        let rungs = cold.0.iter().zip(&hot.0).map(rung);
        Self {
            type_name,
            tensors: timed.map_or(0, |total| total.count),
            bytes: timed.map_or(0, |total| total.bytes),
            rungs: rungs.filter(took_part).collect(),
        }
    }
}

/// Ranks the types that a model was requantized to, shortest time first. Each type is summed over
/// the tensors that were timed in every type, with the best kernel for each shape.
pub(super) fn type_ranking<'a>(run: &Run, shapes: &[ShapeResult<'a>]) -> Vec<(&'a str, Total)> {
    let targets = &run.settings.requantized;
    let requantized = |name: &str| targets.iter().any(|to| to.eq_ignore_ascii_case(name));
    let shapes = shapes.iter().filter(|shape| requantized(shape.type_name));
    let types = distinct(shapes.clone().map(|shape| shape.type_name));
    let rows = shapes.flat_map(|shape| shape.rows.iter().copied());
    let mut tensors = grouped(rows, |row| row.subject.name());
    tensors.retain(|(_, rows)| rows.len() == types.len());
    let in_all = tensors.into_iter().flat_map(|(_, rows)| rows);
    let by_type = grouped(in_all, |row| row.type_name.as_str());
    let total = |(name, rows)| Some((name, Total::of(rows)?));
    let mut entries: Vec<(&str, Total)> = by_type.into_iter().filter_map(total).collect();
    entries.sort_by(|(_, a), (_, b)| a.us.total_cmp(&b.us));
    entries
}
