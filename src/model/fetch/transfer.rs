//! One file's transfer from the Hub.
//!
//! hf-hub's own cannot be stopped, takes a short body for the whole file, and asks for the commit
//! with a GET, where mirrors give it only for a HEAD.

use std::io::Read;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use ureq::{AgentBuilder, RedirectAuthHeaders, Request, Response};

use crate::observer::{Interrupted, Observer};

const INTERRUPT_POLL: Duration = Duration::from_millis(100);
const SILENCE_LIMIT: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: u32 = 5;
const MAX_CONNECTIONS: usize = 5;
const PIECE_BYTES: usize = 1 << 18;
const PIECES_AHEAD: usize = 16;

/// A file on a server.
#[derive(Clone)]
pub struct Remote {
    pub url: String,
    pub token: Option<String>,
}

/// What the server says of a file before sending it.
pub struct Listing {
    pub commit: Option<String>,
    pub bytes: u64,
}

/// The error for a file that the server does not have.
#[derive(Debug)]
pub struct NotFound;

impl Remote {
    pub fn listing(&self, observer: &dyn Observer) -> Result<Listing> {
        let remote = self.clone();
        let answer = Background::start(move |sender| Ok(sender.send(Ok(remote.head()?))?));
        answer.next(observer)?.context("no answer")
    }

    /// Gives `write` the file, which has `bytes` bytes, piece by piece.
    pub fn read(
        &self,
        bytes: u64,
        observer: &dyn Observer,
        mut write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut received = 0;
        for _ in 0..MAX_CONNECTIONS {
            let remote = self.clone();
            let pieces = Background::start(move |sender| remote.get(received, sender));
            while let Some(piece) = pieces.next(observer)? {
                received += piece.len() as u64;
                ensure!(
                    received <= bytes,
                    "the server sent more than the file's {bytes} bytes"
                );
                write(&piece)?;
                observer.advance(piece.len() as u64);
            }
            if received == bytes {
                return Ok(());
            }
        }
        bail!("the download was cut short at {received} of {bytes} bytes; try again")
    }

    /// Follows redirects one by one, since the commit is in the Hub's answer and not in its store's.
    fn head(mut self) -> Result<Listing> {
        let mut commit = None;
        for _ in 0..=MAX_REDIRECTS {
            let request = self.request("HEAD", 0).set("Accept-Encoding", "identity");
            let here = request.request_url()?.as_url().clone();
            let response = call(request)?;
            commit = commit.or(response.header("X-Repo-Commit").map(String::from));
            let linked = response.header("X-Linked-Size");
            if let (None, Some(location)) = (linked, response.header("Location")) {
                let there = here.join(location)?;
                self.token.take_if(|_| there.origin() != here.origin());
                self.url = there.into();
                continue;
            }
            let bytes = linked
                .or(response.header("Content-Length"))
                .and_then(|text| text.parse().ok());
            let bytes = bytes.context("the server does not give the file's size")?;
            return Ok(Listing { commit, bytes });
        }
        bail!("the server redirects more than {MAX_REDIRECTS} times")
    }

    /// Sends the file from byte `start` on, for as long as the connection lasts.
    fn get(&self, start: u64, sender: &SyncSender<Result<Vec<u8>>>) -> Result<()> {
        let request = self.request("GET", MAX_REDIRECTS);
        let response = call(request.set("Range", &format!("bytes={start}-")))?;
        ensure!(
            start == 0 || response.status() == 206,
            "the download was cut short at {start} bytes, and the server cannot resume it"
        );
        let (mut body, mut piece) = (response.into_reader(), vec![0; PIECE_BYTES]);
        while let Ok(bytes @ 1..) = body.read(&mut piece) {
            sender.send(Ok(piece[..bytes].to_vec()))?;
        }
        Ok(())
    }

    fn request(&self, method: &str, redirects: u32) -> Request {
        let agent = AgentBuilder::new()
            .user_agent(concat!("qgemv/", env!("CARGO_PKG_VERSION")))
            .try_proxy_from_env(true)
            .timeout_read(SILENCE_LIMIT)
            .redirects(redirects)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost);
        let request = agent.build().request(method, &self.url);
        match &self.token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        }
    }
}

fn call(request: Request) -> Result<Response> {
    request.call().map_err(|error| match error {
        ureq::Error::Status(404, _) => Error::msg(NotFound),
        ureq::Error::Status(status @ (401 | 403), _) => anyhow!(
            "access is refused ({status}): check the name, and set HF_TOKEN if the repository is \
             private or gated"
        ),
        // Its text already holds its causes.
        error => anyhow!("{error}"),
    })
}

/// Results from a thread of their own, so that a silent server cannot hold up Ctrl-C.
struct Background<T>(Receiver<Result<T>>);

impl<T: Send + 'static> Background<T> {
    fn start(work: impl FnOnce(&SyncSender<Result<T>>) -> Result<()> + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::sync_channel(PIECES_AHEAD);
        thread::spawn(move || work(&sender).map_err(|error| sender.send(Err(error))));
        Self(receiver)
    }

    /// `None` once the work has ended.
    fn next(&self, observer: &dyn Observer) -> Result<Option<T>> {
        loop {
            ensure!(!observer.interrupted(), Interrupted);
            match self.0.recv_timeout(INTERRUPT_POLL) {
                Err(RecvTimeoutError::Timeout) => {}
                result => return result.ok().transpose(),
            }
        }
    }
}

impl fmt::Display for NotFound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the Hub has no such file (404)")
    }
}
