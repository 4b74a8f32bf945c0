//! The child's side: the real back end, driven by requests.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

use super::External;
use super::protocol::{Action, Id, Prepared, Request};
use crate::backend::{Assignment, Backend, Job, Target, Unsupported, Workload, cuda};
use crate::llama;
use crate::worker::{Answer, Blobs, Service, wire};

pub struct BackendService {
    workloads: HashMap<Id, Box<dyn Workload>>,
    backend: Box<dyn Backend>,
}

impl Service for BackendService {
    const NAME: &str = "backend";
    /// The device, the size of its last cache, and what to run there.
    type Setup = (Target, usize, External);
    type Request = Request;

    fn environment((.., external): &Self::Setup) -> &[(String, String)] {
        match external {
            External::Ggml(build) => &build.env,
            _ => &[],
        }
    }

    fn open((target, cache_bytes, external): Self::Setup) -> Result<Self> {
        let backend = match (external, target) {
            (External::Ggml(build), _) => llama::backend::open(build, target, cache_bytes)?,
            (External::Cuda(kernels), Target::Cuda { ordinal, arch }) => {
                cuda::open_user_kernels(ordinal, arch, &kernels)?
            }
            (External::Triton, Target::Cuda { ordinal, .. }) => cuda::triton::open(ordinal)?,
            (External::Cuda(_) | External::Triton, _) => bail!("a CUDA kernel needs a CUDA device"),
        };
        let workloads = HashMap::new();
        Ok(Self { workloads, backend })
    }

    fn answer(&mut self, request: Request, blobs: Blobs) -> Result<Answer> {
        match request {
            Request::Kernels => Answer::of(self.backend.kernels()),
            Request::Supports(kernel, shape) => Answer::of(self.backend.supports(kernel, shape)?),
            Request::Fusions(kernel) => Answer::of(self.backend.fusions(kernel)?),
            Request::Repacks(kernel) => Answer::of(self.backend.repacks(kernel)),
            Request::Peer => Answer::of(self.backend.peer()),
            Request::Prepare(job, members, passes) => {
                Answer::of(self.prepare(&job.unpack(blobs)?, members, passes)?)
            }
            Request::Workload(id, action) => {
                let work = self.workloads.get_mut(&id).context("no such workload")?;
                match action {
                    Action::SetPasses(wanted) => Answer::of(work.set_passes(wanted)?),
                    Action::Run => Answer::of(work.run()?),
                    Action::RunLate => Answer::of(work.run_late()?),
                    Action::Sustain(least) => Answer::of(work.sustain(least)?),
                    Action::Load => Answer::of(work.load(&wire::floats(&blobs).concat())?),
                    Action::Output => Answer::with(work.output().map(|out| (out.overrun, out.y))?),
                    Action::IdleStarts => Answer::of(work.idle_starts()?),
                }
            }
            Request::Compute(kernel, mut node) => {
                (node.sources.iter_mut().zip(blobs)).for_each(|(own, bytes)| own.bytes = bytes);
                let output = self.backend.compute(kernel, &node)?;
                Answer::with((output.overrun, output.y))
            }
            Request::Drop(id) => {
                self.workloads.remove(&id);
                Ok(Answer::default())
            }
        }
    }
}

impl BackendService {
    /// A fault in one workload fails the whole request, since it may have spoiled this process.
    fn prepare(
        &mut self,
        job: &Job,
        members: Vec<(Id, Assignment)>,
        passes: Option<usize>,
    ) -> Result<Vec<Prepared>> {
        let (ids, assignments): (Vec<Id>, Vec<Assignment>) = members.into_iter().unzip();
        let rehearsed = |workload: Result<Box<dyn Workload>>| {
            let mut workload = workload?;
            if let Some(passes) = passes {
                workload.load(&vec![1.0; job.x_len()])?;
                workload.set_passes(passes)?;
                workload.compute()?;
            }
            Ok(workload)
        };
        let workloads = self
            .backend
            .prepare(job, &assignments)
            .into_iter()
            .map(rehearsed);
        let keep = |(id, workload): (Id, Result<Box<dyn Workload>>)| match workload {
            Ok(workload) => Ok(Ok(self
                .workloads
                .entry(id)
                .insert_entry(workload)
                .get()
                .resources())),
            Err(error) if error.is::<Unsupported>() => Ok(Err(error.into())),
            Err(fault) => Err(fault),
        };
        ids.into_iter().zip(workloads).map(keep).collect()
    }
}
