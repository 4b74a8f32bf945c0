//! Sets one run against another, shape by shape and kernel by kernel.

mod change;
mod setup;

use std::collections::BTreeMap;

use crate::record::{Cache, DeviceKind, Row, Run};
use crate::stats::median;

pub use change::{Change, Drift, Verdict};

/// What the rows of one line share. Their times should be alike, whatever their tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key<'a> {
    pub token: bool,
    pub type_name: &'a str,
    /// So that token replays are compared only when they read as much.
    pub bytes: Option<u64>,
    pub experts: usize,
    pub rows: usize,
    pub cols: usize,
    pub cache: Cache,
    pub threads: Option<usize>,
    pub kernel: &'a str,
}

pub struct Line<'a> {
    pub key: Key<'a>,
    pub finding: Finding<'a>,
}

pub enum Finding<'a> {
    Timed(Change),
    /// Right in the old run; this row of the new one is wrong or failed.
    Broken(&'a Row),
    /// Wrong or failed in both runs.
    StillBroken(&'a Row),
    Mended,
}

pub struct Comparison<'a> {
    pub lines: Vec<Line<'a>>,
    /// What the other run lacks or skipped.
    pub only_old: Vec<Key<'a>>,
    pub only_new: Vec<Key<'a>>,
    /// What makes the runs less than comparable.
    pub warnings: Vec<String>,
}

impl<'a> Comparison<'a> {
    pub fn of(old: &'a Run, new: &'a Run) -> Self {
        let drift = drift(old, new);
        let (mut before, after) = (attempts(old), attempts(new));
        pair_faulty_tokens(&mut before, &after);
        let line = |(key, new): (&Key<'a>, &Vec<&'a Row>)| {
            let finding = Finding::of(before.get(key)?, new, drift)?;
            Some(Line { key: *key, finding })
        };
        let mut lines: Vec<_> = after.iter().filter_map(line).collect();
        let rung = |key: &Key| {
            new.kernels
                .iter()
                .position(|kernel| kernel.name == key.kernel)
        };
        lines.sort_by_key(|Line { key, .. }| (Key { kernel: "", ..*key }, rung(key)));
        let missing = |from: &Attempts<'a>, other: &Attempts| {
            from.keys()
                .filter(|key| !other.contains_key(key))
                .copied()
                .collect()
        };
        Self {
            lines,
            only_old: missing(&before, &after),
            only_new: missing(&after, &before),
            warnings: setup::differences(old, new),
        }
    }

    /// The lines that broke, and with a `limit` those that are slower by more than that percentage.
    pub fn regressions(&self, limit: Option<f64>) -> usize {
        let regressed = |line: &&Line| match line.finding {
            Finding::Timed(change) => {
                change.verdict == Verdict::Slower
                    && limit.is_some_and(|limit| change.percent() > limit)
            }
            Finding::Broken(_) => true,
            Finding::StillBroken(_) | Finding::Mended => false,
        };
        self.lines.iter().filter(regressed).count()
    }
}

impl<'a> Finding<'a> {
    fn of(old: &[&'a Row], new: &[&'a Row], drift: Drift) -> Option<Self> {
        let faults = |rows: &[&'a Row]| {
            rows.iter()
                .copied()
                .filter(|row| row.outcome.is_fault())
                .collect::<Vec<_>>()
        };
        let (old_faults, new_faults) = (faults(old), faults(new));
        let was_right = |row: &Row| {
            old_faults.is_empty()
                || old
                    .iter()
                    .any(|was| was.tensor == row.tensor && was.timing().is_some())
        };
        if let Some(row) = new_faults.iter().find(|row| was_right(row)) {
            return Some(Self::Broken(row));
        }
        match (old_faults.first(), new_faults.first()) {
            (_, Some(row)) => Some(Self::StillBroken(row)),
            (Some(_), None) => Some(Self::Mended),
            (None, None) => Change::between(old, new, drift).map(Self::Timed),
        }
    }
}

impl Line<'_> {
    pub fn verdict(&self) -> &'static str {
        match &self.finding {
            Finding::Timed(change) => change.verdict.name(),
            Finding::Broken(_) => "BROKEN",
            Finding::StillBroken(_) => "still broken",
            Finding::Mended => "mended",
        }
    }
}

type Attempts<'a> = BTreeMap<Key<'a>, Vec<&'a Row>>;

/// The rows that were not skipped.
fn attempts(run: &Run) -> Attempts<'_> {
    let mut attempts = Attempts::new();
    for row in &run.rows {
        let key = Key {
            token: row.is_token(),
            type_name: &row.type_name,
            bytes: row.bytes,
            experts: row.experts,
            rows: row.rows,
            cols: row.cols,
            cache: row.cache,
            threads: row.threads,
            kernel: &row.kernel,
        };
        if row.timing().is_some() || row.outcome.is_fault() {
            attempts.entry(key).or_default().push(row);
        }
    }
    attempts
}

/// Gives a token that is now faulty an old one to meet, whatever its bytes: they depend on the free
/// memory and the rivals, and its being wrong does not.
fn pair_faulty_tokens<'a>(before: &mut Attempts<'a>, after: &Attempts<'a>) {
    let sizeless = |key: &Key<'a>| Key {
        bytes: None,
        ..*key
    };
    for (key, rows) in after {
        let faulty = key.token && rows.iter().any(|row| row.outcome.is_fault());
        let is_like = |old: &Key<'a>| sizeless(old) == sizeless(key) && !after.contains_key(old);
        if faulty
            && !before.contains_key(key)
            && let Some(like) = before.keys().copied().find(is_like)
            && let Some(rows) = before.remove(&like)
        {
            before.insert(*key, rows);
        }
    }
}

fn drift(old: &Run, new: &Run) -> Drift {
    let on_cpu = [old, new]
        .iter()
        .any(|run| run.device.kind == DeviceKind::Cpu);
    if !on_cpu {
        return Drift::on(DeviceKind::Cuda);
    }
    let drift = Drift::on(DeviceKind::Cpu);
    // Between two machines a different roof is the difference, and not noise.
    if old.device.name != new.device.name {
        return drift;
    }
    drift.with_wandering_roof(wander(old).hypot(wander(new)))
}

/// How far a run's roofs lie from their median at the same thread count: the root mean square of
/// that share.
fn wander(run: &Run) -> f64 {
    let mut roofs = BTreeMap::<_, Vec<f64>>::new();
    for row in &run.rows {
        if let Some(timing) = row.timing() {
            roofs
                .entry(row.threads)
                .or_default()
                .push(timing.roof_gbps.ln());
        }
    }
    let squares = roofs.values().flat_map(|roofs| {
        let middle = median(roofs);
        roofs.iter().map(move |roof| (roof - middle).powi(2))
    });
    let squares: Vec<_> = squares.collect();
    (squares.iter().sum::<f64>() / squares.len().max(1) as f64).sqrt()
}

#[cfg(test)]
mod simulation;
