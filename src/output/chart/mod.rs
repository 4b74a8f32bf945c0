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
use crate::record::Origin;
use canvas::Canvas;

pub use canvas::{Chart, DARK, LIGHT};

/// Every chart that a run has data for, under a file stem that never changes.
pub fn all(analysis: &Analysis) -> Vec<(String, Chart)> {
    let heat = heat::maps(analysis).into_iter().next();
    let time = rankings::times(analysis).into_iter().next();
    let charts = [
        ("ladder", rankings::ladder(analysis)),
        ("token", rankings::token(analysis)),
        ("heatmap", heat.map(|(_, chart)| chart)),
        ("size", curves::size(analysis)),
        ("roofline", curves::roofline(analysis)),
        ("time", time.map(|(_, chart)| chart)),
        ("decode", decode::parts(analysis)),
        ("timeline", decode::timelines(analysis).into_iter().next()),
        ("threads", curves::threads(analysis)),
        ("energy", rankings::energy(analysis)),
        ("roof", rankings::roof(analysis)),
    ];
    let charts = charts
        .into_iter()
        .filter_map(|(name, chart)| Some((name.to_owned(), chart?)));
    let probes = analysis.run.probes.iter().filter_map(|probe| {
        // The name comes from a file, and must not choose a folder.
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

/// The colour and the name of those whose kernels have this origin.
pub fn legend_of(origin: Origin) -> (usize, &'static str) {
    match origin {
        Origin::Ladder | Origin::Best | Origin::ReadOnly => (0, "qgemv"),
        Origin::Ggml => (1, "llama.cpp"),
        Origin::User => (2, "your kernel"),
        Origin::Triton => (3, "Triton"),
        Origin::Cublas => (4, "cuBLAS, on f16 bytes"),
    }
}
