//! The record of a run as it grows, and what in it deserves a warning.

use std::collections::HashSet;

use super::Harness;
use super::benchmark::FROM_IDLE;
use super::energy::{Meter, NO_ENERGY};
use super::levels::ABOVE_ROOF;
use crate::record::Run;
use crate::step::Shape;
use crate::support::{Observer, Unit};

/// The run so far, and the observer that is shown its progress and warnings.
pub struct Log<'a> {
    pub run: &'a mut Run,
    pub observer: &'a dyn Observer,
}

impl<'a> Log<'a> {
    /// Saves and shows a warning, once.
    pub fn warn(&mut self, message: String) {
        if !self.run.warnings.contains(&message) {
            self.observer.warn(&message);
            self.run.warnings.push(message);
        }
    }

    /// A meter for the device, or a warning that says why there is none.
    pub fn meter(&mut self, harness: &Harness) -> Option<Meter<'a>> {
        self.observer.stage("idle power", 1, Unit::Items);
        let counter = harness.device.energy_counter();
        let meter = counter.and_then(|counter| Meter::new(counter, self.observer));
        meter
            .map_err(|why| self.warn(format!("{NO_ENERGY}s: {why:#}")))
            .ok()
    }

    pub fn note_peers(&mut self, harness: &Harness) {
        self.run.peers = harness.peers();
        for peer in self.run.peers.clone() {
            for warning in peer.warnings {
                self.warn(format!("{}: {warning}", peer.label));
            }
        }
    }

    pub fn note_weakened_builds(&mut self, harness: &Harness, shapes: &HashSet<Shape>) {
        for name in harness.left_out_repacking(shapes) {
            self.warn(format!(
                "--kernel leaves out {name}, which is what llama.cpp runs on some of these tensors"
            ));
        }
    }

    /// Reads the device's state and warns of any trouble. A reading equal to the last is not saved.
    pub fn note_device_state(&mut self, harness: &Harness) {
        let Some(now) = harness.device.state() else {
            return;
        };
        if now.other_processes > 0 {
            self.warn("another process is using the device, so times may be too long".into());
        }
        for reason in &now.throttle {
            self.warn(format!("the device's clocks were held down: {reason}"));
        }
        if self.run.device_states.last() != Some(&now) {
            self.run.device_states.push(now);
        }
    }

    pub fn note_idle_starts(&mut self, any: bool) {
        if any {
            self.warn(format!(
                "some of llama.cpp's rows were {FROM_IDLE} (see their notes): the host could not \
                 keep ahead, so those times are too long, and ratios to them too high"
            ));
        }
    }

    /// Warns of what the notes of the finished rows say.
    pub fn note_rows(&mut self) {
        let notes: HashSet<String> = (self.run.rows.iter())
            .map(|row| row.outcome.note().to_owned())
            .collect();
        let noted = |note| notes.iter().any(|own| own.contains(note));
        if noted(ABOVE_ROOF) {
            self.warn(format!(
                "some cold rows are {ABOVE_ROOF} (see their notes): the machine is noisy, the roof \
                 is too low, or their weights were cached"
            ));
        }
        self.note_idle_starts(noted(FROM_IDLE));
        if noted(NO_ENERGY) {
            self.warn(format!("some rows have {NO_ENERGY} (see their notes)"));
        }
    }
}
