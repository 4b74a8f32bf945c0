//! The environment's settings for downloads, as Hugging Face's own clients read them.

use std::env;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use url::Url;

use crate::support::read_text;

const HUB: &str = "https://huggingface.co";
const TIMEOUT: Duration = Duration::from_secs(60);

/// The folder of downloads.
pub fn hub_cache() -> Result<PathBuf> {
    path("HF_HUB_CACHE")
        .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(hub_home()?.join("hub")))
        .context("there is no home folder; set HF_HOME")
}

/// The folder of the files that qgemv makes of downloads, which is created if need be.
pub fn own_cache() -> Result<PathBuf> {
    let folder = path("QGEMV_CACHE")
        .or_else(|| Some(user_cache()?.join("qgemv")))
        .context("there is no home folder; set QGEMV_CACHE")?;
    let shown = folder.display();
    std::fs::create_dir_all(&folder)
        .with_context(|| format!("cannot create the cache {shown}; set QGEMV_CACHE"))?;
    Ok(folder)
}

pub fn endpoint() -> Result<Url> {
    let url = Url::parse(variable("HF_ENDPOINT").as_deref().unwrap_or(HUB)).ok();
    url.filter(|url| ["http", "https"].contains(&url.scheme()))
        .context("HF_ENDPOINT is not an http or https address")
}

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

/// How long a server may be silent before its answer, and within it.
pub fn timeouts() -> [Duration; 2] {
    ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"].map(|name| {
        let seconds = variable(name).and_then(|text| text.parse::<u32>().ok());
        seconds.map_or(TIMEOUT, |seconds| Duration::from_secs(seconds.into()))
    })
}

/// The access token, if there is one. Error messages never include any part of it.
pub fn token() -> Result<Option<String>> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let set = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
        .into_iter()
        .find_map(|name| Some((name.to_owned(), variable(name)?)));
    let file = path("HF_TOKEN_PATH").or_else(|| Some(hub_home()?.join("token")));
    let (place, token) = match (set, file) {
        (Some(set), _) => set,
        (None, None) => return Ok(None),
        (None, Some(file)) => match read_text(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            token => {
                let place = file.display().to_string();
                let token = token.with_context(|| format!("cannot read {place}"))?;
                (place, token)
            }
        },
    };
    let token = token.trim();
    ensure!(
        token.bytes().all(|byte| byte.is_ascii_graphic()),
        "{place} holds more than a token: a space, a second line or a character beyond ASCII"
    );
    Ok((!token.is_empty()).then(|| token.to_owned()))
}

fn hub_home() -> Option<PathBuf> {
    path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

fn user_cache() -> Option<PathBuf> {
    path("XDG_CACHE_HOME").or_else(|| Some(home()?.join(".cache")))
}

fn home() -> Option<PathBuf> {
    env::home_dir().filter(|home| home.is_absolute())
}

/// Here and in [`variable`], an empty variable counts as unset.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(home()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}
