//! What the releases promised. The files in `tests/release` were written by commit e92bde5, and
//! those in its folder `874c46f` by that commit. They must never be edited; their runs were only cut
//! down to a few rows and samples.

#[allow(dead_code, reason = "it only has to compile")]
#[path = "../release/one_tensor.rs"]
mod one_tensor;

use serde_json::Value;

use crate::outputs::assert_says;
use crate::support::Workspace;

const RUNS: &[&str] = &[
    "gpu",
    "gpu-fused",
    "gpu-energy",
    "cpu",
    "probe",
    "874c46f/token",
    "874c46f/batch",
    "874c46f/decode",
    "874c46f/variants",
    "874c46f/ab",
];

pub fn fixture(name: &str) -> String {
    let path = format!("{}/tests/release/{name}", env!("CARGO_MANIFEST_DIR"));
    std::fs::read_to_string(path).unwrap()
}

/// What `qgemv report` writes for a released run.
fn report(run: &str, flag: &str) -> String {
    let folder = Workspace::new();
    folder.write("run.json", fixture(&format!("{run}.json")));
    folder.succeeds(&format!("report run.json {flag} -")).0
}

/// `new` may only have more fields than `old`.
fn assert_keeps(new: &Value, old: &Value, path: &str) {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => old.iter().for_each(|(key, old)| {
            let path = format!("{path}.{key}");
            assert_keeps(new.get(key).expect(&path), old, &path);
        }),
        (Value::Array(new), Value::Array(old)) if new.len() == old.len() => {
            (new.iter().zip(old)).for_each(|(new, old)| assert_keeps(new, old, path));
        }
        (Value::Number(new), Value::Number(old)) => {
            assert_eq!(new.as_f64(), old.as_f64(), "{path}")
        }
        _ => assert_eq!(new, old, "{path}"),
    }
}

#[test]
fn saved_runs_open_whole() {
    for run in RUNS {
        let [new, old] = [report(run, "--json"), fixture(&format!("{run}.json"))]
            .map(|text| serde_json::from_str(&text).unwrap());
        assert_keeps(&new, &old, run);
    }
}

#[test]
fn saved_runs_give_the_same_csv_but_for_new_columns_at_the_end() {
    for run in RUNS {
        let (new, old) = (report(run, "--csv"), fixture(&format!("{run}.csv")));
        assert_eq!(new.lines().count(), old.lines().count(), "{run}");
        for (new, old) in new.lines().zip(old.lines()) {
            let kept = format!("{new},").starts_with(&format!("{old},"));
            assert!(kept, "{new}\n{old}");
        }
    }
}

#[test]
fn saved_runs_keep_their_verdicts() {
    for run in ["874c46f/variants", "874c46f/ab"] {
        let summary = report(run, "--markdown");
        let saved: Value = fixture(&format!("{run}.json")).parse().unwrap();
        let change = &saved["pairings"]["lines"][0]["change"];
        assert_says(
            &summary,
            &[&format!("{:+.1}", change["pct"].as_f64().unwrap())],
        );
    }
}

/// qgemv writes this format and never reads it, so the same check must still give the same values.
#[test]
fn a_check_is_saved_as_it_was() {
    let line = "check --threads 1 --kernel scalar --type q4_0 --case first --batch 1,2";
    let new = Workspace::new().measure(line);
    let mut old: Value = fixture("874c46f/check.json").parse().unwrap();
    for (key, value) in old["device"].as_object_mut().unwrap() {
        *value = new["device"].get(key).expect(key).clone();
    }
    old["version"] = new["version"].clone();
    assert_keeps(&new, &old, "check");
}

#[test]
fn the_catalogue_loads() {
    let folder = Workspace::new();
    // Under other names, so that the built-in entries cannot stand in for them.
    let renamed = fixture("models.toml").replace("\nname = \"", "\nname = \"old-");
    folder.write("old.toml", renamed);
    let (list, _) = folder.succeeds("list models --models old.toml");
    assert_eq!(list.matches("old-").count(), 10);
    let entries = [
        "old-smollm2-135m 30 576 1536 q4_0 q8_0 f16",
        "old-qwen3-30b-a3b 48 2048 768 8 of 128",
    ];
    assert_says(&list, &entries);
}

#[test]
fn the_example_kernel_loads() {
    let folder = Workspace::new();
    // The file is read before a device is looked for.
    folder.write("mine.cu", fixture("mine.cu"));
    folder.refuses("check --cu mine.cu -D WARPS=2,4", "need a CUDA device");
    folder.write("mine.cu", "");
    folder.refuses("check --cu mine.cu", "qgemv-interface");
}
