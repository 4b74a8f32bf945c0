//! Everything that is rendered from a [`Run`].
//!
//! `analysis` computes the aggregates, `summary` puts them into the words and tables of a
//! `document`, and the terminal, Markdown and HTML each show that document in their own way.

mod analysis;
pub mod comparison;
mod csv;
mod document;
pub mod json;
pub mod markdown;
mod summary;
mod table;
pub mod terminal;
pub mod units;

use anyhow::Result;

use crate::record::Run;
use analysis::Analysis;

pub use csv::csv_cell;
pub use table::Table;

/// A form in which a run is written out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Summary,
    Csv,
    Json,
    Markdown,
}

impl Form {
    pub fn render(self, run: &Run) -> Result<Vec<u8>> {
        let summary = || summary::of(&Analysis::of(run));
        Ok(match self {
            Self::Summary => terminal::render(&summary()).into(),
            Self::Csv => csv::render(run)?,
            Self::Json => json::render(run)?,
            Self::Markdown => {
                let mut sections = summary();
                sections.extend(summary::every_row(run));
                markdown::render(&sections).into()
            }
        })
    }
}
