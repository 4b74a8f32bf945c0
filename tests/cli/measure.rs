//! `model`, `token`, `shape`, `check` and `list`, end to end on the CPU.

use std::fs;

use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;

use crate::support::{COMMON_TYPES, Workspace, rows};

#[test]
fn without_a_gpu_a_model_runs_on_the_cpu_and_every_rung_is_checked() {
    let folder = Workspace::with_model("q4_0");
    let (summary, log) = folder.run(
        "model m.gguf --layers 1 --verbose --json run.json --csv run.csv",
        0,
    );
    assert!(log.contains("Running on the CPU"), "{log}");
    assert!(
        summary.contains("generated weights") && summary.contains("scalar"),
        "{summary}"
    );

    let run: Value = serde_json::from_slice(&folder.read("run.json")).unwrap();
    let scalar = rows(&run).iter().filter(|row| row["kernel"] == "scalar");
    let roles: Vec<_> = scalar.map(|row| row["role"].as_str().unwrap()).collect();
    let expected = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down token";
    assert_eq!(roles.join(" "), expected);
    for row in rows(&run) {
        assert_eq!(row["status"], "ok", "{row}");
        let number = |name: &str| row[name].as_f64().unwrap();
        let pct_roof = number("bytes") / number("us") / number("roof_gbps") / 10.0;
        assert!((pct_roof / number("pct_roof") - 1.0).abs() < 1e-3, "{row}");
        assert!(number("us_low") <= number("us") && number("us") <= number("us_high"));
        assert!(number("nmse") < 5e-4 && number("read_us") > 0.0);
    }
    let csv = fs::read_to_string(folder.path("run.csv")).unwrap();
    assert_eq!(csv.lines().count(), 1 + rows(&run).len());
}

#[test]
fn hot_rows_stand_beside_cold_ones_for_each_requantized_type() {
    let folder = Workspace::with_model("f16");
    let line = "model m.gguf --as Q4_0,q8_0 --tensor output --kernel int8 --hot --no-token";
    let run = folder.measure(line);
    let cell = |row: &Value| format!("{} {} {}", row["type"], row["cache"], row["bytes"]);
    let cells: Vec<_> = rows(&run)
        .iter()
        .map(|row| cell(row).replace('"', ""))
        .collect();
    assert_eq!(
        cells,
        [
            "q4_0 cold 5760",
            "q4_0 hot 5760",
            "q8_0 cold 10880",
            "q8_0 hot 10880"
        ]
    );
}

#[test]
fn a_tensor_with_an_infinite_scale_is_one_skipped_row_and_stays_out_of_the_token() {
    let folder = Workspace::with_model("q8_0");
    let mut bytes = folder.read("m.gguf");
    // The head is last in the file, and a whole number of alignment units long.
    let last_block = bytes.len() - 34;
    bytes[last_block..last_block + 2].copy_from_slice(&0x7c00_u16.to_le_bytes());
    fs::write(folder.path("m.gguf"), bytes).unwrap();

    let run = folder.measure("model m.gguf --tensor output --tensor blk.0.attn_q.* --kernel int8");
    let [q, head, token] = rows(&run) else {
        panic!("{run}")
    };
    assert_eq!(head["status"], "skipped");
    assert_eq!(head["note"], "non-finite weights, first in row 39");
    assert_eq!(
        (&token["status"], &token["bytes"]),
        (&q["status"], &q["bytes"])
    );

    let (_, error) = folder.run("model m.gguf --tensor output", 2);
    assert!(error.contains("nothing could be measured: non-finite"));
}

#[test]
fn bad_flags_are_refused_with_their_cause() {
    let folder = Workspace::with_model("q4_0");
    let before = folder.read("m.gguf");
    for (line, cause) in [
        ("model m.gguf --kernel scaler", "did you mean \"scalar\""),
        (
            "model m.gguf --kernel relay",
            "relay runs only on --device cuda",
        ),
        (
            "shape 64x256 --type q8_k",
            "count the bytes of q8_k, but not decode",
        ),
        ("model m.gguf --tensor fn_up", "did you mean \"ffn_up\""),
        ("model m.gguf --layers 2", "has no layer 2; its last is 1"),
        ("model m.gguf --json m.gguf", "is an input"),
        ("model m.gguf --csv missing/rows.csv", "no folder"),
        ("model m.gguf --device cuda", "install NVIDIA's driver"),
        (
            "model m.gguf --device cuda --threads 2",
            "--threads is for --device cpu",
        ),
        ("model m.gguf --clock event", "only the host clock"),
        ("model m.gguf --cu missing.cu", "cannot read missing.cu"),
        ("shape 64", "ROWSxCOLS"),
        ("shape 64x48", "48"),
        ("check --case one-hot-2", "did you mean"),
    ] {
        folder.refuses(line, cause);
    }
    assert_eq!(folder.read("m.gguf"), before);
}

#[test]
fn ctrl_c_saves_the_rows_so_far() {
    let folder = Workspace::new();
    // Far more shapes than can be measured before the signal.
    let shapes: Vec<_> = (1..2000).map(|rows| format!("{rows}x256")).collect();
    let line = format!("shape {} --json run.json", shapes.join(" "));
    let saved = [1, 4, 16, 64].into_iter().find_map(|seconds| {
        let mut child = folder.command(&line).stdout(Stdio::null()).spawn().unwrap();
        std::thread::sleep(Duration::from_secs(seconds));
        Command::new("kill")
            .args(["-INT", &child.id().to_string()])
            .status()
            .unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(130));
        let run: Value = serde_json::from_slice(&folder.read("run.json")).unwrap();
        assert_eq!(run["interrupted"], true);
        // On a busy machine the signal can come before the first row.
        rows(&run).first().cloned()
    });
    assert_eq!(saved.unwrap()["status"], "ok");
}

#[test]
fn a_closed_pipe_is_silent() {
    let folder = Workspace::new();
    let mut command = folder.command("shape 8x32 --threads 1 --kernel scalar");
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success());
    assert!(
        log.lines().all(|line| line.starts_with("warning: ")) && !log.contains("pipe"),
        "{log}"
    );
}

#[test]
fn check_passes_every_type_on_the_small_cases_and_on_a_model_s_tensors() {
    let folder = Workspace::with_model("q4_k_m");
    let small = "check --case [138]x??? --case 33x* --case [a-z]*";
    for (line, types) in [
        (
            &*format!("{small} --quick --type {COMMON_TYPES},f8_e4m3"),
            "17",
        ),
        ("check --case first --case one-* --case experts", "29"),
        ("check --model m.gguf", "4"),
    ] {
        let (table, _) = folder.run(line, 0);
        let scalar = table
            .lines()
            .find(|line| line.starts_with("scalar"))
            .unwrap();
        let cells: Vec<_> = scalar.split_whitespace().collect();
        assert_eq!(
            [cells[1], cells[2], cells[4], cells[5]],
            ["ok", types, "0", "0"],
            "{table}"
        );
    }
}

#[test]
fn lists_and_completions_need_no_gpu() {
    let folder = Workspace::new();
    let (kernels, _) = folder.run("list kernels", 0);
    let cuda = kernels.lines().filter_map(|line| line.strip_prefix("cuda"));
    let names: Vec<_> = cuda
        .map(|line| line.split_whitespace().next().unwrap())
        .collect();
    let study = "naive warp smem-x soa split2 split4 soa-smem fast-unpack padded dp4a";
    assert!(names.join(" ").starts_with(study), "{kernels}");
    let (devices, _) = folder.run("list devices", 0);
    assert!(devices.lines().last().unwrap().starts_with("cpu"));
    assert!(folder.run("completions bash", 0).0.contains("--ggml"));
}

#[test]
fn the_library_measures_one_tensor() {
    let folder = Workspace::with_model("q8_0");
    let (model, device) = (folder.path("m.gguf"), qgemv::Device::Cpu(1));
    let tensors = qgemv::gemv_tensors(&model).unwrap();
    assert_eq!(
        (tensors.len(), tensors[0].as_str()),
        (15, "blk.0.attn_q.weight")
    );

    let rows = qgemv::measure_tensor(&model, &tensors[0], device).unwrap();
    let scalar = rows[0].timing.clone().unwrap();
    assert_eq!(rows[0].kernel, "scalar");
    assert!((scalar.gbps * scalar.us * 1e3 - 256.0 * 272.0).abs() < 1.0);

    let error = qgemv::measure_tensor(&model, "blk.0.attn_q.wieght", device).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("did you mean \"blk.0.attn_q.weight\"")
    );
}
