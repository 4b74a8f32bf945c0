//! Cycles per instruction against the size of a loop's code, which reveals the instruction caches.

use anyhow::Result;

use crate::backend::cuda::probe::Prober;
use crate::probe::Spec;
use crate::probe::curve::{self, Point, Staircase};
use crate::record::Probe;

pub const PROBE: Spec<Prober> = Spec {
    name: "icache",
    title: "Time of an instruction in a loop of straight code",
    axes: ["code, bytes", "cycles"],
    log_x: true,
    measure,
};

/// A rise below `rise`, such as Hopper's rise of one seventh at 24 KiB, does not count as a cache.
const CACHES: Staircase = Staircase {
    width: 1.25,
    flatness: 1.04,
    rise: 1.25,
};

fn measure(prober: &Prober, probe: &mut Probe) -> Result<()> {
    let sizes = curve::sizes(2 << 10, 256 << 10, 8, 1 << 10);
    let curve = curve::trace(sizes, |bytes| prober.code_cycles(bytes))?;
    probe.draw("FFMA", &curve);
    read(probe, &curve);
    Ok(())
}

/// Reports the caches by number and not by name, since a level that prefetching hides makes no step.
fn read(probe: &mut Probe, curve: &[Point]) {
    let levels = CACHES.levels(curve);
    for (number, pair) in (1..).zip(levels.windows(2)) {
        if let Some(size) = pair[0].size {
            probe.find(format!("instruction cache {number} size"), size, "bytes");
            let name = format!("instruction beyond cache {number}");
            probe.find(name, pair[1].height, "cycles");
        }
    }
    match &levels[..] {
        [first, _, ..] => probe.find("instruction within cache 1", first.height, "cycles"),
        _ => probe.remark("no instruction cache shows as a step"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_high_steps_are_caches() {
        let corners = [(2, 1.13), (23, 1.11), (25, 1.28), (32, 1.25), (38, 2.24)];
        let corners = [&corners[..], &[(120, 2.24), (144, 5.7), (256, 5.7)]].concat();
        let corners = corners.iter().map(|&(kib, y)| (f64::from(kib << 10), y));
        let mut probe = Probe::default();
        read(&mut probe, &curve::made_up(&Vec::from_iter(corners), 8, 0));
        let kib = |number| probe.value(&format!("instruction cache {number} size"));
        let sizes = [1, 2, 3].map(|number| kib(number).map(|bytes| (bytes / 8192.0).round() * 8.0));
        assert_eq!(sizes, [Some(32.0), Some(128.0), None]);
    }
}
