//! Estimates a ratio from the rows of two runs that were saved apart.

use super::ratio::Ratio;
use super::{Estimate, median};
use crate::record::{Change, Row, Timing};

/// The 97.5th percentile of the unit normal.
const Z_95: f64 = 1.96;

/// The least noise floor in microseconds, which matters for the shortest kernels.
const FLOOR_US: f64 = 0.08;

/// What may set two runs apart besides their code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drift {
    /// The noise floor: how far the same code's time moves between runs, as a share. No sampling within
    /// a run can see it, since it comes from where buffers land, and from clocks and neighbours.
    floor: f64,
    /// On a shared machine, how far the times of one shape's tensors scatter: a standard deviation,
    /// as a share.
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

    /// The drift between two runs on one machine that others use too. Each run is given as its
    /// rows, grouped by shape. The larger of the two runs' scatters is used.
    pub fn on_shared_machine(runs: [Vec<&[&Row]>; 2]) -> Self {
        let [old, new] = runs.map(scatter);
        Self {
            scatter: Some(old.max(new)),
            ..Self::UNSTEADY
        }
    }

    pub fn floor_percent(self) -> f64 {
        100.0 * self.floor
    }

    /// The change of time between two sets of rows of one shape. `None` if either set has no time.
    pub fn change(self, old: &[&Row], new: &[&Row]) -> Option<Change> {
        let (old, new) = (Side::of(old, self)?, Side::of(new, self)?);
        let floor = self.floor.max(FLOOR_US / old.us.max(new.us));
        // If the roof or the read-only kernel has moved, the machine did that, and not the code.
        let moved = |(old, new): (f64, f64)| (new / old).ln().abs();
        let reads = old.read_us.zip(new.read_us).map_or(0.0, moved);
        let machine =
            (self.scatter).map_or(0.0, |_| reads.max(moved((old.roof_gbps, new.roof_gbps))));
        let sampling = [new.below.hypot(old.above), new.above.hypot(old.below)];
        let ratio = Ratio::unrepeated((new.us / old.us).ln(), sampling, floor + machine);
        // The interval itself includes the floor, so no finer precision could be met.
        Some(ratio.judge(old.us, 2.0 * floor))
    }
}

/// How far the times of a shape's tensors lie from their median, over all shapes that have three or
/// more. It is a standard deviation as a share, estimated so that stalls do not count.
fn scatter(shapes: Vec<&[&Row]>) -> f64 {
    /// The median distance from the centre of a unit normal.
    const MEDIAN_DISTANCE: f64 = 0.6745;
    let mut distances = Vec::new();
    for rows in shapes {
        let times = Vec::from_iter(rows.iter().filter_map(|row| Some(row.timing()?.us.ln())));
        if times.len() >= 3 {
            let middle = median(&times);
            distances.extend(times.iter().map(|time| (time - middle).abs()));
        }
    }
    match distances.is_empty() {
        true => 0.0,
        false => median(&distances) / MEDIAN_DISTANCE,
    }
}

/// The medians over the rows of the old run, or over those of the new run.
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
        // scatter is measured on the faster tensors.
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
