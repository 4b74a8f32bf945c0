//! The flags that choose a device and the kernels to run on it.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;

use super::Ui;
use crate::backend::cuda::{self, LesserGpu, Sweep};
use crate::backend::worker::External;
use crate::backend::{Target, cpu};
use crate::decode::Build;
use crate::record::Clock;
use crate::run::{Filter, Setup};

const NEEDS_CUDA: &str = "--cu, --triton and --arch need a CUDA device";

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// cuda, cuda:N or cpu [default: the first CUDA device, else the CPU]
    #[arg(long)]
    device: Option<Choice>,
    /// CPU threads; a list such as 1,2,4,8 sweeps. Implies --device cpu [default: one a core]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    threads: Vec<usize>,
    /// The clock to time a GPU with [default: event; host with --ggml]
    #[arg(long)]
    clock: Option<ClockChoice>,
    /// Take an older GPU's code paths, and with :KIB plan for that much shared memory an SM
    #[arg(long, value_name = "sm_NN[:KIB]")]
    arch: Option<LesserGpu>,
}

/// The flags of a command that runs no kernel of qgemv's, at one thread count.
#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct TargetArgs {
    /// cuda, cuda:N or cpu [default: the first CUDA device, else the CPU]
    #[arg(long)]
    device: Option<Choice>,
    /// CPU threads. Implies --device cpu [default: one a core]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    threads: Option<usize>,
}

impl TargetArgs {
    pub(super) fn choose(&self, ui: &Ui) -> Result<Target> {
        let all = DeviceArgs {
            device: self.device,
            threads: Vec::from_iter(self.threads),
            clock: None,
            arch: None,
        };
        Ok(all.setups(false, ui)?[0].target)
    }
}

#[derive(Clone, Copy)]
enum Choice {
    Cuda(usize),
    Cpu,
}

impl FromStr for Choice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.to_lowercase();
        match (text.as_str(), text.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(ordinal)),
            _ => bail!("expected cuda, cuda:N or cpu"),
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ClockChoice {
    Event,
    Host,
}

impl DeviceArgs {
    /// One setup with the whole ladder and no external kernels, or one for each thread count.
    pub(super) fn setups(&self, needs_cuda: bool, ui: &Ui) -> Result<Vec<Setup>> {
        let needs_cuda = needs_cuda || self.arch.is_some();
        let choice = match self.device {
            Some(choice) => choice,
            None if !self.threads.is_empty() => Choice::Cpu,
            None if needs_cuda => cuda::available()
                .map(|()| Choice::Cuda(0))
                .context(NEEDS_CUDA)?,
            None => cuda::available().map_or_else(
                |why| {
                    ui.tell(&format!("Running on the CPU: {why}."));
                    Choice::Cpu
                },
                |()| Choice::Cuda(0),
            ),
        };
        let targets = match choice {
            Choice::Cuda(ordinal) => {
                ensure!(self.threads.is_empty(), "--threads is for --device cpu");
                let arch = self.arch;
                vec![Target::Cuda { ordinal, arch }]
            }
            Choice::Cpu if needs_cuda => bail!("{NEEDS_CUDA}, not the CPU"),
            Choice::Cpu if self.threads.is_empty() => {
                let threads = cpu::default_threads();
                vec![Target::Cpu { threads }]
            }
            Choice::Cpu => {
                let counts = std::collections::BTreeSet::from_iter(&self.threads);
                Vec::from_iter(counts.into_iter().map(|&threads| Target::Cpu { threads }))
            }
        };
        let setup = |target| Setup {
            target,
            externals: Vec::new(),
            kernels: Filter::default(),
            clock: self.clock.map(|clock| match clock {
                ClockChoice::Event => Clock::Event,
                ClockChoice::Host => Clock::Host,
            }),
        };
        Ok(targets.into_iter().map(setup).collect())
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Kernels")]
pub struct KernelArgs {
    /// Only kernels whose name matches; repeatable. A --ggml, --cu or --triton that none matches is kept
    #[arg(long, value_name = "GLOB")]
    kernel: Vec<String>,
    /// Add MUL_MAT from the ggml libraries of a llama.cpp build; repeatable
    #[arg(long, value_name = "[LABEL=]DIR")]
    ggml: Vec<String>,
    /// Add your own CUDA kernel, under its file's name; repeatable
    #[arg(long, value_name = "FILE.cu")]
    cu: Vec<PathBuf>,
    /// Define a macro in the --cu kernels; several values sweep. Repeatable
    #[arg(short = 'D', value_name = "NAME=A,B,C", requires = "cu")]
    define: Vec<Sweep>,
    /// Add q8_0 and q4_0 kernels in Triton, compiled by python3 or $QGEMV_PYTHON
    #[arg(long)]
    triton: bool,
    /// Seed of x, of the choice of experts and of generated weights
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

    /// The flags that make `setup` again, but for the choice of kernels.
    pub(super) fn repeat_flags(&self, setup: &Setup) -> Vec<String> {
        let mut flags = Vec::new();
        let mut add = |flag: &str, value: String| flags.extend([flag.to_owned(), value]);
        match setup.target {
            Target::Cpu { threads } => add("--threads", threads.to_string()),
            Target::Cuda { ordinal, arch } => {
                add("--device", format!("cuda:{ordinal}"));
                arch.into_iter()
                    .for_each(|arch| add("--arch", arch.to_string()));
            }
        }
        add("--seed", self.seed.to_string());
        self.ggml
            .iter()
            .for_each(|build| add("--ggml", build.clone()));
        self.cu
            .iter()
            .for_each(|file| add("--cu", file.display().to_string()));
        self.define
            .iter()
            .for_each(|sweep| add("-D", sweep.to_string()));
        flags.extend(self.triton.then(|| "--triton".to_owned()));
        flags
    }

    pub(super) fn setups(&self, ui: &Ui) -> Result<Vec<Setup>> {
        let kernels = Filter::new(&self.kernel)?;
        let mut externals = Vec::new();
        for file in &self.cu {
            externals.push(External::Cuda(cuda::UserKernels::from_file(
                file,
                &self.define,
            )?));
        }
        externals.extend(self.triton.then_some(External::Triton));
        externals.extend(self.ggml.iter().map(|text| {
            let Build { label, folder } = ggml_build(text);
            External::Ggml { label, folder }
        }));
        let mut setups = self.device.setups(self.triton || !self.cu.is_empty(), ui)?;
        for setup in &mut setups {
            setup.externals.clone_from(&externals);
            setup.kernels.clone_from(&kernels);
        }
        Ok(setups)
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
        folder: in_home.map_or_else(|| folder.into(), |(rest, home)| home.join(rest)),
    }
}
