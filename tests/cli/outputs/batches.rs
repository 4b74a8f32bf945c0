//! Runs of several batches.

use serde_json::json;

use super::fixture::{Saved, set};
use super::{assert_says, brief, folder_with, page, run_in, summary};

/// At batch 4, llama.cpp's tensor takes `us`, and its token twice as long.
fn batched(us: f64) -> Saved {
    let mut run = Saved::new(&[("ours", "ladder"), ("ggml", "ggml")]);
    run.0["model"]["token_bytes"] = json!(60_000_000);
    for (batch, kernel, us) in [
        (1, "ours", 11.0),
        (1, "ggml", 20.0),
        (4, "ours", 12.5),
        (4, "ggml", us),
    ] {
        run.timed("blk.0.up", 30, kernel, us)["batch"] = json!(batch);
        run.timed("token", 60, kernel, 2.0 * us)["batch"] = json!(batch);
    }
    run
}

#[test]
fn batches_stay_apart_and_weights_count_once() {
    let run = batched(40.0);
    let table = "fastest of 1 4 q4_0 token ggml 50 25 q4_0 token qgemv 91 80";
    assert_says(
        &brief(&run),
        &["50.0% of the roof at batch 1", table, "Measured 50.0%"],
    );
    let rows = [
        "Ladder (batch 4, cold",
        "ours 2400 80.0",
        "ggml 0.08000 25.0 50000",
    ];
    assert_says(&summary(&run), &rows);
    // Two operations for each of 12000 x 4096 weights and 4 tokens, in 40 us.
    assert_says(
        &page(&run),
        &[
            "ggml at 4: 25.0% of roof",
            "q4_0 at batch 4, ggml: 9830 GFLOP/s",
        ],
    );
}

#[test]
fn each_type_has_its_own_batch_chart_in_the_usual_colours() {
    let mut run = batched(40.0);
    let rows = run.0["rows"].as_array_mut().unwrap();
    for mut row in rows.clone() {
        row["type"] = json!("q8_0");
        rows.push(row);
    }
    assert_says(
        &page(&run),
        &["<option>q4_0 token</option><option>q8_0 token</option>"],
    );
    let folder = folder_with(&[("run.json", &run)]);
    run_in(&folder, "report run.json --svg .", 0);
    let chart = std::fs::read_to_string(folder.path().join("batch.svg")).unwrap();
    let points = chart
        .lines()
        .filter(|line| line.contains("% of roof</title>"));
    assert_eq!(points.clone().count(), 4);
    for point in points {
        let colour = if point.contains("<title>ggml") {
            "c1\""
        } else {
            "c0\""
        };
        assert!(point.contains(colour), "{point}");
    }
}

#[test]
fn more_experts_in_a_batch_are_no_larger_share_of_the_token() {
    let mut run = Saved::new(&[("k", "ladder")]);
    set(
        run.timed("token", 90, "k", 100.0),
        json!({"batch": 2, "token_bytes": 50_000_000}),
    );
    assert_says(
        &brief(&run),
        &["part of a q4_0 token's weights at 30.0%", "~10000 tok/s"],
    );
}

#[test]
fn compare_names_the_batch_that_got_slower() {
    let folder = folder_with(&[("old.json", &batched(40.0)), ("new.json", &batched(50.0))]);
    let (text, _) = run_in(&folder, "compare old.json new.json --fail-slower 5", 1);
    assert_says(
        &text,
        &[
            "2 slower, 6 same",
            "ggml on q4_0 12000x4096 at batch 4: +25.0%",
        ],
    );
}
