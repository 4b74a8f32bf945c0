//! The latency of a load over the footprint that it falls in, and the caches that show in it.

use std::cell::Cell;
use std::hint::black_box;
use std::ptr;
use std::time::Instant;

use anyhow::Result;
use fastrand::Rng;

use super::{Host, LINE};
use crate::probe::Spec;
use crate::probe::curve::{self, Level, Point, Staircase};
use crate::record::Probe;

pub const PROBE: Spec<Host> = Spec {
    name: "latency",
    title: "Latency of a dependent load",
    axes: ["footprint, bytes", "ns"],
    log_x: true,
    measure,
};

/// TLB misses tilt a CPU's plateaus and put small steps in them, and its caches lie far apart.
const CACHES: Staircase = Staircase {
    width: 1.6,
    flatness: 1.25,
    rise: 2.0,
};

/// Short, so that one of the samples escapes the scheduler.
const STEPS: usize = 1 << 14;
const SAMPLES: usize = 8;

/// A lap of this many lines outlasts the caches.
const MOST_WARMUP: usize = 1 << 20;

fn measure(host: &Host, probe: &mut Probe) -> Result<()> {
    let curve = trace(host)?;
    probe.draw("1 thread", curve);
    for (name, level) in levels(probe, curve) {
        level
            .size
            .inspect(|&size| probe.find(format!("{name} size"), size, "bytes"));
        probe.find(format!("{name} latency"), level.height, "ns");
    }
    Ok(())
}

/// The plateaus of a latency curve, named in order.
pub fn levels(probe: &mut Probe, curve: &[Point]) -> Vec<(String, Level)> {
    let mut levels = CACHES.levels(curve);
    let (Some(last), Some(&(largest, ns))) = (levels.last(), curve.last()) else {
        probe.remark("the latency curve has no plateau");
        return Vec::new();
    };
    if ns > CACHES.rise * last.height && last.span.1 < largest / 4.0 {
        probe
            .remark("latency has not levelled off at the largest footprint, which stands for DRAM");
        let size = curve::crossing(curve, last.height.midpoint(ns)).map(f64::round);
        let index = levels.len() - 1;
        levels[index].size = size;
        levels.push(Level {
            height: ns,
            span: (largest, largest),
            size: None,
        });
    }
    let count = levels.len();
    let name = |number| match number == count {
        true => "DRAM".to_owned(),
        false => format!("L{number}"),
    };
    (1..=count).map(name).zip(levels).collect()
}

/// Measured once.
pub fn trace(host: &Host) -> Result<&[Point]> {
    if let Some(curve) = host.latencies.get() {
        return Ok(curve);
    }
    let curve = host.with_memory(|bytes| {
        let mut cycle = Cycle::new(bytes);
        curve::trace(host.footprints(), |footprint| {
            cycle.grow(footprint / LINE);
            Ok(cycle.latency_ns())
        })
    })??;
    Ok(host.latencies.get_or_init(|| curve))
}

/// Lines that each hold the address of another, in one random cycle that no prefetcher can follow.
struct Cycle<'a> {
    words: &'a [Cell<usize>],
    lines: usize,
    rng: Rng,
}

impl<'a> Cycle<'a> {
    fn new(bytes: &'a mut [u8]) -> Self {
        let words =
            Cell::from_mut(bytemuck::cast_slice_mut::<u8, usize>(bytes)).as_slice_of_cells();
        words[0].set(words[0].as_ptr().expose_provenance());
        let (lines, rng) = (1, Rng::with_seed(0));
        Self { words, lines, rng }
    }

    /// Splices each new line in after a random old one.
    fn grow(&mut self, lines: usize) {
        let link = |line: usize| &self.words[line * LINE / size_of::<usize>()];
        for new in self.lines..lines {
            let address = link(new).as_ptr().expose_provenance();
            link(new).set(link(self.rng.usize(..new)).replace(address));
        }
        self.lines = self.lines.max(lines);
    }

    fn latency_ns(&self) -> f64 {
        let mut at = self.words[0].get();
        let mut walk = |steps: usize| {
            let start = Instant::now();
            for _ in 0..steps {
                // SAFETY: every link holds the address of a link within `words`.
                at = unsafe { ptr::with_exposed_provenance::<usize>(at).read() };
            }
            black_box(at);
            1e9 * start.elapsed().as_secs_f64() / steps as f64
        };
        walk((2 * self.lines).min(MOST_WARMUP));
        (0..SAMPLES)
            .map(|_| walk(STEPS))
            .fold(f64::INFINITY, f64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: f64 = 1024.0;

    /// Sizes in KiB. L2 and L3 tilt, as they do once the first TLB misses.
    const ZEN: [Point; 8] = [
        (4.0, 1.0),
        (32.0, 1.0),
        (38.0, 3.0),
        (400.0, 3.9),
        (700.0, 11.0),
        (24e3, 16.0),
        (44e3, 95.0),
        (262144.0, 115.0),
    ];

    fn read(corners: &[Point], seed: u64) -> (Probe, Vec<(String, Level)>) {
        let corners: Vec<_> = corners.iter().map(|&(kib, ns)| (kib * KIB, ns)).collect();
        let mut probe = Probe::default();
        let levels = levels(&mut probe, &curve::made_up(&corners, 4, seed));
        (probe, levels)
    }

    #[test]
    fn three_caches_and_dram_are_read_from_a_tilted_curve() {
        for seed in 0..22 {
            let (probe, levels) = read(&ZEN, seed);
            let names: Vec<_> = levels.iter().map(|level| level.0.as_str()).collect();
            assert_eq!((names, probe.note), (vec!["L1", "L2", "L3", "DRAM"], None));
            let expected = [(32.0, 1.0), (512.0, 3.5), (32768.0, 13.5)];
            for ((_, level), (kib, ns)) in levels.iter().zip(expected) {
                assert!(
                    (level.size.unwrap() / KIB / kib - 1.0).abs() < 0.2,
                    "{level:?}"
                );
                assert!((level.height / ns - 1.0).abs() < 0.1, "{level:?}");
            }
        }
    }

    #[test]
    fn the_last_cache_is_not_called_dram_when_the_curve_ends_on_a_slope() {
        let corners = [&ZEN[..6], &[(48e3, 32.0), (96e3, 64.0), (262144.0, 170.0)]].concat();
        let (probe, levels) = read(&corners, 0);
        assert_eq!((levels.len(), levels[3].0.as_str()), (4, "DRAM"));
        assert!(levels[3].1.height > 160.0 && probe.note.is_some());
    }

    #[test]
    fn a_grown_cycle_visits_every_line_once() {
        let mut words = vec![0_usize; 100 * LINE / size_of::<usize>()];
        let mut cycle = Cycle::new(bytemuck::cast_slice_mut(&mut words));
        cycle.grow(7);
        cycle.grow(100);
        let base = cycle.words.as_ptr().addr();
        let next = |&at: &usize| Some(cycle.words[at / size_of::<usize>()].get() - base);
        let mut visits: Vec<_> = std::iter::successors(Some(0), next).take(100).collect();
        visits.sort_unstable();
        assert_eq!(visits, Vec::from_iter((0..100).map(|line| line * LINE)));
    }
}
