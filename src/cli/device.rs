//! The flags that choose a device and the kernels to run on it.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use itertools::chain;

use super::Ui;
use super::effort::{one_of, positive};
use crate::backend::cuda::{self, LesserGpu, Sweep};
use crate::backend::{DeviceName, Target, cpu};
use crate::external::External;
use crate::llama::{self, Build};
use crate::quant::Types;
use crate::record::Clock;
use crate::run::{Filter, Setup};

const NEEDS_CUDA: &str = "--cu, --triton and --arch need a CUDA device";

/// The flags of every command that runs on a device.
#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct TargetArgs {
    /// cuda[:N], cpu, or a device that a llama.cpp build drives, such as vulkan[:N] or ROCm0 [default: cuda, else cpu]
    #[arg(long)]
    device: Option<DeviceName>,
    /// Run on this many CPU threads. Except in ab and decode, a list such as 1,2,4 measures each count [default: one for each core]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    threads: Vec<usize>,
    /// The memory's bandwidth, for a device other than cuda and cpu, where the measured roof is only a lower bound
    #[arg(long, value_name = "GBPS", value_parser = positive)]
    roof: Option<f64>,
}

/// The flags of a command that also runs qgemv's own kernels.
#[derive(clap::Args)]
pub struct DeviceArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// Time a GPU with CUDA events, or with the host's clock [default: event, but host with --ggml]
    #[arg(long, value_parser = one_of::<Clock>())]
    clock: Option<Clock>,
    /// Run the code paths of an older GPU. With :KIB, also assume that much shared memory in each SM
    #[arg(long, value_name = "sm_NN[:KIB]")]
    arch: Option<LesserGpu>,
}

impl TargetArgs {
    /// The one target of a command that only runs builds of llama.cpp.
    pub(super) fn choose(&self, build: &Build, ui: &Ui) -> Result<Target> {
        ensure!(self.threads.len() < 2, "give this command one --threads");
        Ok(self.all(None, &[External::Ggml(build.clone())], ui)?[0])
    }

    /// One target, or one for each thread count.
    fn all(&self, arch: Option<LesserGpu>, externals: &[External], ui: &Ui) -> Result<Vec<Target>> {
        let needs_cuda = arch.is_some() || externals.iter().any(|e| e.ggml_folder().is_none());
        let backend = match self.device {
            Some(name) => name.backend,
            None if !self.threads.is_empty() => "cpu",
            None if needs_cuda => cuda::available().map(|()| "cuda").context(NEEDS_CUDA)?,
            None => match cuda::available() {
                Ok(()) => "cuda",
                Err(why) => {
                    let hint = other_device(externals);
                    ui.tell(&format!("Running on the CPU: {why}.{hint}"));
                    "cpu"
                }
            },
        };
        ensure!(
            backend == "cpu" || self.threads.is_empty(),
            "--threads is for --device cpu"
        );
        ensure!(
            self.roof.is_none() || !["cuda", "cpu"].contains(&backend),
            "--roof is not for cuda or cpu, whose roofs qgemv measures itself"
        );
        let ordinal = self.device.map_or(0, |name| name.ordinal);
        Ok(match backend {
            "cuda" => vec![Target::Cuda { ordinal, arch }],
            "cpu" if needs_cuda => bail!("{NEEDS_CUDA}, not the CPU"),
            _ if needs_cuda => bail!("{NEEDS_CUDA}, not {backend}"),
            "cpu" if ordinal > 0 => bail!("there is no cpu:{ordinal}"),
            "cpu" if self.threads.is_empty() => {
                let threads = cpu::default_threads();
                vec![Target::Cpu { threads }]
            }
            "cpu" => {
                let counts = std::collections::BTreeSet::from_iter(&self.threads);
                Vec::from_iter(counts.into_iter().map(|&threads| Target::Cpu { threads }))
            }
            _ => vec![Target::Ggml {
                name: DeviceName { backend, ordinal },
                roof_gbps: self.roof,
            }],
        })
    }
}

impl DeviceArgs {
    /// A setup with the whole ladder and `externals` for each target.
    pub(super) fn setups(&self, externals: Vec<External>, ui: &Ui) -> Result<Vec<Setup>> {
        let targets = self.target.all(self.arch, &externals, ui)?;
        let setup = |target| Setup {
            target,
            externals: externals.clone(),
            kernels: Filter::default(),
            clock: self.clock,
        };
        Ok(targets.into_iter().map(setup).collect())
    }
}

/// A hint at a device that the first build has, for a run that fell back to the CPU.
fn other_device(externals: &[External]) -> String {
    let folder = externals.iter().find_map(External::ggml_folder);
    let name = folder.and_then(|folder| llama::backend::other_backends(folder).ok()?.pop());
    name.map_or(String::new(), |name| {
        format!(" The build also has --device {name}.")
    })
}

#[derive(clap::Args)]
#[command(next_help_heading = "Kernels")]
pub struct KernelArgs {
    /// Run only the kernels whose name matches; repeatable. Kernels that you add with --ggml, --cu or --triton still run, unless a pattern picks some of them
    #[arg(long, value_name = "GLOB")]
    kernel: Vec<String>,
    /// Also run llama.cpp's kernels, from a build with shared libraries; repeatable
    #[arg(long, value_name = "[LABEL=]DIR")]
    ggml: Vec<String>,
    /// Also run your own CUDA kernel, which takes its file's name; repeatable
    #[arg(long, value_name = "FILE.cu")]
    cu: Vec<PathBuf>,
    /// Define a macro in the --cu kernels; repeatable. Each of several values makes a kernel of its own
    #[arg(short = 'D', value_name = "NAME=A,B,C", requires = "cu")]
    define: Vec<Sweep>,
    /// Also run Triton kernels for q8_0 and q4_0, which are compiled by python3 or $QGEMV_PYTHON
    #[arg(long)]
    triton: bool,
    /// The seed for x, for the choice of experts and for generated weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    device: DeviceArgs,
}

impl KernelArgs {
    /// The files that these flags read.
    pub(super) fn files(&self) -> &[PathBuf] {
        &self.cu
    }

    pub(super) fn builds(&self) -> impl Iterator<Item = Build> {
        self.ggml.iter().map(|text| ggml_build(text))
    }

    /// The flags that reproduce `setup`, except for `--kernel`.
    pub(super) fn repeat_flags(&self, setup: &Setup) -> Vec<String> {
        let pairs = chain!(
            [("--seed", self.seed.to_string())],
            self.ggml.iter().map(|own| ("--ggml", own.clone())),
            (self.cu.iter()).map(|own| ("--cu", own.display().to_string())),
            self.define.iter().map(|own| ("-D", own.to_string())),
        );
        let words = pairs.flat_map(|(flag, value)| [flag.into(), value]);
        let triton = self.triton.then(|| "--triton".into());
        chain!(target_flags(setup.target), words, triton).collect()
    }

    pub(super) fn setups(&self, types: &Types, ui: &Ui) -> Result<Vec<Setup>> {
        let kernels = Filter::new(&self.kernel)?;
        let mut externals = Vec::new();
        for file in &self.cu {
            let variants = cuda::UserKernels::from_file(file, &self.define, types)?;
            externals.push(External::Cuda(variants));
        }
        externals.extend(self.triton.then_some(External::Triton));
        externals.extend(self.builds().map(External::Ggml));
        let mut setups = self.device.setups(externals, ui)?;
        for setup in &mut setups {
            setup.kernels.clone_from(&kernels);
        }
        Ok(setups)
    }
}

/// The flags that choose `target`.
pub(super) fn target_flags(target: Target) -> Vec<String> {
    match target {
        Target::Cpu { threads } => vec!["--threads".into(), threads.to_string()],
        Target::Cuda { ordinal, arch } => {
            let arch = arch
                .iter()
                .flat_map(|arch| ["--arch".into(), arch.to_string()]);
            let device = ["--device".into(), format!("cuda:{ordinal}")];
            device.into_iter().chain(arch).collect()
        }
        Target::Ggml { name, roof_gbps } => {
            let roof = (roof_gbps.iter()).flat_map(|gbps| ["--roof".into(), gbps.to_string()]);
            chain!(["--device".into(), name.to_string()], roof).collect()
        }
    }
}

/// Reads `[LABEL=]DIR`. An `=` after a slash is part of the path.
pub(super) fn ggml_build(text: &str) -> Build {
    let labelled = text.split_once('=');
    let labelled = labelled.filter(|(label, _)| !label.is_empty() && !label.contains('/'));
    let (label, folder) = labelled.unwrap_or(("ggml", text));
    // A shell leaves the tilde of `LABEL=~/dir` alone.
    let in_home = folder.strip_prefix("~/").zip(std::env::home_dir());
    Build {
        label: label.to_owned(),
        env: Vec::new(),
        folder: in_home.map_or_else(|| folder.into(), |(rest, home)| home.join(rest)),
    }
}
