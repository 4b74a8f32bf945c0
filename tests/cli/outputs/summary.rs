//! The summary's figures, against sums worked out from the fixture's times.

use serde_json::json;

use super::fixture::{Saved, set};
use super::{assert_says, brief, page, summary};

fn two_rungs() -> Saved {
    let mut run = Saved::new(&[("naive", "ladder"), ("tuned", "ladder")]);
    run.timed("blk.0.up", 30, "naive", 100.0);
    run.timed("blk.0.down", 60, "naive", 800.0);
    run.timed("blk.0.up", 30, "tuned", 20.0);
    run.timed("blk.0.down", 60, "tuned", 25.0);
    run
}

#[test]
fn rates_are_total_bytes_over_total_time() {
    assert_says(
        &summary(&two_rungs()),
        &[
            "toy on Test GPU, generated weights",
            "Roof: 3000 GB/s. A copy reaches 2800, and the pins allow 3200.",
            "naive 100 3.3 1.00x tuned 2000 66.7 20.00x best",
            "layer 0 up 50 down 80",
            "12000x4096 1 tuned 20.0 10.0 11.7 50.0",
            "Measured 90.0% of a token's bytes",
        ],
    );
}

#[test]
fn the_default_answers_for_the_build_within_a_screen() {
    let mut run = Saved::full(1);
    for row in run.0["rows"].as_array_mut().unwrap() {
        row["energy"].take();
    }
    let text = brief(&run);
    let (opening, rest) = text.split_once("\n\n").unwrap();
    let answer = [
        "ggml reads a q4_0 token's weights at 67.0% of the roof",
        "qgemv's \"overlap\" reaches 92.8%, 1.38 times as fast (1.34 if both fuse their launches)",
        "Where ggml loses the most time against the roof: tensors type shape take lose limit output q4_0 236400x4096",
    ];
    assert_says(opening, &answer);
    assert_eq!(opening.matches("x4096 ").count(), 3);
    assert_says(rest, &["% of roof, ggml", "--verbose for every table"]);
    assert!(!rest.contains("== Shapes") && summary(&run).contains("== Shapes"));
    run.untimed("output", 591, "ggml", "wrong", "row 7 is NaN");
    assert_says(&brief(&run), &["left out of this answer: ggml. mine reads"]);
}

#[test]
fn a_figure_from_a_busy_machine_says_so() {
    let mut run = two_rungs();
    assert!(!summary(&run).contains("busy"));
    run.0["rows"][3]["note"] = json!("timed while the machine was slow");
    assert_says(
        &summary(&run),
        &[
            "of the roof (busy), in",
            "The machine was busy",
            "best, busy",
        ],
    );
    assert!(page(&run).contains("The machine was busy"));
}

#[test]
fn a_stalled_tensor_moves_nothing() {
    let timed = |stall_us| {
        let mut run = Saved::new(&[("k", "ladder")]);
        for (tensor, us) in [("a", 20.0), ("b", stall_us), ("c", 20.0)] {
            run.timed(tensor, 30, "k", us);
        }
        run.timed("d", 60, "k", 80.0);
        summary(&run)
    };
    assert_eq!(timed(9000.0), timed(20.0));
    let losses =
        "take lose d q4_0 24000x4096 80.0 us 60.0 us a, b, c q4_0 12000x4096 60.0 us 30.0 us";
    assert_says(&timed(9000.0), &[losses]);
}

#[test]
fn the_answer_names_best_only_when_it_is_clearly_faster() {
    let (tuned, best) = ("\"tuned\"", "\"best\", its fastest kernel for each shape,");
    for (us, name) in [(40.0, tuned), (39.9, tuned), (39.0, best)] {
        let mut run = Saved::new(&[("tuned", "ladder"), ("best", "best")]);
        run.timed("token", 100, "tuned", 40.0);
        run.timed("token", 100, "best", us);
        assert_says(&summary(&run), &[&format!("qgemv's {name} reads")]);
    }
}

#[test]
fn a_run_without_a_build_says_that_llama_cpp_was_not_measured() {
    let line = "llama.cpp was not measured. To measure it too, add --ggml";
    assert_says(&brief(&two_rungs()), &[line]);
    assert_says(&page(&two_rungs()), &[line]);
    assert!(!page(&Saved::full(1)).contains("was not measured"));
}

#[test]
fn the_heat_map_marks_its_worst_cell_and_no_fused_row_wins_the_token() {
    let map = page(&two_rungs());
    assert_says(
        &map,
        &[
            "The outlined cell, blk.0.up, is the furthest",
            r#"class="worst""#,
        ],
    );
    let page = page(&Saved::full(1));
    let is_bold = |name: &str| {
        let mut bold = page
            .lines()
            .filter(|line| line.contains(r#"class="strong"#));
        bold.any(|line| line.ends_with(&format!(">{name}</text>")))
    };
    assert!(is_bold("overlap") && !is_bold("grouped") && !is_bold("ggml-fused"));
}

#[test]
fn a_wide_interval_is_shown() {
    let mut run = two_rungs();
    set(
        &mut run.0["rows"][3],
        json!({"us_low": 22.0, "us_high": 31.0}),
    );
    assert_says(
        &summary(&run),
        &["1.00x tuned 2000 66.7 20.00x best, noise 10%"],
    );
    set(&mut run.0["rows"][3], json!({"us_high": 9000.0}));
    assert_says(&summary(&run), &["best, very noisy"]);
}

#[test]
fn a_roof_that_drifted_is_not_given_as_one_figure() {
    let mut run = two_rungs();
    assert!(!summary(&run).contains("measured beside"));
    run.0["rows"][2]["roof_gbps"] = json!(2000.0);
    assert_says(
        &summary(&run),
        &["held to roofs of 2000 to 3000 GB/s", "tuned 2000 77.8"],
    );
}

#[test]
fn hot_rows_change_no_cold_figure() {
    let mut run = two_rungs();
    run.timed("blk.0.up", 30, "naive", 5.0)["cache"] = json!("hot");
    run.timed("blk.1.up", 10, "naive", 5.0)["cache"] = json!("hot");
    assert_says(
        &summary(&run),
        &[
            "naive 100 3.3 1.00x 4000 tuned 2000 66.7 20.00x best",
            "Measured 90.0%",
        ],
    );
}

#[test]
fn a_gain_counts_only_the_tensors_that_both_ran() {
    let mut run = Saved::new(&[("naive", "ladder"), ("picky", "ladder")]);
    run.timed("blk.0.up", 30, "naive", 100.0);
    run.timed("blk.0.down", 60, "naive", 800.0);
    run.timed("blk.0.up", 30, "picky", 20.0);
    run.untimed("blk.0.down", 60, "picky", "skipped", "x does not fit");
    run.untimed("blk.1.up", 5, "", "skipped", "unknown type 77");
    run.untimed("blk.2.up", 5, "", "skipped", "unknown type 78");
    assert_says(
        &summary(&run),
        &[
            "picky 1500 50.0 5.00x 1/2 tensors",
            "- Skipped 2 tensors: unknown type 77, and the like - Skipped blk.0.down for picky: x does not fit",
        ],
    );
}

#[test]
fn a_kernel_with_one_wrong_row_is_never_best() {
    let mut run = two_rungs();
    run.untimed("token", 90, "tuned", "wrong", "row 7 is NaN");
    assert_says(
        &summary(&run),
        &[
            "naive 100 3.3 1.00x best tuned 2000 66.7 20.00x FAULTY",
            "12000x4096 1 naive",
            "tuned: wrong on token (q4_0): row 7 is NaN",
        ],
    );
}

#[test]
fn cublas_is_neither_best_nor_coverage() {
    let mut run = Saved::new(&[("naive", "ladder"), ("cublas-f16", "cublas")]);
    run.timed("blk.0.up", 30, "naive", 100.0);
    run.timed("blk.0.up", 30, "cublas-f16", 40.0)["bytes"] = json!(108_000_000);
    run.timed("blk.1.up", 30, "cublas-f16", 40.0)["bytes"] = json!(108_000_000);
    assert_says(
        &summary(&run),
        &[
            "naive 300 10.0 1.00x best cublas-f16 2700 90.0 2.50x f16 bytes",
            "Measured 30.0%",
        ],
    );
}

#[test]
fn a_hot_token_stands_beside_the_cold_one_of_its_type() {
    let mut run = Saved::new(&[("k", "ladder")]);
    for (kind, hot_us) in [("f16", 30.0), ("bf16", 20.0)] {
        run.timed("token", 100, "k", 50.0)["type"] = json!(kind);
        set(
            run.timed("token", 100, "k", hot_us),
            json!({"type": kind, "cache": "hot"}),
        );
    }
    assert_says(
        &summary(&run),
        &["20000 0.03000 bf16 k 0.05000 66.7 20000 0.02000"],
    );
}

#[test]
fn the_head_is_shown_beside_the_layers() {
    let mut run = two_rungs();
    run.timed("output", 90, "tuned", 40.0);
    assert_says(&summary(&run), &["down 80 output is at 75%."]);
    assert!(page(&run).contains("output, tuned: 75.0%"));
}

#[test]
fn token_rows_meet_only_their_like() {
    let kernels = [
        ("grouped", "ladder"),
        ("short", "ladder"),
        ("best", "best"),
        ("ggml", "ggml"),
        ("ggml-fused", "ggml"),
    ];
    let mut run = Saved::new(&kernels);
    run.timed("token", 100, "grouped", 40.0);
    run.timed("token", 50, "short", 25.0)["note"] = json!("half of the layers fit");
    run.timed("token", 100, "best", 50.0);
    run.timed("token", 100, "ggml", 100.0);
    run.timed("token", 100, "ggml-fused", 60.0);
    assert_says(
        &summary(&run),
        &[
            "short 0.02500 66.7 ~20000 best 0.05000 66.7 20000 2.00x ggml",
            "grouped 0.04000 83.3 25000 1.50x fused",
            "only the products, without attention or the KV cache",
            "short: half of the layers fit",
        ],
    );
}

#[test]
fn a_sweep_shows_where_cores_stop_helping() {
    let mut run = Saved::new(&[("simd", "ladder")]);
    run.0["device"]["kind"] = json!("cpu");
    for (threads, us) in [(1, 40.0), (2, 21.0), (4, 11.5), (8, 11.0)] {
        run.timed("blk.0.up", 30, "simd", us)["threads"] = json!(threads);
    }
    assert_says(
        &summary(&run),
        &[
            "Ladder (cold, 8 threads, generated weights)",
            "1 2 4 8 q4_0 tensors qgemv 750 (25%) 1429 (48%) 2609 (87%) 2727 (91%)",
            "qgemv gains little beyond 4 threads on the q4_0 tensors.",
            "Measured 30.0%",
        ],
    );
}

#[test]
fn requantized_types_are_ranked_by_time() {
    let mut run = Saved::new(&[("tuned", "ladder")]);
    run.0["settings"]["requantized"] = json!(["q8_0", "q4_0"]);
    run.timed("blk.0.up", 60, "tuned", 25.0)["type"] = json!("q8_0");
    run.timed("blk.1.up", 60, "tuned", 25.0)["type"] = json!("q8_0");
    run.timed("blk.0.up", 30, "tuned", 20.0);
    run.0["model"]["token_bytes"] = json!(180_000_000);
    run.timed("token", 120, "tuned", 50.0)["type"] = json!("q8_0");
    run.timed("token", 60, "tuned", 40.0);
    assert_says(
        &summary(&run),
        &[
            "q4_0 wins: it takes 20.0% less time than q8_0, over the 1 tensor",
            "q8_0 tuned 0.05000 80.0 20000 q4_0 tuned 0.04000 50.0 25000",
        ],
    );
    // With one of them cut short, neither's share of its own token is known.
    run.0["model"]["token_bytes"] = json!(300_000_000);
    assert_says(&summary(&run), &["q8_0 tuned 0.05000 80.0 q4_0 tuned"]);
}

#[test]
fn a_noisy_run_names_no_winning_type() {
    let mut run = Saved::new(&[("a", "ggml"), ("b", "ggml")]);
    run.0["settings"]["requantized"] = json!(["q8_0", "q4_0"]);
    for kernel in ["a", "b"] {
        run.timed("blk.0.up", 60, kernel, 25.0)["type"] = json!("q8_0");
        run.timed("blk.0.up", 30, kernel, 20.0)["us_high"] = json!(9000.0);
    }
    assert_says(
        &summary(&run),
        &["Too close to call within the noise: q4_0 takes 20.0% less"],
    );
}

#[test]
fn energy_is_given_for_a_gemv_and_a_token() {
    let mut run = Saved::new(&[("tuned", "ladder")]);
    for (tensor, mb, us) in [("blk.0.up", 30, 20.0), ("token", 100, 50.0)] {
        run.timed(tensor, mb, "tuned", us)["energy"] =
            json!({"watts": 300.0, "idle_watts": 90.0, "millijoules": 0.3 * us});
    }
    assert_says(
        &summary(&run),
        &[
            "12000x4096 tuned 300 90.0 6.00 200",
            "token tuned 300 90.0 0.0150 150",
        ],
    );
}

#[test]
fn runs_with_no_rows_still_say_what_they_have() {
    let mut run = Saved::new(&[]);
    run.0["interrupted"] = json!(true);
    assert_says(&summary(&run), &["INTERRUPTED", "Measured 0%"]);
    set(
        &mut run.0,
        json!({"interrupted": false, "command": "roof", "model": null}),
    );
    assert_says(
        &summary(&run),
        &[
            "The roof is 3000 GB/s, 93.8% of the memory's pin rate",
            "16-byte loads 3000 2990-3010 93.8 roof",
        ],
    );
}

#[test]
fn eighty_layers_fit_the_terminal() {
    assert_says(
        &summary(&Saved::full(80)),
        &[
            "Each column is the median of 5 layers",
            "Measured 100% of a token's bytes",
            "of the time the limit is latency",
            "L2 latency 273 cycles",
        ],
    );
}

#[test]
fn a_slice_of_a_model_is_no_whole_token() {
    let mut run = Saved::full(1);
    run.0["model"]["name"] = json!("toy (12 of 48 layers)");
    let (text, page) = (summary(&run), page(&run));
    assert_says(
        &text,
        &[
            "part of a token, 12 of 48 layers",
            "100% of the bytes in 12 of 48 layers",
        ],
    );
    assert_says(
        &page,
        &[
            "reads part of a q4_0 token",
            "part of a token, 12 of 48 layers",
        ],
    );
    assert!(!page.contains("The whole token") && !page.contains(" tok/s<"));
}

#[test]
fn coverage_opens_with_what_is_unknown_and_is_never_infinite() {
    let mut run = Saved::full(1);
    set(
        &mut run.0["model"],
        json!({"unsized_tensors": 7, "token_bytes": 0}),
    );
    let opening =
        "Coverage A token also reads 7 tensors of unknown size. Measured an unknown share";
    assert_says(&summary(&run), &[opening]);
}
