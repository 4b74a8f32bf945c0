//! Measures the roof, the highest rate at which the device's memory was read, and follows it on a
//! device whose speed drifts. A *reader* is a kernel that does nothing but read memory.

use std::iter::zip;
use std::time::Duration;

use anyhow::{Context, Result};

use super::levels::{Levels, RISEN, SAGGED};
use super::{Harness, Log};
use crate::backend::Stream;
use crate::backend::cold::given_cache_bytes;
use crate::record::{DeviceKind, Rate, Roof, RoofBasis, Run, Timing};
use crate::stats::{Calibrated, Estimate, MIN_ROUNDS, Sampler, Samples, Timed, median};
use crate::support::Unit;

/// How many readers get full samples, after all have had a few short ones.
const FULLY_SAMPLED: usize = 3;

/// The roof, and on a device where it drifts, the reader that follows it.
pub struct RoofMonitor {
    /// The roof while the latest samples were taken. It has a sample for each of their rounds.
    pub rate: Rate,
    /// The best reader's rate when all readers were compared.
    surveyed: Rate,
    reader: Option<Stream>,
    /// The roof of each moment, which is one call of [`Self::sample`].
    moments_gbps: Vec<f64>,
    /// How much longer `await_quiet` may wait for a disturbance to pass. Every sample adds its time.
    patience_us: f64,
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
        if harness.info.kind == DeviceKind::Cpu {
            for caveat in crate::backend::cpu::caveats()? {
                log.warn(caveat);
            }
        }
        log.observer.stage("roof", 2, Unit::Items);
        let (sampler, drifts) = (harness.sampler.headline(), harness.info.kind.drifts());
        // A roof that drifts is measured again beside the rows, so its first measurement may be brief.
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
        let mut others = Vec::new();
        if is_brief {
            let trial = rates(&mut readers, harness.sampler.with_rounds(5))?;
            (others, readers) = ranked(trial, readers);
            readers.truncate(FULLY_SAMPLED);
            others.drain(..readers.len());
        }
        let rates = rates(&mut readers, brief(9)).context("cannot measure the roof")?;
        log.note_device_state(harness);

        let (best, mut readers) = ranked(rates.clone(), readers);
        if harness.info.kind == DeviceKind::Cpu {
            others.extend(between_interruptions(
                &mut readers[..1],
                &best[0],
                harness.sampler,
            )?);
        }
        let (rate, basis) = with_basis(best[0].clone(), harness, log);
        if harness.info.pin_gbps.is_some_and(|pin| rate.gbps > pin) {
            log.warn(format!(
                "the roof is above the pin rate: {} read from a cache",
                rate.name
            ));
        }
        log.run.roofs.push(Roof {
            threads: harness.threads,
            read_gbps: others
                .iter()
                .fold(rate.gbps, |most, own| own.gbps.max(most)),
            copy_gbps: copy.gbps,
            readers: [rates, others].concat(),
            basis,
        });
        Ok(Self {
            moments_gbps: vec![rate.gbps],
            surveyed: rate.clone(),
            rate,
            reader: readers.into_iter().next().filter(|_| drifts),
            patience_us: 0.0,
        })
    }

    /// Compares the readers again if the roof has risen since they were compared. A disturbance may
    /// have made a slow reader look best, and its low roof would flatter every row.
    pub(super) fn survey_again(&mut self, harness: &Harness, log: &mut Log) -> Result<()> {
        if self.quiet_gbps() > RISEN * self.surveyed.gbps && self.await_quiet(harness.sampler) {
            let again = Self::measure(harness, log)?;
            let (last, roofs) = (log.run.roofs.len() - 1, &mut log.run.roofs);
            let is_higher = roofs[last].read_gbps > roofs[last - 1].read_gbps;
            roofs.remove(last - usize::from(is_higher));
            if again.surveyed.gbps > self.surveyed.gbps {
                (self.surveyed, self.reader) = (again.surveyed, again.reader);
            }
        }
        Ok(())
    }

    /// Samples `subjects`. Where the roof drifts, its reader takes a turn in every round, and
    /// [`Self::rate`] becomes the roof of that moment.
    pub fn sample(&mut self, subjects: &mut [Calibrated], sampler: Sampler) -> Samples {
        let samples = self.sample_with_reader(subjects, sampler);
        self.moments_gbps.push(self.rate.gbps);
        for (subject, us) in zip(subjects, &samples) {
            self.patience_us += subject.passes as f64 * us.iter().flatten().sum::<f64>();
        }
        samples
    }

    fn sample_with_reader(&mut self, subjects: &mut [Calibrated], sampler: Sampler) -> Samples {
        let Some(Stream { name, bytes, timed }) = &mut self.reader else {
            return sampler.sample(subjects);
        };
        // Make the reader's samples as long as the subjects', so that disturbances hit them equally
        // often.
        let wanted = sampler.sample.as_secs_f64() * self.surveyed.gbps * 1e9 / *bytes as f64;
        let Ok(passes) = timed.set_passes((wanted.round() as usize).max(1)) else {
            return sampler.sample(subjects);
        };
        let mut all = Vec::from_iter(subjects.iter_mut().map(|own| Calibrated {
            timed: &mut *own.timed,
            passes: own.passes,
        }));
        let timed = &mut **timed;
        all.push(Calibrated { timed, passes });
        let mut samples = sampler.sample(&mut all);
        if let Some(Ok(us)) = samples.pop() {
            self.rate = rate(name, *bytes, &us);
        }
        samples
    }

    /// Where the roof drifts, sets the roof of a timing from the latest call of [`Self::sample`].
    /// Each sample is held to the roof of its own moment, and the row gets the median of those
    /// shares. A sample's roof is the best reading around it, since a stall may hit the reader alone.
    pub(super) fn hold(&self, timing: &mut Timing) {
        if self.reader.is_some() {
            let readings = &self.rate.samples_gbps;
            let around = |round: usize| {
                let near = readings[round.saturating_sub(1).min(readings.len() - 1)..].iter();
                near.take(3).copied().fold(0.0, f64::max)
            };
            let rounds = timing.samples_us.iter().enumerate();
            let held = Vec::from_iter(rounds.map(|(round, us)| us * around(round)));
            timing.roof_gbps = median(&held) / timing.us;
            timing.roof_then_gbps = Some(self.rate.gbps);
        }
    }

    /// The roof of the machine when nothing disturbs it. A disturbance only lowers the roof, and may
    /// last for most of a run, so this is the median of the moments that come near the best ones.
    fn quiet_gbps(&self) -> f64 {
        let mut moments = self.moments_gbps.clone();
        moments.sort_by(|a, b| b.total_cmp(a));
        let top = moments[moments.len() / 20];
        moments.retain(|&gbps| gbps >= SAGGED * top);
        median(&moments)
    }

    /// The current estimates of the undisturbed roof, for the last roof in `run`.
    pub(super) fn levels(&self, run: &Run) -> Levels {
        let quiet_gbps = self.quiet_gbps();
        let surveyed = run.roofs.last().map_or(0.0, |roof| roof.read_gbps);
        Levels {
            quiet_gbps,
            roof_gbps: quiet_gbps.max(surveyed),
            drifts: self.reader.is_some(),
            noise: self.surveyed.gbps_high / self.surveyed.gbps,
        }
    }

    /// Waits while the machine is disturbed, and returns whether that has passed. All waits together
    /// last no longer than the run's samples have.
    pub(super) fn await_quiet(&mut self, sampler: Sampler) -> bool {
        let least_gbps = SAGGED * self.quiet_gbps();
        loop {
            let began = std::time::Instant::now();
            self.sample_with_reader(&mut [], sampler.with_rounds(MIN_ROUNDS));
            if self.rate.gbps >= least_gbps || self.patience_us <= 0.0 {
                return self.rate.gbps >= least_gbps;
            }
            let waited = began.elapsed().max(sampler.sample * MIN_ROUNDS as u32);
            self.patience_us -= waited.as_secs_f64() * 1e6;
        }
    }

    /// Settles the run's last roof, and the roof that each of its rows is held to.
    pub fn conclude(&self, run: &mut Run) {
        self.levels(run).apply_to(run);
    }
}

/// The roof and its basis. A roof that the user gives replaces the `best` reader unless that is faster.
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

/// The rate of the `best` reader in very short samples, if other programs interrupted its long ones.
/// A kernel's short samples escape them too, and would be flattered by a roof that did not.
fn between_interruptions(
    reader: &mut [Stream],
    best: &Rate,
    mut sampler: Sampler,
) -> Result<Option<Rate>> {
    sampler.sample = Duration::from_micros(300);
    let mut brief = rates(reader, sampler.with_rounds(15))?.remove(0);
    brief.name += ", in short samples";
    Ok((best.gbps < SAGGED * brief.gbps).then_some(brief))
}

/// Sorts the rates and their readers together, the fastest first.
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
