//! How a request to a worker can fail.

use anyhow::anyhow;
use serde::{Deserialize, Serialize};

use crate::support::{Interrupted, Unsupported};

pub type Reply<T> = Result<T, WorkerError>;

/// A failed request. Unlike `anyhow::Error`, it can be serialized and cloned.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum WorkerError {
    Unsupported(String),
    /// The request failed. The child is not used again, since errors such as CUDA's are sticky.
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
