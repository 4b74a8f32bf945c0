//! Runs code that is not ours in a child process, so that a crash costs only its own rows.
//!
//! The parent holds a [`Backend`] that forwards each call; the child holds the real one. Any fault
//! ends the child, and the next call starts another and stages the surviving workloads again.

mod protocol;
mod proxy;
mod server;
mod session;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use self::proxy::Proxy;
use self::session::Session;
use crate::backend::{Backend, Device, Target, cpu, cuda};
use crate::llama;
use crate::worker::Timeouts;

pub use server::serve;

/// What a worker runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum External {
    /// The ggml libraries in or under `folder`.
    Ggml { label: String, folder: PathBuf },
    /// Kernels that qgemv's CUDA back end launches.
    Cuda(cuda::UserKernels),
    /// The embedded Triton kernels.
    Triton,
}

impl External {
    pub fn ggml_folder(&self) -> Option<&Path> {
        match self {
            Self::Ggml { folder, .. } => Some(folder),
            _ => None,
        }
    }

    /// Loads the code into this process.
    fn open(&self, target: Target, cache_bytes: usize) -> Result<Box<dyn Backend>> {
        match (self, target) {
            (Self::Ggml { label, folder }, _) => {
                llama::backend::open(label, folder, target, cache_bytes)
            }
            (Self::Cuda(kernels), Target::Cuda { ordinal, arch }) => {
                cuda::open_user_kernels(ordinal, arch, kernels)
            }
            (Self::Triton, Target::Cuda { ordinal, .. }) => cuda::triton::open(ordinal),
            (Self::Cuda(_) | Self::Triton, _) => {
                anyhow::bail!("a CUDA kernel needs a CUDA device")
            }
        }
    }
}

/// `build` is the folder of the ggml that drives a device which needs one.
pub fn open_device(target: Target, build: Option<&Path>) -> Result<Box<dyn Device>> {
    match target {
        Target::Cuda { ordinal, arch } => cuda::open(ordinal, arch),
        Target::Cpu { threads } => cpu::open(threads),
        Target::Ggml { name, roof_gbps } => {
            let build = build.with_context(|| {
                format!(
                    "qgemv itself runs on cuda and cpu; for {name} name a build of llama.cpp \
                         that has it, with --ggml DIR"
                )
            })?;
            llama::device::open(build, target, roof_gbps)
        }
    }
}

/// Starts a worker for each, side by side. Code that cannot be loaded is an error here, not a row.
pub fn spawn(
    target: Target,
    cache_bytes: usize,
    externals: &[External],
) -> Result<Vec<Box<dyn Backend>>> {
    let timeouts = Timeouts::from_env(target)?;
    let start = |code: &External| Session::start((target, cache_bytes, code.clone()), timeouts);
    let sessions = Vec::from_iter(externals.iter().map(start));
    let proxy = |session| Ok(Box::new(Proxy::new(session)?) as Box<dyn Backend>);
    sessions.into_iter().map(proxy).collect()
}
