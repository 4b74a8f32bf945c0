//! The diagnosis, energy, Triton and cuBLAS.

use serde_json::Value;

use crate::outputs::assert_says;
use crate::support::{Workspace, exits, rows};

fn of<'a>(run: &'a Value, kernel: &str) -> &'a Value {
    rows(run)
        .iter()
        .find(|row| row["kernel"] == kernel)
        .unwrap()
}

#[test]
fn on_a_cpu_cold_rows_are_diagnosed_and_energy_is_one_warning() {
    let line = "shape 256x1024 64x1024 --threads 1 --kernel scalar --hot --energy --json -";
    let (json, log) = Workspace::new().succeeds(line);
    assert_eq!(log.matches("no energy figure").count(), 1, "{log}");
    let run = json.parse().unwrap();
    assert_eq!(rows(&run).len(), 4);
    for row in rows(&run) {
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
    let cause = "--triton and --arch need a CUDA device";
    Workspace::new().refuses("shape 64x256 --device cpu --triton", cause);
}

#[test]
fn once_lists_its_launches_and_saves_no_run() {
    let line = "shape 64x256 32x256 --threads 1 --kernel scalar --once";
    let (table, _) = Workspace::new().succeeds(line);
    assert_says(&table, &["kernel q4_0 64x256 scalar q4_0 32x256 scalar"]);
    assert_eq!(table.lines().count(), 3);
    Workspace::new().refuses(&format!("{line} --json -"), "cannot be used with");
}

#[test]
#[ignore = "needs a GPU with an energy counter, cuBLAS and Triton"]
fn gpu_triton_and_cublas_pass_the_check_and_count_their_own_bytes_and_energy() {
    let line = "shape 4099x4128 --kernel dp4a --kernel cublas-f16 --triton --energy";
    let run = Workspace::on_gpu().measure(line);
    let figure = |kernel, column| of(&run, kernel)[column].as_f64().unwrap();
    assert_eq!(figure("triton", "bytes"), figure("dp4a", "bytes"));
    assert_eq!(figure("cublas-f16", "bytes"), 2.0 * 4099.0 * 4128.0);
    assert!(figure("cublas-f16", "read_us") > 1.5 * figure("dp4a", "read_us"));
    for row in rows(&run) {
        let energy = |column| row["energy"][column].as_f64().unwrap();
        assert!(energy("watts") > energy("idle_watts"), "{row}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_libraries_that_are_absent_are_skipped_and_the_rest_run() {
    let line = "shape 256x1024 --device cuda --kernel dp4a --kernel cublas-f16 --triton --json -";
    let folder = Workspace::on_gpu();
    let mut command = folder.command(line);
    command
        .env("QGEMV_PYTHON", "/no/python")
        .env("QGEMV_CUBLAS", "/no/cublas");
    let (json, messages) = exits(&mut command.into(), 0);
    let run = json.parse().unwrap();
    assert!(messages.contains("cannot run /no/python"), "{messages}");
    let statuses = ["dp4a", "triton", "cublas-f16"].map(|kernel| &of(&run, kernel)["status"]);
    assert_eq!(statuses, ["ok", "skipped", "skipped"]);
}
