//! The models that are known by name: `models.toml`, and a user's files of the same form.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::address::{Address, Repo};
use crate::support::{nearest, read_text};

const BUILT_IN: &str = include_str!("../../models.toml");
const VERSION: u32 = 1;

pub struct Catalogue {
    pub entries: Vec<Entry>,
}

/// A model's shapes, and where its real weights come from.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub name: String,
    #[serde(default)]
    pub architecture: Architecture,
    pub layers: usize,
    pub width: usize,
    /// Rows of `ffn_up`, or of one expert's.
    pub ffn: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    /// Whether the embedding is also the head.
    #[serde(default)]
    pub tied: bool,
    pub experts: Option<ExpertCounts>,
    /// The base of RoPE's frequencies; llama.cpp takes 10,000 without one.
    pub rope_base: Option<u32>,
    /// Whether a tensor slows RoPE's long waves, as in Llama 3.1.
    #[serde(default)]
    pub rope_factors: bool,
    /// A Hub repository of safetensors files, as `OWNER/REPO[@REVISION]`.
    pub checkpoint: Option<String>,
    /// Ready files, by type.
    #[serde(default)]
    pub gguf: BTreeMap<String, Address>,
}

/// The architectures of llama.cpp that a model can be written as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Architecture {
    #[default]
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    #[serde(rename = "gpt-oss")]
    #[strum(serialize = "gpt-oss")]
    GptOss,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExpertCounts {
    pub stored: usize,
    pub used: usize,
}

impl Catalogue {
    /// The built-in models, then those of `files`. A later entry replaces one of the same name.
    pub fn load(files: &[PathBuf]) -> Result<Self> {
        let mut entries = parse(BUILT_IN).expect("the built-in catalogue is valid");
        for file in files {
            let read = || parse(&read_text(file)?);
            for entry in read().with_context(|| format!("cannot read {}", file.display()))? {
                match entries.iter().position(|old| old.is_called(&entry.name)) {
                    Some(index) => entries[index] = entry,
                    None => entries.push(entry),
                }
            }
        }
        Ok(Self { entries })
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.is_called(name))
    }

    /// [`Self::get`], with an error that suggests a name.
    pub fn find(&self, name: &str) -> Result<&Entry> {
        self.get(name)
            .ok_or_else(|| anyhow!("no model is called {name:?}{}", self.hint(name)))
    }

    /// The end of a message about a name that is not here.
    pub fn hint(&self, name: &str) -> String {
        let names = self.entries.iter().map(|entry| entry.name.as_str());
        match nearest(name, names) {
            hint if hint.is_empty() => "; see `qgemv list models`".into(),
            hint => hint,
        }
    }
}

impl Entry {
    fn is_called(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }

    fn check(&self) -> Result<()> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        ensure!(
            self.name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && self.name.chars().all(plain),
            "a name is letters and digits, with '.', '_' or '-' after the first"
        );
        let ExpertCounts { stored, used } =
            self.experts.unwrap_or(ExpertCounts { stored: 1, used: 1 });
        // The limits are far beyond any model, and keep a file's size within 64 bits.
        for (key, value, limit) in [
            ("layers", self.layers, 1 << 10),
            ("width", self.width, 1 << 17),
            ("ffn", self.ffn, 1 << 19),
            ("heads", self.heads, 1 << 10),
            ("kv_heads", self.kv_heads, self.heads),
            ("head_size", self.head_size, 1 << 12),
            ("vocabulary", self.vocabulary, 1 << 24),
            ("experts.stored", stored, 1 << 12),
            ("experts.used", used, stored),
        ] {
            ensure!(
                (1..=limit).contains(&value),
                "{key} is {value}, and must be from 1 to {limit}"
            );
        }
        let (architecture, routed) = (self.architecture, self.experts.is_some());
        match self.architecture {
            Architecture::Llama => {}
            Architecture::Qwen2 | Architecture::Qwen3 => {
                ensure!(!routed, "{architecture} has no experts");
            }
            Architecture::Qwen3Moe | Architecture::GptOss => {
                ensure!(routed, "{architecture} needs `experts`");
            }
        }
        let is_llama = self.architecture == Architecture::Llama;
        ensure!(
            is_llama || !self.rope_factors,
            "{architecture} has no rope_factors"
        );
        if let Some(repo) = &self.checkpoint {
            repo.parse::<Repo>().context("checkpoint")?;
            ensure!(
                is_llama && !routed && !self.rope_factors,
                "qgemv converts only dense checkpoints of the plain llama architecture; \
                 give a ready file under `gguf`"
            );
        }
        Ok(())
    }
}

fn parse(text: &str) -> Result<Vec<Entry>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<u32>,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        #[serde(rename = "version")]
        _version: u32,
        #[serde(default)]
        model: Vec<Entry>,
    }

    // The version comes first, since a later one may have keys that this one refuses.
    match toml::from_str::<Versioned>(text)?.version {
        Some(VERSION) => {}
        Some(other) => bail!("it has version {other}, and this qgemv reads version {VERSION}"),
        None => bail!("it must start with `version = {VERSION}`"),
    }
    let entries = toml::from_str::<File>(text)?.model;
    let mut names = HashSet::new();
    for entry @ Entry { name, .. } in &entries {
        entry.check().with_context(|| format!("model {name:?}"))?;
        let is_new = names.insert(name.to_ascii_lowercase());
        ensure!(is_new, "model {name:?} is listed twice");
    }
    Ok(entries)
}
