//! The flags that say where a model comes from.

use anyhow::Result;

use super::Ui;
use crate::model::Model;

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A .gguf file (any shard), a name from `qgemv list models`, or hf://OWNER/REPO/FILE.gguf
    model: String,
    #[command(flatten)]
    catalogue: CatalogueArgs,
}

impl ModelArgs {
    pub(super) fn open(&self, _ui: &Ui) -> Result<Model> {
        anyhow::bail!("not built yet")
    }
}

#[derive(clap::Args)]
pub struct CatalogueArgs {}

impl CatalogueArgs {
    /// The text of `qgemv list models`.
    pub(super) fn listing(&self) -> Result<String> {
        anyhow::bail!("not built yet")
    }
}
