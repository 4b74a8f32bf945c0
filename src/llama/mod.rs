//! All that qgemv knows of llama.cpp: its libraries, its graphs and its source tree.
//!
//! To follow a new release, go through these in order:
//!
//! | If the release changes | Read |
//! |---|---|
//! | The names or places of its libraries | `ggml/locate.rs`, `ggml/library.rs` |
//! | Functions or structs of ggml | `ggml/api.rs`, then `ggml/types.rs` and `ggml/threads.rs` |
//! | The tensor types | `crate::quant`. Until a type is added there, `codec` serves it from the build |
//! | How a kernel rounds | `backend/precision.rs` |
//! | The nodes that decode builds around a product | `backend/nodes`, and `kernels/llama/match*` |
//! | The forms of its products, gates, attention or gated delta net | `forms.txt` at the top of the repository, then `backend/nodes/lone.rs` |
//! | Functions or parameter structs of libllama | `decode/api.rs`, `decode/params.rs`, `decode/batch.rs` |
//! | The operations in a token's graph | `decode/graph.rs`, `decode/survey.rs` |
//! | Architectures, and which tensors decode multiplies | `architectures` |
//! | An architecture's windows, rope and other forms of attention | `attention` |
//! | The source of the CUDA back end | `patch/hooks.rs`, `patch/tree.rs`, and the C++ in `kernels/llama` |
//! | What its back ends and devices are called | `crate::backend::device_name` |
//!
//! ggml aborts on errors, and two builds share their sonames, so a build is only ever loaded in a
//! worker. Wherever a layout has to be guessed, the guess is checked against the build's behaviour,
//! and a build that does not confirm it is refused. `.ci/llama` pins the release that is tested.

pub mod architectures;
pub mod attention;
pub mod backend;
pub mod codec;
pub mod decode;
pub mod device;
mod ggml;
pub mod patch;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use self::ggml::locate::Folder;
use crate::files::Bytes;
pub use codec::CodecService;
pub use decode::DecodeService;
pub use device::DeviceService;

/// A build of llama.cpp, as `--ggml` names it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Build {
    pub label: String,
    /// The folder that holds its libraries, directly or in a subfolder.
    pub folder: PathBuf,
    /// Environment variables for the workers that run it, besides those of this process.
    pub env: Vec<(String, String)>,
}

impl Build {
    /// Fails unless the build has the libraries that real decode needs.
    pub fn require_llama(&self) -> anyhow::Result<()> {
        Folder::find(&self.folder)?.llama().map(drop)
    }

    /// Whether the two builds' libraries are identical byte for byte.
    pub fn is_same_as(&self, other: &Self) -> anyhow::Result<bool> {
        let [own, others] = [self, other].map(|build| Folder::find(&build.folder)?.libraries());
        let (own, others) = (own?, others?);
        let mut is_same = own.len() == others.len();
        for (own, other) in own.iter().zip(&others) {
            is_same = is_same && *Bytes::map(own)? == *Bytes::map(other)?;
        }
        Ok(is_same)
    }
}
