//! The files that are written, and the ones that are refused.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::fixture::Saved;
use super::{assert_says, folder_with, run_in};

fn small() -> TempDir {
    folder_with(&[("run.json", &Saved::full(1))])
}

fn read(folder: &TempDir, name: &str) -> String {
    fs::read_to_string(folder.path().join(name)).unwrap()
}

fn listing(folder: &TempDir, name: &str) -> String {
    let entries = fs::read_dir(folder.path().join(name)).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names.join(" ")
}

#[test]
fn the_csv_has_its_columns_and_plain_numbers() {
    let mut run = Saved::new(&[("tuned", "ladder")]);
    run.timed("blk.3.up", 30, "tuned", 20.0)["energy"] =
        json!({"watts": 300.0, "idle_watts": 90.0, "millijoules": 6.0});
    run.untimed("output", 30, "tuned", "wrong", "row 1, of 2");
    let (csv, _) = run_in(
        &folder_with(&[("run.json", &run)]),
        "report run.json --csv -",
        0,
    );
    let expected = "\
        model,device,weights,tensor,layer,role,type,rows,cols,bytes,kernel,cache,status,note,\
        us,us_low,us_high,gbps,roof_gbps,pct_roof,read_us,nmse,experts,threads,pct_pin,limit,\
        registers,spill_bytes,occupancy,watts,idle_watts,mj,pj_per_byte,tokens,depth,batch,started,commit,\
        cache_type,draft\n\
        toy,Test GPU,generated,blk.3.up,3,up,q4_0,12000,4096,30000000,tuned,cold,ok,,\
        20.00000,19.98000,20.02000,1500.000,3000.000,50.00000,11.70000,1.250e-14,1,,46.87500,,\
        ,,,300.0000,90.00000,6.000000,200.0000,,,1,2023-11-14T22:13:20Z,,,1\n\
        toy,Test GPU,generated,output,,output,q4_0,12000,4096,30000000,tuned,cold,wrong,\
        \"row 1, of 2\",,,,,,,,,1,,,,,,,,,,,,,1,2023-11-14T22:13:20Z,,,1\n";
    assert_eq!(csv, expected);
}

#[test]
fn a_build_s_rows_bear_its_commit_and_markdown_is_short_by_default() {
    let folder = small();
    let (csv, _) = run_in(&folder, "report run.json --csv - --markdown a.md", 0);
    for line in csv.lines().skip(1) {
        assert_eq!(
            line.contains("Z,0a1b2c3,"),
            line.contains(",ggml"),
            "{line}"
        );
    }
    let markdown = read(&folder, "a.md");
    assert!(markdown.contains("loses the most time") && !markdown.contains("| ok |"));
}

#[test]
fn json_comes_back_exactly_with_a_row_a_line() {
    for run in [Saved::full(1), Saved::hostile()] {
        let folder = folder_with(&[("run.json", &run)]);
        run_in(&folder, "report run.json --json again.json", 0);
        let (json, _) = run_in(&folder, "report again.json --json -", 0);
        assert_eq!(json, read(&folder, "again.json"));
        let lines = json.lines().filter(|line| line.contains(r#""tensor":"#));
        let rows: Vec<Value> = lines
            .map(|line| serde_json::from_str(line.trim_end_matches(',')).unwrap())
            .collect();
        let given = run.0["rows"].as_array().unwrap();
        assert_eq!(rows.len(), given.len());
        for (row, given) in rows.iter().zip(given) {
            for field in [
                "tensor",
                "note",
                "status",
                "us",
                "energy",
                "diagnosis",
                "resources",
            ] {
                assert_eq!(row[field], given[field]);
            }
        }
    }
}

#[test]
fn verbose_markdown_holds_the_summary_and_every_row() {
    let run = Saved::full(1);
    let (markdown, _) = run_in(
        &folder_with(&[("run.json", &run)]),
        "report run.json --markdown - --verbose",
        0,
    );
    let (summary, rows) = markdown.split_once("### Every row").unwrap();
    assert_says(
        summary,
        &[
            "## toy on Test GPU, generated weights",
            "### Ladder",
            "| q4_0 | naive |",
        ],
    );
    assert_eq!(
        rows.matches("| ok |").count(),
        run.0["rows"].as_array().unwrap().len()
    );
}

#[test]
fn hostile_names_stay_text_in_every_output() {
    let folder = folder_with(&[("run.json", &Saved::hostile())]);
    let line = "report run.json --csv a.csv --json a.json --markdown a.md --html a.html --svg svg";
    let (summary, _) = run_in(&folder, line, 0);
    let [csv, json, markdown, html, svg] =
        ["a.csv", "a.json", "a.md", "a.html", "svg/probe----up.svg"]
            .map(|name| read(&folder, name));
    for text in [&summary, &csv, &json, &markdown, &html, &svg] {
        assert!(text.contains("pwned"));
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}']));
    }
    for markup in [&markdown, &html, &svg] {
        assert!(!markup.contains("<img"));
    }
    for record in csv::Reader::from_reader(csv.as_bytes()).records() {
        assert!(record.unwrap().iter().all(|cell| !cell.starts_with('=')));
    }
}

#[test]
fn outputs_that_collide_or_cannot_be_written_are_refused_first() {
    let folder = small();
    for (flags, message) in [
        (
            "--csv - --json -",
            "--json and --csv would both write to standard output",
        ),
        (
            "--csv a --html ./a",
            "--csv and --html would both write to ./a",
        ),
        ("--csv a --svg a/", "--svg and --csv would both write to a"),
        (
            "--csv ladder.svg --svg .",
            "--svg and --csv would both write",
        ),
        ("--json a --csv run.json", "it is an input"),
        ("--json a --csv missing/a.csv", "no folder"),
        ("--json a --svg run.json", "--svg needs a folder"),
        ("--svg -", "--svg needs a folder"),
        ("run.json --html a --csv b", "--csv holds one run"),
    ] {
        let (out, errors) = run_in(&folder, &format!("report run.json {flags}"), 2);
        assert_says(&errors, &[message]);
        assert_eq!((&*out, &*listing(&folder, ".")), ("", "run.json"));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn one_failed_write_does_not_stop_the_others() {
    let folder = small();
    let (summary, errors) = run_in(
        &folder,
        "report run.json --json /dev/full --csv a.csv --svg svg",
        2,
    );
    assert_says(&errors, &["cannot write /dev/full"]);
    assert_says(&summary, &["Ladder"]);
    assert_eq!(listing(&folder, "."), "a.csv run.json svg");
}

#[test]
fn charts_have_stable_names_and_both_themes() {
    let folder = small();
    run_in(&folder, "report run.json --svg one", 0);
    let names = "heatmap.svg ladder.svg probe-latency.svg roofline.svg size.svg time.svg token.svg";
    assert_eq!(listing(&folder, "one"), names);
    assert_says(
        &read(&folder, "one/ladder.svg"),
        &[
            "prefers-color-scheme: dark",
            "roof, 3000 GB/s",
            "generated weights",
        ],
    );
    let (summary, _) = run_in(&folder, "report run.json run.json --svg two", 0);
    assert_says(&summary, &["1: toy on Test GPU", "2 3000 q4_0 token"]);
    assert_says(
        &listing(&folder, "two"),
        &["1-ladder.svg", "2-ladder.svg", "devices.svg"],
    );
}

#[test]
fn the_report_of_eighty_layers_is_under_five_megabytes() {
    let folder = folder_with(&[("run.json", &Saved::full(80))]);
    let (html, _) = run_in(&folder, "report run.json --html -", 0);
    assert!(html.starts_with("<!doctype html>") && html.ends_with("</html>\n"));
    assert!(html.len() < 5_000_000, "{}", html.len());
}

#[test]
fn a_run_saved_again_with_a_byte_order_mark_reads_the_same() {
    let folder = small();
    let marked = format!("\u{feff}{}", read(&folder, "run.json"));
    fs::write(folder.path().join("marked.json"), marked).unwrap();
    let [plain, marked] =
        ["run", "marked"].map(|name| run_in(&folder, &format!("report {name}.json"), 0));
    assert_eq!(plain, marked);
}

#[test]
fn files_that_are_no_run_are_refused_by_name_and_cause() {
    let folder = small();
    run_in(&folder, "report run.json --csv run.csv", 0);
    let whole = read(&folder, "run.json");
    for (content, cause) in [
        (&whole[..whole.len() / 2], "it is cut short"),
        ("", "it is empty"),
        (&read(&folder, "run.csv"), "it is a CSV"),
        ("GGUF\x03", "it is a model"),
        ("<html>", "it is not JSON"),
        ("[1, 2]", "not a qgemv run"),
        (
            r#"{"schema": 2, "rows": {}}"#,
            "it has schema 2, newer than",
        ),
        (r#"{"schema": 1}"#, "missing field `version`"),
        (
            &whole.replacen(r#""cols":4096"#, r#""cols":"K""#, 1),
            "rows[0].cols: invalid type",
        ),
    ] {
        fs::write(folder.path().join("bad.json"), content).unwrap();
        for command in ["report bad.json", "compare run.json bad.json"] {
            assert_says(
                &run_in(&folder, command, 2).1,
                &["cannot read bad.json", cause],
            );
        }
    }
}
