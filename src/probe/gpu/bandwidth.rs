//! What sets the bandwidth of a GPU's memory.

use anyhow::Result;

use crate::backend::cuda::probe::{Prober, Reader};
use crate::probe::{Spec, curve};
use crate::record::Probe;

/// The bandwidth of each level of memory.
pub const LEVELS: Spec<Prober> = Spec {
    name: "bandwidth",
    title: "Bandwidth of all SMs, past L1",
    axes: ["footprint, bytes", "GB/s"],
    log_x: true,
    measure: levels,
};

const SMALLEST: usize = 256 << 10;

fn levels(prober: &Prober, probe: &mut Probe) -> Result<()> {
    probe.find("shared", prober.sm_bandwidth("shared")?, "bytes/clock/SM");
    probe.find("L1", prober.sm_bandwidth("l1")?, "bytes/clock/SM");

    let buffer = prober.buffer()?;
    let sizes = curve::sizes(SMALLEST, buffer.bytes(), 4, 32 << 10);
    let curve = curve::trace(sizes, |size| buffer.reread(size))?;
    probe.draw("ld.cg", &curve);
    // These sizes are large enough to use every L2 slice, and small enough to fit in each L2 partition.
    let l2 = prober.info().cache_bytes as f64;
    curve::typical(&curve, l2 / 8.0, l2 / 3.0).inspect(|&gbps| probe.find("L2", gbps, "GB/s"));
    curve
        .last()
        .inspect(|point| probe.find("DRAM", point.1, "GB/s"));
    Ok(())
}

/// DRAM bandwidth by the width of a load and by its cache policy.
pub const LOADS: Spec<Prober> = Spec {
    name: "loads",
    title: "DRAM bandwidth by load width and cache policy",
    axes: ["width of a load, bytes", "GB/s"],
    log_x: true,
    measure: loads,
};

/// Each cache policy's name in `readers.cu`, its PTX, and the first architecture that has it.
const POLICIES: [(&str, &str, u32); 5] = [
    ("ca", "ld.ca", 60),
    ("cg", "ld.cg", 60),
    ("cs", "ld.cs", 60),
    ("nc", "ld.nc", 60),
    ("no_allocate", "ld.nc.L1::no_allocate", 70),
];

fn loads(prober: &Prober, probe: &mut Probe) -> Result<()> {
    let buffer = prober.buffer()?;
    for (index, (policy, ptx, since)) in POLICIES.into_iter().enumerate() {
        if prober.arch() < since {
            probe.remark(format!("{ptx} needs sm_{since}"));
            continue;
        }
        let reader = |width| Reader {
            policy,
            width,
            loads: 4,
        };
        let curve = curve::trace([1, 2, 4, 8, 16], |width| buffer.stream(reader(width), None))?;
        probe.draw(ptx, &curve);
        // Report every width for the first policy, and only the widest for the others.
        for (width, gbps) in curve
            .into_iter()
            .filter(|point| index == 0 || point.0 == 16.0)
        {
            probe.find(format!("{width}-byte {ptx}"), gbps, "GB/s");
        }
    }
    Ok(())
}

/// DRAM bandwidth by the bytes that an SM has asked for and not yet received: Little's law.
pub const IN_FLIGHT: Spec<Prober> = Spec {
    name: "in-flight",
    title: "DRAM bandwidth by bytes in flight",
    axes: ["in flight on each SM, bytes", "GB/s"],
    log_x: true,
    measure: in_flight,
};

const WARPS: [usize; 10] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32];

fn in_flight(prober: &Prober, probe: &mut Probe) -> Result<()> {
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
