//! Real decode through the libllama of a user's build.
//!
//! `llama::decode` runs in a worker, and `session` is its parent's side. The rest makes sense of what the
//! worker reports: its graph, its logits and its trace.

mod logits;
mod parts;
mod session;
mod tie;
mod witness;

pub use crate::llama::decode::graph::Place;
pub use crate::llama::decode::protocol::{KvRows, Survey};
pub use logits::{Expected, Logits, UNRELATED};
pub use parts::divide;
pub use session::{Build, Session};
pub use witness::difference;
