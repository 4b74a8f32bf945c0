//! A succession of children that serve one back end, and what is remembered across them.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::protocol::{Id, Open, PackedJob, Request};
use crate::backend::{Assignment, Job};
use crate::quant::Format;
use crate::record::{Kernel, Peer, Resources};
use crate::worker::{Blobs, Process, Reply, Timeouts, WorkerError};

pub struct Session {
    pub timeouts: Timeouts,
    open: Open,
    process: Option<Process>,
    /// A child that has not yet answered the first message.
    starting: Option<Reply<Process>>,
    /// The workloads that the present child holds.
    staged: HashSet<Id>,
    next_id: Id,
    peer: Option<Peer>,
    /// Why a kernel is not tried again on a type.
    hung: HashMap<(usize, &'static Format), String>,
}

impl Session {
    /// Starts the first child, and does not wait for it.
    pub fn start(open: Open, timeouts: Timeouts) -> Self {
        let mut session = Self {
            timeouts,
            open,
            process: None,
            starting: None,
            staged: HashSet::new(),
            next_id: 0,
            peer: None,
            hung: HashMap::new(),
        };
        session.restart();
        session
    }

    /// Ends any child and starts another, without waiting for it.
    pub fn restart(&mut self) {
        self.end_child();
        self.starting = Some(self.launch());
    }

    fn launch(&self) -> Reply<Process> {
        let failed = |error| WorkerError::Failed(format!("cannot start a worker: {error}"));
        let mut process = Process::start(&[]).map_err(failed)?;
        process.send(&self.open, &[], self.timeouts.opening())?;
        Ok(process)
    }

    /// Waits for a new child, and returns its kernels.
    pub fn await_start(&mut self) -> Reply<Vec<Kernel>> {
        let mut process = self.starting.take().unwrap_or_else(|| self.launch())?;
        let ((kernels, peer), _) = process.receive::<(_, Option<Peer>)>(self.timeouts.opening())?;
        self.peer = self.peer.take().or(peer);
        self.process = Some(process);
        Ok(kernels)
    }

    /// Asks the child, after starting one if the last has ended. A fault ends it.
    pub fn call<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        blobs: &[&[u8]],
        deadline: Duration,
    ) -> Reply<(T, Blobs)> {
        if self.process.is_none() {
            self.await_start()?;
        }
        let process = self.process.as_mut().expect("it has started");
        let reply = process.call(request, blobs, deadline);
        if reply.as_ref().is_err_and(WorkerError::is_fault) {
            self.end_child();
        }
        reply
    }

    /// [`Self::call`] for a request that launches nothing and carries no bytes.
    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Reply<T> {
        Ok(self.call(request, &[], self.timeouts.asking())?.0)
    }

    fn end_child(&mut self) {
        self.process = None;
        self.staged.clear();
    }

    pub fn new_id(&mut self) -> Id {
        self.next_id += 1;
        self.next_id
    }

    pub fn holds(&self, id: Id) -> bool {
        self.staged.contains(&id)
    }

    /// Prepares workloads together. A fault in any is a fault of the whole, as it spoils the child.
    pub fn stage(
        &mut self,
        job: &Job,
        assignments: &[(Id, Assignment)],
    ) -> Reply<Vec<Reply<Option<Resources>>>> {
        let (packed, blobs) = PackedJob::pack(job);
        let request = Request::Prepare(packed, assignments.to_vec());
        let deadline = self.timeouts.staging(job);
        let (replies, _): (Vec<Reply<_>>, _) = self.call(&request, &blobs, deadline)?;
        for ((id, _), reply) in assignments.iter().zip(&replies) {
            match reply {
                Ok(_) => _ = self.staged.insert(*id),
                Err(error) if error.is_fault() => {
                    self.end_child();
                    return Err(error.clone());
                }
                Err(_) => {}
            }
        }
        Ok(replies)
    }

    /// Frees a workload in the child, and waits until its memory is free for others.
    pub fn release(&mut self, id: Id) {
        if self.staged.remove(&id) {
            // If this fails the child is gone, and its memory with it.
            _ = self.ask::<()>(&Request::Drop(id));
            // What the child has seen of its peer would be lost with it in a later fault.
            self.peer();
        }
    }

    /// The fullest account of the peer that any child gave.
    pub fn peer(&mut self) -> Option<Peer> {
        if let Some(known) = self.peer.as_ref().map(|peer| peer.cuda_graphs)
            && (self.process.is_some() || self.starting.is_some())
            && let Ok(Some(peer)) = self.ask::<Option<Peer>>(&Request::Peer)
            && peer.cuda_graphs >= known
        {
            self.peer = Some(peer);
        }
        self.peer.clone()
    }

    /// Remembers a hang, so that its deadline is not waited out again on every tensor.
    pub fn note_hang(&mut self, job: &Job, assignment: &Assignment, error: &WorkerError) {
        let WorkerError::TimedOut(reason) = error else {
            return;
        };
        for (&kernel, shape) in assignment.iter().zip(job.shapes()) {
            let why = format!(
                "not run, as it hung on {} before: {reason}",
                shape.format.name
            );
            self.hung.insert((kernel, shape.format), why);
        }
    }

    /// Refuses an assignment with a kernel that has hung on its type.
    pub fn refuse_hung(&self, job: &Job, assignment: &Assignment) -> Reply<()> {
        let mut uses = assignment.iter().zip(job.shapes());
        match uses.find_map(|(&kernel, shape)| self.hung.get(&(kernel, shape.format))) {
            Some(why) => Err(WorkerError::Failed(why.clone())),
            None => Ok(()),
        }
    }
}
