//! The ratio of two times with its interval, and the verdict on it.

use crate::record::{Change, Verdict};

/// The candidate's time over the baseline's. Every field is a logarithm, so swapping the two sides
/// swaps the verdict and changes nothing else.
pub(super) struct Ratio {
    pub log: f64,
    /// How far the interval reaches below and above `log`.
    pub margins: [f64; 2],
    /// What is added to a margin before a change is reported, because each line of a comparison is
    /// another chance of a false alarm. `Same` needs no such allowance: only a line that has really
    /// changed can be passed wrongly.
    pub for_many_lines: f64,
}

impl Ratio {
    /// A ratio of times that were not measured in enough fresh processes to see how they scatter. The
    /// `sampling` error then misses part of the noise, and a known `allowance` stands in for that part.
    pub fn unrepeated(log: f64, sampling: [f64; 2], allowance: f64) -> Self {
        Self {
            log,
            margins: sampling.map(|error| error + allowance),
            for_many_lines: 0.0,
        }
    }

    /// The candidate is faster or slower if the interval leaves out zero and the change is at least
    /// half of `precision`. Otherwise it is the same if the whole interval lies within `precision`.
    pub fn judge(self, base_us: f64, precision: f64) -> Change {
        let (low, high) = (self.log - self.margins[0], self.log + self.margins[1]);
        let matters = self.log.abs() >= precision / 2.0;
        let verdict = if matters && low > self.for_many_lines {
            Verdict::Slower
        } else if matters && high < -self.for_many_lines {
            Verdict::Faster
        } else if low >= -precision && high <= precision {
            Verdict::Same
        } else {
            Verdict::Unclear
        };
        let [pct, pct_low, pct_high] = [self.log, low, high].map(|log| 100.0 * log.exp_m1());
        Change {
            base_us,
            new_us: base_us * self.log.exp(),
            pct,
            pct_low,
            pct_high,
            verdict,
        }
    }
}
