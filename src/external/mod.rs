//! Back ends that run external code in a worker process: a build's ggml, Triton, or a user's kernel.
//!
//! The parent holds a [`Backend`] that forwards each call, and the child holds the real back end.
//! After a fault has ended a child, the surviving workloads are prepared again in the next child.

mod protocol;
mod proxy;
mod server;

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use self::proxy::Proxy;
use self::server::BackendService;
use crate::backend::{Backend, Device, Target, cpu, cuda};
use crate::llama::{self, Build, CodecService, DecodeService, DeviceService};
use crate::worker::{self, Service, Worker};

/// What a worker runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum External {
    /// The ggml libraries of a build.
    Ggml(Build),
    /// Kernels that qgemv's CUDA back end launches.
    Cuda(cuda::UserKernels),
    /// The embedded Triton kernels.
    Triton,
}

impl External {
    pub fn ggml_folder(&self) -> Option<&Path> {
        match self {
            Self::Ggml(build) => Some(&build.folder),
            _ => None,
        }
    }
}

/// Opens a device. `build` is the folder of a ggml build, needed for a device that only ggml can drive.
pub fn open_device(target: Target, build: Option<&Path>) -> Result<Box<dyn Device>> {
    match target {
        Target::Cuda { ordinal, arch } => cuda::open(ordinal, arch),
        Target::Cpu { threads } => cpu::open(threads),
        Target::Ggml { name, roof_gbps } => {
            let build = build.with_context(|| {
                format!(
                    "qgemv itself runs on cuda and cpu; for {name} name a build of llama.cpp \
                         that has it, with --ggml DIR"
                )
            })?;
            llama::device::open(build, target, roof_gbps)
        }
    }
}

/// Starts a worker for each of `externals`, in parallel. Code that cannot be loaded fails this
/// call, rather than giving failed rows in the results.
pub fn spawn(
    target: Target,
    cache_bytes: usize,
    externals: &[External],
) -> Result<Vec<Box<dyn Backend>>> {
    let start = |code: &External| {
        let worker = Worker::new((target, cache_bytes, code.clone()), target)?;
        worker.restart();
        Ok(worker)
    };
    let workers: Vec<_> = externals.iter().map(start).collect::<Result<_>>()?;
    workers.into_iter().map(Proxy::open).collect()
}

/// Runs this process as the worker for the service called `name`.
pub fn serve(name: &str) -> Result<()> {
    match name {
        BackendService::NAME => worker::serve::<BackendService>(),
        CodecService::NAME => worker::serve::<CodecService>(),
        DecodeService::NAME => worker::serve::<DecodeService>(),
        DeviceService::NAME => worker::serve::<DeviceService>(),
        _ => bail!("a worker is started by qgemv itself"),
    }
}
