//! `qgemv synth`.

use std::path::PathBuf;

use anyhow::Result;

use super::device::ggml_build;
use super::source::{CatalogueArgs, add_build_types};
use super::{Status, Ui};
use crate::files::Destination;
use crate::model::{self, Address, Mix, Plan};
use crate::quant::{Q4_0, Types};

/// Write a GGUF file with a model's true shapes and generated weights
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  qgemv synth llama-2-7b --type q4_0 -o 7b.gguf
  qgemv synth llama-3.1-70b --type q4_k_m --layers 4 -o 70b-slice.gguf
  qgemv synth gpt-oss-20b --type mxfp4 -o gpt-oss.gguf
  qgemv synth --like OWNER/REPO:Q4_K_M --layers 8 -o slice.gguf

The file is marked, and every result from it says that it is generated.")]
pub struct Args {
    /// A name from `qgemv list models`
    #[arg(required_unless_present = "like")]
    name: Option<String>,
    /// Copy the header of this .gguf file, OWNER/REPO:QUANT or hf://OWNER/REPO/FILE.gguf; its weights are not read or downloaded
    #[arg(long, value_name = "MODEL", conflicts_with = "name")]
    like: Option<PathBuf>,
    /// The type of every matrix, such as q8_0 or q6_K, or llama.cpp's mix q4_k_m or q5_k_m [default: q4_0, or those of --like]
    #[arg(long = "type", value_name = "TYPE")]
    mix: Option<String>,
    /// A llama.cpp build, for a --type that only it knows
    #[arg(long, value_name = "[LABEL=]DIR")]
    ggml: Option<String>,
    /// Keep only the first N layers, and the head
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// The seed for the weights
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
    let mut mix = args.mix.map(|name| Mix::named(&name, types)).transpose()?;
    let mut inputs = args.catalogue.files().to_vec();
    let plan = if let Some(mut path) = args.like {
        let (text, folder) = (path.to_string_lossy(), tempfile::tempdir()?);
        if Address::is_meant(&text) && !path.is_file() {
            path = model::headers(&text.parse()?, folder.path(), ui)?;
        }
        let (plan, files) = Plan::like(&path, args.layers, types)?;
        inputs.extend(files);
        plan
    } else {
        mix.get_or_insert(Mix::Plain(&Q4_0));
        let (catalogue, name) = (args.catalogue.load()?, args.name.unwrap_or_default());
        catalogue.find(&name)?.plan().cut(args.layers)?
    };
    let destination = Destination::check(&args.output, &inputs)?;
    model::synth(plan, mix, args.seed, &destination, ui)?;
    ui.clear();
    ui.tell(&format!(
        "Wrote {}, with generated weights",
        args.output.display()
    ));
    Ok(Status::Fine)
}
