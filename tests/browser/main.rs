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
        lead.contains("65.8% of the roof") && lead.contains("1.40 times as fast (1.34"),
        "{lead}"
    );
    assert_eq!(browser.texts(".tile b"), ["65.8", "56.7", "92.0", "3000"]);
    assert_eq!(
        browser.texts("#chapters a"),
        [
            "Layers", "Ladder", "Shapes", "Token", "Probes", "Energy", "Rows"
        ]
    );

    let cells = || browser.texts(".heat figure rect title");
    assert_eq!(cells().len(), 561);
    assert!(cells()[0].starts_with("blk.0.attn_q, ggml"));
    browser.click(".heat option:nth-child(2)");
    assert!(cells()[0].starts_with("blk.0.attn_q, overlap"));
    assert_eq!(browser.texts(".losses tbody tr").len(), 3);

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
    browser.click(".tabs a:last-child");
    for selector in ["h1", ".rows td", ".heat svg title", ".tile .label"] {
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
        assert!(!browser.texts("svg > .title").is_empty());
        assert!(browser.texts("parsererror, img").is_empty());
    }
}

/// The text of whatever is shown and sticks out of its chart, or of the window.
const CUT_OFF: &str = "[...document.querySelectorAll(SELECTOR)].filter(node => {
    const box = node.getBoundingClientRect();
    const frame = (node.ownerSVGElement ?? document.documentElement).getBoundingClientRect();
    return box.width && (box.left < frame.left || box.right > frame.right);
}).map(node => node.textContent.slice(0, 60))";

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn nothing_is_cut_off_on_a_phone_or_on_paper() {
    let (browser, _folder) = report(&[Saved::full(48)]);
    let cut_off = |selector| browser.eval(&CUT_OFF.replace("SELECTOR", selector));
    browser.resize("print", 700, 1000);
    assert_eq!(cut_off("'svg, text, table'"), json!([]));
    browser.resize("screen", 390, 700);
    assert_eq!(cut_off("'svg, text, .card, .tile'"), json!([]));
    let shrunk =
        "[...document.querySelectorAll('figure .narrow')].some(svg => svg.clientWidth < 345)";
    assert_eq!(browser.eval(shrunk), false);

    assert_eq!(browser.texts(".tile .label")[0], "llama.cpp: ggml");
    let bottom = "document.querySelectorAll('.tile b')[0].getBoundingClientRect().bottom";
    assert!(browser.eval(bottom).as_f64().unwrap() < 700.0);
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_decode_page_fits_a_phone_and_its_tabs_stay_in_sight() {
    let saved = include_str!("../release/874c46f/decode.json");
    let run = || Saved(serde_json::from_str(saved).unwrap());
    let (browser, _folder) = report(&[run(), run()]);
    browser.resize("screen", 390, 700);
    browser.click(".tabs a:last-child");
    let top = browser.eval("document.querySelector('.tabs').getBoundingClientRect().top");
    assert!((0.0..700.0).contains(&top.as_f64().unwrap()), "{top}");
    let cut_off = CUT_OFF.replace("SELECTOR", "'svg, text, #chapters a'");
    assert_eq!(browser.eval(&cut_off), json!([]));
    let labels = browser.texts(".run:not([hidden]) figure .narrow text");
    assert!(
        labels.len() > 20 && !labels.concat().contains('…'),
        "{labels:?}"
    );
    let hidden = "[...document.querySelectorAll('.run:not([hidden]) div.card:not(.rows) .scroll')]
        .filter(box => box.scrollWidth > box.clientWidth).map(box => box.textContent)";
    assert_eq!(browser.eval(hidden), json!([]));
    let tables = browser.texts(".run:not([hidden]) div.card:not(.rows) table");
    let verdicts = tables.iter().filter(|own| own.contains("faster"));
    assert_eq!(verdicts.count(), 1, "{tables:?}");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn links_reloads_and_back_show_the_run_that_they_name() {
    let (browser, _folder) = report(&[Saved::full(1), Saved::full(2)]);
    let shown = || browser.texts(".run:not([hidden]) h1").remove(0);
    browser.click(".tabs a:last-child");
    browser.click("#chapters a:last-child");
    browser.press("refresh");
    assert_eq!(shown(), "toy on Test GPU (1.json)");
    let top = browser.eval("document.getElementById('rows-2').getBoundingClientRect().top");
    assert!((0.0..450.0).contains(&top.as_f64().unwrap()), "{top}");
    browser.press("back");
    browser.press("back");
    assert_eq!(shown(), "toy on Test GPU (0.json)");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn the_table_shows_what_its_controls_say() {
    let (browser, folder) = report(&[Saved::full(2)]);
    let scroller = "document.querySelector('.rows .scroll')";
    for control in [".rows th button", ".rows option[value=hot]"] {
        browser.eval(&format!("{scroller}.scrollTop = 500"));
        browser.click(control);
        assert_eq!(browser.eval(&format!("{scroller}.scrollTop")), 0);
    }
    browser.type_into(".rows input", "ffn_up");
    browser.open(&folder.path().join("charts/ladder.svg"));
    browser.press("back");
    let filters = "[...document.querySelectorAll('.rows input, .rows select')].map(node => node.value).join('')";
    let rows = match browser.eval(filters).as_str().unwrap() {
        "" => "Showing 100 of 499 rows",
        _ => "Showing 32 of 32 rows",
    };
    assert_eq!(browser.texts(".rows output"), [rows]);
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn the_charts_point_to_what_matters() {
    let mut run = Saved::full(48);
    for row in run.0["rows"].as_array_mut().unwrap() {
        if row["role"] == "attn_k" && row["kernel"] == "ggml" {
            row["us"] = json!(5000.0);
        }
    }
    let probe = &mut run.0["probes"][0];
    probe["findings"][0] = json!({"name": "L2 size", "value": 50 << 20, "unit": "bytes"});
    probe["y_label"] = json!("W or °C");
    let series = |name| json!({"name": name, "points": [[1 << 20, 40], [1 << 30, 50]]});
    probe["series"] = json!([series("power, W"), series("temperature, °C")]);
    let (browser, _folder) = report(&[run]);

    assert_eq!(
        browser.texts(".heat .wide :is(.on-dark, .on-light)").len(),
        48 * 7 + 1
    );

    assert_eq!(
        browser.texts(".wide[aria-label^=Where] .strong")[0],
        "attn_k"
    );

    let probe = ".wide[aria-label='Latency by footprint']";
    assert_eq!(
        browser.texts(&format!("{probe} text[transform]")),
        ["W", "°C"]
    );
    assert!(browser.texts(probe)[0].contains("The dashed lines mark L2 size: 50 MiB."));
    let on_top = browser.texts(".wide[aria-label=Roofline] path title").pop();
    assert!(on_top.unwrap().starts_with("q4_0, ggml"));
}
