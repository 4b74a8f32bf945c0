//! The flags that say where a model comes from.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Ui;
use crate::model::{Catalogue, Model};

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A .gguf file (any shard), a name from `qgemv list models`, or hf://OWNER/REPO/FILE.gguf
    model: PathBuf,
    #[command(flatten)]
    catalogue: CatalogueArgs,
}

impl ModelArgs {
    pub(super) fn open(&self, _ui: &Ui) -> Result<Model> {
        Model::open(Path::new(&self.model))
    }

    /// The `--models` files, which no output may replace.
    pub(super) fn catalogue_files(&self) -> &[PathBuf] {
        self.catalogue.files()
    }
}

#[derive(clap::Args)]
pub struct CatalogueArgs {
    /// A catalogue whose models join the built-in ones, or replace them by name; repeatable
    #[arg(long = "models", value_name = "FILE")]
    catalogues: Vec<PathBuf>,
}

impl CatalogueArgs {
    pub(super) fn files(&self) -> &[PathBuf] {
        &self.catalogues
    }

    pub(super) fn load(&self) -> Result<Catalogue> {
        Catalogue::load(&self.catalogues)
    }

    /// The text of `qgemv list models`.
    pub(super) fn listing(&self) -> Result<String> {
        Ok(self
            .load()?
            .entries
            .iter()
            .map(|entry| format!("{}\n", entry.name))
            .collect())
    }
}
