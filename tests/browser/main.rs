//! Drives the report in headless Chromium: `cargo test --test browser -- --ignored`.

mod driver;
#[path = "../cli/outputs/fixture.rs"]
mod fixture;

use assert_cmd::Command;
use serde_json::json;
use tempfile::TempDir;

use driver::Browser;
use fixture::Saved;

/// A browser that shows the report of these runs, and the folder with it and the charts.
fn report(runs: &[Saved]) -> (Browser, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_qgemv"));
    command
        .current_dir(&folder)
        .args(["report", "--html", "report.html", "--svg", "charts"]);
    for (index, run) in runs.iter().enumerate() {
        let path = folder.path().join(format!("{index}.json"));
        run.save(&path);
        command.arg(path);
    }
    command.assert().success();
    let browser = Browser::start();
    browser.open(&folder.path().join("report.html"));
    (browser, folder)
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_large_report_can_be_explored() {
    let (browser, _folder) = report(&[Saved::full(80)]);
    let lead = &browser.texts(".lead")[0];
    assert!(
        lead.contains("92.0% of the roof, 1.40 times") && lead.contains("1.34 times"),
        "{lead}"
    );
    assert_eq!(
        browser.texts(".tile b"),
        ["3000", "13.08", "14.21", "23.04", "19.87"]
    );
    assert_eq!(
        browser.texts("#chapters a"),
        [
            "Layers", "Ladder", "Shapes", "Token", "Probes", "Energy", "Rows"
        ]
    );

    let cells = || browser.texts(".heat figure rect title");
    assert_eq!(cells().len(), 561);
    assert!(cells()[0].starts_with("blk.0.attn_q, overlap"));
    browser.click(".heat option:last-child");
    assert!(cells()[0].starts_with("blk.0.attn_q, ggml"));

    let shown = || browser.texts(".rows output").remove(0);
    browser.click(".rows .more");
    assert_eq!(shown(), "Showing 200 of 17971 rows");
    browser.type_into(".rows input", "FFN_up blk.3.");
    browser.click(".rows select[name=cache] option[value=cold]");
    assert_eq!(shown(), "Showing 16 of 16 rows");
    // Times of two and of three digits, which would come out otherwise as text.
    let by_time = || {
        browser.click(".rows th:nth-child(7) button");
        browser.texts(".rows td:nth-child(4)").remove(0)
    };
    assert_eq!([by_time(), by_time()], ["overlap", "naive"]);
    assert_eq!(browser.errors(), json!([]));
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn the_page_and_the_charts_follow_the_theme() {
    let (browser, folder) = report(&[Saved::full(1)]);
    let (light, dark) = ("rgb(255, 255, 255)", "rgb(22, 27, 36)");
    let papers = || {
        [
            browser.style(".card", "backgroundColor"),
            browser.style(".paper", "fill"),
        ]
    };
    browser.prefer("dark");
    assert_eq!(papers(), [dark, dark]);
    browser.click("#theme");
    assert_eq!(papers(), [light, light]);
    browser.open(&folder.path().join("charts/ladder.svg"));
    for (theme, paper) in [("dark", dark), ("light", light)] {
        browser.prefer(theme);
        assert_eq!(browser.style(".paper", "fill"), paper);
    }
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn runs_stand_side_by_side_and_hostile_names_stay_text() {
    let (browser, folder) = report(&[Saved::full(1), Saved::hostile()]);
    assert_eq!(browser.texts(".run:not([hidden]) h1"), ["toy on Test GPU"]);
    browser.click(".tabs button:last-child");
    for selector in [
        "h1",
        ".rows td",
        ".heat svg title",
        ".tile:last-child .label",
    ] {
        let text = &browser.texts(&format!(".run:not([hidden]) {selector}"))[0];
        assert!(
            text.contains("</script><img src=x") && text.contains("'&amp;"),
            "{text}"
        );
    }
    assert_eq!(
        browser.eval("[window.pwned, document.images.length]"),
        json!([null, 0])
    );
    assert_eq!(browser.errors(), json!([]));
    for chart in std::fs::read_dir(folder.path().join("charts")).unwrap() {
        browser.open(&chart.unwrap().path());
        assert_eq!(browser.texts("svg > .title").len(), 1);
        assert!(browser.texts("parsererror, img").is_empty());
    }
}
