//! The CPU ladder and its DRAM roof.

use anyhow::Result;

use super::Device;
use crate::record::Kernel;

/// The CPU with a pool of `threads`.
pub fn open(_threads: usize) -> Result<Box<dyn Device>> {
    anyhow::bail!("not built yet")
}

/// The ladder, for `qgemv list kernels`.
pub fn kernels() -> Vec<Kernel> {
    Vec::new()
}
