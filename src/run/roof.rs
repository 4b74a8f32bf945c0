//! Measures the roof that rows are held to.

use anyhow::{Context, Result};

use super::{Harness, Log};
use crate::backend::Stream;
use crate::measure::{Calibrated, Policy};
use crate::observer::Unit;
use crate::record::{Rate, Roof};
use crate::stats::Estimate;

/// How many readers are sampled again in every benchmark, where the device drifts.
const KEPT_READERS: usize = 2;

/// The roof, and on a device where it drifts, the readers that follow it.
pub struct RoofMonitor {
    rate: Rate,
    readers: Vec<Stream>,
}

impl RoofMonitor {
    pub(super) fn measure(harness: &Harness, log: &mut Log) -> Result<(Roof, Self)> {
        log.observer.stage("roof", 2, Unit::Items);
        let policy = harness.policy.headline();
        let copy = rates(&mut [harness.device.copier(harness.clock)?], policy)?.remove(0);
        log.observer.advance(1);
        let mut readers = harness.device.readers(harness.clock)?;
        let rates = rates(&mut readers, policy).context("cannot measure the roof")?;
        log.note_device_state(harness);

        let mut ranked: Vec<_> = rates.iter().cloned().zip(readers).collect();
        ranked.sort_by(|a, b| b.0.gbps.total_cmp(&a.0.gbps));
        let rate = ranked[0].0.clone();
        if harness.info.pin_gbps.is_some_and(|pin| rate.gbps > pin) {
            log.warn(format!(
                "the roof is above the pin rate: {} read from a cache",
                rate.name
            ));
        }

        let drifts = harness.info.kind.drifts();
        ranked.truncate(if drifts { KEPT_READERS } else { 0 });
        let roof = Roof {
            threads: harness.threads,
            read_gbps: rate.gbps,
            copy_gbps: copy.gbps,
            readers: rates,
        };
        let readers = ranked.into_iter().map(|(_, reader)| reader).collect();
        Ok((roof, Self { rate, readers }))
    }

    /// Samples `candidates` with the roof's readers between them. Returns the candidates' samples,
    /// and the roof while they were taken.
    pub fn sample<'a>(
        &'a mut self,
        mut candidates: Vec<Calibrated<'a>>,
        policy: Policy,
    ) -> (Vec<Result<Vec<f64>>>, Rate) {
        let count = candidates.len();
        let mut streams = Vec::new();
        for Stream { name, bytes, timed } in &mut self.readers {
            if let Ok(passes) = policy.calibrate(&mut **timed) {
                streams.push((name.as_str(), *bytes));
                let timed = &mut **timed;
                candidates.push(Calibrated { timed, passes });
            }
        }
        let mut samples = policy.sample(&mut candidates);
        let readers = streams.into_iter().zip(samples.split_off(count));
        let rates = readers.filter_map(|((name, bytes), us)| Some(rate(name, bytes, &us.ok()?)));
        let best = rates.max_by(|a, b| a.gbps.total_cmp(&b.gbps));
        (samples, best.unwrap_or_else(|| self.rate.clone()))
    }
}

fn rates(streams: &mut [Stream], policy: Policy) -> Result<Vec<Rate>> {
    let candidates = streams.iter_mut().map(|stream| {
        let timed = &mut *stream.timed;
        let passes = policy.calibrate(timed)?;
        Ok(Calibrated { timed, passes })
    });
    let samples = policy.sample(&mut candidates.collect::<Result<Vec<_>>>()?);
    let pairs = streams.iter().zip(samples);
    pairs
        .map(|(stream, us)| Ok(rate(&stream.name, stream.bytes, &us?)))
        .collect()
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
