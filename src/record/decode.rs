//! What `decode` records besides its rows.

use serde::{Deserialize, Serialize};

use super::Scenario;

/// Begins the note of a build that is skipped because it could not be checked.
pub const UNTOLD: &str = "cannot tell";

/// The note of builds that were timed one after the other, and so cannot be compared.
pub const APART: &str = "the builds do not fit in memory together, so not all took turns";

/// Begins the note of builds whose logits differ, when nothing shows which of them is right.
pub const DISPUTED: &str = "cannot tell which build is right";

/// The note of a token that took far longer than the sum of its traced parts, at every attempt.
pub const DISTURBED: &str = "cannot tell its speed or its parts, as the machine was busy";

/// The tokens that real decode generates for one timing sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    /// Decode steps. In each step, every sequence keeps one token.
    pub tokens: usize,
    /// Tokens in the KV cache before the first step. With several depths, this is the least.
    pub depth: usize,
}

/// One build's real decode, in one scenario.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decode {
    pub build: String,
    #[serde(flatten)]
    pub at: Scenario,
    pub logits: LogitsCheck,
    /// `None` if the token was not traced.
    pub profile: Option<Profile>,
}

pub(super) fn one() -> usize {
    1
}

/// The NMSEs of a build's logits against several references, each a mean over a few tokens. An NMSE
/// that is not finite is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogitsCheck {
    /// The CPU back end against itself, with noise of the size of rounding in every GEMV.
    pub control: f64,
    /// Against the CPU back end's logits, for the first tokens after an empty cache.
    pub cpu: Option<f64>,
    /// Against the CPU back end's logits, in steps whose later tokens were rejected and rolled back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rolled_back: Option<f64>,
    /// Against the first build that passed: after an empty cache, and at the end of the generation.
    pub first: Option<f64>,
    pub first_at_end: Option<f64>,
    /// Against the CPU back end's logits, in the worst of the llama-server uses of a shared KV cache.
    pub served: Option<f64>,
    /// Whether attention had the source `kv_rows` when the KV cache was shared.
    #[serde(default)]
    pub kv_rows: bool,
    /// Against the same build's logits when its graph is run node by node, at the end of the
    /// generation. `vetted_nodes` counts the nodes that were compared with an f64 reference.
    pub vetted: Option<f64>,
    #[serde(default)]
    pub vetted_nodes: usize,
    /// The agreement with the CPU back end on the first tokens, and with the first build on the last.
    pub with_cpu: Option<Agreement>,
    pub with_first: Option<Agreement>,
}

/// llama.cpp's usual measures of how well two sets of logits agree.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Agreement {
    /// The mean KL divergence of the build's distribution from the reference's, in nats.
    pub kl: f64,
    /// The share of positions at which both have the same likeliest token.
    pub top1: f64,
}

/// How a token was divided into its parts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// Launches, or on the CPU the stretches between two callbacks.
    pub steps: usize,
    /// The sum of the parts as traced.
    pub traced_us: f64,
    /// The factor applied to the parts' rows, so that they add up to the untraced token.
    pub scale: f64,
    /// The weight bytes that the graph multiplies, and how many of them were tied to a traced step.
    pub weight_bytes: u64,
    pub tied_bytes: u64,
    /// The middle layer of one token.
    pub timeline: Vec<Event>,
    /// The time of each operation, the longest first.
    #[serde(default)]
    pub operations: Vec<OperationTime>,
}

/// A token's steps that do one of ggml's operations within one part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OperationTime {
    /// Such as `SIGMOID`. For a launch that is tied to no node, this is the kernel's name.
    pub name: String,
    /// The `tensor` of the part's row, or `gemv`.
    pub part: String,
    /// Whether the launches are those of qgemv's patch.
    pub patched: bool,
    pub steps: usize,
    pub us: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// The `tensor` column of the row that this event's time counts in.
    pub name: String,
    /// The kernel's name, on a GPU.
    pub kernel: Option<String>,
    pub start_us: f64,
    pub end_us: f64,
    /// The length of the event's last stretch, which did not overlap the earlier steps.
    pub charged_us: f64,
}
