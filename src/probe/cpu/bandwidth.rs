//! Read bandwidth against footprint, reported for each cache level that the latency probe finds.

use std::hint::black_box;

use anyhow::Result;

use super::{Host, LINE, SMALLEST, latency};
use crate::backend::cpu::Pool;
use crate::backend::cpu::probe::read;
use crate::probe::{Spec, curve};
use crate::record::Probe;
use crate::system::Processors;

pub const PROBE: Spec<Host> = Spec {
    name: "bandwidth",
    title: "Read bandwidth",
    axes: ["footprint of all threads, bytes", "GB/s"],
    log_x: true,
    measure,
};

/// The fewest bytes that a thread reads in a sample, so that waking the thread hardly counts.
const SAMPLE_BYTES: usize = 64 << 20;
const SAMPLES: usize = 3;

/// The bytes that one iteration of the reading loop reads.
const CHUNK: usize = 4 * LINE;

fn measure(host: &Host, probe: &mut Probe) -> Result<()> {
    let levels = latency::levels(probe, latency::trace(host)?);
    host.with_memory(|bytes| {
        // Write every page, since unwritten pages all map to one shared page of zeros.
        fastrand::Rng::with_seed(0).fill(bytes);
        for &threads in &host.threads {
            let sizes = host
                .footprints()
                .into_iter()
                .filter(|size| size / threads >= SMALLEST);
            let mut pool = Pool::new(threads, &Processors::allowed()?.pin_order())?;
            let curve = curve::trace(sizes, |size| gbps(&bytes[..size], &mut pool))?;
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

/// Returns the best GB/s of a few samples, in which each thread rereads its own share of `bytes`.
fn gbps(bytes: &[u8], pool: &mut Pool) -> Result<f64> {
    let share = bytes.len() / pool.size() / CHUNK * CHUNK;
    let (passes, all) = (SAMPLE_BYTES.div_ceil(share), share * pool.size());
    (0..SAMPLES).try_fold(0.0, |best: f64, _| {
        let time = pool.run(|member| {
            let part = &bytes[member.share(all)];
            member.timed(|| (0..passes).for_each(|_| read(black_box(part))));
        })?;
        Ok(best.max((passes * all) as f64 / time.as_secs_f64() / 1e9))
    })
}
