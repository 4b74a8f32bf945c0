//! The flags that say where a model comes from.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::Ui;
use crate::llama::{Build, codec};
use crate::model::{Address, Catalogue, Model, WeightSource};
use crate::output::Table;
use crate::quant::Types;
use crate::support::Observer;

const DEFAULT_TYPE: &str = "q4_0";

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A .gguf file (any shard), a name from `qgemv list models`, OWNER/REPO:QUANT or hf://OWNER/REPO/FILE.gguf
    model: PathBuf,
    #[command(flatten)]
    kind: TypeArgs,
    #[command(flatten)]
    catalogue: CatalogueArgs,
}

impl ModelArgs {
    /// Opens the model, after fetching it if it is a name or an address. A file wins over a name.
    pub(super) fn open(&self, types: &Types, ui: &Ui) -> Result<Model> {
        let catalogue = self.catalogue.load()?;
        let (path, name) = (&self.model, self.model.to_string_lossy());
        let is_named = Address::is_meant(&name) || catalogue.get(&name).is_some();
        if is_named && !path.is_file() {
            let source = self.kind.source(&name, &catalogue, types)?;
            return Model::open(&source.cached(None, types, ui)?, types);
        }
        if !path.exists() && !name.contains('/') && !name.ends_with(".gguf") {
            bail!(
                "no file or model is called {name:?}{}",
                catalogue.hint(&name)
            );
        }
        self.kind.refuse_for(&name)?;
        Model::open(path, types)
    }

    /// The `--models` files, which no output may replace.
    pub(super) fn catalogue_files(&self) -> &[PathBuf] {
        self.catalogue.files()
    }
}

/// Adds the types and quantizers of `builds` to `types`. Call this before looking up any type.
pub(super) fn add_build_types(
    types: &mut Types,
    builds: impl IntoIterator<Item = Build>,
    ui: &Ui,
) -> Result<()> {
    for build in builds {
        let (codec, entries) = codec::open(build)?;
        for warning in types.add_build(codec, &entries) {
            ui.warn(&warning);
        }
    }
    Ok(())
}

/// Opens a model for a command that has no `--type` or `--models` to choose it with.
pub(super) fn open_model(model: &Path, types: &Types, ui: &Ui) -> Result<Model> {
    let args = ModelArgs {
        model: model.to_owned(),
        kind: TypeArgs::default(),
        catalogue: CatalogueArgs::default(),
    };
    args.open(types, ui)
}

#[derive(clap::Args, Default)]
pub struct TypeArgs {
    /// The weight type in which to fetch a model from `qgemv list models` [default: q4_0]
    #[arg(long = "type", value_name = "TYPE")]
    fetched_type: Option<String>,
}

impl TypeArgs {
    /// The source of a catalogue name in this type, or of an address.
    pub(super) fn source<'a>(
        &self,
        name: &str,
        catalogue: &'a Catalogue,
        types: &Types,
    ) -> Result<WeightSource<'a>> {
        if name.contains('/') {
            self.refuse_for(name)?;
            return name.parse().map(WeightSource::Ready);
        }
        WeightSource::of(
            catalogue.find(name)?,
            self.fetched_type.as_deref().unwrap_or(DEFAULT_TYPE),
            types,
        )
    }

    fn refuse_for(&self, file: &str) -> Result<()> {
        ensure!(
            self.fetched_type.is_none(),
            "--type is for catalogue names, and {file} has its own types; `model --as` requantizes"
        );
        Ok(())
    }
}

#[derive(clap::Args, Default)]
pub struct CatalogueArgs {
    /// Add the models of this TOML file to the catalogue, in place of any with the same name; repeatable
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
        let catalogue = self.load()?;
        let table = Table::of(&catalogue.entries)
            .left("model", |model| Some(&model.name))
            .right("layers", |model| Some(model.layers))
            .right("width", |model| Some(model.width))
            .right("ffn", |model| Some(model.ffn))
            .right("experts", |model| {
                model
                    .experts
                    .map(|own| format!("{} of {}", own.used, own.stored))
            })
            .left("real weights", |model| {
                let types = WeightSource::types(model, &Types::default()).join(" ");
                Some(if types.is_empty() {
                    "none: use synth".into()
                } else {
                    types
                })
            });
        Ok(table.lines())
    }
}
