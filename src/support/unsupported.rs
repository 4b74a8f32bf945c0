//! The one error that is not a fault.

/// How a reason begins if the build is from before the feature that a case is about.
pub const TOO_OLD: &str = "this ggml is too old to have";

/// How it begins if the build itself says or shows that it lacks the feature on this device.
pub const LACKING: &str = "this back end does not support";

/// How it begins if the build should take the case, but qgemv does not know how to ask for it. No
/// check that meets this may pass.
pub const UNBUILT: &str = "qgemv cannot build the graph";

/// How the refusal of a build begins, if it does not behave as qgemv guessed. That is no fault of
/// the build's.
pub const UNCONFIRMED: &str = "cannot establish";

/// The error of a kernel that cannot take a job. Its row is `skipped`; any other error is `failed`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub String);
