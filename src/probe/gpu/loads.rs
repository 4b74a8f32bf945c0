//! DRAM bandwidth by the width of a load and by its cache policy.

use anyhow::Result;

use crate::backend::cuda::probe::{Prober, Reader};
use crate::probe::{Spec, curve};
use crate::record::Probe;

pub const PROBE: Spec<Prober> = Spec {
    name: "loads",
    title: "DRAM bandwidth by load width and cache policy",
    axes: ["width of a load, bytes", "GB/s"],
    log_x: true,
    measure,
};

/// The name in `readers.cu`, the PTX, and the first architecture that has it.
const POLICIES: [(&str, &str, u32); 5] = [
    ("ca", "ld.ca", 60),
    ("cg", "ld.cg", 60),
    ("cs", "ld.cs", 60),
    ("nc", "ld.nc", 60),
    ("no_allocate", "ld.nc.L1::no_allocate", 70),
];

fn measure(prober: &Prober, probe: &mut Probe) -> Result<()> {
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
        // Every width of the first policy, and the widest of the others.
        for (width, gbps) in curve
            .into_iter()
            .filter(|point| index == 0 || point.0 == 16.0)
        {
            probe.find(format!("{width}-byte {ptx}"), gbps, "GB/s");
        }
    }
    Ok(())
}
