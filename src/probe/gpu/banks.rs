//! The latency of shared memory, by how many lanes want different words of one bank.

use anyhow::Result;

use crate::backend::cuda::probe::Prober;
use crate::probe::{Spec, curve};
use crate::record::Probe;

pub const PROBE: Spec<Prober> = Spec {
    name: "banks",
    title: "Latency of shared memory under bank conflicts",
    axes: ["lanes on one bank", "cycles"],
    log_x: false,
    measure,
};

fn measure(prober: &Prober, probe: &mut Probe) -> Result<()> {
    let curve = curve::trace(1..=32, |ways| prober.bank_latency(ways as u32))?;
    probe.draw("ld.shared", &curve);
    let (free, worst) = (curve[0].1, curve[31].1);
    probe.find("shared latency", free, "cycles");
    probe.find("32-way conflict", worst, "cycles");
    probe.find("each further way adds", (worst - free) / 31.0, "cycles");
    Ok(())
}
