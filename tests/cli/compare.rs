//! `qgemv compare`.

use serde_json::json;

use crate::outputs::fixture::{Saved, set};
use crate::outputs::{assert_says, folder_with, run_in};

/// A run in which each kernel took its time on two tensors of one shape.
fn taking(times: &[(&str, f64)]) -> Saved {
    let kernels: Vec<_> = times.iter().map(|(name, _)| (*name, "ladder")).collect();
    let mut run = Saved::new(&kernels);
    for (kernel, us) in times {
        run.timed("blk.0.up", 30, kernel, *us);
        run.timed("blk.1.up", 30, kernel, *us);
    }
    run
}

fn compare(old: &Saved, new: &Saved, flags: &str, code: i32) -> (String, String) {
    let folder = folder_with(&[("old.json", old), ("new.json", new)]);
    run_in(
        &folder,
        format!("compare old.json new.json {flags}").trim(),
        code,
    )
}

#[test]
fn each_line_gets_a_change_an_interval_and_a_verdict() {
    let old = taking(&[("d", 20.0), ("c", 20.0), ("b", 20.0), ("a", 20.0)]);
    let new = taking(&[("d", 21.0), ("c", 18.0), ("b", 20.1), ("a", 20.31)]);
    let (text, errors) = compare(&old, &new, "", 0);
    assert_eq!(errors, "");
    assert_says(
        &text,
        &[
            "q4_0 12000x4096 d 20.0 21.0 +5.0% +3.3..+6.7 slower q4_0 12000x4096 c 20.0 18.0 -10.0% -11.4..-8.5 faster",
            "b 20.0 20.1 +0.5% -1.1..+2.1 same",
            "unclear",
            "4 lines: 1 slower, 1 faster, 1 unclear, 1 same.",
        ],
    );
    let (markdown, _) = compare(&old, &new, "--markdown -", 0);
    assert!(markdown.starts_with("## new.json against old.json\n"));
    assert_says(
        &markdown,
        &["| q4_0 | 12000x4096 | d | 20.0 | 21.0 | +5.0% | +3.3..+6.7 | slower |"],
    );
}

#[test]
fn fail_slower_needs_a_sure_slowdown_beyond_its_limit() {
    let old = taking(&[("k", 20.0)]);
    for (us, limit, code) in [
        (21.0, "4", 1),
        (21.0, "6%", 0),
        (20.2, "0", 0),
        (15.0, "0", 0),
        (20.0, "-1", 2),
        (20.0, "nan", 2),
    ] {
        compare(
            &old,
            &taking(&[("k", us)]),
            &format!("--fail-slower {limit}"),
            code,
        );
    }
}

#[test]
fn a_row_that_broke_is_a_regression_however_fast_the_rest() {
    let sound = taking(&[("k", 20.0)]);
    let mut broken = taking(&[("k", 10.0)]);
    set(
        &mut broken.0["rows"][1],
        json!({"status": "wrong", "note": "row 3 is NaN"}),
    );
    let (text, _) = compare(&sound, &broken, "", 1);
    assert_says(
        &text,
        &[
            "k BROKEN",
            "k on blk.1.up (q4_0) was ok and is now wrong: row 3 is NaN",
        ],
    );
    assert_says(&compare(&broken, &broken, "", 1).0, &["1 still broken"]);
    assert_says(
        &compare(&broken, &sound, "--fail-slower 1", 0).0,
        &["1 mended"],
    );
}

#[test]
fn an_interrupted_run_or_a_fault_with_no_counterpart_is_no_pass() {
    let [whole, mut cut, mut more] = [20.0; 3].map(|us| taking(&[("k", us)]));
    cut.0["interrupted"] = json!(true);
    for (old, new) in [(&whole, &cut), (&cut, &whole)] {
        let (text, errors) = compare(old, new, "", 2);
        assert_says(&text, &["1 same"]);
        assert_says(&errors, &["was interrupted, so only a part was compared"]);
    }
    more.untimed("blk.0.down", 7, "k", "failed", "crashed");
    assert_says(
        &compare(&whole, &more, "", 1).1,
        &["wrong or failed in 1 row"],
    );
}

#[test]
fn unlike_rows_are_listed_and_not_compared() {
    let (mut old, mut new) = (
        taking(&[("k", 20.0), ("gone", 9.0)]),
        taking(&[("k", 20.0)]),
    );
    old.timed("token", 100, "k", 50.0);
    new.timed("token", 90, "k", 45.0);
    new.timed("blk.0.up", 30, "k", 5.0)["cache"] = json!("hot");
    assert_says(
        &compare(&old, &new, "", 0).0,
        &[
            "1 line: 1 same.",
            "Only the old run has gone on q4_0 12000x4096",
            "Only the old run has k on q4_0 token of 100000000 bytes",
            "Only the new run has k on q4_0 12000x4096 hot, q4_0 token of 90000000 bytes",
        ],
    );
}

#[test]
fn a_token_that_broke_is_a_regression_whatever_its_bytes() {
    let [mut old, mut new] = [20.0; 2].map(|us| taking(&[("k", us)]));
    old.timed("token", 100, "k", 50.0);
    new.untimed("token", 90, "k", "wrong", "row 3 is NaN");
    let (text, _) = compare(&old, &new, "", 1);
    assert_says(&text, &["k on token (q4_0) was ok and is now wrong"]);
    assert!(!text.contains("In one run only"), "{text}");
}

#[test]
fn other_devices_and_settings_are_warned_of() {
    let (old, mut new) = (taking(&[("k", 20.0)]), taking(&[("k", 20.0)]));
    new.0["device"]["name"] = json!("Other GPU");
    new.0["settings"]["clock"] = json!("host");
    new.0["warnings"] = json!(["the clocks were held down"]);
    let (markdown, errors) = compare(&old, &new, "--markdown -", 0);
    for text in [markdown, errors] {
        assert_says(
            &text,
            &[
                "device differs: Test GPU, then Other GPU",
                "clock differs: event, then host",
                "in the new run, the clocks were held down",
            ],
        );
    }
}

#[test]
fn on_a_cpu_a_roof_that_moved_as_much_leaves_it_unclear() {
    let [mut old, mut new] = [20.0, 25.0].map(|us| taking(&[("k", us)]));
    for run in [&mut old, &mut new] {
        run.0["device"]["kind"] = json!("cpu");
    }
    assert_says(&compare(&old, &new, "", 0).0, &["1 slower"]);
    for row in new.0["rows"].as_array_mut().unwrap() {
        row["roof_gbps"] = json!(2400.0);
    }
    assert_says(&compare(&old, &new, "", 0).0, &["1 unclear"]);
}

/// A CPU's run, in which these tensors of two shapes took these times.
fn on_cpu(ups: &[f64], head_us: f64) -> Saved {
    let mut run = Saved::new(&[("ggml", "ggml")]);
    run.0["device"]["kind"] = json!("cpu");
    for (layer, &us) in ups.iter().enumerate() {
        run.timed(&format!("blk.{layer}.up"), 30, "ggml", us);
    }
    run.timed("output", 90, "ggml", head_us);
    run
}

#[test]
fn a_stalled_tensor_neither_moves_its_shape_nor_hides_a_slowdown() {
    let (old, new) = (on_cpu(&[20.0, 900.0, 20.0], 60.0), on_cpu(&[23.0; 3], 60.0));
    let (text, _) = compare(&old, &new, "--fail-slower 5", 1);
    assert_says(
        &text,
        &["- ggml on q4_0 12000x4096: +15.0%, 9.00 us more in all"],
    );
}

#[test]
fn a_stall_in_the_old_run_is_no_gain() {
    let (mut old, new) = (on_cpu(&[20.0; 3], 500.0), on_cpu(&[22.0; 3], 66.0));
    assert_says(&compare(&old, &new, "", 0).0, &["1 slower, 1 unconfirmed"]);
    // It is one where the other shapes gain too,
    assert_says(
        &compare(&old, &on_cpu(&[10.0; 3], 66.0), "", 0).0,
        &["2 faster"],
    );
    // and on any device it is none if a sample escaped the stall.
    old.0["rows"][3]["us_low"] = json!(60.0);
    old.0["device"]["kind"] = json!("cuda");
    assert_says(&compare(&old, &new, "", 0).0, &["1 slower, 1 unclear"]);
}

#[test]
fn a_machine_that_slowed_the_read_only_kernel_too_leaves_it_unclear() {
    let (old, mut new) = (on_cpu(&[], 60.0), on_cpu(&[], 90.0));
    new.0["rows"][0]["read_us"] = json!(47.0);
    compare(&old, &new, "", 0);
    let (text, errors) = compare(&old, &new, "--fail-slower 5", 3);
    assert_says(
        &(text + &errors),
        &["1 unclear", "1 line above --fail-slower"],
    );
}

#[test]
fn a_boundless_interval_is_not_spelt_out() {
    let mut noisy = taking(&[("k", 20.0)]);
    for row in noisy.0["rows"].as_array_mut().unwrap() {
        row["us_high"] = json!(9000.0);
    }
    let (text, _) = compare(&noisy, &noisy, "", 0);
    assert_says(&text, &["+0.0% too wide unclear"]);
}

#[test]
fn a_long_comparison_keeps_what_changed() {
    let (old, mut new) = (Saved::full(1), Saved::full(1));
    for row in new.0["rows"].as_array_mut().unwrap() {
        if row["kernel"] == "ggml" && row["tensor"] == "output" {
            set(row, json!({"us": 900.0, "us_low": 899.0, "us_high": 901.0}));
        }
    }
    let [brief, full] = ["", "--verbose"].map(|flags| compare(&old, &new, flags, 0).0);
    assert!(
        brief.lines().count() <= 46 && full.lines().count() > 100,
        "{brief}"
    );
    assert_says(
        &brief,
        &[
            "2 slower",
            "- ggml on q4_0 236400x4096: +",
            "ggml is at 67.0% of the roof",
        ],
    );
}

#[test]
fn nothing_in_common_is_bad_input() {
    let (text, errors) = compare(&taking(&[("a", 20.0)]), &Saved::new(&[]), "", 2);
    assert_eq!(text, "");
    assert_says(
        &errors,
        &[
            "nothing in common",
            "Only the old run has a",
            "The new run has no measured rows",
        ],
    );
}

#[test]
fn tokens_at_different_depths_do_not_pass_on_their_parts() {
    let folder = crate::support::Workspace::new();
    let text = include_str!("../../results/h100/decode.llama-2-7b.q4_0.json");
    let mut deeper: serde_json::Value = serde_json::from_str(text).unwrap();
    let rows = deeper["rows"].as_array_mut().unwrap().iter_mut();
    for token in rows.filter(|row| row["tensor"] == "decode") {
        token["bytes"] = json!(token["bytes"].as_u64().unwrap() + 4096);
    }
    folder.write("old.json", text);
    folder.write("new.json", deeper.to_string());
    folder.succeeds("compare old.json new.json");
    let line = "compare old.json new.json --fail-slower 2";
    assert_says(&folder.run(line, 2).1, &["cannot judge patched's token"]);

    // Nor does one build's token pass for another's.
    let mut mixed: serde_json::Value = serde_json::from_str(text).unwrap();
    let mut rows = mixed["rows"].as_array_mut().unwrap().iter_mut();
    rows.find(|row| row["tensor"] == "decode").unwrap()["bytes"] = json!(4096);
    folder.write("new.json", mixed.to_string());
    assert_says(&folder.run(line, 2).1, &["has no time for the same work"]);
}
