//! Downloads from the Hugging Face Hub, into the cache that its other clients use.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{env, fmt, fs, thread};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use hf_hub::Cache;
use hf_hub::api::Progress;
use hf_hub::api::sync::{ApiBuilder, ApiError};
use serde::Deserialize;

use crate::observer::{Interrupted, Observer, Unit};

pub const SCHEME: &str = "hf://";

const INTERRUPT_POLL: Duration = Duration::from_millis(100);
const SILENCE_LIMIT: Duration = Duration::from_secs(300);

/// A file on a repository's main branch: `hf://OWNER/REPO/FILE`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Address {
    pub repo: String,
    pub file: String,
}

/// The error for a file that the Hub does not have.
#[derive(Debug)]
pub struct NotFound;

impl Address {
    pub fn new(repo: &str, file: &str) -> Result<Self> {
        format!("{SCHEME}{repo}/{file}").parse()
    }

    /// The file, if it has been downloaded.
    pub fn cached(&self) -> Option<PathBuf> {
        Cache::from_env().model(self.repo.clone()).get(&self.file)
    }

    /// The file, downloaded if need be. A download that stops leaves a `.part` file, and the next
    /// goes on from there.
    pub fn get(&self, observer: &dyn Observer) -> Result<PathBuf> {
        match self.cached() {
            Some(path) => Ok(path),
            None => self
                .watch_download(observer)
                .with_context(|| format!("cannot download {self}")),
        }
    }

    /// hf-hub can neither be stopped nor time out, so it runs on a thread that can be left behind.
    fn watch_download(&self, observer: &dyn Observer) -> Result<PathBuf> {
        let (sender, events) = mpsc::channel();
        let address = self.clone();
        let download = thread::spawn(move || address.download(sender));
        let mut last_heard = Instant::now();
        loop {
            ensure!(!observer.interrupted(), Interrupted);
            match events.recv_timeout(INTERRUPT_POLL) {
                Ok(Event::Size(bytes)) => observer.stage(&self.file, bytes, Unit::Bytes),
                Ok(Event::Received(bytes)) => {
                    last_heard = Instant::now();
                    observer.advance(bytes);
                }
                Err(RecvTimeoutError::Timeout) => ensure!(
                    last_heard.elapsed() < SILENCE_LIMIT,
                    "the server sent nothing for {SILENCE_LIMIT:?}"
                ),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        download
            .join()
            .map_err(|_| anyhow!("the server's answer is malformed"))?
    }

    fn download(&self, events: Sender<Event>) -> Result<PathBuf> {
        let mut builder = ApiBuilder::from_env();
        if let Some(token) = env::var("HF_TOKEN").ok().filter(|token| !token.is_empty()) {
            builder = builder.with_token(Some(token));
        }
        let repo = builder.build()?.model(self.repo.clone());
        let mut relay = Relay { events, size: 0 };
        let path = repo
            .download_with_progress(&self.file, &mut relay)
            .map_err(explain)?;

        // hf-hub takes any body that ends cleanly for the whole file.
        let received = fs::metadata(&path)?.len();
        if received != relay.size {
            fs::remove_file(path.canonicalize()?)?;
            fs::remove_file(&path)?;
            bail!(
                "the server sent {received} bytes of a file of {}; try again",
                relay.size
            );
        }
        Ok(path)
    }
}

fn explain(error: ApiError) -> Error {
    match error {
        ApiError::RequestError(error) => match *error {
            ureq::Error::Status(404, _) => anyhow!(NotFound),
            ureq::Error::Status(status @ (401 | 403), _) => anyhow!(
                "access is refused ({status}): check the name, and set HF_TOKEN if the repository \
                 is private or gated"
            ),
            error => anyhow!("{error}"),
        },
        ApiError::IoError(error) => {
            anyhow!("{error}; the same command goes on from where it stopped")
        }
        ApiError::LockAcquisition(_) => anyhow!("another process is downloading it"),
        error => anyhow!("{error}"),
    }
}

enum Event {
    Size(u64),
    Received(u64),
}

/// Passes hf-hub's progress to the watching thread, for as long as that listens.
struct Relay {
    events: Sender<Event>,
    size: u64,
}

impl Progress for &mut Relay {
    fn init(&mut self, size: usize, _file: &str) {
        self.size = size as u64;
        _ = self.events.send(Event::Size(self.size));
    }

    fn update(&mut self, bytes: usize) {
        _ = self.events.send(Event::Received(bytes as u64));
    }

    fn finish(&mut self) {}
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts: Vec<_> = text
            .strip_prefix(SCHEME)
            .unwrap_or_default()
            .split('/')
            .collect();
        // The parts become both a URL and a path in the cache.
        let is_plain =
            |part: &&str| !["", ".", ".."].contains(part) && !part.contains(['?', '#', '%', '\\']);
        ensure!(
            parts.len() >= 3 && parts.iter().all(is_plain),
            "{text:?} is not of the form {SCHEME}OWNER/REPO/FILE"
        );
        Ok(Self {
            repo: parts[..2].join("/"),
            file: parts[2..].join("/"),
        })
    }
}

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}/{}", self.repo, self.file)
    }
}

impl fmt::Display for NotFound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the Hub has no such file (404)")
    }
}
