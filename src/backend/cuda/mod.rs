//! The CUDA ladder.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Backend, Device};

/// Kernels that are not qgemv's, for a worker to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Guest {}

pub fn open(_ordinal: usize) -> Result<Box<dyn Device>> {
    anyhow::bail!("not built yet")
}

pub fn open_guest(_ordinal: usize, _guest: &Guest) -> Result<Box<dyn Backend>> {
    anyhow::bail!("not built yet")
}
