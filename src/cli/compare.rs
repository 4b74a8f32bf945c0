//! `qgemv compare`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::effort::percentage;
use super::export::Sink;
use super::{Status, Ui};
use crate::compare::Comparison;
use crate::output::comparison::{inventory, sections};
use crate::output::units::{at, counted};
use crate::output::{json, markdown, terminal};
use crate::record::{Row, SubjectKind, Verdict};
use crate::support::Observer;

const EXAMPLES: &str = "\
Examples:
  qgemv compare master.json branch.json
  qgemv compare master.json branch.json --markdown -     for a pull request
  qgemv compare master.json branch.json --fail-slower 2  for CI

The exit code is 1 if a row of the new run is wrong or failed, or is slower by
more than --fail-slower. Otherwise it is 2 if a run was interrupted, or if
--fail-slower cannot judge a token because the runs measured different work.
It is 3 if a line is above --fail-slower, but too noisy for a verdict.";

/// Say which kernels got faster or slower between two saved runs
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The run to compare against, saved with --json
    #[arg(value_name = "OLD.json")]
    old: PathBuf,
    /// The run to judge
    #[arg(value_name = "NEW.json")]
    new: PathBuf,
    /// Write the comparison as Markdown; - for standard output
    #[arg(long, value_name = "PATH")]
    markdown: Option<PathBuf>,
    /// Exit 1 if a line is slower, and by more than PCT percent
    #[arg(long, value_name = "PCT", value_parser = percentage, allow_negative_numbers = true)]
    fail_slower: Option<f64>,
    /// Show every line, however many there are
    #[arg(long)]
    verbose: bool,
}

pub(super) fn run(args: Args, ui: &Ui) -> Result<Status> {
    let (old, new) = (json::load(&args.old)?, json::load(&args.new)?);
    let inputs = [args.old, args.new];
    let sink = Sink::optional(&args.markdown, &inputs)?;
    let [old_name, new_name] = inputs.map(|path| path.display().to_string());

    let comparison = Comparison::of(&old, &new);
    comparison.warnings.iter().for_each(|own| ui.warn(own));
    ensure!(
        !comparison.lines.is_empty(),
        "{old_name} and {new_name} have nothing in common to compare.\n{}\n{}",
        inventory("old", &comparison.only_old),
        inventory("new", &comparison.only_new),
    );
    let (named_old, named_new) = ((&*old_name, &old), (&*new_name, &new));
    let sections = sections(&comparison, named_old, named_new, args.verbose);
    if sink != Some(Sink::Stdout) {
        ui.print(terminal::render(&sections))?;
    }
    if let Some(sink) = sink {
        sink.write(markdown::render(&sections).as_bytes(), ui)?;
    }
    let regressions = comparison.regressions(args.fail_slower);
    let unclear = comparison.above(args.fail_slower, Verdict::Unclear);
    if unclear > 0 {
        let lines = counted(unclear, "line");
        ui.warn(&format!(
            "noise hides whether {lines} above --fail-slower got slower"
        ));
    }
    let faults = new.rows.iter().filter(|row| row.outcome.is_fault()).count();
    if regressions + faults > 0 {
        ui.tell(&match regressions {
            0 => format!(
                "the new run is wrong or failed in {}",
                counted(faults, "row")
            ),
            _ => format!("found {}", counted(regressions, "regression")),
        });
        return Ok(Status::Fault);
    }
    for (name, run) in [named_old, named_new] {
        ensure!(
            !run.interrupted,
            "{name} was interrupted, so only a part was compared"
        );
    }
    // Fail if only the old run timed a token, as when the new run skipped it or used another depth.
    // Such a token has no line in the comparison, so `--fail-slower` would pass it unjudged.
    for key in (comparison.only_old.iter()).filter(|_| args.fail_slower.is_some()) {
        let is_like = |row: &Row| (row.subject.kind(), row.kernel_name()) == (key.kind, key.kernel);
        let is_token = matches!(key.kind, SubjectKind::Token | SubjectKind::Decode);
        ensure!(
            !is_token || !new.rows.iter().any(is_like),
            "--fail-slower cannot judge {}'s token{}, since the new run has no time for the same work",
            key.kernel,
            at(key.conditions.scenario())
        );
    }
    Ok(if unclear > 0 {
        Status::Unclear
    } else {
        Status::Fine
    })
}
