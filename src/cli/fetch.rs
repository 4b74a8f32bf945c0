//! `qgemv fetch`.

use std::path::PathBuf;

use anyhow::Result;

use super::device::ggml_build;
use super::source::{CatalogueArgs, TypeArgs, add_build_types};
use super::{Status, Ui};
use crate::files::Destination;
use crate::model::Model;
use crate::quant::Types;

/// Download a model's real weights as a GGUF file
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  qgemv fetch smollm2-135m --type q8_0
  qgemv fetch smollm2-1.7b --type q4_0 --layers 1 -o slice.gguf
  qgemv fetch smollm2-1.7b --type iq3_s --layers 1 --ggml llama.cpp/build
  qgemv fetch OWNER/REPO:Q4_K_M
  qgemv fetch hf://OWNER/REPO/FILE.gguf --layers 2 -o slice.gguf

Downloads go to the Hugging Face cache (HF_HOME, HF_ENDPOINT, HF_TOKEN). Without
-o, what qgemv makes of them goes to QGEMV_CACHE, by default ~/.cache/qgemv.")]
pub struct Args {
    /// A name from `qgemv list models`, `OWNER/REPO[:QUANT]` or `hf://OWNER/REPO[@REVISION]/FILE.gguf`
    name: String,
    #[command(flatten)]
    kind: TypeArgs,
    /// Quantize with this llama.cpp build, for a --type that qgemv cannot make itself
    #[arg(long, value_name = "[LABEL=]DIR")]
    ggml: Option<String>,
    /// Keep only the first N layers, and the head
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// The file to write; without it, the path of a cached file is printed
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    catalogue: CatalogueArgs,
}

pub(super) fn run(args: Args, types: &mut Types, ui: &Ui) -> Result<Status> {
    let catalogue = args.catalogue.load()?;
    add_build_types(types, args.ggml.as_deref().map(ggml_build), ui)?;
    let source = args.kind.source(&args.name, &catalogue, types)?;
    if let Some(path) = args.output {
        source.save(
            args.layers,
            types,
            &Destination::check(&path, args.catalogue.files())?,
            ui,
        )?;
        ui.clear();
        ui.tell(&format!("Wrote {}", path.display()));
    } else {
        let path = source.cached(args.layers, types, ui)?;
        // Check the download, since what a server sends need not be a model.
        Model::open(&path, types)?;
        ui.print([path.as_os_str().as_encoded_bytes(), b"\n"].concat())?;
    }
    Ok(Status::Fine)
}
