//! Read bandwidth over footprint, at each of the levels that latency shows.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::Result;

use super::{Host, LINE, SMALLEST, latency};
use crate::backend::cpu::probe::read;
use crate::probe::{Spec, curve};
use crate::record::Probe;

pub const PROBE: Spec<Host> = Spec {
    name: "bandwidth",
    title: "Read bandwidth",
    axes: ["footprint of all threads, bytes", "GB/s"],
    log_x: true,
    measure,
};

/// The least that a thread reads in a sample, so that waking it hardly counts.
const SAMPLE_BYTES: usize = 64 << 20;
const SAMPLES: usize = 3;

/// What one turn of a reading loop takes.
const CHUNK: usize = 4 * LINE;

fn measure(host: &Host, probe: &mut Probe) -> Result<()> {
    let levels = latency::levels(probe, latency::trace(host)?);
    host.with_memory(|bytes| {
        // A page that was never written is the same page of zeros as every other.
        fastrand::Rng::with_seed(0).fill(bytes);
        for &threads in &host.threads {
            let sizes = host
                .footprints()
                .into_iter()
                .filter(|size| size / threads >= SMALLEST);
            let curve = curve::trace(sizes, |size| Ok(gbps(&bytes[..size], threads)))?;
            if threads > 1 {
                let name = format!("{threads} threads");
                curve
                    .last()
                    .inspect(|end| probe.find(format!("DRAM, {name}"), end.1, "GB/s"));
                probe.draw(name, &curve);
                continue;
            }
            probe.draw("1 thread", &curve);
            for (name, level) in &levels {
                let gbps = curve::typical(&curve, level.span.0, level.span.1);
                gbps.inspect(|&gbps| probe.find(format!("{name}, 1 thread"), gbps, "GB/s"));
            }
        }
        Ok(())
    })?
}

/// Each thread reads its own share of `bytes` over and over. The best sample counts.
fn gbps(bytes: &[u8], threads: usize) -> f64 {
    let share = bytes.len() / threads / CHUNK * CHUNK;
    let (passes, barrier) = (SAMPLE_BYTES.div_ceil(share), Barrier::new(threads));
    let sample = |part: &[u8]| {
        barrier.wait();
        let start = Instant::now();
        (0..passes).for_each(|_| read(black_box(part)));
        start..Instant::now()
    };
    let samples: Vec<_> = thread::scope(|scope| {
        let spawn = |part| scope.spawn(move || [(); SAMPLES].map(|()| sample(part)));
        let readers: Vec<_> = bytes.chunks(share).take(threads).map(spawn).collect();
        let joined = readers.into_iter().map(|reader| reader.join());
        joined
            .map(|spans| spans.expect("reading does not panic"))
            .collect()
    });
    let rate = |index: usize| {
        let spans = samples.iter().map(|spans| spans[index].clone());
        let all = spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;
        Some((threads * passes * share) as f64 / (all.end - all.start).as_secs_f64() / 1e9)
    };
    (0..SAMPLES).filter_map(rate).fold(0.0, f64::max)
}
