//! The latency and throughput of the instructions that a quantized GEMV is made of.

use anyhow::Result;

use crate::backend::cuda::probe::Prober;
use crate::probe::{Spec, curve};
use crate::record::Probe;

pub const PROBE: Spec<Prober> = Spec {
    name: "instructions",
    title: "Throughput of one SM",
    axes: ["warps", "warp instructions a clock"],
    log_x: true,
    measure,
};

const RESULTS: &str = "results/clock/SM";

fn measure(prober: &Prober, probe: &mut Probe) -> Result<()> {
    // The shapes of `instructions.cu`.
    let mma = if prober.arch() >= 80 {
        16 * 8 * 32
    } else {
        8 * 8 * 16
    };
    // Its label and its kernels' name, the first architecture that has it, and what a warp gets.
    for (label, name, since, results, unit) in [
        ("FFMA", "ffma", 60, 32, RESULTS),
        ("HFMA2", "hfma2", 60, 64, RESULTS),
        ("DP4A", "dp4a", 61, 32, RESULTS),
        ("int32 to float", "from_int32", 60, 32, RESULTS),
        ("int8 to float", "from_int8", 60, 32, RESULTS),
        ("shuffle", "shuffle", 60, 32, RESULTS),
        ("int8 mma", "mma", 75, mma, "multiply-adds/clock/SM"),
    ] {
        if prober.arch() < since {
            probe.remark(format!("{label} needs sm_{since}"));
            continue;
        }
        probe.find(
            format!("{label} latency"),
            prober.instruction_latency(name)?,
            "cycles",
        );
        let curve = curve::trace([1, 2, 4, 8, 16, 32], |warps| {
            prober.instruction_rate(name, warps)
        })?;
        probe.draw(label, &curve);
        let rate = curve::highest(&curve) * f64::from(results);
        probe.find(format!("{label} throughput"), rate, unit);
    }
    Ok(())
}
