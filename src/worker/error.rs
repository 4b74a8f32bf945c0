//! How a request to a worker can fail.

use anyhow::anyhow;
use serde::{Deserialize, Serialize};

use crate::support::{Interrupted, Unsupported};

pub type Reply<T> = Result<T, WorkerError>;

/// An error that can be sent and kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum WorkerError {
    Unsupported(String),
    /// The child is not trusted after this: a CUDA error, for one, is sticky.
    Failed(String),
    /// The child ended without an answer.
    Died(String),
    /// The deadline passed.
    TimedOut(String),
    /// The parent stopped waiting.
    Interrupted,
}

impl WorkerError {
    pub fn is_fault(&self) -> bool {
        !matches!(self, Self::Unsupported(_))
    }
}

impl From<anyhow::Error> for WorkerError {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast_ref::<Unsupported>() {
            Some(Unsupported(reason)) => Self::Unsupported(reason.clone()),
            None => Self::Failed(format!("{error:#}")),
        }
    }
}

impl From<WorkerError> for anyhow::Error {
    fn from(error: WorkerError) -> Self {
        match error {
            WorkerError::Unsupported(reason) => Unsupported(reason).into(),
            WorkerError::Interrupted => Interrupted.into(),
            WorkerError::Failed(reason)
            | WorkerError::Died(reason)
            | WorkerError::TimedOut(reason) => anyhow!(reason),
        }
    }
}
