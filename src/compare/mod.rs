//! Compares two saved runs, shape by shape and kernel by kernel.

mod setup;

use std::collections::BTreeMap;

use crate::record::{Cache, Change, Conditions, Dimensions, Row, Run, SubjectKind, Verdict};
use crate::stats::Drift;

/// What the rows of one line share. Their times should be alike, whatever their tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key<'a> {
    pub kind: SubjectKind,
    pub type_name: &'a str,
    /// Token replays are compared only if they read the same number of bytes.
    pub bytes: Option<u64>,
    pub dimensions: Option<Dimensions>,
    pub conditions: Conditions,
    pub kernel: &'a str,
}

pub struct Line<'a> {
    pub key: Key<'a>,
    pub difference: Difference<'a>,
    /// The number of rows, in the run that has fewer of them.
    pub count: usize,
}

pub enum Difference<'a> {
    Timed(Change),
    /// Faster, unless a stall lasted through all of the old run's samples.
    Unconfirmed(Change),
    /// Right in the old run; this row of the new one is wrong or failed.
    Broken(&'a Row),
    /// Wrong or failed in both runs.
    StillBroken(&'a Row),
    Fixed,
}

pub struct Comparison<'a> {
    pub lines: Vec<Line<'a>>,
    /// The keys that only one run has, because the other run lacks or skipped them.
    pub only_old: Vec<Key<'a>>,
    pub only_new: Vec<Key<'a>>,
    /// What makes the runs less than comparable.
    pub warnings: Vec<String>,
}

impl<'a> Comparison<'a> {
    pub fn of(old: &'a Run, new: &'a Run) -> Self {
        let (mut before, after) = (rows_by_key(old), rows_by_key(new));
        pair_faulty_tokens(&mut before, &after);
        let drift = drift([old, new], [&before, &after]);
        let line = |(key, new): (&Key<'a>, &Vec<&'a Row>)| {
            let difference = Difference::of(before.get(key)?, new, drift)?;
            Some(Line {
                key: *key,
                count: before[key].len().min(new.len()),
                difference,
            })
        };
        let mut lines: Vec<_> = after.iter().filter_map(line).collect();
        if old.device.kind.drifts() {
            doubt_lone_gains(&mut lines, drift);
        }
        let rung = |key: &Key| {
            new.kernels
                .iter()
                .position(|kernel| kernel.name == key.kernel)
        };
        lines.sort_by_key(|Line { key, .. }| (Key { kernel: "", ..*key }, rung(key)));
        let missing = |from: &RowsByKey<'a>, other: &RowsByKey| {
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

    /// Counts the lines that broke, and with a `limit` those that are slower by more than that
    /// percentage.
    pub fn regressions(&self, limit: Option<f64>) -> usize {
        let broke = |line: &&Line| matches!(line.difference, Difference::Broken(_));
        self.lines.iter().filter(broke).count() + self.above(limit, Verdict::Slower)
    }

    /// Counts the lines with this verdict whose change is above `limit` percent.
    pub fn above(&self, limit: Option<f64>, verdict: Verdict) -> usize {
        // Leave out the parts of a real token: time moves between them when launches fuse or overlap.
        let wholes = (self.lines.iter()).filter(|line| line.key.conditions.cache != Cache::Decode);
        let changes = wholes
            .filter_map(Line::change)
            .filter(|change| change.verdict == verdict);
        changes
            .filter(|change| limit.is_some_and(|limit| change.pct > limit))
            .count()
    }
}

/// On a shared CPU one stall can cover every sample of a row. So a gain that rests on one or two
/// rows stands only if most of the kernel's other lines of that type took less time too.
fn doubt_lone_gains(lines: &mut [Line], drift: Drift) {
    let changes = lines
        .iter()
        .filter_map(|line| Some((line.key, line.change()?.pct)));
    let changes: Vec<_> = changes.collect();
    for Line {
        key, difference, ..
    } in lines.iter_mut().filter(|line| line.count < 3)
    {
        let others = changes.iter().filter(|(other, _)| {
            (other.kernel, other.conditions) == (key.kernel, key.conditions)
                && (other.type_name == key.type_name || key.type_name == "mixed")
                && other != key
        });
        let gained = others
            .clone()
            .filter(|(_, percent)| *percent < -drift.floor_percent());
        if let Difference::Timed(change) = *difference
            && change.verdict == Verdict::Faster
            && 2 * gained.count() <= others.count()
        {
            *difference = Difference::Unconfirmed(change);
        }
    }
}

impl<'a> Difference<'a> {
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
                    .any(|was| was.subject.name() == row.subject.name() && was.timing().is_some())
        };
        if let Some(row) = new_faults.iter().find(|row| was_right(row)) {
            return Some(Self::Broken(row));
        }
        match (old_faults.first(), new_faults.first()) {
            (_, Some(row)) => Some(Self::StillBroken(row)),
            (Some(_), None) => Some(Self::Fixed),
            (None, None) => drift.change(old, new).map(Self::Timed),
        }
    }
}

impl Line<'_> {
    pub fn change(&self) -> Option<Change> {
        match self.difference {
            Difference::Timed(change) | Difference::Unconfirmed(change) => Some(change),
            _ => None,
        }
    }

    pub fn verdict(&self) -> &'static str {
        match &self.difference {
            Difference::Timed(change) => change.verdict.into(),
            Difference::Unconfirmed(_) => "unconfirmed",
            Difference::Broken(_) => "BROKEN",
            Difference::StillBroken(_) => "still broken",
            Difference::Fixed => "mended",
        }
    }
}

type RowsByKey<'a> = BTreeMap<Key<'a>, Vec<&'a Row>>;

/// Groups the rows that were not skipped by their key.
fn rows_by_key(run: &Run) -> RowsByKey<'_> {
    let mut rows_by_key = RowsByKey::new();
    for row in &run.rows {
        let key = Key {
            kind: row.subject.kind(),
            type_name: &row.type_name,
            bytes: row.bytes,
            dimensions: row.subject.dimensions(),
            conditions: row.conditions,
            kernel: row.kernel_name(),
        };
        if row.timing().is_some() || row.outcome.is_fault() {
            rows_by_key.entry(key).or_default().push(row);
        }
    }
    rows_by_key
}

/// Pairs a wrong or failed token with the old run's token, even if the two replayed different bytes.
/// The bytes depend on the free memory and on the other kernels, and must not hide a new fault.
fn pair_faulty_tokens<'a>(before: &mut RowsByKey<'a>, after: &RowsByKey<'a>) {
    let without_bytes = |key: &Key<'a>| Key {
        bytes: None,
        ..*key
    };
    for (key, rows) in after {
        let is_whole = matches!(key.kind, SubjectKind::Token | SubjectKind::Decode);
        let faulty = is_whole && rows.iter().any(|row| row.outcome.is_fault());
        let is_like =
            |old: &Key<'a>| without_bytes(old) == without_bytes(key) && !after.contains_key(old);
        if faulty
            && !before.contains_key(key)
            && let Some(like) = before.keys().copied().find(is_like)
            && let Some(rows) = before.remove(&like)
        {
            before.insert(*key, rows);
        }
    }
}

fn drift([old, new]: [&Run; 2], sides: [&RowsByKey; 2]) -> Drift {
    if !old.device.kind.drifts() && !new.device.kind.drifts() {
        return Drift::STEADY;
    }
    // Between two machines a different roof is the difference, and not noise.
    if old.device.name != new.device.name {
        return Drift::UNSTEADY;
    }
    Drift::on_shared_machine(sides.map(|rows| rows.values().map(Vec::as_slice).collect()))
}
