//! `qgemv probe`.

use serde_json::Value;

use crate::support::{SMALL_CACHE, Workspace, exits, qgemv};

pub fn probes(args: &[&str]) -> (Value, Vec<Value>) {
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

pub fn finding(probe: &Value, name: &str) -> f64 {
    let findings = probe["findings"].as_array().unwrap();
    let found = findings.iter().find(|finding| finding["name"] == name);
    let found = found.unwrap_or_else(|| panic!("no {name} in {findings:?}"));
    found["value"].as_f64().unwrap()
}

#[test]
fn a_pattern_that_picks_nothing_is_refused() {
    for (pattern, expected) in [
        ("latancy", "latency"),
        ("tlb", "no probe of this device matches"),
        ("[", "bad glob"),
    ] {
        Workspace::new().refuses(&format!("probe --device cpu --probe {pattern}"), expected);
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
