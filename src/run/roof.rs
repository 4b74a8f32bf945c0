//! Measures the roof that rows are held to.

use anyhow::{Context, Result};

use super::{Bench, Log};
use crate::backend::Stream;
use crate::measure::{Policy, Rival};
use crate::observer::Unit;
use crate::record::{DeviceKind, Rate, Roof};
use crate::stats::Estimate;

/// How many of a CPU's readers go on to take part in every contest.
const KEPT_READERS: usize = 2;

/// The roof, and on a device where it drifts, the readers that follow it.
pub struct Yardstick {
    rate: Rate,
    readers: Vec<Stream>,
}

impl Yardstick {
    pub(super) fn measure(bench: &Bench, log: &mut Log) -> Result<(Roof, Self)> {
        log.observer.stage("roof", 2, Unit::Items);
        let policy = bench.policy.headline();
        let copy = rates(&mut [bench.device.copier(bench.clock)?], policy)?.remove(0);
        log.observer.advance(1);
        let mut readers = bench.device.readers(bench.clock)?;
        let rates = rates(&mut readers, policy).context("cannot measure the roof")?;
        log.note_device_state(bench);

        let mut ranked: Vec<_> = rates.iter().cloned().zip(readers).collect();
        ranked.sort_by(|a, b| b.0.gbps.total_cmp(&a.0.gbps));
        let rate = ranked[0].0.clone();
        if bench.info.pin_gbps.is_some_and(|pin| rate.gbps > pin) {
            log.warn(format!(
                "the roof is above the pin rate: {} read from a cache",
                rate.name
            ));
        }
        // Other tenants of a host move a CPU's roof from one minute to the next.
        let drifts = bench.info.kind == DeviceKind::Cpu;
        ranked.truncate(if drifts { KEPT_READERS } else { 0 });
        let roof = Roof {
            threads: bench.threads,
            read_gbps: rate.gbps,
            copy_gbps: copy.gbps,
            readers: rates,
        };
        let readers = ranked.into_iter().map(|(_, reader)| reader).collect();
        Ok((roof, Self { rate, readers }))
    }

    /// Samples `rivals` with the roof's readers between them. Returns the rivals' samples, and the
    /// roof while they were taken.
    pub fn sample<'a>(
        &'a mut self,
        mut rivals: Vec<Rival<'a>>,
        policy: Policy,
    ) -> (Vec<Result<Vec<f64>>>, Rate) {
        let count = rivals.len();
        let mut streams = Vec::new();
        for Stream { name, bytes, timed } in &mut self.readers {
            if let Ok(passes) = policy.calibrate(&mut **timed) {
                streams.push((name.as_str(), *bytes));
                let timed = &mut **timed;
                rivals.push(Rival { timed, passes });
            }
        }
        let mut samples = policy.sample(&mut rivals);
        let readers = streams.into_iter().zip(samples.split_off(count));
        let rates = readers.filter_map(|((name, bytes), us)| Some(rate(name, bytes, &us.ok()?)));
        let best = rates.max_by(|a, b| a.gbps.total_cmp(&b.gbps));
        (samples, best.unwrap_or_else(|| self.rate.clone()))
    }
}

fn rates(streams: &mut [Stream], policy: Policy) -> Result<Vec<Rate>> {
    let rivals = streams.iter_mut().map(|stream| {
        let timed = &mut *stream.timed;
        let passes = policy.calibrate(timed)?;
        Ok(Rival { timed, passes })
    });
    let samples = policy.sample(&mut rivals.collect::<Result<Vec<_>>>()?);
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
