//! The best kernel at each of several thread counts.

use super::track::{Field, Total};
use super::{Replay, distinct};
use crate::record::{Cache, Kernel, Origin, Row, Run};

/// More threads count as a gain when they bring at least this much.
const WORTHWHILE: f64 = 1.1;

/// One type, over two or more thread counts.
pub struct Sweep<'a> {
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

impl<'a> Sweep<'a> {
    pub(super) fn all(run: &'a Run) -> Vec<Self> {
        let mut counts = distinct(run.rows.iter().filter_map(|row| row.threads));
        counts.sort_unstable();
        let of_token = run
            .rows
            .iter()
            .all(|row| row.is_token() || row.timing().is_none());
        let best = if of_token { best_replay } else { best_rung };
        let rows = run.rows.iter().filter(|row| row.is_token() == of_token);
        let types = distinct(rows.map(|row: &Row| row.type_name.as_str()));
        let sweep = |type_name| Self {
            type_name,
            of_token,
            steps: counts
                .iter()
                .filter_map(|&threads| best(run, type_name, threads))
                .collect(),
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

fn best_rung<'a>(run: &'a Run, type_name: &str, threads: usize) -> Option<Step<'a>> {
    let field = Field::of(run, Cache::Cold, Some(threads)).only(|row| row.type_name == type_name);
    let best = field.champion()?;
    Some(Step {
        threads,
        kernel: best.kernel,
        total: best.track.total()?,
    })
}

fn best_replay<'a>(run: &'a Run, type_name: &str, threads: usize) -> Option<Step<'a>> {
    let replays = Replay::all(run, Some(threads), &[]);
    let replay = replays
        .iter()
        .find(|replay| replay.type_name == type_name)?;
    let ours = replay.fastest(false, |kernel| kernel.origin != Origin::Ggml);
    let (best, total) = ours.or_else(|| replay.fastest(false, |_| true))?;
    Some(Step {
        threads,
        kernel: best.kernel,
        total,
    })
}
