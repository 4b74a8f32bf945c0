//! A ready GGUF file on the Hub: which one an address means, and all its shards.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::hub::Snapshot;
use crate::model::address::{Address, Choice, Repo};
use crate::model::gguf::ShardName;
use crate::support::Observer;

/// Parts of the names of the GGUF files that are published beside a model.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];
/// The types that llama.cpp looks for when it is given none, before it takes any.
const DEFAULT_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// Downloads the model, and gives the path of its file or of one of its shards.
pub fn download(address: &Address, observer: &dyn Observer) -> Result<PathBuf> {
    let mut snapshot = Snapshot::new(&address.repo, observer)?;
    let (paths, index) = shards(address, &mut snapshot)?;
    Ok(snapshot.get(&paths)?.swap_remove(index))
}

/// Like `download`, but fetches only each file's header, into `folder`. A model that is in the
/// cache is taken from there.
pub fn headers(address: &Address, folder: &Path, observer: &dyn Observer) -> Result<PathBuf> {
    let mut snapshot = Snapshot::new(&address.repo, observer)?;
    let (paths, index) = shards(address, &mut snapshot)?;
    let mut files = match paths.iter().all(|path| snapshot.is_cached(path)) {
        true => snapshot.get(&paths)?,
        false => snapshot.get_headers(&paths, folder)?,
    };
    Ok(files.swap_remove(index))
}

/// The paths of the model's shards, and the index of the shard that the address names.
fn shards(address: &Address, snapshot: &mut Snapshot) -> Result<(Vec<String>, usize)> {
    let repo = &address.repo;
    let path = match &address.choice {
        Choice::Path(path) => path.clone(),
        Choice::Quant(quant) => {
            let models = models(repo, snapshot)?;
            let missing = || format!("{repo} has no {quant}, only:\n  {}", models.join("\n  "));
            find(&models, quant).with_context(missing)?.clone()
        }
        Choice::Default => {
            let models = models(repo, snapshot)?;
            let usual = DEFAULT_QUANTS.iter().find_map(|quant| find(&models, quant));
            usual.unwrap_or(&models[0]).clone()
        }
    };
    ensure!(
        path.ends_with(".gguf"),
        "{repo}/{path} does not name a .gguf file"
    );
    Ok(match ShardName::parse(&path) {
        Some(shard) => (shard.all().collect(), shard.number as usize - 1),
        None => (vec![path.clone()], 0),
    })
}

/// The repository's files that are a model, or its first shard. There is at least one.
fn models(repo: &Repo, snapshot: &mut Snapshot) -> Result<Vec<String>> {
    let mut paths = snapshot.list()?;
    paths.retain(|path| {
        let name = path.rsplit('/').next().unwrap_or(path);
        name.ends_with(".gguf")
            && !COMPANIONS.iter().any(|part| name.contains(part))
            && ShardName::parse(name).is_none_or(|shard| shard.number == 1)
    });
    ensure!(!paths.is_empty(), "{repo} has no GGUF model");
    paths.sort();
    Ok(paths)
}

/// The first model with `quant` as a whole word of its name, so that F16 does not match BF16, and
/// Q4_K does not match Q4_K_M.
fn find<'a>(models: &'a [String], quant: &str) -> Option<&'a String> {
    let quant = quant.to_ascii_lowercase();
    models.iter().find(|path| {
        let path = path.to_ascii_lowercase();
        path.match_indices(&quant).any(|(at, _)| {
            !path[..at].ends_with(char::is_alphanumeric)
                && path[at + quant.len()..].starts_with(['.', '-'])
        })
    })
}
