//! The best kernel at each of several thread counts.

use std::collections::BTreeSet;

use super::timings::{ByKernel, Total};
use super::{TokenReplay, distinct};
use crate::record::{Conditions, Kernel, Row, Run};

/// More threads count as a gain when they bring at least this much.
const WORTHWHILE: f64 = 1.1;

/// One type, over two or more thread counts.
pub struct ThreadSweep<'a> {
    pub type_name: &'a str,
    /// Whether the steps are token replays, for want of rows for single tensors.
    pub of_token: bool,
    /// From the fewest threads up.
    pub steps: Vec<Step<'a>>,
}

pub struct Step<'a> {
    pub threads: usize,
    pub kernel: &'a Kernel,
    pub total: Total,
}

impl<'a> ThreadSweep<'a> {
    pub(super) fn all(run: &'a Run, conditions: Conditions) -> Vec<Self> {
        let counts = BTreeSet::from_iter(run.rows.iter().filter_map(|row| row.conditions.threads));
        let of_token = run
            .rows
            .iter()
            .all(|row| !row.is_tensor() || row.timing().is_none());
        let best = if of_token { best_replay } else { best_rung };
        let is_swept = |row: &Row| {
            if of_token {
                row.is_token()
            } else {
                row.is_tensor()
            }
        };
        let rows = run.rows.iter().filter(|row| is_swept(row));
        let types = distinct(rows.map(|row| row.type_name.as_str()));
        let step = |type_name: &str, threads| {
            let at = Conditions {
                threads: Some(threads),
                ..conditions
            };
            let (kernel, total) = best(run, type_name, at)?;
            Some(Step {
                threads,
                kernel,
                total,
            })
        };
        let sweep = |type_name| Self {
            type_name,
            of_token,
            steps: counts.iter().filter_map(|&n| step(type_name, n)).collect(),
        };
        types
            .into_iter()
            .map(sweep)
            .filter(|sweep| sweep.steps.len() > 1)
            .collect()
    }

    /// The step beyond which more threads gain little; `None` if the last still gains.
    pub fn knee(&self) -> Option<&Step<'a>> {
        let rates = self.steps.iter().map(|step| step.total.gbps());
        let top = rates.fold(0.0, f64::max);
        let (_, earlier) = self.steps.split_last()?;
        earlier
            .iter()
            .find(|step| step.total.gbps() * WORTHWHILE > top)
    }
}

fn best_rung<'a>(run: &'a Run, type_name: &str, at: Conditions) -> Option<(&'a Kernel, Total)> {
    let by_kernel = ByKernel::of(run, at).only(|row| row.type_name == type_name);
    let best = by_kernel.best()?;
    Some((best.kernel, best.timings.total()?))
}

fn best_replay<'a>(run: &'a Run, type_name: &str, at: Conditions) -> Option<(&'a Kernel, Total)> {
    let replays = TokenReplay::all(run, at, &[]);
    let replay = replays
        .iter()
        .find(|replay| replay.type_name == type_name)?;
    let ours = replay.fastest(false, |kernel| kernel.build.is_none());
    let (best, total) = ours.or_else(|| replay.fastest(false, |_| true))?;
    Some((best.kernel, total))
}
