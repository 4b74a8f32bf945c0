//! `qgemv report`.

use std::path::PathBuf;

use anyhow::Result;

use super::export::ExportArgs;
use super::{Status, Ui};
use crate::output::json;

const EXAMPLES: &str = "\
Examples:
  qgemv report run.json                              the summary again
  qgemv report run.json --html run.html              a page that needs no network
  qgemv report h100.json h200.json --html both.html  devices side by side
  qgemv report run.json --svg charts --csv run.csv";

/// Make the summary, the HTML report or a CSV from saved runs. This needs no device
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Runs saved with --json. Only --html and --svg take several
    #[arg(value_name = "RUN.json", required = true)]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    export: ExportArgs,
}

pub(super) fn run(args: Args, ui: &Ui) -> Result<Status> {
    let runs = args.runs.iter().map(|path| json::load(path));
    let runs = runs.collect::<Result<Vec<_>>>()?;
    args.export
        .check(&args.runs)?
        .write_several(&runs, &args.runs, ui)?;
    Ok(Status::Fine)
}
