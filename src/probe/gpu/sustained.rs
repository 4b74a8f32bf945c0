//! Clocks, power and throttling while the device reads DRAM without a pause. No setting is changed.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;

use crate::backend::cuda::probe::Prober;
use crate::probe::{Spec, curve};
use crate::record::Probe;

pub const PROBE: Spec<Prober> = Spec {
    name: "sustained",
    title: "Under a sustained read",
    axes: ["seconds", "GB/s, MHz, W or °C"],
    log_x: false,
    measure,
};

/// How long the load lasts. NVML averages power over a second, so only the last second is reported.
const SECONDS: f64 = 3.0;

const QUANTITIES: [(&str, &str); 5] = [
    ("bandwidth", "GB/s"),
    ("SM clock", "MHz"),
    ("memory clock", "MHz"),
    ("power", "W"),
    ("temperature", "°C"),
];

fn measure(prober: &Prober, probe: &mut Probe) -> Result<()> {
    let buffer = prober.buffer()?;
    let mut curves = QUANTITIES.map(|_| Vec::new());
    let mut throttles = BTreeSet::new();
    let (start, mut seconds) = (Instant::now(), 0.0);
    while seconds < SECONDS {
        let (gbps, (state, [watts, _])) = buffer.under_load(|| (prober.state(), prober.watts()))?;
        seconds = start.elapsed().as_secs_f64();
        let state = state.unwrap_or_default();
        let [sm, memory, celsius] =
            [state.sm_mhz, state.memory_mhz, state.celsius].map(|value| value.map(f64::from));
        for (curve, value) in curves
            .iter_mut()
            .zip([Some(gbps), sm, memory, watts, celsius])
        {
            curve.extend(value.map(|value| (seconds, value)));
        }
        throttles.extend(state.throttle);
    }

    let mut unread = Vec::new();
    for ((name, unit), curve) in QUANTITIES.into_iter().zip(&curves) {
        let Some(value) = curve::typical(curve, seconds - 1.0, seconds) else {
            unread.push(name);
            continue;
        };
        probe.draw(format!("{name}, {unit}"), curve);
        probe.find(name, value, unit);
    }
    prober.watts()[1].inspect(|&limit| probe.find("power limit", limit, "W"));
    if !unread.is_empty() {
        probe.remark(format!(
            "NVML is missing, or does not report: {}",
            unread.join(", ")
        ));
    }
    if !throttles.is_empty() {
        let reasons = Vec::from_iter(throttles).join(", ");
        probe.remark(format!("the clocks were held down: {reasons}"));
    }
    Ok(())
}
