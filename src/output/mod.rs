//! Everything that is rendered from a [`Run`].
//!
//! `analysis` computes the aggregates. `summary` puts them into the words and tables of a
//! `document`, and `chart` draws them; the terminal, Markdown and HTML each show those in their own
//! way.

mod analysis;
mod chart;
pub mod comparison;
mod csv;
mod document;
mod html;
pub mod json;
pub mod markdown;
mod markup;
mod summary;
mod table;
pub mod terminal;
pub mod units;

use anyhow::Result;

use crate::record::Run;
use analysis::Analysis;

pub use csv::csv_cell;
pub use table::Table;

/// A form in which runs are written out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Summary,
    Csv,
    Json,
    Markdown,
    Html,
}

impl Form {
    pub fn takes_several_runs(self) -> bool {
        matches!(self, Self::Summary | Self::Html)
    }

    /// There must be one run, or where the form takes them, several.
    pub fn render(self, runs: &[Run]) -> Result<Vec<u8>> {
        let analyses = || runs.iter().map(Analysis::of).collect::<Vec<_>>();
        let summary = || match &analyses()[..] {
            [only] => summary::of(only),
            several => summary::runs::side_by_side(several).into_iter().collect(),
        };
        Ok(match self {
            Self::Summary => terminal::render(&summary()).into(),
            Self::Csv => csv::render(&runs[0])?,
            Self::Json => json::render(&runs[0])?,
            Self::Markdown => {
                let mut sections = summary();
                sections.extend(summary::every_row(&runs[0]));
                markdown::render(&sections).into()
            }
            Self::Html => html::render(&analyses()).into(),
        })
    }
}

/// The name and content of each chart's file. With several runs, a name begins with its run's
/// number.
pub fn svg_files(runs: &[Run]) -> Vec<(String, String)> {
    let analyses: Vec<_> = runs.iter().map(Analysis::of).collect();
    let several = runs.len() > 1;
    let mut files = Vec::new();
    for (index, analysis) in analyses.iter().enumerate() {
        let prefix = if several {
            format!("{}-", index + 1)
        } else {
            String::new()
        };
        let charts = chart::all(analysis).into_iter();
        files.extend(charts.map(|(name, chart)| (format!("{prefix}{name}.svg"), chart.file())));
    }
    let devices = chart::rankings::devices(&analyses).filter(|_| several);
    files.extend(devices.map(|chart| ("devices.svg".into(), chart.file())));
    files
}
