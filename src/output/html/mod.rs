//! The HTML report: one self-contained page.

mod headline;
mod rows;

use super::analysis::{Analysis, BEST_KERNEL, grouped};
use super::chart::{self, Chart, Choices, curves, heat, rankings};
use super::document::{Block, Detail::Full, Section};
use super::markup::{div, element, escape, leaf, leaves};
use super::summary::{
    self, builds, causes, decode, device, gaps, kernels, probes, runs, sweeps, tensors, token,
};
use super::table::{Column, Table};
use super::units;

/// The page for one or more runs.
pub fn render(analyses: &[Analysis]) -> String {
    let (title, mut body) = match analyses {
        [only] => (only.name.clone(), String::new()),
        _ => {
            let title = format!("{} side by side", units::counted(analyses.len(), "run"));
            (title.clone(), side_by_side(&title, analyses))
        }
    };
    body.extend(analyses.iter().map(article));
    format!(
        include_str!("page.html"),
        title = escape(&title),
        light = [include_str!("page.css"), chart::LIGHT].concat(),
        dark = [include_str!("dark.css"), chart::DARK].concat(),
        body = body,
        script = include_str!("page.js"),
    )
}

fn side_by_side(title: &str, analyses: &[Analysis]) -> String {
    let tabs = (1..).zip(analyses).map(|(number, analysis)| {
        let link = format!(r##"a href="#run-{number}""##);
        leaf(&link, &format!("{number}. {}", analysis.name))
    });
    let tabs = String::from_iter(tabs);
    leaf("h1", title)
        + &picture(rankings::devices(analyses))
        + &card(runs::side_by_side(analyses))
        + &element(r#"nav class="tabs" aria-label="Runs""#, &tabs)
}

fn article(analysis: &Analysis) -> String {
    let run = analysis.run;
    let probes = (run.probes.iter()).map(|own| picture(curves::probe(run, own)));
    let (whose, shapes) = analysis.focus();
    let best = tensors::shapes(analysis, BEST_KERNEL, &analysis.shapes);
    let larger = analysis.larger.iter().map(|at| {
        let title = format!(
            "The tables at {}",
            units::with_depth(at.conditions.scenario())
        );
        let cards = String::from_iter(summary::of_batch(at, Full).into_iter().map(card));
        element(
            r#"details class="card""#,
            &(leaf("summary", &title) + &cards),
        )
    });
    let first = ["Speed", "Batches"][usize::from(analysis.decodes.is_empty())];
    let parts = analysis
        .decodes
        .iter()
        .map(|own| folded(decode::parts(analysis, own)));
    let pairs = builds::pairings(analysis, Full).filter(|_| analysis.decodes.is_empty());
    let contents = [
        (first, card(decode::tokens(analysis))),
        (first, picture(chart::decode::depths(analysis))),
        (first, picture(chart::decode::drafts(analysis))),
        (
            first,
            chooser("batch", "Measured", curves::batches(analysis)),
        ),
        (first, card(sweeps::batches(analysis))),
        (first, larger.collect()),
        ("Depth", card(summary::depth::table(analysis, Full))),
        ("Parts", picture(chart::decode::parts(analysis))),
        ("Parts", parts.collect()),
        ("Parts", picture(chart::decode::timeline(analysis))),
        ("Layers", chooser("heat", "Kernel", heat::maps(analysis))),
        ("Logits", card(decode::logits(analysis))),
        ("Ladder", picture(rankings::ladder(analysis))),
        ("Ladder", folded(kernels::ladder(analysis, Full))),
        ("Ladder", folded(kernels::ideas(analysis))),
        ("Ladder", card(kernels::type_ranking(analysis))),
        (
            "Threads",
            chooser("cores", "Measured", curves::threads(analysis)),
        ),
        ("Threads", card(sweeps::threads(analysis))),
        ("Shapes", chooser("size", "Type", curves::size(analysis))),
        ("Shapes", card(tensors::shapes(analysis, whose, shapes))),
        ("Shapes", folded(best.filter(|_| whose != BEST_KERNEL))),
        ("Shapes", card(pairs) + &card(causes::diagnosis(analysis))),
        ("Shapes", picture(curves::roofline(analysis))),
        ("Token", picture(rankings::time(analysis))),
        ("Token", picture(rankings::token(analysis))),
        ("Token", folded(token::replay(analysis, Full))),
        ("Roof", card(device::roofs(analysis))),
        ("Probes", probes.collect()),
        ("Probes", card(probes::findings(run))),
        ("Energy", card(causes::energy(analysis))),
        ("Rows", rows::render(run)),
    ];
    let mut markup = headline::render(analysis);
    let alerts = card(gaps::faults(run)) + &card(gaps::warnings(run));
    markup += &div("alerts", &alerts);
    let pair = card(Some(device::setup(analysis, Full))) + &card(gaps::coverage(analysis, Full));
    markup += &div("pair", &pair);
    let contents = contents.into_iter().filter(|own| !own.1.is_empty());
    for (title, chapter) in grouped(contents, |own| own.0) {
        let content = String::from_iter(chapter.into_iter().map(|own| own.1));
        markup += &element("section", &(leaf("h2", title) + &content));
    }
    let origin = format!(
        "Measured by qgemv {} with the {} command, seed {}.",
        run.version, run.command, run.settings.seed
    );
    markup += &leaf("footer", &origin);
    element(r#"article class="run""#, &markup)
}

/// Charts with a menu of their names. The first is shown; the others wait in templates, which cost
/// the browser little.
fn chooser(class: &str, label: &str, charts: Choices) -> String {
    let Some((_, first)) = charts.first() else {
        return String::new();
    };
    let mut markup = element("figure", &first.inline());
    if charts.len() > 1 {
        let options = leaves("option", charts.iter().map(|(name, _)| name));
        let menu = element(r#"select autocomplete="off""#, &options);
        let menu = element("label", &format!("{label} {menu}"));
        markup = div("controls", &menu) + &markup;
        for (_, chart) in &charts {
            markup += &element("template", &chart.inline());
        }
    }
    div(&format!("chooser {class}"), &markup)
}

fn picture(chart: Option<Chart>) -> String {
    chart.map_or(String::new(), |chart| element("figure", &chart.inline()))
}

fn card(section: Option<Section>) -> String {
    boxed(section, r#"div class="card""#, "h3")
}

/// A card that opens on a click, for figures that a chart already shows.
fn folded(section: Option<Section>) -> String {
    boxed(section, r#"details class="card""#, "summary")
}

fn boxed(section: Option<Section>, tag: &str, title_tag: &str) -> String {
    let content = |own: Section| leaf(title_tag, &own.title) + &blocks(&own);
    section.map_or(String::new(), |own| element(tag, &content(own)))
}

fn blocks(section: &Section) -> String {
    let block = |block: &Block| match block {
        Block::Text(text) => leaf("p", text),
        Block::List(items) => element("ul", &leaves("li", items)),
        Block::Table(cells) => table(cells),
    };
    section.blocks.iter().map(block).collect()
}

fn table(table: &Table) -> String {
    let line = |tag: &str, texts: &[String]| {
        let cell = |(text, column): (&String, &Column)| match column.numeric {
            true => leaf(&format!(r#"{tag} class="number""#), text),
            false => leaf(tag, text),
        };
        let cells: String = texts.iter().zip(&table.columns).map(cell).collect();
        element("tr", &cells) + "\n"
    };
    let headings = Vec::from_iter(table.columns.iter().map(|column| column.heading.clone()));
    let body: String = table.rows.iter().map(|row| line("td", row)).collect();
    let parts = element("thead", &line("th", &headings)) + &element("tbody", &body);
    div("scroll", &element("table", &parts))
}
