//! Power and energy, from a counter that moves in ticks.
//!
//! A reading between ticks is stale by up to a whole tick, so a window runs from tick to tick.

use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::backend::{EnergyCounter, Timed, Unsupported};
use crate::record::Energy;
use crate::support::Observer;

/// Begins the note of a row whose energy was asked for but could not be measured.
pub const NO_ENERGY: &str = "no energy figure";

const POLL: Duration = Duration::from_millis(2);

/// Seconds: the shortest window, the time before it in which clocks and the sensor settle, and the
/// margin for not knowing just when the device stopped.
const WINDOW: f64 = 2.0;
const SETTLE: f64 = 0.4;
const MARGIN: f64 = 0.05;

/// Long enough for `WINDOW`, `SETTLE` and `MARGIN`, and a tick of a tenth of a second at each end.
const SUSTAINED_FOR: Duration = Duration::from_millis(2900);

/// A sustained run whose passes take this many times as long as the timed passes had gaps, or ran
/// at other clock speeds.
const SLOWEST_PACE: f64 = 1.15;

#[derive(Clone, Copy)]
struct Reading {
    seconds: f64,
    joules: f64,
}

/// The mean power between the first tick and the last that lie well within `steady`.
fn watts(readings: &[Reading], steady: Range<f64>) -> Option<f64> {
    let moves = readings
        .windows(2)
        .filter(|pair| pair[1].joules != pair[0].joules);
    let within = |pair: &&[Reading]| {
        pair[0].seconds >= steady.start + SETTLE && pair[1].seconds <= steady.end - MARGIN
    };
    // A tick fell somewhere between the two readings that show it.
    let mut ticks = moves.filter(within).map(|pair| Reading {
        seconds: pair[0].seconds.midpoint(pair[1].seconds),
        joules: pair[1].joules,
    });
    let (first, last) = (ticks.next()?, ticks.next_back()?);
    let (seconds, joules) = (last.seconds - first.seconds, last.joules - first.joules);
    (seconds >= WINDOW && joules > 0.0).then(|| joules / seconds)
}

/// Runs `work`, and returns the mean power over its last stretch, whose length `work` returns.
fn watch(counter: &EnergyCounter, work: impl FnOnce() -> Result<Duration>) -> Result<Option<f64>> {
    let start = Instant::now();
    let now = || start.elapsed().as_secs_f64();
    let poll = |running: mpsc::Receiver<()>| {
        let mut readings = Vec::new();
        while running.recv_timeout(POLL) == Err(Timeout) {
            readings.extend(counter().map(|joules| Reading {
                seconds: now(),
                joules,
            }));
        }
        readings
    };
    thread::scope(|scope| {
        let (polling, running) = mpsc::channel();
        let poller = scope.spawn(move || poll(running));
        let (length, end) = (work(), now());
        drop(polling);
        let readings = poller.join().expect("polling does not panic");
        Ok(watts(&readings, end - length?.as_secs_f64()..end))
    })
}

const SELDOM: &str = "the energy counter ticks too seldom";

pub struct Meter<'a> {
    counter: EnergyCounter,
    idle_watts: f64,
    observer: &'a dyn Observer,
}

impl<'a> Meter<'a> {
    /// Measures the idle power, so the device must have nothing to do.
    pub fn new(counter: EnergyCounter, observer: &'a dyn Observer) -> Result<Self> {
        let rest = || {
            thread::sleep(SUSTAINED_FOR);
            Ok(SUSTAINED_FOR)
        };
        Ok(Self {
            idle_watts: watch(&counter, rest)?.context(SELDOM)?,
            counter,
            observer,
        })
    }

    /// The energy of a pass that was timed at `timed_us`, or [`Unsupported`] with the reason.
    pub fn measure(&self, timed: &mut dyn Timed, timed_us: f64) -> Result<Energy> {
        ensure!(
            !self.observer.interrupted(),
            Unsupported("interrupted".into())
        );
        let mut us = 0.0;
        let watts = watch(&self.counter, || {
            let sustained = timed.sustain(SUSTAINED_FOR)?;
            us = sustained.time.as_secs_f64() * 1e6 / sustained.passes as f64;
            Ok(sustained.time)
        })?;
        let Some(watts) = watts else {
            bail!(Unsupported(SELDOM.into()));
        };
        ensure!(
            us <= SLOWEST_PACE * timed_us,
            Unsupported(format!("without a break, a pass slows to {us:.1} us"))
        );
        Ok(Energy {
            watts,
            idle_watts: self.idle_watts,
            millijoules: watts * us / 1e3,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Sustained;

    const BUSY: Range<f64> = 1.0..3.7;

    /// Polls a card that draws 100 W, and 500 W while busy, and whose counter moves every `tick`.
    fn readings(tick: f64, phase: f64) -> Vec<Reading> {
        let read = |poll: u32| {
            let seconds = f64::from(poll) * 0.003;
            let last_tick = ((seconds + phase) / tick).floor() * tick - phase;
            let busy = last_tick.clamp(BUSY.start, BUSY.end) - BUSY.start;
            let joules = 9e6 + 100.0 * last_tick + 400.0 * busy;
            Reading { seconds, joules }
        };
        (0..1500).map(read).collect()
    }

    #[test]
    fn the_power_is_that_of_the_busy_stretch_whatever_the_phase_of_the_ticks() {
        for tick in [0.001, 0.02, 0.1] {
            for phase in 0..20 {
                let watts = watts(&readings(tick, f64::from(phase) * 0.005), BUSY).unwrap();
                assert!(
                    (watts - 500.0).abs() < 1.0,
                    "{watts} W at {tick} s, phase {phase}"
                );
            }
        }
    }

    #[test]
    fn a_short_window_or_a_still_or_reset_counter_gives_no_figure() {
        assert_eq!(watts(&readings(0.1, 0.0), 1.0..3.4), None);
        assert_eq!(watts(&readings(1.0, 0.0), BUSY), None);
        assert_eq!(watts(&readings(100.0, 0.0), BUSY), None);
        let mut reset = readings(0.1, 0.0);
        reset[800..]
            .iter_mut()
            .for_each(|reading| reading.joules -= 9e6);
        assert_eq!(watts(&reset, BUSY), None);
    }

    #[test]
    fn a_sustained_run_is_long_enough_at_its_first_full_attempt() {
        for replay_us in [30, 4000, 70_000, 5_000_000] {
            let mut spent = Duration::ZERO;
            let replay = |count: usize| {
                let time = Duration::from_micros(20 + replay_us * count as u64);
                spent += time;
                Ok(time)
            };
            let sustained = Sustained::lasting(SUSTAINED_FOR, 8, replay).unwrap();
            assert!(
                sustained.time >= SUSTAINED_FOR && spent <= 2 * sustained.time,
                "{replay_us}"
            );
            assert_eq!(
                sustained.time.as_micros() as u64,
                20 + replay_us * sustained.passes as u64 / 8
            );
        }
    }
}
