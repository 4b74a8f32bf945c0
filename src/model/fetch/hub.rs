//! Downloads from the Hugging Face Hub, into the cache that its other clients use.

use std::path::PathBuf;
use std::{env, fs, io};

use anyhow::{Context, Error, Result, anyhow, ensure};
use hf_hub::api::sync::ApiBuilder;
use hf_hub::{Cache, Repo};

use super::transfer::{Listing, Remote};
use crate::destination::Destination;
use crate::model::address::Address;
use crate::observer::{Interrupted, Observer, Unit};

impl Address {
    /// The file, if it has been downloaded.
    pub fn cached(&self) -> Option<PathBuf> {
        Cache::from_env().model(self.repo.clone()).get(&self.file)
    }

    /// The file, downloaded if need be.
    pub fn get(&self, observer: &dyn Observer) -> Result<PathBuf> {
        match self.cached() {
            Some(path) => Ok(path),
            None => self
                .download(observer)
                .with_context(|| format!("cannot download {self}")),
        }
    }

    fn download(&self, observer: &dyn Observer) -> Result<PathBuf> {
        let (cache, repo) = (Cache::from_env(), Repo::model(self.repo.clone()));
        let token = env::var("HF_TOKEN").map(|token| token.trim().to_owned());
        let remote = Remote {
            url: ApiBuilder::from_env()
                .build()?
                .repo(repo.clone())
                .url(&self.file),
            token: token
                .ok()
                .filter(|token| !token.is_empty())
                .or_else(|| cache.token()),
        };
        let Listing { commit, bytes } = remote.listing(observer)?;
        let commit = commit.as_deref().unwrap_or(repo.revision());
        let names_folder = commit.chars().all(|c| c.is_ascii_alphanumeric());
        ensure!(names_folder, "the server gives {commit:?} for a commit");

        let snapshots = cache.path().join(repo.folder_name()).join("snapshots");
        let path = snapshots.join(commit).join(&self.file);
        let folder = path.parent().unwrap_or(&snapshots);
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}; set HF_HOME", folder.display()))?;
        observer.stage(&self.file, bytes, Unit::Bytes);
        Destination::check(&path, &[])?
            .write(|out| remote.read(bytes, observer, |piece| Ok(out.write_all(piece)?)))
            .map_err(without_path)?;
        cache.repo(repo.clone()).create_ref(commit)?;
        Ok(path)
    }
}

/// A destination blames its path for every error, and most here are the server's.
fn without_path(error: Error) -> Error {
    if error.is::<io::Error>() || error.is::<Interrupted>() {
        error
    } else {
        anyhow!("{}", error.root_cause())
    }
}
