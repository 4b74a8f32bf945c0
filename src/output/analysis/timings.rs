//! Sums over rows. A rate is always total bytes over total time, never a mean of rates. Each tensor
//! counts with the median time of its shape, so that one stalled tensor does not move the sum.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use super::grouped;
use crate::record::{
    Cache, Conditions, DISTURBED, Dimensions, Kernel, Row, Run, SLOW_MOMENT, Timing,
};
use crate::stats::median;

const NOISY_PERCENT: f64 = 3.0;

/// What some timed rows add up to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Total {
    pub count: usize,
    pub bytes: u64,
    /// A multiplication and an addition for each weight and token.
    pub flop: f64,
    pub us: f64,
    /// Half of each row's interval, summed as if all erred the same way.
    pub margin_us: f64,
    pub roof_us: f64,
    /// The time to only read the weights. `None` unless every row has such a time.
    pub read_us: Option<f64>,
    /// The part of `us` that comes from shapes with at least half of their rows timed on a busy machine.
    pub busy_us: f64,
}

impl Total {
    /// Sums the `rows` that have a time. Returns `None` if no row has one.
    pub fn of<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Option<Self> {
        let timed = (rows.into_iter()).filter_map(|row| Some((row, row.timing()?, row.bytes?)));
        let shapes = grouped(timed, |&(row, ..)| (shape_of(row), row.conditions));
        let totals = shapes.iter().map(|(_, rows)| Self::of_shape(rows));
        totals.reduce(|a, b| Self {
            count: a.count + b.count,
            bytes: a.bytes.saturating_add(b.bytes),
            flop: a.flop + b.flop,
            us: a.us + b.us,
            margin_us: a.margin_us + b.margin_us,
            roof_us: a.roof_us + b.roof_us,
            busy_us: a.busy_us + b.busy_us,
            read_us: a.read_us.zip(b.read_us).map(|(a, b)| a + b),
        })
    }

    fn of_shape(rows: &[(&Row, &Timing, u64)]) -> Self {
        let (first, _, first_bytes) = rows[0];
        // In a batch, tensors of one shape read different numbers of experts.
        let size = |bytes: u64| bytes.max(1) as f64 / first_bytes.max(1) as f64;
        let sizes: f64 = rows.iter().map(|&(.., bytes)| size(bytes)).sum();
        let sum = |us: fn(&Row, &Timing) -> Option<f64>| -> Option<f64> {
            // The parts of a real token must add up to the token's time, so take no median.
            if first.conditions.cache == Cache::Decode {
                return rows.iter().map(|&(row, timing, _)| us(row, timing)).sum();
            }
            let each = |&(row, timing, bytes)| Some(us(row, timing)? / size(bytes));
            Some(sizes * median(&rows.iter().map(each).collect::<Option<Vec<_>>>()?))
        };
        let weights = (first.subject.dimensions()).map_or(0.0, |size| {
            size.experts as f64 * size.rows as f64 * size.cols as f64
        });
        let us = sum(|_, timing| Some(timing.us)).unwrap_or_default();
        let is_busy = |note: &str| note.contains(SLOW_MOMENT) || note.contains(DISTURBED);
        let busy = rows.iter().filter(|row| is_busy(&row.1.note)).count();
        Self {
            count: rows.len(),
            bytes: rows.iter().map(|row| row.2).fold(0, u64::saturating_add),
            flop: 2.0 * weights * first.conditions.batch as f64 * rows.len() as f64,
            us,
            busy_us: if 2 * busy >= rows.len() { us } else { 0.0 },
            margin_us: sum(|_, t| Some((t.us_high - t.us_low) / 2.0)).unwrap_or_default(),
            roof_us: sum(|row, _| row.roof_us()).unwrap_or_default(),
            read_us: sum(|_, timing| timing.read_us),
        }
    }

    pub fn gbps(&self) -> f64 {
        self.bytes as f64 / self.us / 1e3
    }

    pub fn roof_gbps(&self) -> f64 {
        self.bytes as f64 / self.roof_us / 1e3
    }

    /// Orders by bytes read and then by speed, so that a kernel gains nothing by skipping tensors.
    pub fn cmp_speed(&self, other: &Self) -> Ordering {
        self.bytes
            .cmp(&other.bytes)
            .then(other.us.total_cmp(&self.us))
    }

    /// The margin as a percentage of the time, where it is wide enough to change a conclusion.
    pub fn noise(&self) -> Option<f64> {
        Some(100.0 * self.margin_us / self.us).filter(|&percent| percent >= NOISY_PERCENT)
    }

    /// Whether a busy machine has stretched enough of the time to change a conclusion.
    pub fn is_busy(&self) -> bool {
        100.0 * self.busy_us / self.us >= NOISY_PERCENT
    }

    /// The time taken beyond what reading at the roof would take.
    pub fn lost_us(&self) -> f64 {
        self.us - self.roof_us
    }

    pub fn pct_roof(&self) -> f64 {
        100.0 * self.roof_us / self.us
    }
}

/// The timed rows of one kernel or build, by tensor, type and conditions.
#[derive(Clone, Debug, Default)]
pub struct Timings<'a>(BTreeMap<(&'a str, &'a str, Conditions), &'a Row>);

impl<'a> Timings<'a> {
    /// Collects the timed `rows`. Of rows that differ only in their kernel, as a build's variants
    /// do, keeps the fastest.
    pub fn of(rows: impl IntoIterator<Item = &'a Row>) -> Self {
        let mut timings = BTreeMap::new();
        for row in rows.into_iter().filter(|row| row.gbps().is_some()) {
            let kept = timings
                .entry((row.subject.name(), &*row.type_name, row.conditions))
                .or_insert(row);
            if row.gbps() > kept.gbps() {
                *kept = row;
            }
        }
        Self(timings)
    }

    pub fn rows(&self) -> impl Iterator<Item = &'a Row> {
        self.0.values().copied()
    }

    pub fn only(&self, keep: impl Fn(&Row) -> bool) -> Self {
        Self::of(self.rows().filter(|row| keep(row)))
    }

    pub fn total(&self) -> Option<Total> {
        Total::of(self.rows())
    }

    /// Each side's rows for the tensors that both ran.
    pub fn shared(&self, other: &Self) -> (Vec<&'a Row>, Vec<&'a Row>) {
        let pairs = self
            .0
            .iter()
            .filter_map(|(key, &row)| Some((row, *other.0.get(key)?)));
        pairs.unzip()
    }

    /// How many times as fast as `other` this is, over the tensors that both ran.
    pub fn speedup_over(&self, other: &Self) -> Option<f64> {
        let (ours, theirs) = self.shared(other);
        Some(Total::of(theirs)?.us / Total::of(ours)?.us)
    }
}

/// A kernel and its timed rows.
#[derive(Clone)]
pub struct KernelTimings<'a> {
    pub kernel: &'a Kernel,
    /// Whether any of the kernel's rows, anywhere in the run, was wrong or failed.
    pub faulty: bool,
    pub timings: Timings<'a>,
}

/// The kernels' rows for single tensors under one set of conditions, in ladder order.
#[derive(Clone)]
pub struct ByKernel<'a>(pub Vec<KernelTimings<'a>>);

impl<'a> ByKernel<'a> {
    pub fn of(run: &'a Run, conditions: Conditions) -> Self {
        let entry = |kernel: &'a Kernel| {
            let rows = run.rows.iter().filter(|row| row.is_of(kernel));
            let here = |row: &&Row| row.is_tensor() && row.conditions == conditions;
            KernelTimings {
                kernel,
                faulty: is_faulty(run, kernel),
                timings: Timings::of(rows.filter(here)),
            }
        };
        Self(run.kernels.iter().map(entry).collect())
    }

    pub fn only(&self, keep: impl Fn(&Row) -> bool) -> Self {
        let narrowed = |entry: &KernelTimings<'a>| KernelTimings {
            timings: entry.timings.only(&keep),
            ..*entry
        };
        Self(self.0.iter().map(narrowed).collect())
    }

    /// [`Self::only`] for each value of `key` at once.
    pub fn split<K: Clone + Eq + Hash>(&self, key: impl Fn(&'a Row) -> K) -> HashMap<K, Self> {
        let (empty, mut parts) = (self.only(|_| false), HashMap::new());
        for (index, entry) in self.0.iter().enumerate() {
            for (key, rows) in grouped(entry.timings.rows(), |row| key(row)) {
                let part: &mut Self = parts.entry(key).or_insert_with(|| empty.clone());
                part.0[index].timings = Timings::of(rows);
            }
        }
        parts
    }

    /// The fastest kernel with no fault, among those that ran the most tensors.
    pub fn fastest(&self, admit: impl Fn(&Kernel) -> bool) -> Option<&KernelTimings<'a>> {
        let right = self.0.iter().filter(|entry| !entry.faulty);
        right
            .filter(|entry| entry.kernel.competes() && admit(entry.kernel))
            .filter_map(|entry| Some((entry, entry.timings.total()?)))
            .max_by(|(_, a), (_, b)| a.count.cmp(&b.count).then(a.gbps().total_cmp(&b.gbps())))
            .map(|(entry, _)| entry)
    }

    /// The fastest kernel that is not llama.cpp's. Falls back to llama.cpp's fastest if there is no other.
    pub fn best(&self) -> Option<&KernelTimings<'a>> {
        self.fastest(|kernel| kernel.build.is_none())
            .or_else(|| self.fastest(|_| true))
    }

    /// The speed of `entry` as a multiple of each build's speed. `None` against the kernel's own build.
    pub fn versus(&self, entry: &KernelTimings, builds: &[&str]) -> Vec<Option<f64>> {
        let ratio = |label: &&str| {
            let baselines = self.if_right(|kernel| entry.kernel.compares_with(kernel, label));
            entry.timings.speedup_over(&baselines)
        };
        builds.iter().map(ratio).collect()
    }

    /// A ggml build at its strongest: for each tensor, the faster of plain and repacked.
    pub fn build(&self, label: &str) -> Timings<'a> {
        self.if_right(|kernel| kernel.is_in(label) && !kernel.fuses())
    }

    /// [`Self::timings`], but empty if an admitted kernel has a fault. Without that kernel's rows a
    /// build would look slower than it is.
    fn if_right(&self, admit: impl Fn(&Kernel) -> bool) -> Timings<'a> {
        let is_right = !(self.0.iter()).any(|entry| entry.faulty && admit(entry.kernel));
        self.timings(|kernel| is_right && admit(kernel))
    }

    /// For each tensor, the fastest row of the kernels that are admitted.
    pub fn timings(&self, admit: impl Fn(&Kernel) -> bool) -> Timings<'a> {
        let admitted = self.0.iter().filter(|entry| admit(entry.kernel));
        Timings::of(admitted.flat_map(|entry| entry.timings.rows()))
    }
}

pub fn shape_of(row: &Row) -> (&str, Option<Dimensions>) {
    (&row.type_name, row.subject.dimensions())
}

pub fn is_faulty(run: &Run, kernel: &Kernel) -> bool {
    let mut rows = run.rows.iter();
    rows.any(|row| row.outcome.is_fault() && row.is_of(kernel))
}
