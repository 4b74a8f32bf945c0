//! What a step of decode works on: its tokens, and the cache that they attend to.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

use crate::quant::{FORMATS, Format};

/// The types that llama.cpp takes for `--cache-type-k` and `--cache-type-v`.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CacheType {
    #[default]
    F16,
    Bf16,
    F32,
    #[strum(serialize = "f8_e4m3")]
    F8E4m3,
    Q8_0,
    Q5_1,
    Q5_0,
    Q4_1,
    Q4_0,
    Iq4Nl,
}

impl CacheType {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn format(self) -> &'static Format {
        let format = FORMATS.iter().find(|format| format.name == self.name());
        format.expect("every cache type is a format")
    }
}

/// The keys and values that a sequence has before the first measured token.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct KvCache {
    /// The type of both the keys and the values.
    pub cache_type: CacheType,
    /// In tokens.
    pub depth: usize,
}

/// The part of a row's conditions that the user sweeps with `--cache-type`, `--depth`, `--batch`
/// and `--draft`. It sorts in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Scenario {
    /// `None` for work that reads no cache.
    pub kv: Option<KvCache>,
    /// Sequences in a step.
    pub batch: usize,
    /// Tokens of each sequence in a step.
    pub draft: usize,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            kv: None,
            batch: 1,
            draft: 1,
        }
    }
}

impl Scenario {
    /// A step with more tokens of one sequence than this counts as a prompt.
    pub const LONGEST_DRAFT: usize = 32;

    pub fn is_prompt(self) -> bool {
        self.draft > Self::LONGEST_DRAFT
    }

    /// One token of one sequence.
    pub fn at_depth(kv: KvCache) -> Self {
        Self {
            kv: Some(kv),
            ..Self::default()
        }
    }

    pub fn tokens(self) -> usize {
        self.batch * self.draft
    }
}

/// What differs from llama-bench's defaults, such as `batch 4, depth 4096, q8_0 cache`. `{:#}` also
/// states a depth of 0.
impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let KvCache { cache_type, depth } = self.kv.unwrap_or_default();
        let parts = [
            (self.batch > 1).then(|| format!("batch {}", self.batch)),
            (self.draft > 1).then(|| {
                format!(
                    "{} {}",
                    if self.is_prompt() { "prompt" } else { "draft" },
                    self.draft
                )
            }),
            (depth > 0 || f.alternate() && self.kv.is_some()).then(|| format!("depth {depth}")),
            (cache_type != CacheType::F16).then(|| format!("{} cache", cache_type.name())),
        ];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_depth_of_zero_stands_where_any_depth_does() {
        let at = |depth| Scenario {
            draft: 4,
            ..Scenario::at_depth(KvCache {
                depth,
                ..KvCache::default()
            })
        };
        assert_eq!(
            format!("{0}; {0:#}; {1}", at(0), at(9)),
            "draft 4; draft 4, depth 0; draft 4, depth 9"
        );
    }

    #[test]
    fn a_cache_type_has_ggml_s_name_everywhere() {
        for own in CacheType::VARIANTS {
            assert_eq!(serde_json::to_value(own).unwrap(), own.format().name);
        }
    }
}
