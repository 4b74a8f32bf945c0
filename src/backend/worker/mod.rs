//! Runs code that is not ours in a child process, so that its faults are rows and not the end.
//!
//! The parent holds a [`Backend`] that forwards each call; the child holds the real one. Any fault
//! ends the child, and the next call starts another and stages the surviving workloads again.

mod patience;
mod process;
mod protocol;
mod proxy;
mod server;
mod session;
mod wire;

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Backend, Target};

pub use server::serve;

/// What a worker runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Guest {
    /// The ggml libraries in or under `folder`.
    Ggml { label: String, folder: PathBuf },
    /// Kernels that qgemv's CUDA back end launches.
    Cuda(super::cuda::Guest),
    /// The embedded Triton kernels.
    Triton,
}

impl Guest {
    /// Loads the guest into this process.
    fn open(&self, target: Target) -> Result<Box<dyn Backend>> {
        match (self, target) {
            (Self::Ggml { label, folder }, _) => super::ggml::open(label, folder, target),
            (Self::Cuda(guest), Target::Cuda { ordinal, arch }) => {
                super::cuda::open_guest(ordinal, arch, guest)
            }
            (Self::Triton, Target::Cuda { ordinal, .. }) => super::cuda::triton::open(ordinal),
            (Self::Cuda(_) | Self::Triton, Target::Cpu { .. }) => {
                anyhow::bail!("a CUDA kernel cannot run on the CPU")
            }
        }
    }
}

/// Starts a worker. A guest that cannot be loaded is an error here, not a row.
pub fn spawn(target: Target, guest: Guest) -> Result<Box<dyn Backend>> {
    Ok(Box::new(proxy::Proxy::start(target, guest)?))
}
