//! DRAM bandwidth by the bytes that an SM has asked for and not yet received: Little's law.

use anyhow::Result;

use crate::backend::cuda::probe::{Prober, Reader};
use crate::probe::{Spec, curve};
use crate::record::Probe;

pub const PROBE: Spec<Prober> = Spec {
    name: "in-flight",
    title: "DRAM bandwidth by bytes in flight",
    axes: ["in flight on each SM, bytes", "GB/s"],
    log_x: true,
    measure,
};

const WARPS: [usize; 10] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32];

fn measure(prober: &Prober, probe: &mut Probe) -> Result<()> {
    let buffer = prober.buffer()?;
    let mut curves = Vec::new();
    for (loads, name) in [(1, "1 load a thread"), (4, "4 loads"), (8, "8 loads")] {
        let reader = Reader::vectors(loads);
        let gbps = |bytes| buffer.stream(reader, Some(bytes / reader.tile()));
        let curve = curve::trace(WARPS.map(|warps| warps * reader.tile()), gbps)?;
        probe.draw(name, &curve);
        curves.push(curve);
    }
    let best = curve::highest(&curves.concat());
    probe.find("best", best, "GB/s");
    for percent in [50.0, 90.0] {
        let reaches = curves
            .iter()
            .filter_map(|c| curve::crossing(c, best * percent / 100.0));
        let bytes = reaches.fold(f64::INFINITY, f64::min).round();
        probe.find(
            format!("in flight per SM for {percent}% of it"),
            bytes,
            "bytes",
        );
    }
    Ok(())
}
