//! The diagnosis, energy, Triton and cuBLAS.

use assert_cmd::Command;
use serde_json::Value;

use crate::support::{exits, qgemv};

fn shape(flags: &str) -> Command {
    let words = ["shape"].into_iter().chain(flags.split(' '));
    qgemv(&words.collect::<Vec<_>>())
}

/// The rows of a run that succeeds, and its standard error.
fn measure(command: &mut Command) -> (Vec<Value>, String) {
    let (json, messages) = exits(command.args(["--json", "-"]), 0);
    let run: Value = serde_json::from_str(&json).unwrap();
    (run["rows"].as_array().unwrap().clone(), messages)
}

fn of<'a>(rows: &'a [Value], kernel: &str) -> &'a Value {
    rows.iter().find(|row| row["kernel"] == kernel).unwrap()
}

#[test]
fn on_a_cpu_cold_rows_are_diagnosed_and_energy_is_one_warning() {
    let flags = "256x1024 64x1024 --threads 1 --kernel scalar --hot --energy";
    let (rows, messages) = measure(&mut shape(flags));
    assert_eq!(
        messages.matches("no energy figure").count(),
        1,
        "{messages}"
    );
    assert_eq!(rows.len(), 4);
    for row in rows {
        let evidence = row["diagnosis"]["evidence"].as_str();
        assert_eq!(
            evidence.is_some_and(|text| text.contains("roof")),
            row["cache"] == "cold"
        );
        assert!(row["energy"].is_null());
    }
}

#[test]
fn triton_is_refused_on_a_cpu() {
    let (_, message) = exits(&mut shape("64x256 --device cpu --triton"), 2);
    assert!(
        message.contains("--triton") && message.contains("CUDA device"),
        "{message}"
    );
}

#[test]
fn once_lists_its_launches_and_saves_no_run() {
    let flags = "64x256 32x256 --threads 1 --kernel scalar --once";
    let (table, _) = exits(&mut shape(flags), 0);
    let cells: Vec<&str> = table.split_whitespace().skip(3).collect();
    assert_eq!(
        cells,
        ["q4_0", "64x256", "scalar", "q4_0", "32x256", "scalar"]
    );
    let (_, message) = exits(shape(flags).args(["--json", "-"]), 2);
    assert!(message.contains("cannot be used with"), "{message}");
}

#[test]
#[ignore = "needs a GPU with an energy counter, cuBLAS and Triton"]
fn gpu_rivals_pass_the_check_and_count_their_own_bytes_and_energy() {
    let flags = "4099x4128 --kernel dp4a --kernel cublas-f16 --triton --energy";
    let (rows, _) = measure(&mut shape(flags));
    let figure = |kernel, column| of(&rows, kernel)[column].as_f64().unwrap();
    assert_eq!(figure("triton", "bytes"), figure("dp4a", "bytes"));
    assert_eq!(figure("cublas-f16", "bytes"), 2.0 * 4099.0 * 4128.0);
    assert!(figure("cublas-f16", "read_us") > 1.5 * figure("dp4a", "read_us"));
    for row in &rows {
        let energy = |column| row["energy"][column].as_f64().unwrap();
        assert!(energy("watts") > energy("idle_watts"), "{row}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_rivals_that_are_absent_are_skipped_and_the_rest_run() {
    let mut command = shape("256x1024 --device cuda --kernel dp4a --kernel cublas-f16 --triton");
    command.envs([
        ("QGEMV_PYTHON", "/no/python"),
        ("QGEMV_CUBLAS", "/no/cublas"),
    ]);
    let (rows, messages) = measure(&mut command);
    assert!(messages.contains("cannot run /no/python"), "{messages}");
    let statuses = ["dp4a", "triton", "cublas-f16"].map(|kernel| &of(&rows, kernel)["status"]);
    assert_eq!(statuses, ["ok", "skipped", "skipped"]);
}
