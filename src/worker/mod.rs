//! Runs code that is not qgemv's in a child process, so that a crash costs only its own rows.

mod error;
mod parent;
mod process;
mod timeouts;
pub mod wire;

pub use error::{Reply, WorkerError};
pub use parent::Parent;
pub use process::Process;
pub use timeouts::Timeouts;
pub use wire::Blobs;
