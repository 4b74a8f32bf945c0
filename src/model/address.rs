//! The ways to name a model on the Hugging Face Hub.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use percent_encoding::percent_decode_str;
use serde::Deserialize;

const PREFIXES: [&str; 5] = [
    "hf://",
    "https://huggingface.co/",
    "https://hf.co/",
    "huggingface.co/",
    "hf.co/",
];
const MAIN: &str = "main";

/// A repository at a branch, a tag or a commit: `OWNER/REPO[@REVISION]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Repo {
    pub name: String,
    pub revision: String,
}

/// `hf://OWNER/REPO[@REVISION]/FILE`, `OWNER/REPO[:QUANT]`, or a link from the Hub's pages.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Address {
    pub repo: Repo,
    pub choice: Choice,
}

/// Which of a repository's files is meant.
#[derive(Clone, Debug, PartialEq)]
pub enum Choice {
    Path(String),
    /// The file with this type in its name, as for llama.cpp's `-hf`.
    Quant(String),
    /// The file that llama.cpp takes when it is given no type.
    Default,
}

impl Address {
    /// Whether `text` is meant as an address, and not as the path of a file that is missing.
    pub fn is_meant(text: &str) -> bool {
        let has_quant = |address: Self| matches!(address.choice, Choice::Quant(_));
        text.contains("://")
            || PREFIXES.iter().any(|prefix| text.starts_with(prefix))
            || !text.ends_with(".gguf") && text.parse().is_ok_and(has_quant)
    }
}

/// Whether `path` stays within the folder of the cache that it is joined to.
pub fn is_plain(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

fn parse(text: &str) -> Option<Address> {
    let text = text.split(['?', '#']).next()?.trim_end_matches('/');
    let (owner, rest) = text.split_once('/')?;
    let (name, rest) = rest.split_at(rest.find(['@', ':', '/']).unwrap_or(rest.len()));
    let marked = ["@", "/blob/", "/resolve/"]
        .iter()
        .find_map(|mark| rest.strip_prefix(mark));
    let (revision, rest) = match marked {
        Some(rest) => {
            let start = rest.len() - rest.trim_start_matches("refs/pr/").len();
            let length = rest[start..].find([':', '/']);
            rest.split_at(length.map_or(rest.len(), |length| start + length))
        }
        None => (MAIN, rest),
    };
    let decoded = |text| {
        let text = percent_decode_str(text).decode_utf8().ok()?;
        is_plain(&text).then(|| text.into_owned())
    };
    let repo = Repo {
        name: Some(format!("{owner}/{name}")).filter(|name| is_plain(name))?,
        revision: decoded(revision)?,
    };
    let choice = match rest.split_at_checked(1) {
        None => Choice::Default,
        Some((":", quant)) => Choice::Quant(decoded(quant)?),
        Some((_, path)) => Choice::Path(decoded(path)?),
    };
    Some(Address { repo, choice })
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let rest = PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix));
        ensure!(
            rest.is_some() || !text.contains("://"),
            "qgemv downloads only from hf://OWNER/REPO/FILE.gguf; HF_ENDPOINT names a mirror"
        );
        parse(rest.unwrap_or(text)).with_context(|| {
            format!("{text:?} is not of the form hf://OWNER/REPO/FILE.gguf or OWNER/REPO:QUANT")
        })
    }
}

impl FromStr for Repo {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let address = parse(text).filter(|address| address.choice == Choice::Default);
        Ok(address
            .with_context(|| format!("{text:?} is not of the form OWNER/REPO"))?
            .repo)
    }
}

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            MAIN => write!(f, "hf://{}", self.name),
            revision => write!(f, "hf://{}@{revision}", self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_parts() {
        let path = |path: &str| Choice::Path(path.into());
        for (text, revision, choice) in [
            ("hf://o/r/q/m.gguf", "main", path("q/m.gguf")),
            ("hf://o/r@v2/m.gguf", "v2", path("m.gguf")),
            ("hf://o/r@refs/pr/7/m.gguf", "refs/pr/7", path("m.gguf")),
            ("hf://o/r/blob/main/m.gguf", "main", path("m.gguf")),
            (
                "https://huggingface.co/o/r/resolve/refs%2Fpr%2F7/a%20b.gguf?download=true",
                "refs/pr/7",
                path("a b.gguf"),
            ),
            ("o/r:Q4_K_M", "main", Choice::Quant("Q4_K_M".into())),
            ("hf.co/o/r@v2:f16", "v2", Choice::Quant("f16".into())),
            ("hf://o/r/", "main", Choice::Default),
        ] {
            let repo = Repo {
                name: "o/r".into(),
                revision: revision.into(),
            };
            assert_eq!(text.parse::<Address>().unwrap(), Address { repo, choice });
            assert!(Address::is_meant(text));
        }
        for text in [
            "hf://o",
            "hf://o/r/../m.gguf",
            "hf://o/r/%2E%2E/m.gguf",
            "hf://o/r@../m.gguf",
            "o/r:",
        ] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
        assert!(
            !["models/m", "models/m:8b.gguf", "./m:8b"]
                .into_iter()
                .any(Address::is_meant)
        );
    }
}
