//! The flags that choose a run's outputs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::Ui;
use crate::files::Destination;
use crate::output::{Form, svg_files};
use crate::record::Run;
use crate::support::Observer;

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Outputs (PATH may be - for standard output)")]
pub struct DataArgs {
    /// Write every result as CSV
    #[arg(long, value_name = "PATH")]
    csv: Option<PathBuf>,
    /// Save the whole run, for `compare` and `report`
    #[arg(long, value_name = "PATH")]
    json: Option<PathBuf>,
}

#[derive(clap::Args, Default)]
pub struct ExportArgs {
    #[command(flatten)]
    data: DataArgs,
    /// Write the summary as Markdown
    #[arg(long, value_name = "PATH")]
    markdown: Option<PathBuf>,
    /// Write the report: one HTML page with charts, which needs no network
    #[arg(long, value_name = "PATH")]
    html: Option<PathBuf>,
    /// Write the report's charts into this folder
    #[arg(long, value_name = "DIR")]
    svg: Option<PathBuf>,
    /// Show every table in the summary, and add every row to the Markdown
    #[arg(long)]
    verbose: bool,
}

impl DataArgs {
    /// For a command that has no other outputs.
    pub(super) fn alone(&self) -> ExportArgs {
        let (data, rest) = (self.clone(), ExportArgs::default());
        ExportArgs { data, ..rest }
    }
}

impl ExportArgs {
    /// Makes sure that every output can be written, and that none is one of `inputs`.
    pub(super) fn check(&self, inputs: &[PathBuf]) -> Result<Exports> {
        let charts = (self.svg.as_ref()).map(|path| ChartFolder::check(path, inputs));
        let charts = charts.transpose()?;
        // The JSON goes first, since all the others can be made from it.
        let asked = [
            ("--json", Form::Json, &self.data.json),
            ("--csv", Form::Csv, &self.data.csv),
            ("--markdown", Form::Markdown, &self.markdown),
            ("--html", Form::Html, &self.html),
        ];
        let mut outputs: Vec<Output> = Vec::new();
        for (flag, form, path) in asked {
            let Some(path) = path else { continue };
            let sink = Sink::check(path, inputs)?;
            let earlier = outputs
                .iter()
                .find(|taken| taken.sink == sink)
                .map(|taken| taken.flag);
            let charts = charts.as_ref().filter(|charts| charts.claims(&sink));
            if let Some(earlier) = earlier.or(charts.map(|_| "--svg")) {
                let place = match sink {
                    Sink::Stdout => "standard output".into(),
                    Sink::File(_) => path.display().to_string(),
                };
                bail!("{earlier} and {flag} would both write to {place}");
            }
            outputs.push(Output { flag, form, sink });
        }
        if outputs.iter().all(|output| output.sink != Sink::Stdout) {
            outputs.push(Output {
                flag: "the summary",
                form: Form::Summary,
                sink: Sink::Stdout,
            });
        }
        Ok(Exports {
            outputs,
            charts,
            verbose: self.verbose,
        })
    }
}

/// A run's checked outputs, no two of which write to the same place.
pub struct Exports {
    outputs: Vec<Output>,
    charts: Option<ChartFolder>,
    verbose: bool,
}

struct Output {
    flag: &'static str,
    form: Form,
    sink: Sink,
}

impl Exports {
    /// Writes every output, and prints the summary unless an output takes standard output. An
    /// output that fails does not stop the others. A run with no result replaces no file.
    pub(super) fn write(mut self, run: &Run, ui: &Ui) -> Result<()> {
        let is_kept = |path: &Path| {
            let kept = !run.has_results() && path.exists();
            if kept {
                ui.warn(&format!(
                    "nothing was measured, so {} is left as it was",
                    path.display()
                ));
            }
            kept
        };
        self.outputs.retain(|output| match &output.sink {
            Sink::File(file) if !file.is_stream() => !is_kept(file.path()),
            _ => true,
        });
        self.charts.take_if(|charts| is_kept(&charts.path));
        self.write_several(std::slice::from_ref(run), &[], ui)
    }

    /// Writes every output for one or more runs. If the runs were loaded from `files`, they are
    /// saved already, and so Ctrl-C stops the writing.
    pub(super) fn write_several(&self, runs: &[Run], files: &[PathBuf], ui: &Ui) -> Result<()> {
        for Output { flag, form, .. } in &self.outputs {
            let fits = runs.len() == 1 || form.takes_several_runs();
            ensure!(
                fits,
                "{flag} holds one run; only --html and --svg take several"
            );
            if *form == Form::Csv && runs[0].rows.is_empty() && runs[0].pairings.is_none() {
                ui.warn("this run has no rows for the CSV; --json holds its roofs and probes");
            }
        }
        let write =
            |own: &Output| (own.sink).write(&own.form.render(runs, files, self.verbose)?, ui);
        let goes_on = || files.is_empty() || !ui.interrupted();
        let mut results = Vec::from_iter(self.outputs.iter().take_while(|_| goes_on()).map(write));
        if let Some(charts) = self.charts.as_ref().filter(|_| goes_on()) {
            results.push(charts.write(svg_files(runs, files), ui));
        }
        all_succeeded(results)
    }
}

/// One error that tells of every failure among `results`.
fn all_succeeded(results: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let errors = results.into_iter().filter_map(Result::err);
    let errors: Vec<_> = errors.map(|error| format!("{error:#}")).collect();
    ensure!(errors.is_empty(), errors.join("\n"));
    Ok(())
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

    /// The sink of a flag that may be absent.
    pub(super) fn optional(path: &Option<PathBuf>, inputs: &[PathBuf]) -> Result<Option<Self>> {
        path.as_ref()
            .map(|path| Self::check(path, inputs))
            .transpose()
    }

    pub(super) fn write(&self, content: &[u8], ui: &Ui) -> Result<()> {
        match self {
            Self::Stdout => ui.print(content),
            Self::File(file) => file.write(|out| Ok(out.write_all(content)?)),
        }
    }
}

/// The folder of `--svg`, which is made when there is something to put in it.
struct ChartFolder {
    path: PathBuf,
    inputs: Vec<PathBuf>,
}

impl ChartFolder {
    fn check(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        let is_folder = path != Path::new("-") && (path.is_dir() || !path.exists());
        ensure!(
            is_folder,
            "--svg needs a folder, and {} is not one",
            path.display()
        );
        let path = if path.exists() {
            Destination::check(&path.join("ladder.svg"), inputs)?;
            path.canonicalize()?
        } else {
            // If a file can be made at this path, so can a folder.
            Destination::check(path.components().as_path(), inputs)?
                .path()
                .to_owned()
        };
        Ok(Self {
            path,
            inputs: inputs.to_vec(),
        })
    }

    /// Whether the folder, or a chart in it, could take the place of `sink`.
    fn claims(&self, sink: &Sink) -> bool {
        let Sink::File(file) = sink else { return false };
        let path = file.path();
        let is_chart = path.extension().is_some_and(|extension| extension == "svg");
        path == self.path || (is_chart && path.parent() == Some(&self.path))
    }

    fn write(&self, files: Vec<(String, String)>, ui: &Ui) -> Result<()> {
        if files.is_empty() {
            ui.warn("there is nothing for --svg to draw");
            return Ok(());
        }
        fs::create_dir_all(&self.path)
            .with_context(|| format!("cannot make {}", self.path.display()))?;
        all_succeeded(files.iter().map(|(name, svg)| {
            Sink::check(&self.path.join(name), &self.inputs)?.write(svg.as_bytes(), ui)
        }))
    }
}
