//! What is rendered from a run, driven through `qgemv report`.

mod batches;
mod builds;
mod check;
mod decode;
mod files;
pub mod fixture;
mod summary;

use tempfile::TempDir;

use crate::support::{exits, qgemv};
use fixture::Saved;

/// A folder to run commands in, which holds these runs.
pub fn folder_with(runs: &[(&str, &Saved)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, run) in runs {
        run.save(&folder.path().join(name));
    }
    folder
}

/// Runs a command line, split at spaces, that must exit with `code`.
pub fn run_in(folder: &TempDir, line: &str, code: i32) -> (String, String) {
    let args: Vec<_> = line.split(' ').collect();
    exits(qgemv(&args).current_dir(folder), code)
}

/// Asserts that `text` holds each phrase, however it is aligned or wrapped.
#[track_caller]
pub fn assert_says(text: &str, phrases: &[&str]) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(words.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

/// The summary with nothing left out.
fn summary(run: &Saved) -> String {
    printed(run, "report run.json --verbose --html run.html")
}

/// The summary as it is by default.
fn brief(run: &Saved) -> String {
    let text = printed(run, "report run.json");
    assert!(text.lines().count() <= 53, "{text}");
    text
}

/// Every summary must fit the terminal and hold nothing that it would obey.
fn printed(run: &Saved, line: &str) -> String {
    let (text, errors) = run_in(&folder_with(&[("run.json", run)]), line, 0);
    assert_eq!(errors, "");
    assert!(text.chars().all(|c| c == '\n' || !c.is_control()));
    assert!(
        text.lines().all(|line| line.chars().count() <= 80),
        "{text}"
    );
    text
}

/// The text of the report.
fn page(run: &Saved) -> String {
    run_in(
        &folder_with(&[("run.json", run)]),
        "report run.json --html -",
        0,
    )
    .0
}
