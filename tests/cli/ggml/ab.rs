//! Builds against each other: `ab`, and the pairs of `shape`.

use serde_json::Value;

use super::measured;
use super::real_decode::{plant, plant_in, workspace};
use super::stub::Stub;
use crate::outputs::assert_says;
use crate::support::{Workspace, exits, qgemv};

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
    let (table, _) = exits(command.args(["--type=q8_0", "--batch=1", "--threads=1"]), 3);
    let verdict = "## Could not tell: only the base runs q8_0";
    assert_says(&table, &[verdict, "has no type 8, q8_0"]);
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
    ] {
        folder.refuses(line, cause);
    }
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn real_builds_get_a_verdict_first_and_its_exit_code() {
    let folder = workspace("");
    let ab = |new: &str, flags: &str, code| {
        let line = format!("ab stock {new} m.gguf --threads 1 --type q5_0 --batch 1,3 {flags}");
        folder.run(&line, code).0
    };
    plant(&folder, "off", "*y *= 1.05f");
    let table = ab("off", "--precision 50", 1);
    assert!(table.starts_with("## Regression: wrong in q5_0"), "{table}");
    assert_says(&table, &["| q5_0 | WRONG | WRONG |", "case first"]);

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
    assert!(table.lines().count() < 25 && table.contains("real decode"));
    assert_eq!(folder.succeeds("report ab.json").0, table);
    let csv = String::from_utf8(folder.read("ab.csv")).unwrap();
    assert_eq!(csv.matches(",base,new,").count(), 1 + 3, "{csv}");

    // One start cannot show that nothing has changed.
    let table = ab("stock", "--time 0.001 --precision 0.01", 3);
    assert!(table.starts_with("## Could not tell"), "{table}");
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn real_attention_is_checked_whatever_the_types_and_batches() {
    let folder = workspace("");
    plant_in("ATTENTION", &folder, "no-sinks", "node.src[4] = 0");
    let line = "ab stock no-sinks --type q5_0 --batch 4 --threads 1";
    let (table, _) = exits(&mut folder.command(line).into(), 1);
    assert_says(&table, &["case attention-yarn-sinks"]);
}
