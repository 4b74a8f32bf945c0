//! The saved form of a run. Every output is rendered from it.
//!
//! Files of every released schema must keep opening: a new field needs `#[serde(default)]`, and
//! any other change a new [`SCHEMA`] with a migration.

mod decode;
mod device;
mod kernel;
mod pairing;
mod probe;
mod row;
mod scenario;
mod subject;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

pub use decode::{
    APART, Agreement, DISPUTED, DISTURBED, Decode, Event, Generation, LogitsCheck, OperationTime,
    Profile, UNTOLD,
};
pub use device::{DeviceInfo, DeviceKind, DeviceState, Rate, Roof, RoofBasis};
pub use kernel::{Kernel, Origin, Variant};
pub use pairing::{Answer, Change, Exclusion, Pairing, Pairings, Part, Thresholds, Verdict};
pub use probe::{Finding, Probe, Series};
pub use row::{
    Cache, Conditions, Diagnosis, Energy, Limit, Outcome, Resources, Row, SLOW_MOMENT, Timing,
};
pub use scenario::{CacheType, KvCache, Scenario};
pub use subject::{Dimensions, Overhead, Subject, SubjectKind, TensorInfo};

pub const SCHEMA: u32 = 1;

/// Everything that one command measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub schema: u32,
    /// The version of qgemv that made the run.
    pub version: String,
    /// `model`, `token`, `decode`, `ab`, `shape`, `roof` or `probe`.
    pub command: String,
    /// Seconds since 1970.
    pub started: u64,
    pub model: Option<ModelInfo>,
    pub device: DeviceInfo,
    pub settings: Settings,
    pub peers: Vec<Peer>,
    /// In ladder order. The first is the baseline that gains are counted from.
    pub kernels: Vec<Kernel>,
    /// One, or on a CPU one for each thread count.
    pub roofs: Vec<Roof>,
    /// Read at intervals while measuring.
    #[serde(rename = "conditions")]
    pub device_states: Vec<DeviceState>,
    pub probes: Vec<Probe>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub decodes: Vec<Decode>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pairings: Option<Pairings>,
    pub warnings: Vec<String>,
    /// Whether the run was stopped early, and holds only the rows so far.
    pub interrupted: bool,
    pub rows: Vec<Row>,
}

impl Run {
    pub fn kernel(&self, name: &str) -> Option<&Kernel> {
        self.kernels.iter().find(|kernel| kernel.name == name)
    }

    /// Fills in the KV cache of each result of real decode that lacks one. Release 0.1.0 saved one
    /// depth for the whole run, and its cache was always f16.
    pub fn with_caches_named(mut self) -> Self {
        let kv = self.settings.generation.map(|generation| KvCache {
            cache_type: CacheType::F16,
            depth: generation.depth,
        });
        let lines = self.pairings.iter_mut().flat_map(|own| &mut own.lines);
        let lines = lines.filter(|line| line.subject == Subject::Decode.name());
        let rows = self.rows.iter_mut().map(|row| &mut row.conditions.kv);
        let decodes = self.decodes.iter_mut().map(|decode| &mut decode.at.kv);
        for own in rows.chain(decodes).chain(lines.map(|line| &mut line.kv)) {
            *own = own.or(kv);
        }
        self
    }

    pub fn paired_lines(&self) -> impl Iterator<Item = &Pairing> {
        self.pairings.iter().flat_map(|pairings| &pairings.lines)
    }

    /// Whether the run holds any of what its command is for: a time, a fault, a probe or a roof.
    pub fn has_results(&self) -> bool {
        match &*self.command {
            "roof" => !self.roofs.is_empty(),
            "ab" => self.paired_lines().any(|line| {
                line.change.is_some() || line.exclusion.iter().any(Exclusion::is_fault)
            }),
            "probe" => self.probes.iter().any(|probe| !probe.series.is_empty()),
            _ => (self.rows.iter()).any(|row| row.timing().is_some() || row.outcome.is_fault()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelInfo {
    pub name: String,
    pub weights: Weights,
    /// Weight bytes that one token reads from the model's files.
    pub token_bytes: u64,
    /// Tensors that a token multiplies, and whose size is not in `token_bytes`.
    pub unsized_tensors: usize,
    /// The tensors that a token multiplies more than once, and how often.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub repeats: BTreeMap<String, usize>,
}

impl ModelInfo {
    /// Returns text such as `12 of 48 layers` for a file that `--layers` cut from a model. The
    /// model's name is the only mark that every release has left on such a file.
    pub fn slice(&self) -> Option<&str> {
        let (_, slice) = self.name.strip_suffix(')')?.rsplit_once(" (")?;
        let (kept, all) = slice.strip_suffix(" layers")?.split_once(" of ")?;
        (kept.parse::<u32>().ok()? < all.parse().ok()?).then_some(slice)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Weights {
    Real,
    Generated,
}

/// The choices that two runs must share for their times to be comparable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub seed: u64,
    pub clock: Clock,
    /// The length that a sample aims at.
    pub sample_us: f64,
    /// The `--tensor` patterns.
    pub tensors: Vec<String>,
    /// The `--layers` list.
    pub layers: Option<String>,
    /// The types that every tensor was requantized to, if any. Each tensor then has rows in each.
    pub requantized: Vec<String>,
    /// For `decode`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<Generation>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Clock {
    /// CUDA events around a graph.
    Event,
    /// The host's monotonic clock, around a launch and the wait for it.
    Host,
}

/// Code that is not qgemv's and took part in a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub label: String,
    pub version: Option<String>,
    pub commit: Option<String>,
    /// The features that the code was built with, such as `AVX2` or `USE_GRAPHS`.
    pub features: Vec<String>,
    /// The environment variables that only this peer was given, as `NAME=VALUE`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    /// Whether it was seen to replay CUDA graphs; `None` where that does not apply.
    pub cuda_graphs: Option<bool>,
    /// Reasons why this peer may be slower than it could be.
    pub warnings: Vec<String>,
}
