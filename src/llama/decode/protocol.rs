//! What is asked of the worker that holds a build's libllama, and what it answers.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::graph::Graph;
use crate::backend::Target;
use crate::llama::Build;
use crate::record::{KvCache, Scenario};

/// The number of tokens whose logits are compared. It is enough that most of them replay a CUDA graph.
pub const CHECKED_TOKENS: usize = 8;

/// The number of steps whose logits are compared, if each step has `draft` tokens of a sequence.
pub fn checked_steps(draft: usize) -> usize {
    CHECKED_TOKENS.div_ceil(draft).max(3)
}

/// The number of steps in a generation: `planned`, or 1 if `draft` is so long that it is a prompt.
pub fn steps_of(draft: usize, planned: usize) -> usize {
    if draft > Scenario::LONGEST_DRAFT {
        1
    } else {
        planned
    }
}

/// The model's tensors by name. Each has its file and its offset there, if qgemv can decode its type.
pub type Tensors = HashMap<String, Option<(OsString, usize)>>;

/// The worker's setup, which is the first message that it gets.
#[derive(Clone, Serialize, Deserialize)]
pub struct Load {
    pub build: Build,
    pub target: Target,
    /// The file, or its first shard.
    pub model: OsString,
    /// For a file that names no tokenizer: its architecture and the size of its vocabulary.
    pub vocabulary: Option<(String, usize)>,
    pub tensors: Tensors,
    /// The number of steps in a generation.
    pub steps: usize,
    pub kv: KvCache,
    /// A file for the state of the filled cache, which outlasts the worker.
    pub saved: PathBuf,
    /// Sequences that are decoded side by side.
    pub batch: usize,
    /// Whether the CPU may repack the weights, as it does for llama-bench.
    pub repack: bool,
}

/// A `draft` is the number of tokens that each sequence has in a step.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Computes the reference on the CPU. Answered with [`Vetted`], and three blobs of logits: the
    /// first `tokens` tokens, then a few with noise added to every GEMV, then with that noise
    /// subtracted. A model with f8_e4m3 weights has two more blobs, with the noise of an 8-bit
    /// float x on those weights.
    Reference { tokens: usize },
    /// Fills the cache, and watches one generation. Answered with a [`Survey`], and the logits of
    /// its last steps.
    Survey { draft: usize },
    /// Decodes the first tokens in a cache that several sequences share. Answered with [`Served`],
    /// and a blob of logits for each of its `uses`.
    Serve,
    /// Makes the context to be timed, and generates once. Answered with the build's `Peer`, and
    /// three blobs of logits: the first tokens after an empty cache, those tokens again between
    /// rejected drafts, and the last tokens generated.
    Check { draft: usize },
    /// Makes the context to be timed and generates once, without returning logits.
    WarmUp { draft: usize },
    /// Times one generation, and answers with its duration. `Check` or `WarmUp` must come first.
    Generate,
    /// Answered with a [`Trace`]. Tracing slows the process, so nothing is timed afterwards.
    Trace { draft: usize },
}

/// What a step of the generation reads.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub graph: Graph,
    /// The bytes of keys and values that attention's masks let through, as a mean over the steps.
    /// Kernels also read masked cells, and that counts as a loss.
    pub cache_bytes: u64,
    /// The result of vetting the end of the prompt, the first step and the last steps.
    pub vetted: Vetted,
}

#[derive(Serialize, Deserialize)]
pub struct Served {
    /// How the sequence was treated in each use, as words that follow "a sequence that is".
    pub uses: Vec<String>,
    pub kv_rows: KvRows,
}

/// Whether a server's attention found its cells through the source `kv_rows`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum KvRows {
    Reached,
    /// The build has `ggml_flash_attn_ext_rows`, but the graph uses flash attention without `kv_rows`.
    Missed,
    /// The build has no `ggml_flash_attn_ext_rows`, or the graph has no flash attention.
    Absent,
}

/// The result of vetting a graph: how many nodes were checked against f64, and the first fault.
#[derive(Default, Serialize, Deserialize)]
pub struct Vetted {
    pub nodes: usize,
    pub fault: Option<String>,
}

/// The timings of some tokens from the middle of a generation. Here a step is one launch on a GPU,
/// or one node on the CPU, and all the tokens have the same steps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trace {
    pub graph: Graph,
    pub steps: Steps,
    /// For each token, the start and the end of each step in nanoseconds.
    pub tokens: Vec<Vec<[u64; 2]>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Steps {
    /// On the CPU: the node that each step ends with, or none for llama.cpp's work around the graph.
    Nodes(Vec<Option<usize>>),
    Launches(Vec<Launch>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// The kernel's name. It plays no part in tying the launch to a node.
    pub kernel: String,
    /// Every word of the launch's arguments that could be an address.
    pub addresses: Vec<u64>,
}
