//! `qgemv list`.

use std::io::IsTerminal;
use std::iter::repeat;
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
    let ladders = ladders();
    let all = ladders
        .iter()
        .flat_map(|(device, own)| repeat(device).zip(own));
    let table = Table::of(all.filter(|(_, own)| own.origin != Origin::ReadOnly))
        .left("device", |(device, _)| Some(device))
        .left("kernel", |(_, own)| Some(&own.name))
        .left("idea", |(_, own)| Some(&own.about));
    match std::io::stdout().is_terminal() {
        true => table.fitted(),
        false => table.lines(),
    }
}

fn devices(build: Option<&Path>, ui: &Ui) -> Result<String> {
    let mut all = Vec::new();
    let mut add = |backend: &str, found: Vec<DeviceInfo>| {
        all.extend((0..).map(|n| format!("{backend}:{n}")).zip(found));
    };
    match cuda::devices() {
        Ok(found) => add("cuda", found),
        Err(why) => ui.tell(&format!("No CUDA device: {why}.")),
    }
    if let Some(folder) = build {
        for name in llama::backend::other_backends(folder)? {
            let (backend, roof_gbps) = (name.backend, None);
            match llama::device::list(folder, Target::Ggml { name, roof_gbps }) {
                Ok(found) => add(backend, found),
                Err(why) => ui.tell(&format!("No {backend} device: {why:#}.")),
            }
        }
    }
    all.push(("cpu".into(), cpu::open(1)?.info()));
    // ggml does not report a device's units or the size of its cache.
    let known = |own: &DeviceInfo, size: usize| (own.kind != DeviceKind::Ggml).then_some(size);
    let table = Table::of(&all)
        .left("device", |(flag, _)| Some(flag))
        .left("name", |(_, own)| Some(&own.name))
        .left("arch", |(_, own)| Some(&own.arch))
        .right("units", |(_, own)| known(own, own.units))
        .right("cache MiB", |(_, own)| known(own, own.cache_bytes >> 20))
        .right("GiB", |(_, own)| Some(own.memory_bytes >> 30));
    Ok(table.lines())
}
