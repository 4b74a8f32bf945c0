//! Real decode through the libllama of a user's build.
//!
//! `driver` runs in a worker, and `session` is its parent's side. The rest makes sense of what the
//! worker reports: its graph, its logits and its trace.

mod driver;
mod graph;
mod logits;
mod parts;
mod protocol;
mod session;
mod tie;
mod witness;

pub use driver::serve;
pub use graph::Place;
pub use logits::{Expected, Logits, UNRELATED};
pub use parts::divide;
pub use protocol::{KvRows, Survey};
pub use session::{Build, Session};
pub use witness::difference;
