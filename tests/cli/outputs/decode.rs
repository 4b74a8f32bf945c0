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
            "stock takes 0.1000 ms a token (10000 tok/s) at depth 512, which is 20.0% of the roof.",
            "loses 40.0 us in ffn_gate+ffn_up q4_0, 18.0 us in attention, 12.0 us in norms",
            "every GEMV at the roof it would take 0.05000 ms a token (20000 tok/s)",
        ],
    );
    assert_says(
        rest,
        &[
            "tg128 at depth 512, generated weights",
            "NMSE vs CPU 1.00e-3 4.00e-1",
            "NMSE as a server 9.00e-1",
            "through kv_rows in: mine.",
            "9 kernel launches, which read 75.0% of the weight bytes",
            "98.0% of the token's time",
            "mine: wrong on decode",
        ],
    );
}

#[test]
fn the_report_has_a_heat_map_a_bar_and_a_timeline() {
    let charts = [
        "% of roof by layer and role: stock",
        "Where the token goes",
        "One layer in time",
        "&lt;k&gt;: 0.0 to 2.0",
    ];
    assert_says(&page(&decoded(20.0)), &charts);
}

#[test]
fn what_the_patch_leaves_to_llama_cpp_is_listed_by_operation() {
    let mut run = decoded(20.0);
    let time = |name, part, patched, us| json!({"name": name, "part": part, "patched": patched, "steps": 2, "us": us});
    let mut all = vec![
        time("SIGMOID", "other", false, 7),
        time("RMS_NORM", "norms", false, 5),
    ];
    run.0["decodes"][0]["profile"]["operations"] = json!(all);
    assert_says(
        &summary(&run),
        &["\"other\" is 7.00 us", "SIGMOID 2 7.0 7.0"],
    );
    all.push(time("MUL_MAT", "gemv", true, 68));
    run.0["decodes"][0]["profile"]["operations"] = json!(all);
    let text = summary(&run);
    assert_says(
        &text,
        &["leaves to llama.cpp 12.0 us", "RMS_NORM norms 2 5.0"],
    );
    assert!(!text.contains("MUL_MAT"));
    run.0["decodes"][0]["profile"]["operations"] = json!(all[2..]);
    assert_says(&summary(&run), &["leaves no launch to llama.cpp"]);
}

#[test]
fn depths_and_drafts_are_plotted_and_a_step_is_priced_in_tokens() {
    let mut run = decoded(20.0);
    for (depth, draft, us) in [(512, 4, 150.0), (8192, 1, 200.0)] {
        let row = run.timed("decode", 60, "stock", us);
        (row["rows"], row["depth"], row["draft"]) = (json!(0), json!(depth), json!(draft));
    }
    let wanted = [
        "draft 4, depth 512 stock 0.1500 26667 13.3 1.50",
        "depth 8192 stock 0.2000 5000 10.0",
    ];
    assert_says(&summary(&run), &wanted);
    let page = page(&run);
    assert_says(
        &page,
        &[
            "What depth costs",
            "8192: 5000",
            "What a draft costs",
            "4: 0.150",
        ],
    );
}

#[test]
fn side_by_side_the_first_build_is_the_baseline_and_warnings_are_kept() {
    let mut run = Saved::new(&[("stock", "ggml"), ("patched", "ggml")]);
    for (build, us) in [("stock", 100.0), ("patched", 50.0)] {
        run.timed("decode", 60, build, us)["rows"] = json!(0);
    }
    run.0["warnings"] = json!(["the power cap slowed the GPU"]);
    let folder = folder_with(&[("a.json", &run), ("b.json", &decoded(20.0))]);
    let (text, _) = run_in(&folder, "report a.json b.json", 0);
    let wanted = ["patched 0.05000 40.0 2.00x", "Warning in 1: the power cap"];
    assert_says(&text, &wanted);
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
