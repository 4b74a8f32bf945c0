//! What a launch costs before it does any work.

use anyhow::Result;

use crate::backend::cuda::probe::{Prober, Queueing};
use crate::probe::{Spec, curve};
use crate::record::Probe;

pub const PROBE: Spec<Prober> = Spec {
    name: "launch",
    title: "Time of an empty kernel",
    axes: ["blocks of 256 threads for each SM", "us"],
    log_x: true,
    measure,
};

fn measure(prober: &Prober, probe: &mut Probe) -> Result<()> {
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
