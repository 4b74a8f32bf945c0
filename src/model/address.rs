//! The address of a file on the Hugging Face Hub.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use serde::Deserialize;

pub const SCHEME: &str = "hf://";

/// A file on a repository's main branch: `hf://OWNER/REPO/FILE`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Address {
    pub repo: String,
    pub file: String,
}

impl Address {
    pub fn new(repo: &str, file: &str) -> Result<Self> {
        format!("{SCHEME}{repo}/{file}").parse()
    }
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
