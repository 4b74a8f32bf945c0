//! `qgemv probe`.

use serde_json::Value;

use crate::support::{SMALL_CACHE, exits, qgemv};

fn probes(args: &[&str]) -> (Value, Vec<Value>) {
    let (json, _) = exits(
        qgemv(&["probe", "--json", "-"])
            .args(args)
            .env_remove(SMALL_CACHE[0].0),
        0,
    );
    let run: Value = serde_json::from_str(&json).unwrap();
    let probes = run["probes"].as_array().unwrap().clone();
    (run, probes)
}

fn finding(probe: &Value, name: &str) -> f64 {
    let findings = probe["findings"].as_array().unwrap();
    let found = findings.iter().find(|finding| finding["name"] == name);
    let found = found.unwrap_or_else(|| panic!("no {name} in {findings:?}"));
    found["value"].as_f64().unwrap()
}

#[test]
fn the_cpu_has_a_roof_and_caches_that_are_faster_than_dram() {
    let (run, probes) = probes(&["--threads", "1"]);
    assert_eq!(run["command"], "probe");
    assert!(run["roofs"][0]["read_gbps"].as_f64().unwrap() > 0.0);
    let [latency, bandwidth] = &probes[..] else {
        panic!("{probes:?}");
    };
    assert!(latency["series"][0]["points"].as_array().unwrap().len() > 60);
    assert!(finding(latency, "L1 latency") < finding(latency, "DRAM latency"));
    assert!(finding(bandwidth, "L1, 1 thread") > finding(bandwidth, "DRAM, 1 thread"));
}

#[test]
fn a_pattern_that_picks_nothing_is_refused() {
    for (pattern, expected) in [
        ("latancy", "latency"),
        ("tlb", "no probe of this device matches"),
        ("[", "bad glob"),
    ] {
        let (_, error) = exits(
            &mut qgemv(&["probe", "--device", "cpu", "--probe", pattern]),
            2,
        );
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_s_l2_is_found_where_the_driver_says() {
    let (_, probes) = probes(&["--device", "cuda", "--probe", "lat*"]);
    assert_eq!(probes.len(), 1);
    let ratio = finding(&probes[0], "L2 size") / finding(&probes[0], "L2 size, by the driver");
    assert!((0.8..1.2).contains(&ratio), "{ratio}");
}
