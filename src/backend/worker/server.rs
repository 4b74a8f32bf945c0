//! The child's side: the real back end, driven by requests.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use serde::Serialize;

use super::protocol::{Id, Open, PackedJob, Refusal, Reply, Request};
use super::wire::{self, Blobs};
use crate::backend::{Backend, Lineup, Workload};
use crate::record::Resources;

/// The child's side: serves the parent until it goes away.
pub fn serve() -> Result<()> {
    let channel = take_channel().context("a worker is started by qgemv itself")?;
    let ((target, guest), _) = wire::receive::<Open>(&channel)?;
    let backend = match guest.open(target) {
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

/// Moves the parent's socket off standard input, out of the guest's reach.
fn take_channel() -> io::Result<UnixStream> {
    let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    channel.peer_addr()?;
    let null = File::open("/dev/null")?;
    // SAFETY: both descriptors are open, and nothing is reading standard input.
    if unsafe { libc::dup2(null.as_raw_fd(), libc::STDIN_FILENO) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(channel)
}

fn reply<T: Serialize>(channel: &UnixStream, result: Result<T>) -> io::Result<()> {
    wire::send(channel, &result.map_err(Refusal::from), &[])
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
            Request::Prepare(job, lineups) => {
                let prepared = self.prepare(job, blobs, lineups);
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
        lineups: Vec<(Id, Lineup)>,
    ) -> Result<Vec<Reply<Option<Resources>>>> {
        let (ids, lineups): (Vec<Id>, Vec<Lineup>) = lineups.into_iter().unzip();
        let prepared = self.backend.prepare(&job.unpack(blobs)?, &lineups);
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
