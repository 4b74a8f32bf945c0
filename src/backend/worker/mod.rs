//! Runs code that is not ours in a child process, so that its faults are rows and not the end.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Backend, Target};

/// What a worker runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Guest {
    /// The ggml libraries in or under `folder`.
    Ggml { label: String, folder: PathBuf },
    /// Kernels that qgemv's CUDA back end launches.
    Cuda(super::cuda::Guest),
}

/// Starts a worker. A guest that cannot be loaded is an error here, not a row.
pub fn spawn(_target: Target, _guest: Guest) -> Result<Box<dyn Backend>> {
    anyhow::bail!("not built yet")
}

/// The child's side: serves the parent until it goes away.
pub fn serve() -> Result<()> {
    anyhow::bail!("not built yet")
}
