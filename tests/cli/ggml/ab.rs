//! Builds against each other: `ab`, and the pairs of `shape`.

use serde_json::Value;

use super::measured;
use super::real_decode::{plant, plant_in, workspace};
use super::stub::Stub;
use crate::outputs::assert_says;
use crate::support::{SMALL_CACHE, Workspace, exits, program, qgemv};

fn lines(run: &Value) -> &[Value] {
    run["pairings"]["lines"].as_array().unwrap()
}

#[test]
fn two_builds_meet_in_pairs_with_new_workers_for_each_start() {
    let [base, new] = ["0.1", "0.2"].map(Stub::new);
    // One variant makes one line. Of several, the last starts go to those that time still allows.
    let mut command = qgemv(&["shape", "128x1024", "--type=q8_0", "--kernel=ggml"]);
    command.args(["--ggml", base.folder()]);
    command.args(["--ggml", &format!("new={}", new.folder())]);
    command.args(["--threads=1", "--precision=0.001", "--time=3"]);
    let run = measured(command.env("STUB_LOG", base.file("log")), 0);
    let [line] = lines(&run) else {
        panic!("{}", run["pairings"]);
    };
    assert_eq!([&line["base"], &line["new"]], ["ggml", "new"]);
    let starts = line["starts_us"].as_array().unwrap();
    assert!(starts.iter().all(|pairs| pairs[5][1].is_f64()), "{line}");
    assert_eq!(base.events("start").len(), 2 * starts.len());
}

#[test]
fn a_build_that_is_wrong_at_one_batch_fails_the_check() {
    let stub = Stub::new("0.1");
    let mut command = qgemv(&["check", "--type=q8_0", "--case=first", "--threads=1"]);
    command.args(["--kernel=ggml-repacked", "--ggml", stub.folder()]);
    let (report, _) = exits(command.env("STUB_FAULT", "batch-5"), 1);
    assert_says(&report, &["--batch 5"]);
    exits(command.arg("--batch=1-4,6"), 0);
}

#[test]
fn a_type_that_the_new_build_has_dropped_does_not_pass() {
    let [base, new] = ["0.1", "0.1.bare"].map(Stub::new);
    let mut command = qgemv(&["ab", base.folder(), new.folder()]);
    let (table, _) = exits(
        command.args(["--type=q8_0", "--batch=1", "--threads=1", "--only=dense"]),
        3,
    );
    let verdict = "## Could not tell: only the base runs q8_0";
    assert_says(&table, &[verdict, "has no type 8, q8_0"]);
}

/// A folder with a q8_0 model, and a stand-in for a build as `a` and as `my b`.
fn one_build_twice() -> (Workspace, Stub) {
    let (folder, stub) = (Workspace::with_model("q8_0"), Stub::new("0.1"));
    for name in ["a", "my b"] {
        std::os::unix::fs::symlink(stub.folder(), folder.path(name)).unwrap();
    }
    (folder, stub)
}

fn ab_of_both(folder: &Workspace, flags: &str, code: i32) -> (String, String) {
    let mut command = folder.command("ab a");
    let flags = format!("m.gguf --only dense --batch 5 --threads 1 {flags}");
    command.arg("my b").args(flags.split(' '));
    exits(&mut command.into(), code)
}

/// Runs the first command that `table` gives, as a user would paste it.
fn follow_advice(folder: &Workspace, table: &str, code: i32) -> String {
    let line = table.lines().find_map(|line| line.strip_prefix("    "));
    let line = line
        .unwrap()
        .replace("qgemv ", &format!("'{}' ", program()));
    let mut shell = assert_cmd::Command::new("sh");
    shell.current_dir(folder.path("")).envs(SMALL_CACHE);
    exits(shell.args(["-c", &line]), code).0
}

#[test]
fn a_variable_reaches_one_side_and_the_failure_comes_with_its_command() {
    let (folder, _stub) = one_build_twice();
    let (table, warnings) = ab_of_both(&folder, "--new-env STUB_FAULT=batch-5", 1);
    assert!(
        table.starts_with("## Regression: wrong in q8_0 repacked"),
        "{table}"
    );
    assert_says(
        &table,
        &[
            "new 0.1 with STUB_FAULT=batch-5",
            "env STUB_FAULT=batch-5 qgemv check",
        ],
    );
    assert!(!(table.clone() + &warnings).contains("same bytes"));
    assert_says(&follow_advice(&folder, &table, 1), &["--batch 5"]);

    let (table, _) = ab_of_both(&folder, "--base-env STUB_FAULT=batch-5 --time 1", 3);
    assert_says(
        &table,
        &["the base cannot be timed in q8_0", "Remove the cause"],
    );
}

#[test]
fn an_extreme_case_is_a_regression_if_the_base_passes_it() {
    let (folder, _stub) = one_build_twice();
    let (table, _) = ab_of_both(&folder, "--new-env STUB_FAULT=large-x --time 1", 1);
    assert_says(
        &table,
        &[
            "Regression: wrong in q8_0 repacked",
            "lists as excused",
            "case x-2100",
        ],
    );
    assert_says(&follow_advice(&folder, &table, 1), &["case x-2100"]);
    let both =
        "--base-env STUB_FAULT=large-x --new-env STUB_FAULT=large-x --time 1 --precision 0.001";
    let (table, _) = ab_of_both(&folder, both, 3);
    assert!(!table.contains("x-2100"), "{table}");
}

#[test]
fn a_fault_that_the_base_shares_is_no_regression() {
    let (folder, _stub) = one_build_twice();
    let both = "--base-env STUB_FAULT=batch-5 --new-env STUB_FAULT=batch-5 --time 1";
    let (table, _) = ab_of_both(&folder, both, 3);
    assert!(!table.lines().next().unwrap().contains("first"), "{table}");
    assert_says(
        &table,
        &[
            "both builds fail",
            "The base fails these cases too",
            "--case first",
        ],
    );
}

#[test]
fn identical_builds_are_noticed_and_a_lack_of_time_has_a_next_step() {
    let (folder, _stub) = one_build_twice();
    let (table, warnings) = ab_of_both(&folder, "--time 0.001 --precision 0.01", 3);
    let first = table.lines().next().unwrap();
    assert_says(
        first,
        &["same bytes. Covered: dense products in q8_0. Not covered: experts"],
    );
    assert_says(&warnings, &["was the new one built again"]);
    let next = "qgemv ab a 'my b' m.gguf --only dense --type q8_0 --batch 5 --precision 0.01";
    assert_says(&table, &["s to ", next, "--threads 1 --time"]);
}

#[test]
fn too_little_memory_is_never_a_verdict_on_a_build() {
    let (folder, _stub) = one_build_twice();
    for mib in [150, 250, 350] {
        let mut command = folder.limited(
            "ab a a --only dense --type q8_0 --batch 1 --threads 1 --time 1",
            mib << 20,
        );
        let output = command.output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(matches!(output.status.code(), Some(2 | 3)), "{mib}: {said}");
        assert!(said.contains("memory"), "{mib}: {said}");
    }
}

#[test]
fn bad_input_is_refused_before_anything_is_measured() {
    let (folder, stub) = (Workspace::with_model("q4_0"), Stub::new("0.1"));
    for name in ["a", "b"] {
        std::os::unix::fs::symlink(stub.folder(), folder.path(name)).unwrap();
    }
    for (line, cause) in [
        ("ab old new --threads 1", "cannot open the ggml folder new"),
        ("ab a b --time 0", "above 0"),
        ("ab a b --fail-slower nan", "0 or more"),
        ("ab a b --batch 0-8", "from 1 to 32"),
        ("ab a b m.gguf --type q5_1", "no tensor of these types"),
        ("ab a b m.gguf --json m.gguf", "m.gguf"),
        ("ab a b m.gguf --threads 1", "has no libllama"),
        ("ab a b --only prompt --threads 1", "need a model"),
        ("ab a b --only norms", "dense, experts, attention"),
        ("ab a b --new-env FAST", "NAME=VALUE"),
    ] {
        folder.refuses(line, cause);
    }
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn real_builds_get_a_verdict_first_and_its_exit_code() {
    let folder = workspace("");
    let ab = |new: &str, flags: &str, code| {
        let line = format!(
            "ab stock {new} m.gguf --threads 1 --type q5_0 --batch 1,3 --only dense,decode {flags}"
        );
        folder.run(&line, code).0
    };
    plant(&folder, "off", "*y *= 1.05f");
    let table = ab("off", "--precision 50", 1);
    assert!(table.starts_with("## Regression: wrong in q5_0"), "{table}");
    assert_says(&table, &["| q5_0 | WRONG |", "case first"]);

    plant(
        &folder,
        "slow",
        "for (volatile int i = 0; i < 20 * n; i++) {}",
    );
    let table = ab("slow", "--precision 50 --json ab.json --csv ab.csv", 1);
    assert!(
        table.starts_with("## Regression: slower in q5_0"),
        "{table}"
    );
    assert!(table.lines().count() < 30 && table.contains("real decode"));
    assert_eq!(folder.succeeds("report ab.json").0, table);
    let csv = String::from_utf8(folder.read("ab.csv")).unwrap();
    assert_eq!(csv.matches(",base,new,").count(), 1 + 3, "{csv}");

    // One start cannot show that nothing has changed.
    let table = ab("stock", "--time 0.001 --precision 0.01", 3);
    assert!(table.starts_with("## Could not tell"), "{table}");
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn real_attention_and_experts_are_checked_and_timed_without_a_model() {
    let folder = workspace("");
    plant_in("ATTENTION", &folder, "no-sinks", "node.src[4] = 0");
    let line = "ab stock no-sinks --only attention --batch 4 --threads 1";
    let (table, _) = folder.run(line, 1);
    assert_says(&table, &["Regression: wrong in attention", "sinks"]);
    follow_advice(&folder, &table, 1);

    plant(&folder, "slow", "for (volatile int i = 0; i < n; i++) {}");
    let one_start = "--type q5_0 --batch 1 --threads 1 --time 0.001 --precision 0.01";
    let (table, _) = folder.run(&format!("ab stock slow --only experts {one_start}"), 1);
    assert_says(&table, &["Regression: slower in q5_0 experts"]);
    let line = format!("ab stock stock --only state --draft 2 {one_start} --fail-slower 1000");
    assert_says(
        &folder.run(&line, 3).0,
        &[
            "Covered: the gated delta net.",
            "state 32/16 heads of 128 at draft 2",
        ],
    );
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn real_gates_count_against_the_products_and_not_against_attention() {
    let folder = workspace("");
    // Only the forms of lone gates have REGLU, whose number is 0.
    let fault = "if (!node.params[0]) { RUN; *(float*)node.data += 1; return 0; }";
    plant_in("glu", &folder, "gate", fault);
    let line = "ab stock gate --type q4_K --batch 2 --threads 1 --time 0.001 --fail-slower 1000";
    let (table, _) = folder.run(&format!("{line} --only dense"), 1);
    assert_says(&table, &["Regression: wrong in q4_K", "case form-reglu"]);
    folder.run(&format!("{line} --only attention --cache-type f16"), 0);
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn a_real_prompt_is_timed_and_a_model_that_both_builds_refuse_is_bad_input() {
    let folder = workspace("");
    let flags = "--only prompt --threads 1 --time 0.001 --precision 0.01 --fail-slower 1000";
    let (table, _) = folder.run(&format!("ab stock stock m.gguf {flags}"), 0);
    assert_says(&table, &["Covered: pp512.", "| pp512 |", "tok/s"]);

    let mut model = folder.read("m.gguf");
    let key = b"llama.block_count";
    let place = model.windows(key.len()).position(|own| own == key).unwrap();
    model[place + key.len() + 4] += 1;
    folder.write("short.gguf", model);
    let (_, errors) = folder.run(&format!("ab stock stock short.gguf {flags}"), 2);
    assert_says(&errors, &["neither build decodes the model"]);
}
