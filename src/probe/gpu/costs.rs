//! The cost of an SM's operations, and of a kernel launch.

use anyhow::Result;

use crate::backend::cuda::probe::{Prober, Queueing};
use crate::probe::{Spec, curve};
use crate::record::Probe;

/// The latency of shared memory, by how many lanes want different words of one bank.
pub const BANKS: Spec<Prober> = Spec {
    name: "banks",
    title: "Latency of shared memory under bank conflicts",
    axes: ["lanes on one bank", "cycles"],
    log_x: false,
    measure: banks,
};

fn banks(prober: &Prober, probe: &mut Probe) -> Result<()> {
    let curve = curve::trace(1..=32, |ways| prober.bank_latency(ways as u32))?;
    probe.draw("ld.shared", &curve);
    let (free, worst) = (curve[0].1, curve[31].1);
    probe.find("shared latency", free, "cycles");
    probe.find("32-way conflict", worst, "cycles");
    probe.find("each further way adds", (worst - free) / 31.0, "cycles");
    Ok(())
}

/// The latency and throughput of the instructions that a quantized GEMV is made of.
pub const INSTRUCTIONS: Spec<Prober> = Spec {
    name: "instructions",
    title: "Throughput of one SM",
    axes: ["warps", "warp instructions a clock"],
    log_x: true,
    measure: instructions,
};

const RESULTS: &str = "results/clock/SM";

fn instructions(prober: &Prober, probe: &mut Probe) -> Result<()> {
    // The multiply-adds of one mma instruction, in the shapes that `instructions.cu` uses.
    let mma = if prober.arch() >= 80 {
        16 * 8 * 32
    } else {
        8 * 8 * 16
    };
    // The label, the kernels' name prefix, the first architecture, and the results per warp instruction.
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

/// What a launch costs before it does any work.
pub const LAUNCH: Spec<Prober> = Spec {
    name: "launch",
    title: "Time of an empty kernel",
    axes: ["blocks of 256 threads for each SM", "us"],
    log_x: true,
    measure: launch,
};

fn launch(prober: &Prober, probe: &mut Probe) -> Result<()> {
    for (name, queueing) in [
        ("alone, with the wait", Queueing::Alone),
        ("in a stream", Queueing::Stream),
        ("in a graph", Queueing::Graph),
        ("in a graph, overlapped", Queueing::Overlapped),
    ] {
        if queueing == Queueing::Overlapped && prober.arch() < 90 {
            probe.remark("overlapped launches need sm_90");
            continue;
        }
        let us = |blocks| prober.launch_us(queueing, blocks * prober.info().units);
        let curve = curve::trace([1, 2, 4, 8, 16, 32], us)?;
        probe.draw(name, &curve);
        probe.find(name, curve[0].1, "us");
    }
    Ok(())
}
