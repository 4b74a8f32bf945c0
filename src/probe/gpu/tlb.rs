//! How much memory the TLBs cover. The chased lines stay in L2 while they spread over ever more pages.

use anyhow::Result;

use crate::backend::cuda::probe::{Chain, LINE, Load, PAGE, Prober, Start};
use crate::probe::Spec;
use crate::probe::curve::{self, Point, Staircase};
use crate::record::Probe;

pub const PROBE: Spec<Prober> = Spec {
    name: "tlb",
    title: "Latency of an L2 hit, each on another page",
    axes: ["span, bytes", "cycles"],
    log_x: true,
    measure,
};

const TLBS: Staircase = Staircase {
    width: 1.4,
    flatness: 1.03,
    rise: 1.05,
};

fn measure(prober: &Prober, probe: &mut Probe) -> Result<()> {
    // The chain has a line on each page, so with more pages than this it would begin to miss in L2.
    let most = (prober.info().cache_bytes / 4 / LINE * PAGE).min(prober.spare_bytes()?);
    let spans = curve::sizes(PAGE, most.max(PAGE), 4, PAGE);
    let chains: Vec<_> = spans.iter().map(|span| Chain::Pages(span / PAGE)).collect();
    let curve = curve::zip(&spans, prober.chase(&chains, Load::FromL2, Start::Warm)?);
    probe.draw("ld.cg", &curve);
    read(probe, &curve);
    Ok(())
}

fn read(probe: &mut Probe, curve: &[Point]) {
    let levels = TLBS.levels(curve);
    for (pair, number) in levels.windows(2).zip(1..) {
        let (hit, miss) = (pair[0], pair[1]);
        hit.size
            .inspect(|&size| probe.find(format!("step {number}, reach"), size, "bytes"));
        probe.find(
            format!("step {number}, a miss adds"),
            miss.height - hit.height,
            "cycles",
        );
    }
    let (Some(level), Some(&(span, cycles))) = (levels.last(), curve.last()) else {
        return probe.remark("the curve has no plateau");
    };
    if cycles > TLBS.rise * level.height {
        probe.find("last rise starts at", level.span.1, "bytes");
        probe.remark("the curve is still rising at the largest span that there was room for");
    } else {
        probe.find("no further step up to", span, "bytes");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_step_gives_a_reach_and_a_cost() {
        let corners = [
            (2e6, 270.0),
            (30e6, 270.0),
            (36e6, 310.0),
            (8e9, 310.0),
            (16e9, 500.0),
        ];
        let mut probe = Probe::default();
        read(&mut probe, &curve::made_up(&corners, 4, 5));
        assert!((30e6..36e6).contains(&probe.value("step 1, reach").unwrap()));
        assert!((35.0..45.0).contains(&probe.value("step 1, a miss adds").unwrap()));
        assert!((6e9..9e9).contains(&probe.value("last rise starts at").unwrap()));
    }
}
