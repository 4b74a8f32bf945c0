//! The median of timing samples, and how well it is known.

use crate::record::Timing;

/// A median and its 95% confidence interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// Estimates the median and its interval from order statistics, which assume no distribution.
    /// With fewer than six samples no pair of them gives 95%, so the interval is their whole range.
    /// `samples` must not be empty.
    pub fn of(samples: &[f64]) -> Self {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let n = sorted.len();
        let outside = samples_outside(n);
        Self {
            median: (sorted[(n - 1) / 2] + sorted[n / 2]) / 2.0,
            low: sorted[outside],
            high: sorted[n - 1 - outside],
        }
    }

    /// Half the interval, as a share of the median.
    pub fn spread(&self) -> f64 {
        (self.high - self.low) / 2.0 / self.median
    }
}

pub fn median(samples: &[f64]) -> f64 {
    Estimate::of(samples).median
}

/// A row's time and interval, from samples that are each the mean of `passes` launches.
pub fn timing(samples_us: Vec<f64>, passes: usize, roof_gbps: f64) -> Timing {
    let time = Estimate::of(&samples_us);
    Timing {
        us: time.median,
        us_low: time.low,
        us_high: time.high,
        samples_us,
        passes,
        roof_gbps,
        ..Timing::default()
    }
}

/// How many of `n` sorted samples may lie beyond each end of the interval: the largest k with
/// P(Binomial(n, 1/2) <= k) <= 2.5%, or 0.
fn samples_outside(n: usize) -> usize {
    let mut log_term = -(n as f64) * std::f64::consts::LN_2;
    let mut tail = log_term.exp();
    for k in 0..n / 2 {
        log_term += ((n - k) as f64 / (k + 1) as f64).ln();
        tail += log_term.exp();
        if tail > 0.025 {
            return k;
        }
    }
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_match_the_sign_test_tables() {
        for (n, low, high) in [(1, 1, 1), (6, 1, 6), (9, 2, 8), (20, 6, 15), (100, 40, 61)] {
            let samples: Vec<f64> = (1..=n).rev().map(f64::from).collect();
            let estimate = Estimate::of(&samples);
            assert_eq!((estimate.low, estimate.high), (low.into(), high.into()));
            assert_eq!(estimate.median, f64::from(n + 1) / 2.0);
        }
    }

    #[test]
    fn the_interval_covers_the_true_median_of_skewed_noise() {
        let mut rng = fastrand::Rng::with_seed(1);
        let covered = (0..1000)
            .map(|_| (0..15).map(|_| rng.f64().powi(4)).collect::<Vec<_>>())
            .map(|samples| Estimate::of(&samples))
            .filter(|estimate| (estimate.low..=estimate.high).contains(&0.0625))
            .count();
        assert!(covered >= 950, "{covered}");
    }
}
