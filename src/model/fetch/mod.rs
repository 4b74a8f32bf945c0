//! Gets real weights: a ready GGUF file from the Hub, or a checkpoint that is quantized here.

mod checkpoint;
mod client;
mod convert;
mod excerpt;
mod hub;
mod ready;
mod settings;
mod transfer;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use anyhow::{Result, bail};
use itertools::Itertools;

use super::Model;
use super::address::{Address, Choice};
use super::catalogue::Entry;
use crate::files::Destination;
use crate::quant::{Format, Types};
use crate::support::Observer;

pub use ready::headers;

/// Where a model's real weights are.
#[derive(Debug)]
pub enum WeightSource<'a> {
    Ready(Address),
    Checkpoint {
        model: &'a Entry,
        repo: &'a str,
        format: &'static Format,
    },
}

impl<'a> WeightSource<'a> {
    /// The catalogue's source for `model` in the type called `kind`. A ready file comes first.
    pub fn of(model: &'a Entry, kind: &str, known: &Types) -> Result<Self> {
        let ready = model
            .gguf
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(kind));
        let format = known
            .quantizable()
            .find(|format| format.name.eq_ignore_ascii_case(kind));
        let (name, types) = (&model.name, Self::types(model, known).join(", "));
        match (ready, &model.checkpoint, format) {
            (Some((_, address)), ..) => Ok(Self::Ready(address.clone())),
            (None, Some(repo), Some(format)) => Ok(Self::Checkpoint {
                model,
                repo,
                format,
            }),
            _ if types.is_empty() => bail!(
                "the catalogue has no source of real weights for {name}\n\
                 For its shapes with generated weights: qgemv synth {name} --type {kind} -o FILE"
            ),
            _ => bail!(
                "{name} is not available as {kind}, only as {types}\n\
                 --ggml quantizes a checkpoint to any type of that build, and `qgemv synth` \
                 writes any with generated weights"
            ),
        }
    }

    /// The types in which `model` has a source.
    pub fn types(model: &'a Entry, known: &Types) -> Vec<&'a str> {
        let made = known.quantizable().filter(|_| model.checkpoint.is_some());
        let ready = model.gguf.keys().map(String::as_str);
        let names = ready.chain(made.map(|format| format.name));
        names.unique_by(|name| name.to_ascii_lowercase()).collect()
    }

    /// The path of a GGUF file of the first `layers` layers, or all, in a cache.
    pub fn cached(
        &self,
        layers: Option<usize>,
        types: &Types,
        observer: &dyn Observer,
    ) -> Result<PathBuf> {
        let (mut identity, mut whole) = (DefaultHasher::new(), None);
        let stem = match self {
            Self::Ready(address) if layers.is_none() => return ready::download(address, observer),
            Self::Ready(address) => {
                // The repository may have changed, so hash the files' resolved paths. In the Hub's
                // cache those end in the hash of the content.
                let model = whole.insert(Model::open(&ready::download(address, observer)?, types)?);
                for file in &model.files {
                    file.canonicalize()?.hash(&mut identity);
                }
                match &address.choice {
                    Choice::Path(path) => path.trim_end_matches(".gguf").replace('/', "-"),
                    _ => address.repo.name.replace('/', "-"),
                }
            }
            Self::Checkpoint { model, format, .. } => format!("{}.{}", model.name, format.name),
        };
        // A user's catalogue can give a known name other shapes or another source.
        (env!("CARGO_PKG_VERSION"), format!("{self:?}")).hash(&mut identity);
        if let Self::Checkpoint { format, .. } = self
            && let Some(build) = format.build()
        {
            build.identity.hash(&mut identity);
        }
        let slice = layers.map_or(String::new(), |layers| format!(".{layers}-layers"));
        let name = format!("{stem}{slice}.{:08x}.gguf", identity.finish() as u32);
        let path = settings::own_cache()?.join(name);
        if !path.is_file() {
            let destination = Destination::check(&path, &[])?;
            match whole {
                Some(model) => excerpt::excerpt(&model, layers, types, &destination, observer)?,
                None => self.save(layers, types, &destination, observer)?,
            }
        }
        Ok(path)
    }

    /// Writes one GGUF file of the first `layers` layers, or all.
    pub fn save(
        &self,
        layers: Option<usize>,
        types: &Types,
        destination: &Destination,
        observer: &dyn Observer,
    ) -> Result<()> {
        match *self {
            Self::Ready(ref address) => {
                let model = Model::open(&ready::download(address, observer)?, types)?;
                Destination::check(destination.path(), &model.files)?;
                excerpt::excerpt(&model, layers, types, destination, observer)
            }
            Self::Checkpoint {
                model,
                repo,
                format,
            } => convert::convert(model, layers, repo, format, types, destination, observer),
        }
    }
}
