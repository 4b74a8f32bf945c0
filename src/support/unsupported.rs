//! The one error that is not a fault.

/// Begins the reason for a skip, if the build predates the feature that a case is about.
pub const TOO_OLD: &str = "this ggml is too old to have";

/// Begins the reason for a skip, if the build says or shows that it lacks the feature on this device.
pub const LACKING: &str = "this back end does not support";

/// Begins the reason for a skip, if the build should take the case but qgemv does not know how to
/// ask for it. A check with such a skip must not pass.
pub const UNBUILT: &str = "qgemv cannot build the graph";

/// Begins the reason for which qgemv refuses a build that does not behave as qgemv assumed. That is
/// not a fault of the build.
pub const UNCONFIRMED: &str = "cannot establish";

/// The error of a kernel that cannot take a job. Its row is `skipped`; any other error is `failed`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub String);
