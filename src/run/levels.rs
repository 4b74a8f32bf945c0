//! Decides which roof each row is held to, once the undisturbed roof of its run is known.

use std::iter::zip;

use super::diagnosis;
use crate::record::{Cache, Outcome, Row, Run, SLOW_MOMENT, Timing};
use crate::support::grouped;

/// A roof below this share of the undisturbed roof was disturbed, and not merely noisy.
pub(super) const SAGGED: f64 = 0.88;

/// A roof above this multiple of an earlier figure has really risen.
pub(super) const RISEN: f64 = 1.04;

/// A reader below this share of the run's roof was interrupted by other programs. Its rate among the
/// rows' samples can be a little below that of its own comparison, so [`SAGGED`] would be too strict.
const INTERRUPTED: f64 = 0.7;

/// Above this multiple of the roof, a cold row gets the note `ABOVE_ROOF` however noisy it is.
const WELL_ABOVE: f64 = 1.01;

/// The note of a cold row that is [`WELL_ABOVE`] the roof, or above it beyond the noise of both.
pub const ABOVE_ROOF: &str = "faster than the roof";

/// The undisturbed roof of a run.
#[derive(Clone, Copy)]
pub(super) struct Levels {
    /// The roof that the reader showed between the rows' samples.
    pub quiet_gbps: f64,
    /// The larger of `quiet_gbps` and the rate that the comparison of all readers found.
    pub roof_gbps: f64,
    /// Whether the roof was measured again beside the rows.
    pub drifts: bool,
    /// The upper end of the roof's interval, as a multiple of the roof.
    pub noise: f64,
}

impl Levels {
    pub fn is_disturbed(self, timing: &Timing) -> bool {
        (timing.roof_then_gbps).is_some_and(|then| then < SAGGED * self.quiet_gbps)
    }

    /// The roof that a row is held to. This is the run's roof unless the roof really differed when
    /// the row was timed, so that the reader's noise does not give two equal times different shares.
    pub fn roof_of(self, timing: &Timing) -> f64 {
        match timing.roof_then_gbps {
            _ if self.is_disturbed(timing) => timing.roof_gbps,
            Some(then) if then > RISEN * self.roof_gbps => then,
            _ => self.roof_gbps,
        }
    }

    /// Sets the run's last roof, and the roof, the notes and the diagnosis of each of its rows.
    pub fn apply_to(self, run: &mut Run) {
        let Some(roof) = run.roofs.last_mut() else {
            return;
        };
        roof.read_gbps = self.roof_gbps;
        let fastest = fastest_of_each_kind(&run.rows);
        for (row, fastest_gbps) in zip(&mut run.rows, fastest) {
            let gbps = row.gbps().unwrap_or(fastest_gbps);
            if let Outcome::Ok(timing) = &mut row.outcome
                && row.conditions.threads == roof.threads
            {
                let diagnosed_gbps = timing.roof_gbps;
                if self.drifts {
                    timing.roof_then_gbps.get_or_insert(timing.roof_gbps);
                    timing.roof_gbps = self.roof_of(timing);
                }
                let was_interrupted = |then: f64| then < INTERRUPTED * self.roof_gbps;
                if self.is_disturbed(timing) || timing.roof_then_gbps.is_some_and(was_interrupted) {
                    timing.add_note(SLOW_MOMENT);
                    // A stall can slow the reader more than the kernel. So a row never gets a
                    // higher share than its kernel was seen to reach of the run's own roof.
                    let least = self.roof_gbps * (gbps / fastest_gbps).min(1.0);
                    timing.roof_gbps = timing.roof_gbps.max(least);
                }
                if timing.diagnosis.is_some() && diagnosed_gbps < INTERRUPTED * timing.roof_gbps {
                    timing.diagnosis = Some(diagnosis::withdrawn(timing, row.bytes.unwrap_or(0)));
                }
                let share = |us: f64| row.bytes.unwrap_or(0) as f64 / us / 1e3 / timing.roof_gbps;
                if row.conditions.cache == Cache::Cold
                    && (share(timing.us_high) > self.noise || share(timing.us) > WELL_ABOVE)
                {
                    timing.add_note(ABOVE_ROOF);
                }
            }
        }
        let lines = run
            .pairings
            .iter_mut()
            .flat_map(|pairings| &mut pairings.lines);
        for line in lines.filter(|line| line.threads == roof.threads) {
            line.roof_gbps = roof.read_gbps;
        }
    }
}

/// The indices of the timed rows of single tensors, in groups that do the same work.
pub(super) fn alike(rows: &[Row]) -> Vec<Vec<usize>> {
    let timed = (0..rows.len()).filter(|&at| rows[at].is_tensor() && rows[at].gbps().is_some());
    let groups = grouped(timed, |&at| {
        let row = &rows[at];
        (
            row.subject.dimensions(),
            row.bytes,
            &row.type_name,
            &row.kernel,
            row.conditions,
        )
    });
    groups.into_iter().map(|(_, group)| group).collect()
}

/// For each row, the highest rate of any row that does the same work. A token or a part of one has
/// only its own rate, and a row without bytes has zero.
fn fastest_of_each_kind(rows: &[Row]) -> Vec<f64> {
    let mut rates = Vec::from_iter(rows.iter().map(|row| row.gbps().unwrap_or(0.0)));
    for group in alike(rows) {
        if rows[group[0]].conditions.cache != Cache::Decode {
            let fastest = group.iter().fold(0.0, |most, &at| rates[at].max(most));
            group.iter().for_each(|&at| rates[at] = fastest);
        }
    }
    rates
}
