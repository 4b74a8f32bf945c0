//! Load latency against footprint, and the cache levels that this curve reveals.

use anyhow::Result;

use super::Host;
use crate::backend::cpu::probe::latency_ns;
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

/// Loose thresholds: TLB misses tilt a CPU's plateaus and add small steps, and its levels lie far apart.
const CACHES: Staircase = Staircase {
    width: 1.6,
    flatness: 1.25,
    rise: 2.0,
};

fn measure(host: &Host, probe: &mut Probe) -> Result<()> {
    let curve = trace(host)?;
    probe.draw("1 thread", curve);
    for (name, level) in levels(probe, curve) {
        level
            .size
            .inspect(|&size| probe.find(format!("{name} size"), size, "bytes"));
        probe.find(format!("{name} latency"), level.height, "ns");
    }
    probe.find(
        "last caches, by the system",
        host.cache_bytes as f64,
        "bytes",
    );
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

/// Returns the latency curve, which is measured on the first call only.
pub fn trace(host: &Host) -> Result<&[Point]> {
    if let Some(curve) = host.latencies.get() {
        return Ok(curve);
    }
    let curve = host.with_memory(|bytes| {
        let latency = |footprint| {
            Ok(latency_ns(bytemuck::cast_slice_mut(
                &mut bytes[..footprint],
            )))
        };
        curve::trace(host.footprints(), latency)
    })??;
    Ok(host.latencies.get_or_init(|| curve))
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
}
