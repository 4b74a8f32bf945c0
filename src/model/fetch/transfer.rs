//! One file's transfer: resumed where it stopped, and kept only if it has the Hub's hash.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Error, Result, bail, ensure};
use itertools::Itertools;
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use url::Url;

use super::client::{Client, FileInfo, Transient, retried};
use crate::files::Bytes;
use crate::model::gguf::{CutShort, Header, MAX_HEADER_BYTES};
use crate::quant::Types;
use crate::support::{Interrupted, Observer};

const INTERRUPT_POLL: Duration = Duration::from_millis(100);
const PIECE_BYTES: usize = 1 << 18;
const FIRST_HEADER_BYTES: u64 = 1 << 20;

/// Downloads to `blob`. An unfinished file has the name that Hugging Face's clients give it, so
/// that they and qgemv can resume each other's downloads. `reached` counts the bytes so far.
pub fn download(
    client: &Client,
    url: &Url,
    info: &FileInfo,
    blob: &Path,
    reached: &AtomicU64,
) -> Result<()> {
    let partial = blob.with_extension("incomplete");
    let file = File::options().append(true).create(true).open(&partial)?;
    extend(client, url, &file, info.bytes, reached)?;
    let bytes = Bytes::map(&partial)?;
    if hash(&bytes, info) != info.hash {
        fs::remove_file(&partial)?;
        if bytes.trim_ascii_start().starts_with(b"<") {
            bail!("the server sent an HTML page and not the file: is a login page in the way?");
        }
        bail!("what came does not have the Hub's hash for the file, and was discarded; try again");
    }
    Ok(fs::rename(&partial, blob)?)
}

/// Downloads the start of a GGUF file to `path`, doubling the amount until it holds the whole header.
pub fn download_header(client: &Client, url: &Url, info: &FileInfo, path: &Path) -> Result<()> {
    let file = File::options().append(true).create(true).open(path)?;
    let (mut wanted, most) = (FIRST_HEADER_BYTES, info.bytes.min(MAX_HEADER_BYTES));
    loop {
        extend(client, url, &file, wanted.min(most), &AtomicU64::new(0))?;
        match Header::read_alone(path, &Types::default()) {
            Err(error) if error.is::<CutShort>() && wanted < most => wanted *= 2,
            header => return header.map(drop),
        }
    }
}

/// Brings `file` to `total` bytes, over as many connections as that takes.
fn extend(client: &Client, url: &Url, file: &File, total: u64, reached: &AtomicU64) -> Result<()> {
    let length = || Ok::<_, Error>(file.metadata()?.len());
    reached.store(length()?, Ordering::Relaxed);
    while length()? < total {
        let before = reached.load(Ordering::Relaxed);
        retried(|| {
            append(client, url, file, total, reached)?;
            let length = length()?;
            let cut = format!("the download was cut short at {length} of {total} bytes; try again");
            ensure!(length > before || length >= total, Transient(cut));
            Ok(())
        })?;
    }
    Ok(())
}

/// Adds to `file` for as long as one connection lasts, up to `total` bytes.
fn append(
    client: &Client,
    url: &Url,
    mut file: &File,
    total: u64,
    reached: &AtomicU64,
) -> Result<()> {
    let mut length = file.metadata()?.len();
    let answer = client.get(url, length)?;
    if answer.status() != 206 {
        file.set_len(0)?;
        length = 0;
    }
    let mut body = answer.into_body().into_reader().take(total - length);
    let mut piece = vec![0; PIECE_BYTES];
    while let Ok(bytes @ 1..) = body.read(&mut piece) {
        file.write_all(&piece[..bytes])?;
        length += bytes as u64;
        reached.fetch_max(length, Ordering::Relaxed);
    }
    Ok(())
}

/// The hash of `bytes`, by the algorithm that made the hash in `info`.
fn hash(bytes: &[u8], info: &FileInfo) -> String {
    let (algorithm, prefix) = match info.hash.len() {
        40 => (&SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0", bytes.len())),
        _ => (&SHA256, String::new()),
    };
    let mut context = digest::Context::new(algorithm);
    context.update(prefix.as_bytes());
    context.update(bytes);
    format!("{:02x}", context.finish().as_ref().iter().format(""))
}

/// Runs `work` on a thread of its own, so that a silent server cannot hold up Ctrl-C. `work`
/// reports its progress by raising the counter that it is given.
pub fn interruptible<T: Send + 'static>(
    observer: &dyn Observer,
    work: impl FnOnce(&AtomicU64) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let (count, mut shown) = (Arc::new(AtomicU64::new(0)), 0);
    let shared = Arc::clone(&count);
    thread::spawn(move || _ = sender.send(work(&shared)));
    loop {
        ensure!(!observer.interrupted(), Interrupted);
        match receiver.recv_timeout(INTERRUPT_POLL) {
            Err(RecvTimeoutError::Timeout) => {}
            result => return result?,
        }
        let now = count.load(Ordering::Relaxed);
        observer.advance(now - shown);
        shown = now;
    }
}
