//! What is rendered from a run of `decode`.

use serde_json::json;

use super::fixture::Saved;
use super::{assert_says, folder_with, page, run_in, summary};

/// A token of 100 us whose 60 MB take 20 us at the roof, and a build that is wrong.
fn decoded(attention_us: f64) -> Saved {
    let mut run = Saved::new(&[("stock", "ggml"), ("mine", "ggml")]);
    for (tensor, mb, us) in [
        ("decode", 60, 80.0 + attention_us),
        ("blk.0.attn_q", 15, 15.0),
        ("blk.0.ffn_gate+ffn_up", 39, 53.0),
        ("norms", 0, 12.0),
        ("attention", 6, attention_us),
    ] {
        let row = run.timed(tensor, mb, "stock", us);
        row["cache"] = json!(if tensor == "decode" { "cold" } else { "decode" });
        if !tensor.starts_with("blk") {
            row["rows"] = json!(0);
        }
    }
    run.untimed("decode", 0, "mine", "wrong", "its logits differ");
    let event =
        json!({"name": "norms", "kernel": "<k>", "start_us": 0, "end_us": 2, "charged_us": 1});
    let profile = json!({
        "steps": 9, "traced_us": 98, "scale": 1, "weight_bytes": 4, "tied_bytes": 3, "timeline": [event],
    });
    run.0["command"] = json!("decode");
    run.0["settings"]["generation"] = json!({"tokens": 128, "depth": 512});
    run.0["decodes"] = json!([
        {"build": "stock", "logits": {"control": 2e-3, "cpu": 1e-3}, "profile": profile},
        {"build": "mine", "logits": {"control": 2e-3, "cpu": 0.4, "served": 0.9, "kv_rows": true, "first": 0.5}},
    ]);
    run
}

#[test]
fn the_summary_leads_with_the_losses() {
    let text = summary(&decoded(20.0));
    let (answer, rest) = text.split_once("\n\n").unwrap();
    assert_says(
        answer,
        &[
            "stock: 0.1000 ms a token (10000 tok/s), 20.0% of the roof.",
            "losses: ffn_gate+ffn_up q4_0 15600x4096 40.0 us, attention 18.0 us, norms",
            "every GEMV at the roof: 0.05000 ms a token (20000 tok/s)",
        ],
    );
    assert_says(
        rest,
        &[
            "tg128 at depth 512, generated weights",
            "stock 1.00e-3 2.00e-3",
            "mine 4.00e-1 9.00e-1 5.00e-1 2.00e-3",
            "attention used kv_rows in: mine.",
            "9 launches, tied to 75.0% of the weight bytes",
            "98.0% of the untraced token",
            "mine: wrong on decode",
        ],
    );
}

#[test]
fn the_report_has_a_heat_map_a_bar_and_a_timeline() {
    let charts = [
        "% of roof by layer and role: stock",
        "Where the token goes",
        "One layer in time: stock",
        "&lt;k&gt;: 0.0 to 2.0",
    ];
    assert_says(&page(&decoded(20.0)), &charts);
}

#[test]
fn compare_shows_the_parts_and_judges_the_token() {
    let folder = folder_with(&[("old.json", &decoded(20.0)), ("new.json", &decoded(30.0))]);
    // The other build is wrong in both runs.
    let (text, errors) = run_in(&folder, "compare old.json new.json --fail-slower 20", 1);
    assert!(!errors.contains("regression"), "{errors}");
    assert_says(&text, &["attention stock decode 20.0 30.0 +50.0%"]);
    let (_, errors) = run_in(&folder, "compare old.json new.json --fail-slower 5", 1);
    assert_says(&errors, &["found 1 regression"]);
}
