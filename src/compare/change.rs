//! Whether a time changed by more than chance would change it.

use crate::record::{Change, DeviceKind, Row, Timing, Verdict};
use crate::stats::{Estimate, median};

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
    /// On a machine that is unsteady between two runs, how far tensors of one shape scatter there:
    /// a standard deviation, as a share.
    scatter: Option<f64>,
}

impl Drift {
    pub const STEADY: Self = Self {
        floor: 0.015,
        scatter: None,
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

    /// This drift between two runs on a machine that others use too.
    pub fn with_scatter(self, scatter: f64) -> Self {
        Self {
            scatter: Some(scatter),
            ..self
        }
    }

    pub fn floor_percent(self) -> f64 {
        100.0 * self.floor
    }

    /// Between two sets of rows of one shape. `None` if either has no time.
    pub fn change(self, old: &[&Row], new: &[&Row]) -> Option<Change> {
        let (old, new) = (Side::of(old, self)?, Side::of(new, self)?);
        // In logarithms, so that swapping the sides swaps the verdict and nothing else.
        let change = (new.us / old.us).ln();
        let floor = self.floor.max(FLOOR_US / old.us.max(new.us));
        // What slows the roof or a kernel that only reads is the machine, and not the code.
        let moved = |(old, new): (f64, f64)| (new / old).ln().abs();
        let reads = old.read_us.zip(new.read_us).map_or(0.0, moved);
        let machine =
            (self.scatter).map_or(0.0, |_| reads.max(moved((old.roof_gbps, new.roof_gbps))));
        let low = change - new.below.hypot(old.above) - machine;
        let high = change + new.above.hypot(old.below) + machine;
        let verdict = if low > floor {
            Verdict::Slower
        } else if high < -floor {
            Verdict::Faster
        } else if low >= -floor && high <= floor {
            Verdict::Same
        } else {
            Verdict::Unclear
        };
        Some(Change {
            base_us: old.us,
            new_us: new.us,
            pct: 100.0 * change.exp_m1(),
            pct_low: 100.0 * (low - floor).exp_m1(),
            pct_high: 100.0 * (high + floor).exp_m1(),
            verdict,
        })
    }
}

/// The medians of one side's rows.
struct Side {
    us: f64,
    /// How far the 95% interval of `us` reaches each way, in logarithms. The two differ when most
    /// of a row's samples stalled: it may then be many times faster than its median.
    below: f64,
    above: f64,
    roof_gbps: f64,
    read_us: Option<f64>,
}

impl Side {
    fn of(rows: &[&Row], drift: Drift) -> Option<Self> {
        let timings: Vec<_> = rows.iter().filter_map(|row| row.timing()).collect();
        timings.first()?;
        let all = |value: fn(&Timing) -> f64| Vec::from_iter(timings.iter().map(|t| value(t)));
        let tensors = Estimate::of(&all(|timing| timing.us));
        // Tensors may scatter more than their own intervals admit. A stall only adds time, so the
        // faster ones tell by how much.
        let scattered = (tensors.median / tensors.low).ln();
        let usual = Z_95 * drift.scatter.unwrap_or_default();
        let reach = |sampled: fn(&Timing) -> f64| {
            (median(&all(sampled)).max(usual) / (timings.len() as f64).sqrt()).max(scattered)
        };
        let reads: Option<Vec<_>> = timings.iter().map(|timing| timing.read_us).collect();
        Some(Self {
            us: tensors.median,
            below: reach(|timing| (timing.us / timing.us_low).ln()),
            above: reach(|timing| (timing.us_high / timing.us).ln()),
            roof_gbps: median(&all(|timing| {
                timing.roof_then_gbps.unwrap_or(timing.roof_gbps)
            })),
            read_us: reads.map(|reads| median(&reads)),
        })
    }
}
