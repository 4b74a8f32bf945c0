//! ggml builds, against our kernels and against each other.

use serde_json::json;

use super::fixture::{Saved, set};
use super::{assert_says, page, summary};
use crate::release::fixture;

#[test]
fn a_build_is_its_better_variant_to_us_and_meets_its_like_in_another() {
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
    assert_says(
        &summary(&run),
        &[
            "ours 1800 60.0 1.00x 1.50x 1.38x best",
            "12000x4096 50.0 24.0 2.08x -52.0% -52.8..-51.2 faster",
            "24000x4096 45.0 45.1 1.00x +0.2% -1.4..+1.9 same",
        ],
    );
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

#[test]
fn a_slower_plain_kernel_does_not_hide_behind_the_repacked_one() {
    let mut run = two_builds();
    assert_says(
        &summary(&run),
        &[
            "token 40.0 50.0 0.80x +25.0% +23.0..+27.1 slower Repacked, where",
            "token 25.0 20.0 1.25x -20.0% -21.3..-18.7 faster",
            "branch 0.05000 20.0 ~6000 0.80x",
        ],
    );
    let lead = "branch-repacked reads part of a q4_0 token's weights at 50.0% of the roof";
    assert!(page(&run).contains(lead));
    run.untimed("b", 60, "branch-repacked", "wrong", "row 7 is NaN");
    assert_says(&summary(&run), &["-20.0% -21.3..-18.7 FAULTY"]);
    assert!(!page(&run).contains("branch-repacked reads"));
}

#[test]
fn paired_samples_decide_where_a_run_has_them() {
    let mut run = two_builds();
    let change = json!({
        "base_us": 40.0, "new_us": 41.0, "pct": 2.5, "pct_low": 2.0, "pct_high": 3.0,
        "verdict": "slower",
    });
    let line = |subject, change| {
        json!({
            "subject": subject, "type": "q4_0", "variant": "plain", "batch": 1, "base": "master",
            "new": "branch", "bytes": 1, "roof_gbps": 1.0, "change": change, "starts_us": [],
        })
    };
    run.0["pairings"] = json!({
        "aim": {"precision_pct": 0.5, "fail_slower_pct": 0.0},
        "lines": [line("token", change), line("1x32", json!(null))],
    });
    let text = summary(&run);
    let lines =
        "branch q4_0 token 40.0 41.0 0.98x +2.5% +2.0..+3.0 slower branch q4_0 1x32 not reached";
    assert_says(&text, &[lines]);
    assert!(!text.contains("+25.0%"), "{text}");
}

#[test]
fn a_build_that_stops_repacking_is_slower_for_it() {
    let mut run = two_builds();
    for row in [3, 7] {
        set(
            &mut run.0["rows"][row],
            json!({"status": "skipped", "us": null}),
        );
    }
    assert_says(
        &summary(&run),
        &["12000x4096 25.0 50.0 0.50x", "token 25.0 50.0 0.50x"],
    );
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
    assert!(page(&run).contains("ours reaches 50.0%, 1.50 times as fast"));
}

#[test]
fn a_label_that_ends_like_a_variant_is_one_build() {
    let text = summary(&Saved(fixture("cpu.json").parse().unwrap()));
    assert_says(&text, &["gain vs pr-repacked"]);
    assert!(!text.contains("Builds against"), "{text}");
}
