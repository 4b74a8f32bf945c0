//! How many bytes a cache miss fetches. At smaller strides, some loads hit what an earlier miss fetched.

use anyhow::Result;

use crate::backend::cuda::probe::{Chain, Load, Prober, Start};
use crate::probe::Spec;
use crate::probe::curve::{self, Point};
use crate::record::Probe;

pub const PROBE: Spec<Prober> = Spec {
    name: "granularity",
    title: "Latency of a first pass, by stride",
    axes: ["stride, bytes", "cycles"],
    log_x: true,
    measure,
};

const STRIDES: [usize; 6] = [8, 16, 32, 64, 128, 256];

fn measure(prober: &Prober, probe: &mut Probe) -> Result<()> {
    for (name, load, start) in [
        ("L2 to L1", Load::ThroughL1, Start::InL2),
        ("DRAM to L2", Load::FromL2, Start::Cold),
    ] {
        let curve = curve::zip(
            &STRIDES,
            prober.chase(&STRIDES.map(Chain::Strided), load, start)?,
        );
        probe.draw(name, &curve);
        match fetch_size(&curve) {
            Some(bytes) => probe.find(format!("fetch, {name}"), bytes, "bytes"),
            None => probe.remark(format!("{name}: the stride makes no difference")),
        }
    }
    Ok(())
}

/// The least stride at which every load misses. At half that stride the curve is at most halfway up.
fn fetch_size(curve: &[Point]) -> Option<f64> {
    let (low, high) = (curve.first()?.1, curve.last()?.1);
    let all_miss = curve
        .iter()
        .find(|point| point.1 >= low + 0.75 * (high - low));
    all_miss.filter(|_| high > 1.2 * low).map(|point| point.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fetch_size_is_where_the_curve_levels_off() {
        let curve = |fetch: f64, miss: f64| {
            let cycles = |stride| Ok(270.0 + miss * (stride as f64 / fetch).min(1.0));
            curve::trace(STRIDES, cycles).unwrap()
        };
        for fetch in [32.0, 64.0, 128.0] {
            assert_eq!(fetch_size(&curve(fetch, 380.0)), Some(fetch));
        }
        assert_eq!(fetch_size(&curve(32.0, 5.0)), None);
    }
}
