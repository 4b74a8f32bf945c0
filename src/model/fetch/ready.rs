//! A ready GGUF file on the Hub: which one an address means, and all its shards.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::hub::Snapshot;
use crate::model::address::{Address, Choice};
use crate::model::gguf::ShardName;
use crate::support::Observer;

/// Parts of the names of the GGUF files that are published beside a model.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];
/// The types that llama.cpp looks for when it is given none, before it takes any.
const DEFAULT_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// Downloads the model, and gives the path of its file or of one of its shards.
pub fn download(address: &Address, observer: &dyn Observer) -> Result<PathBuf> {
    let repo = &address.repo;
    let mut snapshot = Snapshot::new(repo, observer)?;
    let path = match &address.choice {
        Choice::Path(path) => path.clone(),
        Choice::Quant(quant) => {
            let models = models(snapshot.list()?);
            find(&models, quant)
                .cloned()
                .with_context(|| match models.is_empty() {
                    true => format!("{repo} has no GGUF model"),
                    false => format!("{repo} has no {quant}, only:\n  {}", models.join("\n  ")),
                })?
        }
        Choice::Default => {
            let models = models(snapshot.list()?);
            let usual = DEFAULT_QUANTS.iter().find_map(|quant| find(&models, quant));
            usual
                .or(models.first())
                .cloned()
                .with_context(|| format!("{repo} has no GGUF model"))?
        }
    };
    ensure!(
        path.ends_with(".gguf"),
        "{repo}/{path} does not name a .gguf file"
    );
    let (paths, index) = match ShardName::parse(&path) {
        Some(shard) => (shard.all().collect(), shard.number as usize - 1),
        None => (vec![path.clone()], 0),
    };
    Ok(snapshot.get(&paths)?.swap_remove(index))
}

/// The files among `paths` that are a model, or its first shard.
fn models(mut paths: Vec<String>) -> Vec<String> {
    paths.retain(|path| {
        let name = path.rsplit('/').next().unwrap_or(path);
        name.ends_with(".gguf")
            && !COMPANIONS.iter().any(|part| name.contains(part))
            && ShardName::parse(name).is_none_or(|shard| shard.number == 1)
    });
    paths.sort();
    paths
}

/// The first model with `quant` as a whole word of its name: F16 is not BF16, nor Q4_K Q4_K_M.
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
