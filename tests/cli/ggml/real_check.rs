//! Faults planted in the products and gates of a real CPU build, one of each kind that `check` is for.

use serde_json::{Value, json};

use super::real_decode::{plant_in, workspace};
use crate::outputs::assert_says;
use crate::support::{Workspace, exits};

/// Takes the x of the product before if it lay at the same address, as a cache of quantized x might.
const STALE_X: &str = "static void *w, *at; static char kept[1 << 16]; Tensor x = *node.src[1]; \
    if (x.nb[2] > sizeof kept || x.ne[2] > 1) { return RUN; } \
    if (at != x.data || w == node.src[0]->data) __builtin_memcpy(kept, x.data, x.nb[2]); \
    w = node.src[0]->data; at = x.data; x.data = kept; node.src[1] = &x";

const GATE_OVER_X: &str =
    "RUN; if (node.data == node.src[0]->src[1]->data) *(float*)node.data += 1e3; return 0";

/// For each of a MUL_MAT_ID's slots, whose expert is `ids[slot]`: loses its result if `$when`.
macro_rules! lost_slot {
    ($when:literal) => {
        concat!(
            "if (node.src[2]) for (int slot = 0; slot < node.ne[1]; slot++) { int* ids = node.src[2]->data; if (",
            $when,
            ") *(float*)(node.data + slot * node.nb[1]) = 0; }"
        )
    };
}

/// Drops the top bit of the exponent of each q5_0 block's scale.
const LARGE_SCALE: &str = "unsigned char* w = node.src[0]->data; \
    for (size_t at = 1; at < node.src[0]->nb[2]; at += 22) w[at] &= 0xbf";

/// Where each fault lies, the type, the case that must show it, a similar one that cannot, and the fault.
#[rustfmt::skip]
const FAULTS: [(&str, &str, &str, &str, &str); 8] = [
    ("mul_mat", "q5_0", "reuse-chain", "fused-chain", STALE_X),
    ("glu", "q5_0", "reuse-norm-silu", "fused-norm-silu", GATE_OVER_X),
    ("GRAPH", "q5_0", "experts-512", "experts", lost_slot!("ids[slot] > 255")),
    ("GRAPH", "q5_0", "repeated-expert", "experts", lost_slot!("slot && ids[slot] == ids[0]")),
    ("mul_mat", "q5_0", "scales-large", "first", LARGE_SCALE),
    // Each sequence reads the first one's x.
    ("mul_mat", "q5_0", "form-mul_mat-w01-013", "first", "Tensor x = *node.src[1]; if (x.ne[3] > 1) x.nb[3] = 0; node.src[1] = &x"),
    // The halves of a gate that has one source are exchanged.
    ("glu", "q5_0", "form-swiglu-01-p0=2", "fused-silu", "node.params[1] = 1"),
    // Stock llama.cpp is right for this x in this type, so the case is not extreme there.
    ("mul_mat", "tq2_0", "x-2100", "first", "RUN; if (*(float*)node.src[1]->data > 2000) *(float*)node.data = 0; return 0"),
];

fn check(folder: &Workspace, build: &str, rest: &str, code: i32) -> String {
    let line = format!("check --quick --device cpu --threads 1 --ggml {build} {rest}");
    exits(&mut folder.command(&line).into(), code).0
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn the_quick_check_fails_each_kind_of_fault_and_its_command_repeats_it() {
    let folder = workspace("");
    for (place, kind, case, blind, fault) in FAULTS {
        let only = |case| {
            format!("--kernel ggml --kernel ggml-fused --batch 1 --type {kind} --case {case}")
        };
        let build = &case.replace('=', "-");
        plant_in(place, &folder, build, fault);
        check(&folder, "stock", &only(case), 0);
        check(&folder, build, &only(blind), 0);
        let report = check(&folder, build, &only(case), 1);
        assert_says(&report, &[&format!("case {case}: wrong")]);
        let command = report
            .lines()
            .find_map(|line| line.strip_prefix("  qgemv "));
        let again = exits(&mut folder.command(command.unwrap()).into(), 1).0;
        assert_says(&again, &[&format!("case {case}: wrong"), "1 case in all"]);
    }
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn an_operation_that_hangs_is_waited_out_once() {
    let folder = workspace("");
    plant_in("glu", &folder, "hangs", "for (;;) {}");
    let line = "check --device cpu --threads 1 --kernel ggml --case form-swiglu-* --ggml hangs";
    let mut command = folder.command(line);
    command.env("QGEMV_WORKER_TIMEOUT", "4");
    let (report, _) = exits(&mut command.into(), 1);
    assert_says(&report, &["not run, as it hung on SWIGLU before"]);
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn cases_for_none_of_the_chosen_kernels_are_named() {
    let rest = "--kernel ggml --type q5_0 --case first --case attention-plain";
    let report = check(&workspace(""), "stock", rest, 0);
    assert_says(
        &report,
        &["1 case of attention*: for none of these kernels"],
    );
    let rest = "--kernel ggml-fused --type q5_0 --case first --batch 1,4 --json -";
    let found: Value = check(&workspace(""), "stock", rest, 0).parse().unwrap();
    assert_eq!(
        found["untaken_cases"],
        json!([{"type": "q5_0", "case": "first", "batch": 4}])
    );
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn a_case_that_stock_fails_is_named_and_excused_and_attention_is_checked_in_any_type() {
    let folder = workspace("");
    let rest = "--kernel ggml* --type q5_0 --case x-2100 --case attention-plain --json c.json";
    let report = check(&folder, "stock", rest, 0);
    let verdict = "Passed in the cases that are the same for any type";
    assert_says(
        &report,
        &[
            "extreme cases here: - x-2100 in q5_0, by ggml",
            "Not checked: any",
            verdict,
        ],
    );
    let saved: Value = serde_json::from_slice(&folder.read("c.json")).unwrap();
    let first = saved["results"]
        .as_array()
        .unwrap()
        .iter()
        .find(|own| own["case"] == "x-2100")
        .unwrap();
    assert!(first["extreme"] == true && first["fatal"] == false && first["command"].is_string());
}
