//! One subject, under one kernel and one set of conditions.

use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::kernel::Kernel;
use super::scenario::{CacheType, KvCache, Scenario};
use super::subject::{Dimensions, Subject, SubjectKind, TensorInfo};

/// The note of a row that could not be timed undisturbed.
pub const SLOW_MOMENT: &str = "timed while the machine was slow";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "Columns", try_from = "Columns")]
pub struct Row {
    pub subject: Subject,
    /// For a token of several types, `mixed`.
    pub type_name: String,
    /// Weight bytes that one token reads, and in real decode its KV bytes too; `None` if unknown.
    pub bytes: Option<u64>,
    /// A name in the run's kernels; `None` when the subject as a whole was skipped.
    pub kernel: Option<String>,
    pub conditions: Conditions,
    pub outcome: Outcome,
}

/// Everything that affects a time besides its subject, type and kernel. Rows are summed, ranked or
/// compared only under equal conditions, so a field that is added here separates rows everywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Conditions {
    pub cache: Cache,
    /// The number of threads, on a CPU.
    pub threads: Option<usize>,
    /// Tokens that are multiplied at once. The row's time and bytes cover the whole batch. In real
    /// decode, this is the number of sequences.
    pub batch: usize,
    /// In real decode, the tokens that each sequence has in a step. Otherwise 1.
    pub draft: usize,
    /// `None` for work that reads no cache.
    pub kv: Option<KvCache>,
}

impl Conditions {
    pub fn new(cache: Cache, threads: Option<usize>, at: Scenario) -> Self {
        let Scenario { kv, batch, draft } = at;
        Self {
            cache,
            threads,
            batch,
            draft,
            kv,
        }
    }

    pub fn scenario(self) -> Scenario {
        let Self {
            kv, batch, draft, ..
        } = self;
        Scenario { kv, batch, draft }
    }

    pub fn hot(self) -> Self {
        Self {
            cache: Cache::Hot,
            ..self
        }
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Cache {
    Cold,
    Hot,
    /// A part of a real token, with the caches as the parts before it left them.
    Decode,
}

/// Only a kernel that passed its check has a time.
#[derive(Clone, Debug, PartialEq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Ok(Box<Timing>),
    Wrong(String),
    Skipped(String),
    Failed(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timing {
    /// Median time of one GEMV or token, and its 95% interval.
    pub us: f64,
    pub us_low: f64,
    pub us_high: f64,
    /// Each sample is the mean time of `passes` consecutive launches.
    pub samples_us: Vec<f64>,
    pub passes: usize,
    pub roof_gbps: f64,
    /// On a device whose speed drifts, the roof at the time of this measurement.
    pub roof_then_gbps: Option<f64>,
    /// The time of a plainly launched kernel that only reads the same bytes.
    pub read_us: Option<f64>,
    /// The error against the f64 reference, or in real decode against the CPU back end's logits.
    /// `None` when the reference is all zeros.
    pub nmse: Option<f64>,
    /// What a reader of this time should know; mostly empty.
    pub note: String,
    pub resources: Option<Resources>,
    pub diagnosis: Option<Diagnosis>,
    pub energy: Option<Energy>,
    /// The bytes that a single token would read, if the batch reads more by choosing more experts.
    pub token_bytes: Option<u64>,
}

/// What a CUDA kernel takes of an SM.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    /// Per thread.
    pub registers: u32,
    /// Local memory per thread.
    pub spill_bytes: u32,
    /// Per block.
    pub shared_bytes: u32,
    /// The warps of this launch that can be resident, as a share of all that the device holds.
    pub occupancy: f64,
}

/// What keeps a row from the roof.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub limit: Limit,
    /// The measurements that say so.
    pub evidence: String,
    /// What to try. It is empty if the measurements point to nothing definite.
    pub advice: String,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Limit {
    /// The memory is as busy as it can be.
    Memory,
    /// The tensor is too small to outweigh a launch and the latency of its first loads.
    Latency,
    /// Work inside the SM or core.
    Compute,
    Unclear,
}

/// The whole card's power while it runs nothing but this row's GEMV.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Energy {
    pub watts: f64,
    pub idle_watts: f64,
    /// For one GEMV or token, idle power included.
    pub millijoules: f64,
}

impl Row {
    pub fn is_token(&self) -> bool {
        self.subject.kind() == SubjectKind::Token
    }

    pub fn is_tensor(&self) -> bool {
        self.subject.kind() == SubjectKind::Tensor
    }

    pub fn is_of(&self, kernel: &Kernel) -> bool {
        self.kernel.as_ref() == Some(&kernel.name)
    }

    /// The `kernel` column.
    pub fn kernel_name(&self) -> &str {
        self.kernel.as_deref().unwrap_or_default()
    }

    pub fn timing(&self) -> Option<&Timing> {
        match &self.outcome {
            Outcome::Ok(timing) => Some(timing),
            _ => None,
        }
    }

    pub fn bytes_of_one_token(&self) -> Option<u64> {
        (self.timing().and_then(|timing| timing.token_bytes)).or(self.bytes)
    }

    /// Weight bytes over time, in 10^9 bytes a second.
    pub fn gbps(&self) -> Option<f64> {
        Some(self.bytes? as f64 / self.timing()?.us / 1e3)
    }

    /// The time that the row's bytes take at the roof.
    pub fn roof_us(&self) -> Option<f64> {
        Some(self.bytes? as f64 / self.timing()?.roof_gbps / 1e3)
    }

    /// The row's speed as a percentage of the roof. It is never clamped to 100.
    pub fn pct_roof(&self) -> Option<f64> {
        Some(100.0 * self.roof_us()? / self.timing()?.us)
    }
}

impl Timing {
    pub fn add_note(&mut self, note: &str) {
        if !self.note.is_empty() {
            self.note += "; ";
        }
        self.note += note;
    }
}

impl Outcome {
    pub fn status(&self) -> &'static str {
        self.into()
    }

    pub fn note(&self) -> &str {
        match self {
            Self::Ok(timing) => &timing.note,
            Self::Wrong(note) | Self::Skipped(note) | Self::Failed(note) => note,
        }
    }

    /// Whether the kernel was wrong or failed.
    pub fn is_fault(&self) -> bool {
        matches!(self, Self::Wrong(_) | Self::Failed(_))
    }
}

/// A row as JSON holds it: flat, under the names of the CSV's columns.
#[derive(Serialize, Deserialize)]
struct Columns {
    tensor: String,
    layer: Option<u32>,
    role: String,
    #[serde(rename = "type")]
    type_name: String,
    rows: usize,
    cols: usize,
    experts: usize,
    bytes: Option<u64>,
    kernel: String,
    cache: Cache,
    threads: Option<usize>,
    status: String,
    note: String,
    us: Option<f64>,
    us_low: Option<f64>,
    us_high: Option<f64>,
    gbps: Option<f64>,
    roof_gbps: Option<f64>,
    pct_roof: Option<f64>,
    read_us: Option<f64>,
    nmse: Option<f64>,
    passes: Option<usize>,
    samples_us: Vec<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    resources: Option<Resources>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    diagnosis: Option<Diagnosis>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    energy: Option<Energy>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    roof_then_gbps: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    token_bytes: Option<u64>,
    /// Files of release 0.1.0 have none.
    batch: Option<NonZeroUsize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    draft: Option<NonZeroUsize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    depth: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cache_type: Option<CacheType>,
}

impl From<Row> for Columns {
    fn from(row: Row) -> Self {
        let (timing, dimensions) = (
            row.timing(),
            row.subject.dimensions().unwrap_or(Dimensions::NONE),
        );
        Self {
            status: row.outcome.status().to_owned(),
            note: row.outcome.note().to_owned(),
            us: timing.map(|timing| timing.us),
            us_low: timing.map(|timing| timing.us_low),
            us_high: timing.map(|timing| timing.us_high),
            gbps: row.gbps(),
            roof_gbps: timing.map(|timing| timing.roof_gbps),
            roof_then_gbps: timing.and_then(|timing| timing.roof_then_gbps),
            pct_roof: row.pct_roof(),
            read_us: timing.and_then(|timing| timing.read_us),
            nmse: timing.and_then(|timing| timing.nmse),
            passes: timing.map(|timing| timing.passes),
            samples_us: timing.map_or(Vec::new(), |timing| timing.samples_us.clone()),
            resources: timing.and_then(|timing| timing.resources),
            diagnosis: timing.and_then(|timing| timing.diagnosis.clone()),
            energy: timing.and_then(|timing| timing.energy),
            token_bytes: timing.and_then(|timing| timing.token_bytes),
            tensor: row.subject.name().to_owned(),
            layer: row.subject.layer(),
            role: row.subject.role().to_owned(),
            type_name: row.type_name,
            rows: dimensions.rows,
            cols: dimensions.cols,
            experts: dimensions.experts,
            bytes: row.bytes,
            kernel: row.kernel.unwrap_or_default(),
            cache: row.conditions.cache,
            threads: row.conditions.threads,
            batch: NonZeroUsize::new(row.conditions.batch),
            draft: NonZeroUsize::new(row.conditions.draft).filter(|draft| draft.get() > 1),
            depth: row.conditions.kv.map(|kv| kv.depth),
            cache_type: row.conditions.kv.map(|kv| kv.cache_type),
        }
    }
}

impl TryFrom<Columns> for Row {
    type Error = String;

    fn try_from(stored: Columns) -> Result<Self, String> {
        let positive = |name: &str, value: Option<f64>| {
            let problem = || format!("an ok row of {:?} has no positive {name}", stored.tensor);
            value.filter(|&value| value > 0.0).ok_or_else(problem)
        };
        let outcome = match stored.status.as_str() {
            "ok" => Outcome::Ok(Box::new(Timing {
                us: positive("us", stored.us)?,
                us_low: positive("us_low", stored.us_low)?,
                us_high: positive("us_high", stored.us_high)?,
                roof_gbps: positive("roof_gbps", stored.roof_gbps)?,
                roof_then_gbps: stored.roof_then_gbps,
                samples_us: stored.samples_us,
                passes: stored.passes.unwrap_or(1),
                read_us: stored.read_us,
                nmse: stored.nmse,
                note: stored.note,
                resources: stored.resources,
                diagnosis: stored.diagnosis,
                energy: stored.energy,
                token_bytes: stored.token_bytes,
            })),
            "wrong" => Outcome::Wrong(stored.note),
            "skipped" => Outcome::Skipped(stored.note),
            "failed" => Outcome::Failed(stored.note),
            other => return Err(format!("unknown status {other:?}")),
        };
        let subject = if let (Some(subject), 0) = (Subject::named(&stored.tensor), stored.rows) {
            subject
        } else {
            Subject::Tensor(TensorInfo {
                name: stored.tensor,
                layer: stored.layer,
                role: stored.role,
                dimensions: Dimensions {
                    experts: stored.experts,
                    rows: stored.rows,
                    cols: stored.cols,
                },
            })
        };
        Ok(Self {
            subject,
            type_name: stored.type_name,
            bytes: stored.bytes,
            kernel: Some(stored.kernel).filter(|name| !name.is_empty()),
            conditions: Conditions {
                cache: stored.cache,
                threads: stored.threads,
                batch: stored.batch.map_or(1, usize::from),
                draft: stored.draft.map_or(1, usize::from),
                kv: stored.depth.map(|depth| KvCache {
                    cache_type: stored.cache_type.unwrap_or_default(),
                    depth,
                }),
            },
            outcome,
        })
    }
}
