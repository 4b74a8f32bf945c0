//! A run's charts, as SVG for the page and for files.

mod axis;
mod bars;
mod canvas;
pub mod curves;
pub mod decode;
pub mod heat;
mod plot;
pub mod rankings;

use super::analysis::Analysis;
use super::summary::conditions;
use super::units::legend_of;
use canvas::Canvas;

pub use canvas::{Chart, DARK, LIGHT};

/// Named charts of one kind, of which the page shows one at a time.
pub type Choices = Vec<(String, Chart)>;

/// Every chart that a run has data for, under a file stem that never changes.
pub fn all(analysis: &Analysis) -> Vec<(String, Chart)> {
    let first = |charts: Choices| charts.into_iter().next().map(|(_, chart)| chart);
    let charts = [
        ("ladder", rankings::ladder(analysis)),
        ("token", rankings::token(analysis)),
        ("heatmap", first(heat::maps(analysis))),
        ("batch", first(curves::batches(analysis))),
        ("size", first(curves::size(analysis))),
        ("roofline", curves::roofline(analysis)),
        ("time", rankings::time(analysis)),
        ("decode", decode::parts(analysis)),
        ("depth", decode::depths(analysis)),
        ("draft", decode::drafts(analysis)),
        ("timeline", decode::timeline(analysis)),
        ("threads", first(curves::threads(analysis))),
    ];
    let charts = charts
        .into_iter()
        .filter_map(|(name, chart)| Some((name.to_owned(), chart?)));
    let probes = analysis.run.probes.iter().filter_map(|probe| {
        // The name comes from a loaded file, so it must not be able to point into another folder.
        let name = probe
            .name
            .replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        Some((format!("probe-{name}"), curves::probe(analysis.run, probe)?))
    });
    charts.chain(probes).collect()
}

/// A canvas that says what its figures are of, since a chart may be shown alone.
fn sheet(analysis: &Analysis, title: &str) -> Canvas {
    let subtitle = format!("{} ({})", analysis.name, conditions(analysis));
    Canvas::new(title, &subtitle)
}
