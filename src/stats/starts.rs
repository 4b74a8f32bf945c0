//! Estimates a ratio from samples that were taken in pairs.
//!
//! Drift does not change the ratio within a pair. Each start of the workers gives one figure, and the
//! interval comes from how those figures scatter, because the placement of a worker's buffers and
//! code moves its time by more than any number of its own samples would show.

use std::collections::HashMap;

use statrs::distribution::{ContinuousCDF, StudentsT};

use super::median;
use super::ratio::Ratio;
use crate::record::{Answer, Change, Pairing, Part, Thresholds, Verdict};

/// The chance that an interval misses the true ratio, and also the chance that any unchanged line is
/// called faster or slower. It is well under the usual 5% because verdicts are tried after every start.
const RISK: f64 = 0.01;

/// The fewest starts whose scatter says enough to give an interval.
pub(super) const MIN_STARTS: usize = 3;

/// The starts that a CPU needs to confirm a change that memory placement could explain. A start there
/// often falls into one of a few modes, and three starts in the same mode would look like a change.
const STARTS_TO_CONFIRM: usize = 5;

/// On a CPU, a change is reported only at a risk that is this many times smaller than `RISK`.
const CAUTION_ON_CPU: usize = 5;

/// The most degrees of freedom that a line borrows from the scatter of the other lines of its `Part`.
const MOST_BORROWED: f64 = 10.0;

/// A line with this many times the variance of its part's other lines is treated as unlike them.
const RESTLESS: f64 = 4.0;

/// A pair counts as stalled if it lies this many median absolute deviations from its start's median.
const STALLED: f64 = 5.0;

/// A change is known well enough, whatever the precision, when it is this many times its margin.
const OBVIOUS: f64 = 5.0;

/// Decides when a line of a paired comparison has its verdict.
#[derive(Clone, Copy, Debug)]
pub struct Criteria {
    pub thresholds: Thresholds,
    /// Whether the device's speed changes from one minute to the next.
    pub(super) drifts: bool,
}

impl Criteria {
    pub fn new(drifts: bool, precision_pct: Option<f64>, fail_slower_pct: f64) -> Self {
        let thresholds = Thresholds {
            precision_pct: precision_pct.unwrap_or(if drifts { 4.0 } else { 1.0 }),
            fail_slower_pct,
        };
        Self { thresholds, drifts }
    }

    /// The sampler's tolerance. Once a start's ratio is known this well, a new start tells more
    /// than a new round.
    pub(super) fn tolerance(self) -> f64 {
        self.thresholds.precision_pct / if self.drifts { 400.0 } else { 200.0 }
    }

    /// Estimates the change of each line that has samples.
    pub(super) fn estimate(self, jobs: &mut [Vec<Pairing>]) {
        // The most that placement has been seen to move one start, as a share.
        let placement: f64 = if self.drifts { 0.10 } else { 0.03 };
        let precision = (self.thresholds.precision_pct / 100.0).ln_1p();
        let lines = || jobs.iter().flatten();
        let compared = lines().filter(|line| line.exclusion.is_none()).count();
        let scatters = Vec::from_iter(lines().map(Scatter::of));
        // Placement moves attention far more than a product, so each part has its own scatter.
        let mut totals = HashMap::<Part, [f64; 2]>::new();
        for (line, own) in lines()
            .zip(&scatters)
            .filter_map(|(l, own)| Some((l, own.as_ref()?)))
        {
            let [freedom, squares] = totals.entry(line.part()).or_default();
            (*freedom, *squares) = (*freedom + own.freedom, *squares + own.squares);
        }
        let ratio = |own: &Scatter, line: &Pairing| {
            let (starts, [all_freedom, all_squares]) = (line.starts_us.len(), totals[&line.part()]);
            if starts < MIN_STARTS {
                let allowance = placement.max(own.squares.sqrt());
                let mut ratio =
                    Ratio::unrepeated(own.centre, [4.0 * own.within.sqrt(); 2], allowance);
                // On a CPU a rare start doubles one kernel's time, so a single start shows no change
                // in a kernel. A whole token has too many kernels for that.
                if self.drifts && starts == 1 && !matches!(line.part(), Part::Decode | Part::Prompt)
                {
                    ratio.for_many_lines = f64::INFINITY;
                }
                return ratio;
            }
            let others = all_freedom - own.freedom;
            let borrowed = others.min(MOST_BORROWED);
            let typical = (all_squares - own.squares) / others.max(1.0);
            let freedom = own.freedom + borrowed;
            let variance = (own.squares + borrowed * typical) / freedom;
            let margin = |(variance, freedom): (f64, f64), chances: usize| {
                let t = StudentsT::new(0.0, 1.0, freedom).expect("the freedom is positive");
                let error = (variance.max(own.within) / starts as f64).sqrt();
                error * t.inverse_cdf(1.0 - RISK / 2.0 / chances as f64)
            };
            // A noisy line must not borrow from steadier lines the confidence to report a change.
            let (pooled, alone) = (
                (variance, freedom),
                (own.squares / own.freedom, own.freedom),
            );
            let scatter = if alone.0 > RESTLESS * typical {
                alone
            } else {
                pooled
            };
            let for_change = match self.drifts {
                false => margin(pooled, compared),
                true if starts < STARTS_TO_CONFIRM => margin(pooled, compared).max(placement),
                true => margin(scatter, CAUTION_ON_CPU * compared),
            };
            Ratio {
                log: own.centre,
                margins: [margin(pooled, 1); 2],
                for_many_lines: for_change - margin(pooled, 1),
            }
        };
        for (line, scatter) in jobs.iter_mut().flatten().zip(&scatters) {
            let base_us = Vec::from_iter(line.starts_us.iter().flatten().map(|pair| pair[0]));
            let ratio = scatter.as_ref().map(|own| ratio(own, line));
            line.change = ratio.map(|ratio| ratio.judge(median(&base_us), precision));
        }
    }

    /// Roughly how many more starts a line needs. Its interval narrows with the square root of
    /// their number.
    pub(super) fn starts_to_go(self, line: &Pairing) -> f64 {
        let Some(change) = line.change.filter(|_| !self.is_settled(line)) else {
            return 0.0;
        };
        let room = (change.pct.abs()).max(self.thresholds.precision_pct - change.pct.abs());
        let made = line.starts_us.len() as f64;
        let is_moved = self.drifts && change.pct.abs() > self.thresholds.least_pct();
        let least = if is_moved {
            STARTS_TO_CONFIRM as f64 - made
        } else {
            0.0
        };
        (made * (change.margin_pct() / room).powi(2) - made)
            .max(least)
            .max(1.0)
    }

    /// Whether a line needs no more samples: it is excluded, or its verdict is as precise as was
    /// asked for.
    pub(super) fn is_settled(self, line: &Pairing) -> bool {
        let is_clear = |change: Change| {
            let [log, low, high] =
                [change.pct, change.pct_low, change.pct_high].map(|pct| (pct / 100.0).ln_1p());
            let enough = (self.thresholds.least_pct() / 100.0).max(log.abs() / OBVIOUS);
            let is_known = match change.verdict {
                Verdict::Slower | Verdict::Faster => (high - low) / 2.0 <= enough,
                verdict => verdict == Verdict::Same,
            };
            is_known && self.thresholds.answer(&change) != Answer::CannotTell
        };
        line.exclusion.is_some() || line.change.is_some_and(is_clear)
    }
}

/// How the log ratios of a line's starts scatter about their mean.
struct Scatter {
    centre: f64,
    squares: f64,
    freedom: f64,
    /// The variance that one start's estimate would have from the noise within that start alone.
    within: f64,
}

impl Scatter {
    fn of(line: &Pairing) -> Option<Self> {
        if line.exclusion.is_some() || line.starts_us.is_empty() {
            return None;
        }
        let starts = line.starts_us.iter().map(|pairs| centre(pairs));
        let (centres, errors): (Vec<f64>, Vec<f64>) = starts.unzip();
        let count = centres.len() as f64;
        let mean = centres.iter().sum::<f64>() / count;
        Some(Self {
            centre: mean,
            squares: centres.iter().map(|own| (own - mean).powi(2)).sum(),
            freedom: count - 1.0,
            within: median(&errors).powi(2),
        })
    }
}

/// The mean of the middle half of the log ratios, which no stall moves, and its standard error.
fn centre(pairs: &[[f64; 2]]) -> (f64, f64) {
    let mut logs = Vec::from_iter(pairs.iter().map(|[base, new]| (new / base).ln()));
    // In a short start, stalls can be more than the quarter that is cut from each end.
    let distance = |logs: &[f64], from: f64| {
        median(&Vec::from_iter(logs.iter().map(|log| (log - from).abs())))
    };
    let (usual, reach) = (median(&logs), STALLED * distance(&logs, median(&logs)));
    logs.retain(|log| (log - usual).abs() <= reach);
    logs.sort_by(f64::total_cmp);
    let cut = (logs.len() + 2) / 4;
    let middle = &logs[cut.min((logs.len() - 1) / 2)..][..(logs.len() - 2 * cut).max(1)];
    let mean = middle.iter().sum::<f64>() / middle.len() as f64;
    // For normal noise the standard deviation is 1.48 median absolute deviations, and the mean of
    // the middle half errs 1.09 times as much as the plain mean.
    (
        mean,
        1.48 * 1.09 * distance(&logs, mean) / (logs.len() as f64).sqrt(),
    )
}
