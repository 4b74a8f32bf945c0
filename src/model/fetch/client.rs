//! Requests to the Hub.
//!
//! The hf-hub crate is not used, because it checks no hash and cannot be interrupted.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use serde::Deserialize;
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use super::settings;

const MAX_REDIRECTS: usize = 5;
const RETRY_PAUSES_MS: [u64; 3] = [200, 800, 3000];
/// The longest `Retry-After` that is waited out.
const MAX_WAIT_SECONDS: u64 = 60;

pub struct Client {
    agent: Agent,
    endpoint: Url,
    token: Option<String>,
}

/// What the Hub says of a file before sending it.
pub struct FileInfo {
    pub commit: String,
    /// In hex: the SHA-256 of a large file, or Git's SHA-1 of a small one.
    pub hash: String,
    pub bytes: u64,
}

/// The error for a file that the server does not have.
#[derive(Debug, thiserror::Error)]
#[error("the Hub has no such file or revision (404)")]
pub struct NotFound;

/// An error that may go away if the request is tried again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Transient(pub String);

/// The seconds that the server asks a client to wait before the next try.
#[derive(Debug, thiserror::Error)]
#[error("it asks for a wait of {0} s")]
struct RetryAfter(u64);

impl Client {
    pub fn new() -> Result<Self> {
        ensure!(
            !settings::is_offline(),
            "it is not in the cache, and HF_HUB_OFFLINE is set"
        );
        #[allow(
            deprecated,
            reason = "the other provider is a long build of C, and ring also hashes"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let [before, within] = settings::timeouts();
        let config = Agent::config_builder()
            .user_agent(concat!("qgemv/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls.build())
            .timeout_connect(Some(before))
            .timeout_per_read(Some(before.max(within)))
            .http_status_as_error(false)
            .max_redirects(0);
        Ok(Self {
            agent: config.build().into(),
            endpoint: settings::endpoint()?,
            token: settings::token()?,
        })
    }

    pub fn file_url(&self, repo: &str, revision: &str, path: &str) -> Url {
        let resolve = repo.split('/').chain(["resolve", revision]);
        self.url(resolve.chain(path.split('/')))
    }

    pub fn file_info(&self, url: &Url) -> Result<FileInfo> {
        let answers = retried(|| self.follow(Method::HEAD, url.clone(), 0))?;
        let first = |name| answers.iter().find_map(|answer| header(answer, name));
        let last = |name| header(answers.last()?, name);
        let info = || {
            let etag = first("x-linked-etag").or(last("etag"))?;
            let size = first("x-linked-size").or(last("content-length"))?;
            Some(FileInfo {
                commit: hex(first("x-repo-commit")?)?,
                hash: hex(etag.trim_start_matches("W/").trim_matches('"'))?,
                bytes: size.parse().ok()?,
            })
        };
        info().context(NOT_THE_HUB)
    }

    /// The commit that `revision` names, and the paths of its files.
    pub fn list(&self, repo: &str, revision: &str) -> Result<(String, Vec<String>)> {
        #[derive(Deserialize)]
        struct Listing {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let api = ["api", "models"].into_iter().chain(repo.split('/'));
        let url = self.url(api.chain(["revision", revision]));
        let json = retried(|| {
            let mut answer = self.get(&url, 0)?;
            answer.body_mut().read_to_vec().map_err(transient)
        })?;
        let Listing { sha, siblings } = serde_json::from_slice(&json).ok().context(NOT_THE_HUB)?;
        let paths = siblings.into_iter().map(|sibling| sibling.rfilename);
        Ok((hex(&sha).context(NOT_THE_HUB)?, paths.collect()))
    }

    /// Asks for a body from byte `start` on. A status other than 206 means that it comes whole.
    pub fn get(&self, url: &Url, start: u64) -> Result<Response<Body>> {
        let mut answers = self.follow(Method::GET, url.clone(), start)?;
        Ok(answers.pop().expect("every request has an answer"))
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut()
            .expect("an http address has a path")
            .pop_if_empty()
            .extend(segments);
        url
    }

    /// Follows redirects, and returns every response, since the commit and the hash are in the
    /// Hub's own response and not in the last. The token is sent only to the Hub.
    fn follow(&self, method: Method, mut url: Url, start: u64) -> Result<Vec<Response<Body>>> {
        let mut answers = Vec::new();
        while answers.len() <= MAX_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(url.as_str());
            request = request.header("Accept-Encoding", "identity");
            if start > 0 {
                request = request.header("Range", format!("bytes={start}-"));
            }
            if let Some(token) = &self.token
                && url.origin() == self.endpoint.origin()
            {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let answer = self.agent.run(request.body(())?).map_err(transient)?;
            check_status(&answer)?;
            let described = method == Method::HEAD && header(&answer, "x-linked-size").is_some();
            let next = header(&answer, "location")
                .filter(|_| answer.status().is_redirection() && !described);
            let next = next.map(|location| url.join(location)).transpose()?;
            answers.push(answer);
            match next {
                Some(next) => url = next,
                None => return Ok(answers),
            }
        }
        bail!("the server redirects more than {MAX_REDIRECTS} times")
    }
}

const NOT_THE_HUB: &str = "the answer lacks the commit or the hash that the Hub gives: \
                           is a proxy or a login page in the way?";

/// Calls `attempt`, and retries a few times while its error is [`Transient`]. The pause before a
/// retry is at least as long as the server asks.
pub fn retried<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for pause in RETRY_PAUSES_MS {
        match attempt() {
            Err(error) if error.is::<Transient>() => {
                let asked = error.downcast_ref().map_or(0, |&RetryAfter(wait)| wait);
                if asked > MAX_WAIT_SECONDS {
                    return Err(error);
                }
                thread::sleep(Duration::from_millis(pause.max(1000 * asked)));
            }
            result => return result,
        }
    }
    attempt()
}

/// `text`, if it is a SHA-1 or a SHA-256 in hex.
pub fn hex(text: &str) -> Option<String> {
    let is_hex = [40, 64].contains(&text.len()) && text.bytes().all(|c| c.is_ascii_hexdigit());
    is_hex.then(|| text.to_ascii_lowercase())
}

fn header<'a>(answer: &'a Response<Body>, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

fn check_status(answer: &Response<Body>) -> Result<()> {
    let status = answer.status().as_u16();
    Err(match status {
        ..=399 => return Ok(()),
        401 | 403 => anyhow!(
            "access is refused ({status}): check the name, and set HF_TOKEN if the repository is \
             private or gated"
        ),
        404 => Error::new(NotFound),
        408 | 429 | 500.. => {
            let busy = Transient(format!("the server is busy or down ({status})"));
            match header(answer, "retry-after").and_then(|wait| wait.parse().ok()) {
                Some(seconds) => Error::new(RetryAfter(seconds)).context(busy),
                None => Error::new(busy),
            }
        }
        _ => anyhow!("the server answers with status {status}"),
    })
}

fn transient(error: ureq::Error) -> Error {
    Error::new(Transient(format!("the connection failed ({error})")))
}
