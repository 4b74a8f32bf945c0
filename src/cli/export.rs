//! The flags that choose a run's outputs.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::Ui;
use crate::destination::Destination;
use crate::output::Form;
use crate::record::Run;

const HEADING: &str = "Outputs (PATH may be - for standard output)";

#[derive(clap::Args)]
pub struct ExportArgs {
    /// Write every row as CSV
    #[arg(long, value_name = "PATH", help_heading = HEADING)]
    csv: Option<PathBuf>,
    /// Save the whole run, for `compare` and `report`
    #[arg(long, value_name = "PATH", help_heading = HEADING)]
    json: Option<PathBuf>,
    /// Write the summary and every row as Markdown
    #[arg(long, value_name = "PATH", help_heading = HEADING)]
    markdown: Option<PathBuf>,
}

/// Where one output goes.
#[derive(PartialEq)]
pub(super) enum Sink {
    Stdout,
    File(Destination),
}

impl Sink {
    pub(super) fn check(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        if path == Path::new("-") || path == Path::new("/dev/stdout") {
            return Ok(Self::Stdout);
        }
        Destination::check(path, inputs).map(Self::File)
    }

    pub(super) fn write(&self, content: &[u8], ui: &Ui) -> Result<()> {
        match self {
            Self::Stdout => ui.print(content),
            Self::File(file) => file.write(|out| Ok(out.write_all(content)?)),
        }
    }
}

/// The outputs of a run, each with a place of its own.
pub struct Exports {
    outputs: Vec<(Form, Sink)>,
}

impl ExportArgs {
    /// Makes sure that every output can be written, and that none is one of `inputs`.
    pub(super) fn check(&self, inputs: &[PathBuf]) -> Result<Exports> {
        // The JSON goes first, since all the others can be made from it.
        let asked = [
            ("--json", Form::Json, &self.json),
            ("--csv", Form::Csv, &self.csv),
            ("--markdown", Form::Markdown, &self.markdown),
        ];
        let (mut flags, mut outputs) = (Vec::new(), Vec::<(Form, Sink)>::new());
        for (flag, form, path) in asked {
            let Some(path) = path else { continue };
            let sink = Sink::check(path, inputs)?;
            if let Some(rival) = outputs.iter().position(|(_, taken)| *taken == sink) {
                let place = match sink {
                    Sink::Stdout => "standard output".into(),
                    Sink::File(_) => path.display().to_string(),
                };
                bail!("{} and {flag} would both write to {place}", flags[rival]);
            }
            flags.push(flag);
            outputs.push((form, sink));
        }
        if outputs.iter().all(|(_, sink)| *sink != Sink::Stdout) {
            outputs.push((Form::Summary, Sink::Stdout));
        }
        Ok(Exports { outputs })
    }
}

impl Exports {
    /// Writes every output, and prints the summary unless one of them takes standard output. One
    /// that fails does not stop the others.
    pub(super) fn write(&self, run: &Run, ui: &Ui) -> Result<()> {
        let write = |(form, sink): &(Form, Sink)| sink.write(&form.render(run)?, ui);
        let errors = self.outputs.iter().filter_map(|output| write(output).err());
        let errors: Vec<_> = errors.map(|error| format!("{error:#}")).collect();
        if !errors.is_empty() {
            bail!(errors.join("\n"));
        }
        Ok(())
    }
}
