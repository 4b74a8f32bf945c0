//! Whether a time changed by more than chance would change it.

use crate::record::{DeviceKind, Row, Timing};

/// The 97.5th percentile of the unit normal.
const Z_95: f64 = 1.96;

/// The least floor, which matters for the shortest kernels.
const FLOOR_US: f64 = 0.08;

/// What may set two runs apart besides their code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drift {
    /// How far the same code's time moves from one run to the next, as a share. No sampling within a
    /// run can see it: buffers land elsewhere, and clocks and neighbours differ.
    floor: f64,
    /// How far the roof wandered during the runs, as a share.
    wander: f64,
    /// Whether a difference between two rows' roofs is the machine's unsteadiness.
    follows_roof: bool,
}

impl Drift {
    pub const STEADY: Self = Self {
        floor: 0.015,
        wander: 0.0,
        follows_roof: false,
    };
    pub const UNSTEADY: Self = Self {
        floor: 0.05,
        ..Self::STEADY
    };

    pub fn on(kind: DeviceKind) -> Self {
        if kind.drifts() {
            Self::UNSTEADY
        } else {
            Self::STEADY
        }
    }

    /// This drift on a machine whose every row has a roof of its own, and whose roofs wandered so.
    pub fn with_wandering_roof(self, wander: f64) -> Self {
        Self {
            wander,
            follows_roof: true,
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Verdict {
    Slower,
    Faster,
    Unclear,
    Same,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Slower => "slower",
            Self::Faster => "faster",
            Self::Unclear => "unclear",
            Self::Same => "same",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    /// The mean time of one product on each side.
    pub old_us: f64,
    pub new_us: f64,
    /// The interval of [`Self::percent`].
    pub low: f64,
    pub high: f64,
    pub verdict: Verdict,
}

impl Change {
    /// Between two sets of rows of one shape. `None` if either has no time.
    pub fn between(old: &[&Row], new: &[&Row], drift: Drift) -> Option<Self> {
        let (old, new) = (Side::of(old)?, Side::of(new)?);
        // In logarithms, so that swapping the sides swaps the verdict and nothing else.
        let change = (new.us / old.us).ln();
        let floor = drift.floor.max(FLOOR_US / old.us.max(new.us));
        let mut noise = Z_95 * old.error.hypot(new.error) + drift.wander;
        if drift.follows_roof {
            noise += (new.roof_gbps / old.roof_gbps).ln().abs();
        }
        let margin = noise + floor;
        let verdict = if change > margin {
            Verdict::Slower
        } else if change < -margin {
            Verdict::Faster
        } else if change.abs() + noise <= floor {
            Verdict::Same
        } else {
            Verdict::Unclear
        };
        Some(Self {
            old_us: old.us,
            new_us: new.us,
            low: 100.0 * (change - margin).exp_m1(),
            high: 100.0 * (change + margin).exp_m1(),
            verdict,
        })
    }

    /// How much longer the new side takes.
    pub fn percent(&self) -> f64 {
        100.0 * (self.new_us / self.old_us - 1.0)
    }
}

/// The means of one side's rows.
struct Side {
    us: f64,
    /// The standard error of `us`, as a share of it.
    error: f64,
    roof_gbps: f64,
}

impl Side {
    fn of(rows: &[&Row]) -> Option<Self> {
        let timings: Vec<_> = rows.iter().filter_map(|row| row.timing()).collect();
        let n = timings.len() as f64;
        let mean =
            |value: &dyn Fn(&Timing) -> f64| timings.iter().map(|t| value(t)).sum::<f64>() / n;
        let us = mean(&|timing| timing.us);
        // Tensors of a shape may scatter more than their own intervals admit.
        let sampled = mean(&|timing| ((timing.us_high - timing.us_low) / 2.0 / Z_95).powi(2)) / n;
        let scattered = mean(&|timing| (timing.us - us).powi(2)) / (n - 1.0).max(1.0);
        (n > 0.0).then(|| Self {
            us,
            error: sampled.max(scattered).sqrt() / us,
            roof_gbps: mean(&|timing| timing.roof_gbps),
        })
    }
}
