//! The child's side: the real back end, driven by requests.

use std::collections::HashMap;

use std::io;

use anyhow::{Context, Result};
use serde::Serialize;

use super::protocol::{Id, Open, PackedJob, Request};
use crate::backend::{Assignment, Backend, Workload};
use crate::record::Resources;
use crate::worker::{Blobs, Parent, Reply};

/// The child's side: serves the parent until it goes away.
pub fn serve() -> Result<()> {
    let parent = Parent::connect()?;
    let Some(((target, cache_bytes, external), _)) = parent.receive::<Open>()? else {
        return Ok(());
    };
    let backend = match external.open(target, cache_bytes) {
        Ok(backend) => backend,
        Err(error) => return Ok(parent.reply::<()>(Err(error))?),
    };
    parent.reply(Ok((backend.kernels(), backend.peer())))?;
    let mut server = Server {
        workloads: HashMap::new(),
        backend,
        parent,
    };
    while let Some((request, blobs)) = server.parent.receive()? {
        server.answer(request, blobs)?;
    }
    Ok(())
}

struct Server {
    workloads: HashMap<Id, Box<dyn Workload>>,
    backend: Box<dyn Backend>,
    parent: Parent,
}

impl Server {
    fn answer(&mut self, request: Request, blobs: Blobs) -> io::Result<()> {
        match request {
            Request::Supports(kernel, shape) => {
                self.parent.reply(self.backend.supports(kernel, shape))
            }
            Request::Fusions(kernel) => self.parent.reply(self.backend.fusions(kernel)),
            Request::Repacks(kernel) => self.parent.reply(Ok(self.backend.repacks(kernel))),
            Request::Prepare(job, assignments) => {
                let prepared = self.prepare(job, blobs, assignments);
                self.parent.reply(prepared)
            }
            Request::SetPasses(id, wanted) => self.forward(id, |work| work.set_passes(wanted)),
            Request::Run(id) => self.forward(id, |work| work.run()),
            Request::RunLate(id) => self.forward(id, |work| work.run_late()),
            Request::Sustain(id, least) => self.forward(id, |work| work.sustain(least)),
            Request::Load(id) => {
                let x: Vec<f32> = bytemuck::pod_collect_to_vec(&blobs.concat());
                self.forward(id, |work| work.load(&x))
            }
            Request::Output(id) => {
                let output = self.workload(id).and_then(|work| work.output());
                (self.parent).reply_with_floats(output.map(|output| (output.overrun, output.y)))
            }
            Request::IdleStarts(id) => self.forward(id, |work| work.idle_starts()),
            Request::Drop(id) => {
                self.workloads.remove(&id);
                self.parent.reply(Ok(()))
            }
            Request::Peer => self.parent.reply(Ok(self.backend.peer())),
        }
    }

    fn prepare(
        &mut self,
        job: PackedJob,
        blobs: Blobs,
        assignments: Vec<(Id, Assignment)>,
    ) -> Result<Vec<Reply<Option<Resources>>>> {
        let (ids, assignments): (Vec<Id>, Vec<Assignment>) = assignments.into_iter().unzip();
        let prepared = self.backend.prepare(&job.unpack(blobs)?, &assignments);
        let keep = |(id, workload): (Id, Result<Box<dyn Workload>>)| {
            let workload = workload?;
            let resources = workload.resources();
            self.workloads.insert(id, workload);
            Ok(resources)
        };
        Ok(ids.into_iter().zip(prepared).map(keep).collect())
    }

    fn forward<T: Serialize>(
        &mut self,
        id: Id,
        call: impl FnOnce(&mut dyn Workload) -> Result<T>,
    ) -> io::Result<()> {
        let result = self.workload(id).and_then(call);
        self.parent.reply(result)
    }

    fn workload(&mut self, id: Id) -> Result<&mut dyn Workload> {
        let workload = self.workloads.get_mut(&id).context("no such workload")?;
        Ok(workload.as_mut())
    }
}
