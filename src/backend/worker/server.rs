//! The child's side: the real back end, driven by requests.

use std::collections::HashMap;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use serde::Serialize;

use super::protocol::{Id, Open, PackedJob, Reply, Request, WorkerError};
use super::wire::{self, Blobs};
use crate::backend::{Assignment, Backend, Workload};
use crate::linux::process::close_stdin;
use crate::record::Resources;

/// The child's side: serves the parent until it goes away.
pub fn serve() -> Result<()> {
    let channel = take_channel().context("a worker is started by qgemv itself")?;
    let ((target, external), _) = wire::receive::<Open>(&channel)?;
    let backend = match external.open(target) {
        Ok(backend) => backend,
        Err(error) => return Ok(reply::<()>(&channel, Err(error))?),
    };
    reply(&channel, Ok((backend.kernels(), backend.peer())))?;
    let mut server = Server {
        workloads: HashMap::new(),
        backend,
        channel,
    };
    loop {
        match wire::receive(&server.channel) {
            Ok((request, blobs)) => server.answer(request, blobs)?,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Moves the parent's socket off standard input, out of the external code's reach.
fn take_channel() -> io::Result<UnixStream> {
    let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    channel.peer_addr()?;
    close_stdin()?;
    Ok(channel)
}

fn reply<T: Serialize>(channel: &UnixStream, result: Result<T>) -> io::Result<()> {
    wire::send(channel, &result.map_err(WorkerError::from), &[])
}

struct Server {
    workloads: HashMap<Id, Box<dyn Workload>>,
    backend: Box<dyn Backend>,
    channel: UnixStream,
}

impl Server {
    fn answer(&mut self, request: Request, blobs: Blobs) -> io::Result<()> {
        match request {
            Request::Supports(kernel, shape) => {
                reply(&self.channel, self.backend.supports(kernel, shape))
            }
            Request::Repacks(kernel) => reply(&self.channel, Ok(self.backend.repacks(kernel))),
            Request::Overlaps(kernel, shape) => {
                reply(&self.channel, Ok(self.backend.overlaps(kernel, shape)))
            }
            Request::Prepare(job, assignments) => {
                let prepared = self.prepare(job, blobs, assignments);
                reply(&self.channel, prepared)
            }
            Request::SetPasses(id, wanted) => self.forward(id, |work| work.set_passes(wanted)),
            Request::Run(id) => self.forward(id, |work| work.run()),
            Request::Sustain(id, least) => self.forward(id, |work| work.sustain(least)),
            Request::Load(id) => {
                let x: Vec<f32> = bytemuck::pod_collect_to_vec(&blobs.concat());
                self.forward(id, |work| work.load(&x))
            }
            Request::Output(id) => match self.workload(id).and_then(|work| work.output()) {
                Ok(output) => {
                    let y: Vec<&[u8]> = output.y.iter().map(|y| bytemuck::cast_slice(y)).collect();
                    wire::send(&self.channel, &Reply::Ok(output.overrun), &y)
                }
                Err(error) => reply::<()>(&self.channel, Err(error)),
            },
            Request::IdleStarts(id) => self.forward(id, |work| work.idle_starts()),
            Request::Drop(id) => {
                self.workloads.remove(&id);
                reply(&self.channel, Ok(()))
            }
            Request::Peer => reply(&self.channel, Ok(self.backend.peer())),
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
        reply(&self.channel, result)
    }

    fn workload(&mut self, id: Id) -> Result<&mut dyn Workload> {
        let workload = self.workloads.get_mut(&id).context("no such workload")?;
        Ok(workload.as_mut())
    }
}
