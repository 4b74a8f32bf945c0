//! How long a worker may be silent before it is taken for hung.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::backend::{Job, Target};

/// The environment variable that sets every deadline, in seconds.
pub const TIMEOUT: &str = "QGEMV_WORKER_TIMEOUT";

/// The base deadline of any call. It allows for the driver compiling a library's PTX at first launch.
const ANY_CALL: Duration = Duration::from_secs(60);
/// The deadline for opening a service. It allows for compiling a long sweep of kernels.
const OPENING: Duration = Duration::from_secs(600);

/// Bytes a second of a slow disk, an unoptimized CPU build and a very poor GPU kernel.
const SLOWEST_DISK: f64 = 20e6;
const SLOWEST_CPU: f64 = 20e6;
const SLOWEST_GPU: f64 = 1e9;

#[derive(Clone, Copy)]
pub struct Timeouts {
    fixed: Option<Duration>,
    slowest_kernel: f64,
}

impl Timeouts {
    pub fn from_env(target: Target) -> Result<Self> {
        let fixed = std::env::var_os(TIMEOUT).filter(|value| !value.is_empty());
        let fixed = fixed.map(|value| {
            let seconds = value.to_str().and_then(|text| text.trim().parse().ok());
            seconds
                .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
                .filter(|deadline| !deadline.is_zero())
                .with_context(|| {
                    format!("{TIMEOUT} must be a positive number of seconds, not {value:?}")
                })
        });
        Ok(Self {
            fixed: fixed.transpose()?,
            slowest_kernel: target.threads().map_or(SLOWEST_GPU, |_| SLOWEST_CPU),
        })
    }

    pub fn opening(self) -> Duration {
        self.fixed.unwrap_or(OPENING)
    }

    /// The deadline for a short call, whose time does not depend on the size of a job.
    pub fn asking(self) -> Duration {
        self.fixed.unwrap_or(ANY_CALL)
    }

    pub fn preparing(self, job: &Job) -> Duration {
        let bytes: usize = job.shapes().map(|shape| shape.stored_bytes()).sum();
        self.working((bytes + crate::backend::carried::copy_bytes(job)) as f64 / SLOWEST_DISK)
    }

    pub fn running(self, job: &Job, passes: usize) -> Duration {
        self.reading(job.read_bytes() as f64 * passes as f64)
    }

    pub fn reading(self, bytes: f64) -> Duration {
        self.working(bytes / self.slowest_kernel)
    }

    fn working(self, seconds: f64) -> Duration {
        let work = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        self.fixed.unwrap_or(ANY_CALL.saturating_add(work))
    }
}
