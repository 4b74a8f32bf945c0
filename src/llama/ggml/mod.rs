//! Loading the ggml libraries of a build, and owning the objects that they make.

pub mod api;
pub mod engine;
pub mod library;
pub mod locate;
pub mod log;
pub mod peer;
pub mod release;
pub mod replays;
pub mod tensor;
pub mod threads;
pub mod types;

pub use api::{Handle, Logger, TYPE_F32, USAGE_WEIGHTS};
pub use engine::Engine;
pub use library::{Libraries, Library, text};
pub use peer::{Seen, describe as describe_peer};
pub use threads::Threads;
pub use types::TypeTable;
