//! `qgemv synth`.

use std::path::PathBuf;

use anyhow::Result;

use super::device::ggml_build;
use super::source::{CatalogueArgs, add_build_types};
use super::{Status, Ui};
use crate::files::Destination;
use crate::model::{self, Layout, Mix};
use crate::quant::Types;

/// Writes a GGUF file with a catalogue model's true shapes and generated weights
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  qgemv synth llama-2-7b --type q4_0 -o 7b.gguf
  qgemv synth llama-3.1-70b --type q4_k_m --layers 4 -o 70b-slice.gguf
  qgemv synth gpt-oss-20b --type mxfp4 -o gpt-oss.gguf

The file is marked, and every result from it says that it is generated.")]
pub struct Args {
    /// A name from `qgemv list models`
    name: String,
    /// The type of every matrix, such as q8_0 or q6_K, or llama.cpp's mix q4_k_m or q5_k_m
    #[arg(long = "type", value_name = "TYPE", default_value = "q4_0")]
    mix: String,
    /// A llama.cpp build, for a --type that only it knows
    #[arg(long, value_name = "[LABEL=]DIR")]
    ggml: Option<String>,
    /// Keep only the first N layers, and the head
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// Seeds the weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The file to write; - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    catalogue: CatalogueArgs,
}

pub(super) fn run(args: Args, types: &mut Types, ui: &Ui) -> Result<Status> {
    add_build_types(types, args.ggml.as_deref().map(ggml_build), ui)?;
    let mix = Mix::named(&args.mix, types)?;
    let catalogue = args.catalogue.load()?;
    let layout = Layout::new(catalogue.find(&args.name)?, args.layers)?;
    let destination = Destination::check(&args.output, args.catalogue.files())?;
    model::synth(layout, mix, args.seed, &destination, ui)?;
    ui.clear();
    ui.tell(&format!(
        "Wrote {}, with generated weights",
        args.output.display()
    ));
    Ok(Status::Fine)
}
