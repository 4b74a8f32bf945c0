//! The flags that choose a run's outputs.

use std::path::PathBuf;

use anyhow::Result;

use super::Ui;
use crate::record::Run;

#[derive(clap::Args)]
pub struct ExportArgs {}

pub struct Exports;

impl ExportArgs {
    /// Makes sure that every output can be written, and that none is one of `inputs`.
    pub(super) fn check(&self, _inputs: &[PathBuf]) -> Result<Exports> {
        Ok(Exports)
    }
}

impl Exports {
    /// Writes every output, and prints the summary unless one of them takes standard output.
    pub(super) fn write(&self, run: &Run, ui: &Ui) -> Result<()> {
        ui.print(serde_json::to_vec(run)?)
    }
}
