//! The CUDA back end: `cargo test --test cli gpu:: -- --ignored --test-threads 1`.

use serde_json::Value;

use crate::outputs::assert_says;
use crate::support::{Workspace, exits, measured};

const EXAMPLE: &str = include_str!("../release/mine.cu");
const STORE: &str = "if (lane == 0) g.y[row] = sum;";

/// The status and note of each row of a `shape` command, by kernel.
fn outcomes(folder: &Workspace, line: &str, code: i32) -> Vec<String> {
    let command = folder.command(&format!("shape {line} --device cuda"));
    let run = measured(&mut command.into(), code);
    let text = |row: &Value, name: &str| row[name].as_str().unwrap().to_owned();
    let line = |row| {
        ["kernel", "status", "note"]
            .map(|name| text(row, name))
            .join(" ")
    };
    run["rows"].as_array().unwrap().iter().map(line).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn the_fast_path_is_right_on_the_oldest_code_paths() {
    let line = "check --arch sm_60 --quick --kernel dp4a --kernel teams";
    let (table, _) = Workspace::on_gpu().run(line, 0);
    assert!(
        table.contains("as sm_60") && table.matches(" ok   ").count() == 2,
        "{table}"
    );
}

#[test]
#[ignore = "needs a GPU of sm_90 or later"]
fn the_top_rungs_are_right_in_a_consumer_card_s_shared_memory() {
    let kernels = "--kernel relay --kernel parts --kernel mma* --kernel narrow";
    let line = format!("check --arch sm_90:100 --quick --type q4_0,q8_0,q6_K {kernels}");
    let (table, _) = Workspace::on_gpu().run(&line, 0);
    assert_says(
        &table,
        &["relay ok", "parts ok", "mma-fused ok", "narrow ok"],
    );
}

#[test]
#[ignore = "needs a GPU of sm_90 or later"]
fn the_top_rungs_are_right_with_the_warps_that_they_have_after_hopper() {
    let folder = Workspace::on_gpu();
    let passes = |source: &str, warps: u32, types: &str| {
        folder.write("own.cu", source);
        let own = format!("--cu own.cu -D WARPS={warps} --kernel own");
        let line = format!("check --arch sm_90:100 --quick --type {types} {own}");
        assert_says(&folder.run(&line, 0).0, &["own ok"]);
    };
    for source in [
        include_str!("../../kernels/15-relay.cu"),
        include_str!("../../kernels/29-parts.cu"),
        include_str!("../../kernels/26-narrow.cu"),
    ] {
        passes(source, 7, "f16,f32,tq1_0");
        passes(source, 8, "iq2_xs,mxfp4");
    }
    // The fused cases would compile it for a second type too, which never has these warps.
    let grouped = include_str!("../../kernels/25-mma-grouped.cu");
    passes(grouped, 12, "q2_K --case [!f]*");
}

#[test]
#[ignore = "needs a GPU of sm_90 or later"]
fn the_chain_fails_when_the_wait_is_removed() {
    let folder = Workspace::on_gpu();
    let source = "// qgemv-interface: 1
// qgemv-types: q4_0
// qgemv-features: int8
#include \"parts/ptx.cuh\"
#if !WAIT
#define wait_for_previous_launch()
#endif
#include \"15-relay.cu\"
";
    folder.write("eager.cu", source);
    let check = |wait, code| {
        let line = "check --cu eager.cu --kernel eager --type q4_0 --case chain";
        folder.run(&format!("{line} -D WAIT={wait}"), code).0
    };
    assert!(!check(1, 0).contains("case chain"));
    let report = check(0, 1);
    assert!(
        report.contains("case chain: wrong") && report.contains("-D WAIT=0"),
        "{report}"
    );
    let outcomes = outcomes(
        &folder,
        "4096x4096 --cu eager.cu --kernel eager* -D WAIT=1,0",
        1,
    );
    assert_eq!(outcomes[0], "eager[WAIT=1] ok ");
    assert!(outcomes[1].contains("wrong it touches x"), "{outcomes:?}");
}

#[test]
#[ignore = "needs a GPU of sm_90 or later"]
fn a_batch_is_for_kernels_that_declare_it_and_is_checked_for_the_wait() {
    let folder = Workspace::on_gpu();
    folder.write("mine.cu", EXAMPLE);
    let line = "2048x2048 --type q8_0 --batch 5";
    let mine = outcomes(&folder, &format!("{line} --cu mine.cu --kernel m*"), 0);
    assert_eq!(mine, ["mma ok ", "mine skipped it takes no batch"]);
    let source = "// qgemv-interface: 2
// qgemv-types: q8_0
// qgemv-features: int8 batch
#include \"parts/ptx.cuh\"
#define wait_for_previous_launch()
#include \"24-mma.cu\"
";
    folder.write("eager.cu", source);
    let eager = outcomes(&folder, &format!("{line} --cu eager.cu --kernel eager"), 1);
    assert!(eager[0].starts_with("eager wrong"), "{eager:?}");
}

#[test]
#[ignore = "needs a GPU of sm_90 or later"]
fn a_wait_that_is_skipped_on_some_shapes_is_wrong_on_those() {
    let folder = Workspace::on_gpu();
    let source = "// qgemv-interface: 1
// qgemv-types: q4_0
// qgemv-features: int8
#include \"parts/ring.cuh\"
__device__ Launch plan(Gemv g, Gpu gpu) {
  Launch launch = Ring::plan(g, gpu);
  launch.overlap = 1;
  return launch;
}
RING_KERNEL gemv(Gemv g) {
  release_next_launch();
  Ring ring(g);
  const Share share(g, ring.t);
  auto wait = [&] { if (g.rows == g.cols) wait_for_previous_launch(); };
  if (Ring::drains()) return ring.drain(g, share, wait);
  if (!Ring::feeds()) return;
  for (int stage = 0; share.has(stage, ring.t); stage++) ring.request(share, stage);
}
";
    folder.write("hasty.cu", source);
    let line = "2048x2048 11008x4096 4096x11008 --type q4_0 --cu hasty.cu --kernel hasty";
    let outcomes = outcomes(&folder, line, 1);
    let early = |outcome: &String| outcome.starts_with("hasty wrong it touches x");
    assert_eq!(outcomes[0], "hasty ok ");
    assert!(early(&outcomes[1]) && early(&outcomes[2]), "{outcomes:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_write_before_y_in_a_token_is_blamed_on_its_writer() {
    let folder = Workspace::on_gpu();
    let fault = format!("{STORE} if (row == 0 && g.cols > g.rows + 576) g.y[-1] = 0;");
    folder.write("mine.cu", EXAMPLE.replace(STORE, &fault));
    folder.succeeds("synth smollm2-135m --type q8_0 --layers 1 -o m.gguf");
    let (report, _) = folder.run("token m.gguf --device cuda --cu mine.cu --kernel mine", 1);
    assert_says(&report, &["blk.0.ffn_down.weight: wrote outside y"]);
}

#[test]
#[ignore = "needs a GPU of sm_90 or later"]
fn a_fused_kernel_fails_the_chains_and_the_routed_blocks_without_its_wait() {
    let folder = Workspace::on_gpu();
    let source = "// qgemv-interface: 2
// qgemv-types: q4_0 f32
// qgemv-features: int8 groups addends gate norm experts router
#include \"parts/ptx.cuh\"
#if !WAIT
#define wait_for_previous_launch() (void)0
#endif
#include \"22-routed.cu\"
";
    folder.write("eager.cu", source);
    let line = "check --cu eager.cu --kernel eager --type q4_0 --case *chain --case routed-biases";
    folder.run(&format!("{line} -D WAIT=1"), 0);
    let (report, _) = folder.run(&format!("{line} -D WAIT=0"), 1);
    let faults = ["case chain: wrong", "fused-chain", "routed-biases"];
    assert_says(&report, &faults);
}

#[test]
#[ignore = "needs a GPU"]
fn a_user_s_faults_cost_only_their_own_rows() {
    let folder = Workspace::on_gpu();
    let faults = "if (lane == 0 && (FAULT != 1 || row + 1 < g.rows)) g.y[row] = sum;
  if (FAULT == 2 && row == 0) g.y[g.rows] = 0;
  if (FAULT == 3) *(volatile float*)16 = 0;";
    folder.write("mine.cu", EXAMPLE.replace(STORE, faults));
    let line = "33x96 --type q8_0 --kernel warp --cu mine.cu -D FAULT=0,1,2,3,4";
    let expected = [
        "warp ok",
        "mine[FAULT=0] ok",
        "mine[FAULT=1] wrong row 32: got nothing",
        "mine[FAULT=2] wrong wrote outside y",
        "mine[FAULT=3] failed CUDA: an illegal memory access",
        "mine[FAULT=4] ok",
    ];
    let outcomes = outcomes(&folder, line, 1);
    assert_eq!(outcomes.len(), expected.len());
    for (outcome, expected) in outcomes.iter().zip(expected) {
        assert!(outcome.starts_with(expected), "{outcome}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_prepare_kernel_runs_first_and_a_plan_may_refuse() {
    let folder = Workspace::on_gpu();
    let plan = "if (g.cols > 64) return refuse(\"K is too long\");
  Launch launch{grid, block, shared_bytes};
  launch.prepare_grid = 1, launch.prepare_block = g.cols, launch.scratch_bytes = 4 * g.cols;
  return launch;";
    let source = EXAMPLE.replace("return {grid, block, shared_bytes};", plan);
    let prepare = "extern \"C\" __global__ void prepare(Gemv g) {
  ((float*)g.scratch)[threadIdx.x] = g.x[threadIdx.x];
}";
    folder.write(
        "mine.cu",
        &(source.replace("g.x[col]", "((float*)g.scratch)[col]") + prepare),
    );
    let outcomes = outcomes(
        &folder,
        "8x64 8x96 --type q8_0 --kernel mine --cu mine.cu",
        0,
    );
    assert_eq!(outcomes, ["mine ok ", "mine skipped K is too long"]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_compile_error_shows_the_user_s_line() {
    let folder = Workspace::on_gpu();
    folder.write("mine.cu", EXAMPLE.replace(STORE, "oops;"));
    let line = 1 + EXAMPLE
        .lines()
        .position(|line| line.contains(STORE))
        .unwrap();
    let (_, error) = folder.run("shape 8x32 --type q8_0 --cu mine.cu", 2);
    assert!(
        error.contains(&format!("mine.cu({line}): error")),
        "{error}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_driver_without_nvrtc_is_told_what_to_install() {
    let folder = Workspace::on_gpu();
    let mut command = folder.command("roof --device cuda");
    command.env("QGEMV_NVRTC", "/missing/libnvrtc.so");
    let (_, error) = exits(&mut command.into(), 2);
    assert!(error.contains("pip install nvidia-cuda-nvrtc"), "{error}");
}

#[test]
#[ignore = "needs a GPU of sm_90 or later"]
fn every_rung_passes_the_whole_check() {
    let folder = Workspace::on_gpu();
    let (table, _) = folder.run("check --device cuda", 0);
    let (kernels, _) = folder.run("list kernels", 0);
    let rungs = kernels
        .lines()
        .filter_map(|line| line.strip_prefix("cuda")?.split_whitespace().next());
    let passed = rungs
        .filter(|&name| name != "cublas-f16")
        .inspect(|name| assert_says(&table, &[&format!(" {name} ok ")]));
    assert!(passed.count() >= 25, "{kernels}");
}

#[test]
#[ignore = "needs a GPU, and a CUDA build of llama.cpp in QGEMV_GGML"]
fn llama_cpp_is_timed_cold_in_graphs_and_alike_in_two_workers() {
    let build = std::env::var("QGEMV_GGML").expect("QGEMV_GGML names a build of llama.cpp");
    // Rings that are too short, of many copies, and of the fewest.
    let line = "shape 64x1024 4096x4096 131072x8192 --type q8_0 --hot --device cuda --kernel [ab]";
    let folder = Workspace::on_gpu();
    let command = folder.command(&format!("{line} --ggml a={build} --ggml b={build}"));
    let run = measured(&mut command.into(), 0);
    assert_eq!(run["peers"][0]["cuda_graphs"], true);
    let figure = |row: &Value, name: &str| row[name].as_f64().unwrap();
    let rows = run["rows"].as_array().unwrap();
    assert_eq!(rows.len(), 12);
    for [a, b, hot, _] in rows.as_chunks().0 {
        assert!(
            (figure(a, "us") / figure(b, "us") - 1.0).abs() < 0.1,
            "{a} {b}"
        );
        // A note would say that it beat the roof, or that the host's work was timed too.
        assert!(figure(a, "rows") == 64.0 || a["note"] == "", "{a}");
        assert!(
            figure(a, "rows") != 4096.0 || figure(hot, "us") < figure(a, "us"),
            "{a} {hot}"
        );
    }
}

#[test]
#[ignore = "needs a GPU, CUPTI, and a CUDA build of llama.cpp in QGEMV_GGML"]
fn every_launch_of_a_real_token_is_tied() {
    let build = std::env::var("QGEMV_GGML").expect("QGEMV_GGML names a build of llama.cpp");
    let folder = Workspace::on_gpu();
    folder.succeeds("synth qwen2.5-0.5b --layers 4 -o m.gguf");
    let decode = || folder.command(&format!("decode m.gguf --device cuda --ggml {build}"));
    let run = measured(&mut decode().into(), 0);
    let profile = &run["decodes"][0]["profile"];
    assert_eq!(profile["tied_bytes"], run["model"]["token_bytes"]);
    let rows = run["rows"].as_array().unwrap();
    let has = |part: &str| rows.iter().any(|row| row["tensor"] == part);
    assert!(has("attention") && has("idle") && !has("untied"));

    let mut without_cupti = decode();
    without_cupti.env("QGEMV_CUPTI", "none");
    let run = measured(&mut without_cupti.into(), 0);
    assert_eq!(run["rows"][0]["status"], "ok");
    assert_says(&run["warnings"].to_string(), &["nvidia-cuda-cupti"]);
}
