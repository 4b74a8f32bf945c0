//! Sets one run against another.

mod change;

pub use change::{Change, Drift, Verdict};
