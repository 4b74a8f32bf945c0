//! `qgemv probe`.

use anyhow::{Result, bail};

use super::{Status, Ui};

#[derive(clap::Args)]
pub struct Args {}

pub(super) fn run(_args: Args, _ui: &Ui) -> Result<Status> {
    bail!("not built yet")
}
