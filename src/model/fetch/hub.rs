//! A repository's files at one commit, in the cache that the Hub's other clients use.
//!
//! In that cache, `refs/REVISION` holds a commit, and `snapshots/COMMIT/PATH` links to `blobs/HASH`.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use url::Url;

use super::client::{Client, FileInfo, Transient, hex};
use super::settings;
use super::transfer::{self, interruptible};
use crate::files::Destination;
use crate::model::address::{Repo, is_plain};
use crate::support::{Observer, Unit, printable};

pub struct Snapshot<'a> {
    repo: &'a Repo,
    folder: PathBuf,
    /// Fixed by the first listing or file that is fetched, so that all later files come from that commit.
    commit: Option<String>,
    observer: &'a dyn Observer,
}

impl<'a> Snapshot<'a> {
    pub fn new(repo: &'a Repo, observer: &'a dyn Observer) -> Result<Self> {
        let folder = format!("models--{}", repo.name.replace('/', "--"));
        Ok(Self {
            repo,
            folder: settings::hub_cache()?.join(folder),
            commit: hex(&repo.revision),
            observer,
        })
    }

    /// Lists the paths in the repository. If the Hub cannot be reached, lists the cached paths instead.
    pub fn list(&mut self) -> Result<Vec<String>> {
        let cached = self.list_cached().unwrap_or_default();
        let Repo { name, revision } = self.repo.clone();
        let list = move |_: &_| Client::new()?.list(&name, &revision);
        match interruptible(self.observer, list) {
            Ok((commit, paths)) => {
                self.commit = Some(commit);
                Ok(paths)
            }
            Err(_) if !cached.is_empty() && settings::is_offline() => Ok(cached),
            Err(error) if !cached.is_empty() && error.is::<Transient>() => {
                self.observer.warn(&format!("{error}; using the cache"));
                Ok(cached)
            }
            Err(error) => Err(error.context(format!("cannot list {}", self.repo))),
        }
    }

    pub fn is_cached(&self, path: &str) -> bool {
        self.known_commit()
            .is_some_and(|commit| self.path(&commit, path).is_file())
    }

    /// Returns the files' local paths, and downloads those that are missing. The Hub is not asked
    /// if all are in the cache.
    pub fn get(&mut self, paths: &[String]) -> Result<Vec<PathBuf>> {
        if paths.iter().all(|path| self.is_cached(path)) {
            self.commit = self.known_commit();
        }
        let repo = self.repo;
        let get = |path: &String| {
            self.get_one(path)
                .with_context(|| format!("cannot download {repo}/{path}"))
        };
        let files = paths.iter().map(get).collect::<Result<_>>()?;
        // Update the ref only now, so that it never points to a half-downloaded model.
        if let Some(commit) = &self.commit
            && self.commit != self.saved_commit()
        {
            create_parent(&self.ref_path())?;
            Destination::check(&self.ref_path(), &[])?
                .write(|out| Ok(out.write_all(commit.as_bytes())?))?;
        }
        Ok(files)
    }

    /// Downloads the start of each file into `folder`, at least as far as the end of its GGUF header.
    pub fn get_headers(&mut self, paths: &[String], folder: &Path) -> Result<Vec<PathBuf>> {
        let (repo, observer) = (self.repo, self.observer);
        let mut get = |path: &String| {
            check_path(path)?;
            let (client, url, info) = self.locate(path)?;
            let file = folder.join(path.rsplit('/').next().unwrap_or(path));
            interruptible(observer, move |_| {
                transfer::download_header(&client, &url, &info, &file).map(|()| file)
            })
        };
        let failed = |path| format!("cannot read the header of {repo}/{path}");
        let named = |path| get(path).with_context(|| failed(path));
        paths.iter().map(named).collect()
    }

    /// Asks the Hub about a file, and gives its address at the snapshot's commit.
    fn locate(&mut self, path: &str) -> Result<(Arc<Client>, Url, FileInfo)> {
        let (client, name) = (Arc::new(Client::new()?), &self.repo.name);
        let revision = self.commit.as_ref().unwrap_or(&self.repo.revision);
        let (asking, url) = (Arc::clone(&client), client.file_url(name, revision, path));
        let info = interruptible(self.observer, move |_| asking.file_info(&url))?;
        let commit = self.commit.get_or_insert(info.commit.clone());
        ensure!(
            info.commit == *commit,
            "the server gives commit {} for {commit}",
            info.commit
        );
        let url = client.file_url(name, commit, path);
        Ok((client, url, info))
    }

    fn get_one(&mut self, path: &str) -> Result<PathBuf> {
        check_path(path)?;
        if let Some(commit) = self.commit.as_ref().filter(|_| self.is_cached(path)) {
            return Ok(self.path(commit, path));
        }
        let (client, url, info) = self.locate(path)?;
        let link = self.path(&info.commit, path);
        let relative = Path::new("blobs").join(&info.hash);
        let blob = self.folder.join(&relative);
        let locks = self.folder.with_file_name(".locks");
        let lock = locks
            .join(self.folder.file_name().unwrap_or_default())
            .join(format!("{}.lock", info.hash));
        let target = Path::new(&"../".repeat(1 + path.split('/').count())).join(relative);
        self.observer.stage(path, info.bytes, Unit::Bytes);
        interruptible(self.observer, move |reached| {
            [&lock, &blob, &link]
                .into_iter()
                .try_for_each(|path| create_parent(path))?;
            // Another process may be downloading the same file.
            let lock = File::options().append(true).create(true).open(lock)?;
            lock.lock()?;
            if !link.is_file() && !blob.is_file() {
                transfer::download(&client, &url, &info, &blob, reached)?;
            }
            if !link.is_file() {
                // Some file systems have no links.
                symlink(target, &link).or_else(|_| fs::rename(&blob, &link))?;
            }
            Ok(link)
        })
    }

    fn list_cached(&self) -> Option<Vec<String>> {
        let root = self.path(&self.known_commit()?, "");
        let pattern = format!("{}**/*", glob::Pattern::escape(root.to_str()?));
        let files = glob::glob(&pattern).ok()?.flatten().filter(|f| f.is_file());
        let relative = |file: PathBuf| Some(file.strip_prefix(&root).ok()?.to_str()?.to_owned());
        Some(files.filter_map(relative).collect())
    }

    fn known_commit(&self) -> Option<String> {
        self.commit.clone().or_else(|| self.saved_commit())
    }

    /// The commit that the revision named when the Hub was last asked, according to the cache.
    fn saved_commit(&self) -> Option<String> {
        hex(&self.repo.revision).or_else(|| {
            let saved = fs::read_to_string(self.ref_path()).ok()?;
            Some(saved.trim().to_owned()).filter(|commit| is_plain(commit))
        })
    }

    fn ref_path(&self) -> PathBuf {
        self.folder.join("refs").join(&self.repo.revision)
    }

    fn path(&self, commit: &str, path: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(path)
    }
}

fn check_path(path: &str) -> Result<()> {
    ensure!(is_plain(path), "the path leads out of the repository");
    // A path is printed as it is, for scripts, and so must be safe in a terminal.
    ensure!(printable(path) == path, "its name has control characters");
    Ok(())
}

fn create_parent(path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)
        .with_context(|| format!("cannot create {}; set HF_HUB_CACHE", folder.display()))
}
