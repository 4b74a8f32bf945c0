//! Measures the roof that rows are held to.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Harness, Log};
use crate::backend::Stream;
use crate::backend::cold::given_cache_bytes;
use crate::record::{DeviceKind, Outcome, RISEN, Rate, Roof, RoofBasis, Run};
use crate::stats::{Calibrated, Estimate, Sampler, Samples, Timed, median};
use crate::support::Unit;

/// How many readers are sampled again during a run, where the device drifts.
const KEPT_READERS: usize = 2;

/// How many of them get full samples, after all have had a few short ones.
const FULLY_SAMPLED: usize = 3;

/// How long such a roof is trusted.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// The roof, and on a device where it drifts, the readers that follow it.
pub struct RoofMonitor {
    /// The latest, and when it was measured.
    pub rate: Rate,
    measured: Instant,
    /// Every rate since the first.
    later_gbps: Vec<f64>,
    readers: Vec<Stream>,
}

impl RoofMonitor {
    /// Measures the roof, and adds it to the run.
    pub(super) fn measure(harness: &Harness, log: &mut Log) -> Result<Self> {
        if let Some(bytes) = given_cache_bytes()?.filter(|_| harness.info.kind != DeviceKind::Cuda)
        {
            log.warn(format!(
                "QGEMV_LLC_MIB says that the last cache holds {} MiB; if it holds more, the roof and \
                 cold rows may be reading from it",
                bytes >> 20
            ));
        }
        log.observer.stage("roof", 2, Unit::Items);
        let (sampler, drifts) = (harness.sampler.headline(), harness.info.kind.drifts());
        // A roof that drifts is measured again as the rows are, so the first may be brief.
        let is_brief = drifts && log.run.model.is_some();
        let brief = |rounds| {
            if is_brief {
                sampler.with_rounds(rounds)
            } else {
                sampler
            }
        };
        let copy = rates(&mut [harness.device.copier(harness.clock)?], brief(1))?.remove(0);
        log.observer.advance(1);
        let mut readers = harness.device.readers(harness.clock)?;
        let mut slower = Vec::new();
        if is_brief {
            let trial = rates(&mut readers, harness.sampler.with_rounds(5))?;
            (slower, readers) = ranked(trial, readers);
            readers.truncate(FULLY_SAMPLED);
            slower.drain(..readers.len());
        }
        let rates = rates(&mut readers, brief(9)).context("cannot measure the roof")?;
        log.note_device_state(harness);

        let (best, mut readers) = ranked(rates.clone(), readers);
        let (rate, basis) = with_basis(best[0].clone(), harness, log);
        if harness.info.pin_gbps.is_some_and(|pin| rate.gbps > pin) {
            log.warn(format!(
                "the roof is above the pin rate: {} read from a cache",
                rate.name
            ));
        }
        readers.truncate(if drifts { KEPT_READERS } else { 0 });
        log.run.roofs.push(Roof {
            threads: harness.threads,
            read_gbps: slower
                .iter()
                .fold(rate.gbps, |most, own| own.gbps.max(most)),
            copy_gbps: copy.gbps,
            readers: [rates, slower].concat(),
            basis,
        });
        Ok(Self {
            rate,
            measured: Instant::now(),
            later_gbps: Vec::new(),
            readers,
        })
    }

    /// Samples `subjects`. If the roof is due to be measured again, its readers take turns with them,
    /// and [`Self::rate`] becomes the roof of that moment.
    pub fn sample(&mut self, subjects: &mut [Calibrated], sampler: Sampler) -> Samples {
        let count = subjects.len();
        let mut candidates = Vec::from_iter(subjects.iter_mut().map(|own| Calibrated {
            timed: &mut *own.timed,
            passes: own.passes,
        }));
        let mut streams = Vec::new();
        let is_due = self.measured.elapsed() > FRESH_FOR;
        for Stream { name, bytes, timed } in self.readers.iter_mut().filter(|_| is_due) {
            if let Ok(passes) = sampler.calibrate(&mut **timed) {
                streams.push((name.as_str(), *bytes));
                let timed = &mut **timed;
                candidates.push(Calibrated { timed, passes });
            }
        }
        let mut samples = sampler.sample(&mut candidates);
        let readers = streams.into_iter().zip(samples.split_off(count));
        let rates = readers.filter_map(|((name, bytes), us)| Some(rate(name, bytes, &us.ok()?)));
        if let Some(best) = rates.max_by(|a, b| a.gbps.total_cmp(&b.gbps)) {
            self.later_gbps.push(best.gbps);
            (self.rate, self.measured) = (best, Instant::now());
        }
        samples
    }

    /// Holds all rows of the run's last roof to one rate, so that equal times get equal shares of
    /// it: the first, or the median of the later ones if that is higher.
    pub fn conclude(&self, run: &mut Run) {
        let Some(roof) = run.roofs.last_mut().filter(|_| !self.readers.is_empty()) else {
            return;
        };
        if !self.later_gbps.is_empty() {
            roof.read_gbps = roof.read_gbps.max(median(&self.later_gbps));
        }
        for row in &mut run.rows {
            if let Outcome::Ok(timing) = &mut row.outcome
                && row.conditions.threads == roof.threads
            {
                timing.roof_then_gbps =
                    Some(std::mem::replace(&mut timing.roof_gbps, roof.read_gbps));
            }
        }
        let lines = run
            .pairings
            .iter_mut()
            .flat_map(|pairings| &mut pairings.lines);
        for line in lines.filter(|line| line.threads == roof.threads) {
            line.roof_gbps = roof.read_gbps;
        }
        let held_to = roof.read_gbps;
        let tokens = run.rows.iter().filter(|row| row.is_token());
        let then = tokens
            .filter(|row| row.conditions.threads == roof.threads)
            .filter_map(|row| row.timing()?.roof_then_gbps);
        run.warnings.extend(risen_roof_warning(held_to, then));
    }
}

/// A warning, if the roof was well above `held_to` GB/s while any token was timed.
fn risen_roof_warning(held_to: f64, then: impl Iterator<Item = f64>) -> Option<String> {
    let highest = then.reduce(f64::max)?;
    (highest > RISEN * held_to).then(|| {
        format!(
            "the roof rose from {held_to:.1} to {highest:.1} GB/s while a token was timed, so its \
             share reads too high: repeat it on a quieter machine"
        )
    })
}

/// The roof, from the `best` reader. One that the user gives counts only if no reader beat it.
fn with_basis(best: Rate, harness: &Harness, log: &mut Log) -> (Rate, Option<RoofBasis>) {
    if harness.info.kind != DeviceKind::Ggml {
        return (best, None);
    }
    match harness.device.given_roof() {
        Some(gbps) if gbps >= best.gbps => {
            let given = Rate {
                name: "--roof".into(),
                gbps,
                gbps_low: gbps,
                gbps_high: gbps,
                samples_gbps: Vec::new(),
            };
            return (given, Some(RoofBasis::Given));
        }
        Some(gbps) => log.warn(format!(
            "--roof {gbps} is not used, since ggml read the device at {:.1} GB/s",
            best.gbps
        )),
        None => {}
    }
    log.warn(
        "the roof is a lower bound, ggml's own fastest read, so shares of it may be too high; \
         --roof GBPS gives a known one"
            .into(),
    );
    (best, Some(RoofBasis::LowerBound))
}

/// Both lists, the fastest first.
fn ranked(rates: Vec<Rate>, readers: Vec<Stream>) -> (Vec<Rate>, Vec<Stream>) {
    let mut pairs = Vec::from_iter(rates.into_iter().zip(readers));
    pairs.sort_by(|a, b| b.0.gbps.total_cmp(&a.0.gbps));
    pairs.into_iter().unzip()
}

fn rates(streams: &mut [Stream], sampler: Sampler) -> Result<Vec<Rate>> {
    let samples = sampler.measure(streams.iter_mut().map(|s| &mut *s.timed as &mut dyn Timed))?;
    let pairs = streams.iter().zip(samples);
    Ok(pairs.map(|(s, us)| rate(&s.name, s.bytes, &us)).collect())
}

fn rate(name: &str, bytes: usize, samples_us: &[f64]) -> Rate {
    let samples_gbps: Vec<f64> = samples_us
        .iter()
        .map(|us| bytes as f64 / us / 1e3)
        .collect();
    let estimate = Estimate::of(&samples_gbps);
    Rate {
        name: name.to_owned(),
        gbps: estimate.median,
        gbps_low: estimate.low,
        gbps_high: estimate.high,
        samples_gbps,
    }
}

#[cfg(test)]
mod tests {
    use super::risen_roof_warning;

    #[test]
    fn a_token_timed_under_a_much_higher_roof_is_warned_of() {
        let warning = risen_roof_warning(28.4, [27.0, 39.9].into_iter()).unwrap();
        assert!(warning.contains("from 28.4 to 39.9 GB/s"), "{warning}");
        assert_eq!(risen_roof_warning(28.4, [20.0, 30.0].into_iter()), None);
        assert_eq!(risen_roof_warning(28.4, [].into_iter()), None);
    }
}
