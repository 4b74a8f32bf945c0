//! From pairs of times to a change, its interval and a verdict.
//!
//! All is in logarithms of the ratio within a pair, which drift leaves alone. Each start of the
//! workers gives one figure, and the interval comes from how those scatter: where a worker's buffers
//! and code happen to lie moves its time by more than any number of its own samples would show.

use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::record::{Aim, Answer, Change, Pairing, Verdict};
use crate::stats::median;

/// The chance that an interval misses the truth, and that any unchanged line of a comparison is
/// called faster or slower. It is well under the usual 5% because both are tried after every start.
const RISK: f64 = 0.01;

/// With fewer starts, their scatter says too little.
pub const FEWEST_STARTS: usize = 3;

/// The most degrees of freedom that a line borrows from the scatter of the others.
const MOST_BORROWED: f64 = 10.0;

/// A change is known well enough, whatever the precision, when it is this many times its margin.
const PLAIN: f64 = 5.0;

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub aim: Aim,
    /// The most that one start has been seen to be off, as a share. It stands in for the scatter
    /// until there are enough starts.
    pub placement: f64,
    /// The standard error at which another start tells more than another round, as a share.
    pub enough: f64,
}

impl Rule {
    /// For a device whose speed `drifts` or does not.
    pub fn new(drifts: bool, precision_pct: Option<f64>, fail_slower_pct: f64) -> Self {
        let (precision, placement, parts) = match drifts {
            true => (4.0, 0.10, 8.0),
            false => (1.0, 0.03, 5.0),
        };
        let aim = Aim {
            precision_pct: precision_pct.unwrap_or(precision),
            fail_slower_pct,
        };
        Self {
            aim,
            placement,
            enough: aim.precision_pct / 100.0 / parts,
        }
    }

    /// Gives each line that has samples its change.
    pub fn estimate(self, lines: &mut [Pairing]) {
        let scatters = Vec::from_iter(lines.iter().map(Scatter::of));
        let total = |of: fn(&Scatter) -> f64| scatters.iter().flatten().map(of).sum::<f64>();
        let (all_freedom, all_squares) = (total(|s| s.freedom), total(|s| s.squares));
        let compared = lines.iter().filter(|line| line.setback.is_none()).count();
        let quantile = |freedom: f64, lines: usize| {
            let t = StudentsT::new(0.0, 1.0, freedom).expect("the freedom is positive");
            t.inverse_cdf(1.0 - RISK / 2.0 / lines as f64)
        };
        for (line, scatter) in lines.iter_mut().zip(&scatters) {
            line.change = scatter.as_ref().map(|own| {
                let starts = line.starts_us.len();
                let margins = if starts < FEWEST_STARTS {
                    [self.placement.max(own.squares.sqrt()) + 4.0 * own.within.sqrt(); 2]
                } else {
                    let others = all_freedom - own.freedom;
                    let borrowed = others.min(MOST_BORROWED);
                    let typical = (all_squares - own.squares) / others.max(1.0);
                    let freedom = own.freedom + borrowed;
                    let variance = (own.squares + borrowed * typical) / freedom;
                    let error = (variance.max(own.within) / starts as f64).sqrt();
                    [1, compared].map(|lines| quantile(freedom, lines) * error)
                };
                self.change(line, own.centre, margins)
            });
        }
    }

    /// The `joint` margin allows for the number of lines, since each is a chance of a false alarm.
    /// `Same` needs no such allowance: only the line that has changed can be passed wrongly.
    fn change(self, line: &Pairing, centre: f64, [margin, joint]: [f64; 2]) -> Change {
        let times = line.starts_us.iter().flatten().map(|pair| pair[0]);
        let base_us = median(&Vec::from_iter(times));
        let percent = |log: f64| 100.0 * log.exp_m1();
        let is_change = centre.abs() > joint && percent(centre.abs()) >= self.aim.least_pct();
        let verdict = match is_change {
            true if centre > 0.0 => Verdict::Slower,
            true => Verdict::Faster,
            false if percent(centre.abs() + margin) <= self.aim.precision_pct => Verdict::Same,
            false => Verdict::Unclear,
        };
        Change {
            base_us,
            new_us: base_us * centre.exp(),
            pct: percent(centre),
            pct_low: percent(centre - margin),
            pct_high: percent(centre + margin),
            verdict,
        }
    }

    /// Whether more samples would add nothing that was asked for.
    pub fn is_settled(self, line: &Pairing) -> bool {
        let is_clear = |change: Change| {
            let enough = self.aim.least_pct().max(change.pct.abs() / PLAIN);
            let is_known = match change.verdict {
                Verdict::Slower | Verdict::Faster => change.margin_pct() <= enough,
                verdict => verdict == Verdict::Same,
            };
            is_known && self.aim.answer(&change) != Answer::CannotTell
        };
        line.setback.is_some() || line.change.is_some_and(is_clear)
    }
}

/// How a line's starts lie about their mean.
struct Scatter {
    centre: f64,
    squares: f64,
    freedom: f64,
    /// The variance that the noise within a start alone would give its figure.
    within: f64,
}

impl Scatter {
    fn of(line: &Pairing) -> Option<Self> {
        if line.setback.is_some() || line.starts_us.is_empty() {
            return None;
        }
        let starts = line
            .starts_us
            .iter()
            .map(|pairs| centre(pairs.iter().copied()));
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
pub fn centre(pairs: impl Iterator<Item = [f64; 2]>) -> (f64, f64) {
    let mut logs = Vec::from_iter(pairs.map(|[base, new]| (new / base).ln()));
    logs.sort_by(f64::total_cmp);
    let cut = (logs.len() + 2) / 4;
    let middle = &logs[cut.min((logs.len() - 1) / 2)..][..(logs.len() - 2 * cut).max(1)];
    let mean = middle.iter().sum::<f64>() / middle.len() as f64;
    // For normal noise the deviation is 1.48 median distances, and this mean errs 1.09 times as much
    // as the plain one.
    let distance = median(&Vec::from_iter(logs.iter().map(|log| (log - mean).abs())));
    (mean, 1.48 * 1.09 * distance / (logs.len() as f64).sqrt())
}
