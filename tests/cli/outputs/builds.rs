//! ggml builds, against our kernels and against each other.

use serde_json::{Value, json};

use super::fixture::Saved;
use super::{assert_says, page, summary};
use crate::release::fixture;

#[test]
fn our_kernel_is_set_against_the_faster_variant_of_a_build() {
    let kernels = [
        ("ours", "ladder"),
        ("master", "ggml"),
        ("master-repacked", "ggml"),
        ("branch", "ggml"),
    ];
    let mut run = Saved::new(&kernels);
    for (tensor, mb, times) in [
        ("a", 30, [20.0, 50.0, 30.0, 24.0]),
        ("b", 60, [30.0, 45.0, 90.0, 45.1]),
    ] {
        for ((kernel, _), us) in kernels.iter().zip(times) {
            run.timed(tensor, mb, kernel, us);
        }
    }
    assert_says(&summary(&run), &["ours 1800 60.0 1.00x 1.50x 1.38x best"]);
}

#[test]
fn no_kernel_gains_on_a_build_because_its_faster_variant_is_wrong() {
    let kernels = [
        ("ours", "ladder"),
        ("master", "ggml"),
        ("master-repacked", "ggml"),
    ];
    let mut run = Saved::new(&kernels);
    for tensor in ["a", "token"] {
        run.timed(tensor, 30, "ours", 20.0);
        run.timed(tensor, 30, "master", 50.0);
    }
    assert_says(&summary(&run), &["2.50x"]);
    run.untimed("a", 30, "master-repacked", "wrong", "row 7 is NaN");
    for text in [summary(&run), page(&run)] {
        assert!(!text.contains("2.50x"), "{text}");
    }
}

fn two_builds() -> Saved {
    let names = ["master", "master-repacked", "branch", "branch-repacked"];
    let mut run = Saved::new(&names.map(|name| (name, "ggml")));
    for tensor in ["a", "token"] {
        for (kernel, us) in names.into_iter().zip([40.0, 25.0, 50.0, 20.0]) {
            run.timed(tensor, 30, kernel, us);
        }
    }
    run
}

/// Adds paired lines, each with the suffix of its two kernels' names, its subject and its change.
fn pair(run: &mut Saved, lines: &[(&str, &str, Value)]) {
    let line = |(suffix, subject, change): &(&str, &str, Value)| {
        json!({
            "subject": subject, "type": "q4_0", "batch": 1, "bytes": 1, "roof_gbps": 1.0,
            "variant": if suffix.is_empty() { "plain" } else { "repacked" },
            "base": format!("master{suffix}"), "new": format!("branch{suffix}"),
            "change": change, "starts_us": [],
        })
    };
    run.0["pairings"] = json!({
        "aim": {"precision_pct": 0.5, "fail_slower_pct": 0.0},
        "lines": Vec::from_iter(lines.iter().map(line)),
    });
}

fn change(base_us: f64, pct: f64, verdict: &str) -> Value {
    json!({
        "base_us": base_us, "new_us": base_us * (1.0 + pct / 100.0), "verdict": verdict,
        "pct": pct, "pct_low": pct - 0.5, "pct_high": pct + 0.5,
    })
}

#[test]
fn a_slower_plain_kernel_does_not_hide_behind_the_repacked_one() {
    let mut run = two_builds();
    let plain = ("", "token", change(40.0, 25.0, "slower"));
    let repacked = ("-repacked", "token", change(25.0, -20.0, "faster"));
    pair(&mut run, &[plain, repacked]);
    assert_says(
        &summary(&run),
        &[
            "token 40.0 50.0 +25.0% +24.5..+25.5 slower On repacked weights:",
            "token 25.0 20.0 -20.0% -20.5..-19.5 faster",
            "branch 0.05000 20.0 ~6000 0.80x",
        ],
    );
    let lead = "branch-repacked reads part of a q4_0 token's weights at 50.0% of the roof";
    assert!(page(&run).contains(lead));
    run.untimed("b", 60, "branch-repacked", "wrong", "row 7 is NaN");
    assert_says(&summary(&run), &["-20.0% -20.5..-19.5 FAULTY"]);
    assert!(!page(&run).contains("branch-repacked reads"));
}

#[test]
fn ab_leads_with_the_path_that_llama_cpp_takes() {
    let mut run = two_builds();
    run.0["command"] = json!("ab");
    let plain = ("", "8x32", change(40.0, 25.0, "slower"));
    let repacked = ("-repacked", "8x32", change(25.0, 0.0, "same"));
    let experts = ("", "experts 2x8x32", change(9.0, 0.0, "same"));
    pair(&mut run, &[plain, repacked, experts]);
    let folder = crate::support::Workspace::new();
    folder.write("ab.json", run.0.to_string());
    assert_says(
        &folder.succeeds("report ab.json").0,
        &[
            "Regression: no change in what llama.cpp runs on this machine; slower in q4_0 without \
             repacking (+25.0% time). Covered: dense products in q4_0, experts in q4_0. Not covered: \
             attention, the gated delta net, real decode, pp512.",
            "| --: | | q4_0 repacked | 25.0 us to 25.0 us, +0.0",
            "| q4_0 without repacking | 40.0 us to 50.0 us, +25.0",
        ],
    );
}

#[test]
fn only_paired_samples_give_a_verdict_on_two_builds() {
    let mut run = two_builds();
    assert!(!summary(&run).contains("Builds against"));
    let timed = ("", "token", change(40.0, 2.5, "slower"));
    pair(&mut run, &[timed, ("", "1x32", json!(null))]);
    let text = summary(&run);
    let lines = "branch q4_0 token 40.0 41.0 +2.5% +2.0..+3.0 slower branch q4_0 1x32 not reached";
    assert_says(&text, &[lines]);
    assert!(!text.contains("+25.0%"), "{text}");
}

#[test]
fn the_headline_takes_a_build_at_its_strongest_on_each_tensor() {
    let mut run = Saved::new(&[
        ("ours", "ladder"),
        ("ggml", "ggml"),
        ("ggml-repacked", "ggml"),
    ]);
    for tensor in ["a", "b"] {
        run.timed(tensor, 30, "ours", 20.0);
        run.timed(tensor, 30, "ggml", 40.0);
    }
    run.timed("a", 30, "ggml-repacked", 20.0);
    assert!(page(&run).contains("ours&quot; reaches 50.0%, 1.50 times as fast"));
}

#[test]
fn a_label_that_ends_like_a_variant_is_one_build() {
    // Nothing is compared with a faulty build.
    let sound = fixture("cpu.json").replace("\"wrong\"", "\"skipped\"");
    let text = summary(&Saved(sound.parse().unwrap()));
    assert_says(&text, &["gain vs pr-repacked"]);
    assert!(!text.contains("Builds against"), "{text}");
}
