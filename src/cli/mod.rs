//! The command line. Nothing outside this module prints or knows clap.

mod ab;
mod check;
mod compare;
mod decode;
mod depth;
mod device;
mod effort;
mod export;
mod fetch;
mod inspect;
mod list;
mod measure;
mod patch;
mod probe;
mod report;
mod source;
mod synth;
mod ui;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::external;
use crate::quant::Types;
use crate::support::{Interrupted, Observer};
use ui::Ui;

/// How a command ended; its value is the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Fine = 0,
    /// A kernel was wrong or failed, or a comparison found a regression.
    Fault = 1,
    /// Bad input or usage, or nothing could be measured. Every error but an interruption gives this code.
    BadInput = 2,
    /// `ab` or `compare` could not tell whether there is a regression, or `decode` whether a build is right.
    Unclear = 3,
    Interrupted = 130,
}

/// Measures how far each layer of a GGUF model is from the speed of the device's memory.
///
/// The roof is the highest rate at which qgemv can read that memory. The rungs are qgemv's own
/// kernels, from the simplest to the fastest. Times are cold: no cache holds the weights.
#[derive(Parser)]
#[command(version, max_term_width = 100)]
#[command(after_help = "Examples:
  qgemv model smollm2-135m                         find the slow layers of a model
  qgemv ab master/build build                      validate a branch of llama.cpp
  qgemv decode model.gguf --ggml llama.cpp/build   see where a token's time goes
  qgemv check --cu mine.cu                         check a kernel of your own
  qgemv patch llama.cpp | git -C llama.cpp apply   speed up llama.cpp

Exit codes:
  0    all is well
  1    a kernel was wrong or failed, or ab or compare found a regression
  2    the input was bad, or nothing could be measured
  3    ab, compare or decode could not tell
  130  the run was interrupted")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Model(measure::ModelCommand),
    Token(measure::TokenCommand),
    Decode(decode::Args),
    Ab(ab::Args),
    Shape(measure::ShapeCommand),
    Check(check::Args),
    Patch(patch::Args),
    Roof(measure::RoofCommand),
    Probe(probe::Args),
    Inspect(inspect::Args),
    Fetch(fetch::Args),
    Synth(synth::Args),
    Compare(compare::Args),
    Report(report::Args),
    List(list::Args),
    /// Print a completion script for a shell
    #[command(
        after_help = "Example:\n  qgemv completions bash > ~/.local/share/bash-completion/completions/qgemv"
    )]
    Completions {
        shell: clap_complete::Shell,
    },
    /// Runs code that is not qgemv's, for the process that started it
    #[command(hide = true)]
    Worker {
        service: String,
    },
}

/// Runs the `qgemv` command on the process's arguments.
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    let ui = Ui::new().expect("these signals can be caught");
    // A command with `--ggml` adds the types of its builds.
    let mut types = Types::default();
    let result = dispatch(command, &mut types, &ui);
    ui.clear();
    let status = match types.check_decoders().and(result) {
        Ok(status) => status,
        Err(error) if error.is::<Interrupted>() => Status::Interrupted,
        Err(error) => {
            ui.tell(&format!("error: {error:#}"));
            Status::BadInput
        }
    };
    let status = if ui.interrupted() {
        Status::Interrupted
    } else {
        status
    };
    ExitCode::from(status as u8)
}

fn dispatch(command: Command, types: &mut Types, ui: &Ui) -> Result<Status> {
    match command {
        Command::Model(command) => command.run(types, ui),
        Command::Token(command) => command.measure("token", true, types, ui),
        Command::Decode(args) => decode::run(args, types, ui),
        Command::Ab(args) => ab::run(args, types, ui),
        Command::Shape(command) => command.run(types, ui),
        Command::Check(args) => check::run(args, types, ui),
        Command::Patch(args) => patch::run(args, ui),
        Command::Roof(command) => command.run(ui),
        Command::Probe(args) => probe::run(args, ui),
        Command::List(args) => list::run(args, ui),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "qgemv", &mut script);
            ui.print(script).map(|()| Status::Fine)
        }
        Command::Inspect(args) => inspect::run(args, types, ui),
        Command::Fetch(args) => fetch::run(args, types, ui),
        Command::Synth(args) => synth::run(args, types, ui),
        Command::Compare(args) => compare::run(args, ui),
        Command::Report(args) => report::run(args, ui),
        Command::Worker { service } => external::serve(&service).map(|()| Status::Fine),
    }
}

#[test]
fn every_released_command_and_the_notebook_s_still_parse() {
    let notebook = include_str!("../../scripts/hosted_gpu.ipynb").split("bin/qgemv ");
    let in_notebook = notebook
        .skip(1)
        .flat_map(|text| text.split(['"', '\\']).next());
    for line in (include_str!("../../tests/release/commands.txt").lines()).chain(in_notebook) {
        if let Err(error) = Cli::try_parse_from(["qgemv"].into_iter().chain(line.split(' '))) {
            panic!("{line}: {error}");
        }
    }
}
