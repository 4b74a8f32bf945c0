//! The models that are known by name: `models.toml`, and a user's files of the same form.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::address::{Address, Repo};
use crate::llama::architectures::lists;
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
    /// Rows of the dense `ffn_up` that a model has beside or before its experts. Defaults to `ffn`.
    pub dense_ffn: Option<usize>,
    pub delta_net: Option<DeltaNet>,
    pub window: Option<Window>,
    pub latent: Option<Latent>,
    /// The base of RoPE's frequencies. llama.cpp takes 10,000 if the file has none.
    pub rope_base: Option<u32>,
    /// Whether the model has a `rope_freqs` tensor, which lowers RoPE's low frequencies, as in Llama 3.1.
    #[serde(default)]
    pub rope_factors: bool,
    /// A Hub repository of safetensors files, as `OWNER/REPO[@REVISION]`.
    pub checkpoint: Option<String>,
    /// The addresses of GGUF files to download as they are, by type.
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
    Qwen35,
    Qwen35Moe,
    Gemma4,
    Deepseek2,
}

/// The sizes of the gated delta net. Every `full_every`th layer has attention instead.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_size: usize,
    pub full_every: usize,
}

/// The sizes of sliding-window attention. Every `full_every`th layer sees the whole context instead.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    pub size: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub full_every: usize,
}

/// Multi-head latent attention (MLA). `rope` is the number of a head's dimensions that RoPE rotates.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Latent {
    pub q_rank: usize,
    pub kv_rank: usize,
    pub rope: usize,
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

    /// A suggestion to append to an error about a `name` that the catalogue does not have.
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
        let mut sizes = vec![
            ("layers", self.layers, 1 << 10),
            ("width", self.width, 1 << 17),
            ("ffn", self.ffn, 1 << 19),
            ("heads", self.heads, 1 << 10),
            ("kv_heads", self.kv_heads, self.heads),
            ("head_size", self.head_size, 1 << 12),
            ("vocabulary", self.vocabulary, 1 << 24),
            ("experts.stored", stored, 1 << 12),
            ("experts.used", used, stored),
        ];
        sizes.extend(self.dense_ffn.map(|rows| ("dense_ffn", rows, 1 << 19)));
        if let Some(net) = self.delta_net {
            sizes.extend([
                ("delta_net.value_heads", net.value_heads, 1 << 10),
                ("delta_net.key_heads", net.key_heads, net.value_heads),
                ("delta_net.head_size", net.head_size, 1 << 12),
                ("delta_net.full_every", net.full_every, 1 << 10),
            ]);
        }
        if let Some(window) = self.window {
            sizes.extend([
                ("window.size", window.size, 1 << 24),
                ("window.kv_heads", window.kv_heads, self.heads),
                ("window.head_size", window.head_size, 1 << 12),
                ("window.full_every", window.full_every, 1 << 10),
            ]);
        }
        if let Some(latent) = self.latent {
            sizes.extend([
                ("kv_heads", self.kv_heads, 1),
                ("latent.q_rank", latent.q_rank, 1 << 17),
                ("latent.kv_rank", latent.kv_rank, 1 << 12),
                ("latent.rope", latent.rope, self.head_size.saturating_sub(1)),
            ]);
        }
        for (key, value, limit) in sizes {
            ensure!(
                (1..=limit).contains(&value),
                "{key} is {value}, and must be from 1 to {limit}"
            );
        }
        let (architecture, routed) = (self.architecture.to_string(), self.experts.is_some());
        // For each optional part: whether the entry has it, the architectures that require it, and
        // the other architectures that allow it.
        #[rustfmt::skip]
        let parts = [
            ("experts",      routed,                   "qwen3moe gpt-oss qwen35moe deepseek2", "llama gemma4"),
            ("dense_ffn",    self.dense_ffn.is_some(), "",                                     "gemma4 deepseek2"),
            ("delta_net",    self.delta_net.is_some(), "qwen35 qwen35moe",                     ""),
            ("window",       self.window.is_some(),    "gemma4",                               ""),
            ("latent",       self.latent.is_some(),    "deepseek2",                            ""),
            ("rope_factors", self.rope_factors,        "",                                     "llama"),
        ];
        for (key, has, needing, allowing) in parts {
            let needs = lists(needing, &architecture);
            ensure!(has || !needs, "{architecture} needs `{key}`");
            let allows = needs || lists(allowing, &architecture);
            ensure!(allows || !has, "{architecture} has no {key}");
        }
        let is_llama = self.architecture == Architecture::Llama;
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

    // Read the version first, since a later version may have keys that this one refuses.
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
