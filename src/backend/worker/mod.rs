//! Runs code that is not ours in a child process, so that a crash costs only its own rows.
//!
//! The parent holds a [`Backend`] that forwards each call; the child holds the real one. Any fault
//! ends the child, and the next call starts another and stages the surviving workloads again.

mod parent;
mod process;
mod protocol;
mod proxy;
mod server;
mod session;
mod timeouts;
mod wire;

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Backend, Target};

pub use parent::Parent;
pub use process::Process;
pub use server::serve;
pub use timeouts::Timeouts;

/// What a worker runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum External {
    /// The ggml libraries in or under `folder`.
    Ggml { label: String, folder: PathBuf },
    /// Kernels that qgemv's CUDA back end launches.
    Cuda(super::cuda::UserKernels),
    /// The embedded Triton kernels.
    Triton,
}

impl External {
    /// Loads the code into this process.
    fn open(&self, target: Target) -> Result<Box<dyn Backend>> {
        match (self, target) {
            (Self::Ggml { label, folder }, _) => {
                super::ggml::open(label, folder, target, target.open()?)
            }
            (Self::Cuda(kernels), Target::Cuda { ordinal, arch }) => {
                super::cuda::open_user_kernels(ordinal, arch, kernels)
            }
            (Self::Triton, Target::Cuda { ordinal, .. }) => super::cuda::triton::open(ordinal),
            (Self::Cuda(_) | Self::Triton, _) => {
                anyhow::bail!("a CUDA kernel needs a CUDA device")
            }
        }
    }
}

/// Starts a worker. Code that cannot be loaded is an error here, not a row.
pub fn spawn(target: Target, external: External) -> Result<Box<dyn Backend>> {
    Ok(Box::new(proxy::Proxy::start(target, external)?))
}
