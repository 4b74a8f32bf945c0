//! `qgemv list`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::source::CatalogueArgs;
use super::{Status, Ui};
use crate::backend::{Target, cpu, cuda, ladders};
use crate::llama;
use crate::output::Table;
use crate::record::{DeviceInfo, DeviceKind, Origin};

/// List the kernels, the catalogue's models, or the devices
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qgemv list kernels
  qgemv list devices --ggml llama.cpp/build
  qgemv list models --models mine.toml")]
pub struct Args {
    what: What,
    /// Also list the devices that only this build of llama.cpp can drive
    #[arg(long, value_name = "DIR")]
    ggml: Option<PathBuf>,
    #[command(flatten)]
    catalogue: CatalogueArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum What {
    Kernels,
    Models,
    Devices,
}

pub(super) fn run(args: Args, ui: &Ui) -> Result<Status> {
    ui.print(match args.what {
        What::Kernels => kernels(),
        What::Models => args.catalogue.listing()?,
        What::Devices => devices(args.ggml.as_deref(), ui)?,
    })?;
    Ok(Status::Fine)
}

fn kernels() -> String {
    let mut table = Table::default().left(["device", "kernel", "idea"]);
    for (device, kernels) in ladders() {
        for kernel in kernels.into_iter().filter(|k| k.origin != Origin::ReadOnly) {
            table.push([device.to_owned(), kernel.name, kernel.about]);
        }
    }
    match std::io::stdout().is_terminal() {
        true => table.fitted(),
        false => table.lines(),
    }
}

fn devices(build: Option<&Path>, ui: &Ui) -> Result<String> {
    let table = Table::default().left(["device", "name", "arch"]);
    let mut table = table.right(["units", "cache MiB", "GiB"]);
    let mut add = |flag: String, info: DeviceInfo| {
        let sizes = [info.units, info.cache_bytes >> 20, info.memory_bytes >> 30];
        let mut sizes = sizes.map(|size| size.to_string());
        if info.kind == DeviceKind::Ggml {
            sizes[..2].fill("?".into());
        }
        table.push([flag, info.name, info.arch].into_iter().chain(sizes));
    };
    match cuda::devices() {
        Ok(gpus) => (0..)
            .zip(gpus)
            .for_each(|(n, gpu)| add(format!("cuda:{n}"), gpu)),
        Err(why) => ui.tell(&format!("No CUDA device: {why}.")),
    }
    if let Some(folder) = build {
        for name in llama::backend::other_backends(folder)? {
            let (backend, roof_gbps) = (name.backend, None);
            match llama::device::list(folder, Target::Ggml { name, roof_gbps }) {
                Ok(found) => {
                    ((0..).zip(found)).for_each(|(n, own)| add(format!("{backend}:{n}"), own))
                }
                Err(why) => ui.tell(&format!("No {backend} device: {why:#}.")),
            }
        }
    }
    add("cpu".to_owned(), cpu::open(1)?.info());
    Ok(table.lines())
}
