//! Lets long-running work report progress and warnings to whoever started it.

/// What a stage's progress is counted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Items,
    Bytes,
}

/// Receives progress and warnings, and can ask the work to stop.
pub trait Observer: Sync {
    /// A stage of `total` units begins; the one before it is over.
    fn stage(&self, _title: &str, _total: u64, _unit: Unit) {}

    fn advance(&self, _units: u64) {}

    /// Something that the user should know and that does not stop the work.
    fn warn(&self, _message: &str) {}

    /// Whether to stop at the next point where nothing is lost.
    fn interrupted(&self) -> bool {
        false
    }
}

/// The observer that ignores everything.
pub struct Silent;

impl Observer for Silent {}

/// The error of work that stopped because its observer asked.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;
