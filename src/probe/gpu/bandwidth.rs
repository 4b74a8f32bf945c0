//! The bandwidth of each level of memory.

use anyhow::Result;

use crate::backend::cuda::probe::Prober;
use crate::probe::{Spec, curve};
use crate::record::Probe;

pub const PROBE: Spec<Prober> = Spec {
    name: "bandwidth",
    title: "Bandwidth of all SMs, past L1",
    axes: ["footprint, bytes", "GB/s"],
    log_x: true,
    measure,
};

const SMALLEST: usize = 256 << 10;

fn measure(prober: &Prober, probe: &mut Probe) -> Result<()> {
    probe.find("shared", prober.sm_bandwidth("shared")?, "bytes/clock/SM");
    probe.find("L1", prober.sm_bandwidth("l1")?, "bytes/clock/SM");

    let buffer = prober.buffer()?;
    let sizes = curve::sizes(SMALLEST, buffer.bytes(), 4, 32 << 10);
    let curve = curve::trace(sizes, |size| buffer.reread(size))?;
    probe.draw("ld.cg", &curve);
    // Enough lines for every slice, and few enough for each partition to hold a copy of all.
    let l2 = prober.info().cache_bytes as f64;
    curve::typical(&curve, l2 / 8.0, l2 / 3.0).inspect(|&gbps| probe.find("L2", gbps, "GB/s"));
    curve
        .last()
        .inspect(|point| probe.find("DRAM", point.1, "GB/s"));
    Ok(())
}
