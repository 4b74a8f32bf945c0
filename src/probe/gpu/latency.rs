//! Load latency against footprint, and the cache levels that this curve reveals.

use anyhow::Result;

use crate::backend::cuda::probe::{Chain, LINE, Load, Prober, Start};
use crate::probe::Spec;
use crate::probe::curve::{self, Point, Staircase};
use crate::record::Probe;

pub const PROBE: Spec<Prober> = Spec {
    name: "latency",
    title: "Latency of a dependent load",
    axes: ["footprint, bytes", "cycles"],
    log_x: true,
    measure,
};

/// Points per doubling of the footprint: enough to put several on a far L2 partition's short plateau.
const PER_OCTAVE: u32 = 16;

const CACHES: Staircase = Staircase {
    width: 1.17,
    flatness: 1.08,
    rise: 1.15,
};

/// The relative difference between the measured L2 size and the driver's that still counts as agreement.
const AGREEMENT: f64 = 0.2;

fn measure(prober: &Prober, probe: &mut Probe) -> Result<()> {
    let l2 = prober.info().cache_bytes;
    let trace = |first, last, load| -> Result<_> {
        let sizes = curve::sizes(first, last, PER_OCTAVE, LINE);
        let chains: Vec<_> = sizes.iter().map(|&size| Chain::Lines(size)).collect();
        Ok(curve::zip(
            &sizes,
            prober.chase(&chains, load, Start::Warm)?,
        ))
    };
    let through_l1 = trace(4 << 10, 2 << 20, Load::ThroughL1)?;
    probe.draw("ld.ca", &through_l1);
    let from_l2 = trace(64 << 10, 4 * l2, Load::FromL2)?;
    probe.draw("ld.cg", &from_l2);
    read_l1(probe, &through_l1, &from_l2);
    read_l2(probe, &from_l2, l2 as f64);
    Ok(())
}

fn read_l1(probe: &mut Probe, through_l1: &[Point], from_l2: &[Point]) {
    let levels = CACHES.levels(through_l1);
    let l1 = levels
        .first()
        .filter(|l1| l1.height * CACHES.rise < from_l2[0].1);
    match l1.and_then(|l1| Some((l1.size?, l1.height))) {
        Some((size, cycles)) => {
            probe.find("L1 size", size, "bytes");
            probe.find("L1 latency", cycles, "cycles");
        }
        None => probe.remark("no L1 shows: ld.ca is no faster than ld.cg, or has no step"),
    }
}

/// Reads L2's size and latencies from the curve. The driver's size is only reported and compared.
fn read_l2(probe: &mut Probe, from_l2: &[Point], by_driver: f64) {
    let levels = CACHES.levels(from_l2);
    let [.., last, dram] = levels[..] else {
        return probe.remark("no step from L2 to DRAM shows");
    };
    if let [near, far, _, ..] = levels[..] {
        near.size
            .inspect(|&size| probe.find("L2 near size", size, "bytes"));
        probe.find("L2 near latency", near.height, "cycles");
        probe.find("L2 far latency", far.height, "cycles");
    } else {
        probe.find("L2 latency", last.height, "cycles");
    }
    if let Some(size) = last.size {
        probe.find("L2 size", size, "bytes");
        if (size / by_driver - 1.0).abs() > AGREEMENT {
            let percent = 100.0 * size / by_driver;
            probe.remark(format!(
                "one SM sees {percent:.0}% of the L2 that the driver reports"
            ));
        }
    }
    probe.find("L2 size, by the driver", by_driver, "bytes");
    probe.find("DRAM latency", dram.height, "cycles");
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = 1048576.0;

    fn made_up(corners: &[Point], seed: u64) -> Vec<Point> {
        let corners: Vec<_> = corners.iter().map(|&(mib, y)| (mib * MIB, y)).collect();
        curve::made_up(&corners, PER_OCTAVE, seed)
    }

    fn assert_near(probe: &Probe, name: &str, expected: f64) {
        let near = |value: f64| (value / expected - 1.0).abs() < 0.08;
        assert!(
            probe.value(name).is_some_and(near),
            "{name}: {:?}",
            probe.findings
        );
    }

    #[test]
    fn a_split_l2_gives_both_latencies_and_its_whole_size() {
        let near = [(0.0625, 270.0), (22.0, 275.0)];
        let sharp = [(28.0, 450.0), (47.0, 460.0), (54.0, 660.0), (200.0, 665.0)];
        let soft = [
            (30.0, 435.0),
            (43.0, 470.0),
            (60.0, 630.0),
            (90.0, 660.0),
            (200.0, 670.0),
        ];
        for (rest, seed) in [&sharp[..], &soft].into_iter().cycle().zip(0..44) {
            let mut probe = Probe::default();
            read_l2(
                &mut probe,
                &made_up(&[&near, rest].concat(), seed),
                50.0 * MIB,
            );
            assert_near(&probe, "L2 near size", 25.0 * MIB);
            assert_near(&probe, "L2 size", 51.0 * MIB);
            assert_near(&probe, "L2 near latency", 272.0);
            assert_near(&probe, "L2 far latency", 455.0);
            assert_near(&probe, "DRAM latency", 660.0);
            assert_eq!(probe.note, None);
        }
    }

    #[test]
    fn the_size_comes_from_the_curve_whatever_the_driver_says() {
        let corners = [(0.0625, 190.0), (3.7, 190.0), (4.3, 430.0), (32.0, 430.0)];
        let mut probe = Probe::default();
        read_l2(&mut probe, &made_up(&corners, 0), 8.0 * MIB);
        assert_near(&probe, "L2 size", 4.0 * MIB);
        assert_near(&probe, "L2 latency", 190.0);
        assert_eq!(probe.value("L2 size, by the driver"), Some(8.0 * MIB));
        assert!(
            probe
                .note
                .unwrap()
                .contains("of the L2 that the driver reports")
        );
    }

    #[test]
    fn l1_is_reported_only_where_it_beats_l2() {
        let corners = [
            (1.0 / 256.0, 33.0),
            (0.22, 33.0),
            (0.27, 270.0),
            (2.0, 270.0),
        ];
        let mut probe = Probe::default();
        read_l1(&mut probe, &made_up(&corners, 0), &[(0.0, 270.0)]);
        assert_near(&probe, "L1 size", 0.243 * MIB);
        assert_near(&probe, "L1 latency", 33.0);

        let mut probe = Probe::default();
        read_l1(&mut probe, &made_up(&corners, 0), &[(0.0, 34.0)]);
        assert!(probe.findings.is_empty() && probe.note.is_some());
    }
}
