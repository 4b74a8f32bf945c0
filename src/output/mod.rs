//! Everything that is rendered from a [`Run`].
//!
//! `analysis` computes the aggregates. `summary` puts them into the words and tables of a
//! `document`, and `chart` draws them; the terminal, Markdown and HTML each show those in their own
//! way.

mod ab;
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

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::record::Run;
use crate::support::distinct;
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

    /// Renders `runs`, which must be a single run unless this form takes several. `files` are the
    /// paths that the runs were loaded from.
    pub fn render(self, runs: &[Run], files: &[PathBuf], verbose: bool) -> Result<Vec<u8>> {
        if let [run] = runs
            && let Some(pairings) = run.pairings.as_ref().filter(|_| run.command == "ab")
        {
            return match self {
                Self::Summary | Self::Markdown => Ok(ab::render(run, pairings).into()),
                Self::Csv => csv::pairings(run, pairings),
                Self::Json => json::render(run),
                Self::Html => anyhow::bail!("a run of `ab` has a table, and no page"),
            };
        }
        let analyses = || analyses(runs, files);
        let summary = || match &analyses()[..] {
            [only] => terminal::fitted(verbose, |detail| summary::of(only, detail)),
            several => summary::runs::side_by_side(several).into_iter().collect(),
        };
        Ok(match self {
            Self::Summary => terminal::render(&summary()).into(),
            Self::Csv => csv::rows(&runs[0])?,
            Self::Json => json::render(&runs[0])?,
            Self::Markdown => {
                let mut sections = summary();
                sections.extend(verbose.then(|| summary::every_row(&runs[0])).flatten());
                markdown::render(&sections).into()
            }
            Self::Html => html::render(&analyses()).into(),
        })
    }
}

/// The name and content of each chart's file. With several runs, a name begins with its run's
/// number.
pub fn svg_files(runs: &[Run], files: &[PathBuf]) -> Vec<(String, String)> {
    let analyses = analyses(runs, files);
    let several = runs.len() > 1;
    let mut files = Vec::new();
    for (index, analysis) in analyses.iter().enumerate() {
        let prefix = summary::cell(several.then_some(index + 1), |number| format!("{number}-"));
        let charts = chart::all(analysis).into_iter();
        files.extend(charts.map(|(name, chart)| (format!("{prefix}{name}.svg"), chart.file())));
    }
    let devices = chart::rankings::devices(&analyses).filter(|_| several);
    files.extend(devices.map(|chart| ("devices.svg".into(), chart.file())));
    files
}

/// Analyses each run. Runs of one model on one device get the shortest end of their file's path
/// that tells them apart added to their names.
fn analyses<'a>(runs: &'a [Run], files: &[PathBuf]) -> Vec<Analysis<'a>> {
    let name = |index: usize, depth: usize| {
        let subject = summary::device::subject(&runs[index]);
        let parts: Vec<_> = files.get(index).into_iter().flatten().collect();
        match PathBuf::from_iter(&parts[parts.len().saturating_sub(depth)..]) {
            end if end == Path::new("") => subject,
            end => format!("{subject} ({})", end.display()),
        }
    };
    let names = |depth| Vec::from_iter((0..runs.len()).map(|index| name(index, depth)));
    let depth = (0..4).find(|&depth| distinct(names(depth)).len() == runs.len());
    let named = runs.iter().zip(names(depth.unwrap_or(1)));
    named.map(|(run, name)| Analysis::of(run, name)).collect()
}
