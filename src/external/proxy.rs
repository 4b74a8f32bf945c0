//! The parent's side: a back end and workloads that outlive the children that run them.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;

use super::protocol::{Id, Request};
use super::session::Session;
use crate::backend::{Assignment, Backend, Job, Output, Precision, Sustained, Timed, Workload};
use crate::matrix::Shape;
use crate::record::{Kernel, Peer, Resources};
use crate::step::Fusion;
use crate::worker::{Blobs, Reply, WorkerError};

pub struct Proxy {
    session: Rc<RefCell<Session>>,
    kernels: Vec<Kernel>,
    supported: RefCell<HashMap<(usize, Shape), Reply<Precision>>>,
}

impl Proxy {
    pub fn new(mut session: Session) -> Result<Self> {
        let kernels = session.await_start()?;
        Ok(Self {
            session: Rc::new(RefCell::new(session)),
            kernels,
            supported: RefCell::default(),
        })
    }

    /// Asks a new child again if the first dies, since it may have been killed from outside.
    fn ask<T: DeserializeOwned>(&self, request: &Request) -> Reply<T> {
        let mut session = self.session.borrow_mut();
        match session.ask(request) {
            Err(WorkerError::Died(_)) => session.ask(request),
            reply => reply,
        }
    }
}

impl Backend for Proxy {
    fn kernels(&self) -> Vec<Kernel> {
        self.kernels.clone()
    }

    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision> {
        let ask = || self.ask(&Request::Supports(kernel, shape));
        let mut supported = self.supported.borrow_mut();
        Ok(supported
            .entry((kernel, shape))
            .or_insert_with(ask)
            .clone()?)
    }

    fn fusions(&self, kernel: usize) -> Result<Vec<Fusion>> {
        match self.kernels[kernel].fuses() {
            true => Ok(self.ask(&Request::Fusions(kernel))?),
            false => Ok(Vec::new()),
        }
    }

    fn repacks(&self, kernel: usize) -> bool {
        self.ask(&Request::Repacks(kernel)).unwrap_or(true)
    }

    fn prepare(&self, job: &Job, assignments: &[Assignment]) -> Vec<Result<Box<dyn Workload>>> {
        let mut group = Group {
            session: Rc::clone(&self.session),
            job: job.clone(),
            members: BTreeMap::new(),
        };
        let ids: Vec<Id> = assignments
            .iter()
            .map(|assignment| group.add(assignment))
            .collect();
        group.stage();
        let group = Rc::new(RefCell::new(group));
        let workload = |id| {
            let remote = Remote {
                group: Rc::clone(&group),
                id,
            };
            group.borrow().members[&id].state.clone()?;
            Ok(Box::new(remote) as Box<dyn Workload>)
        };
        ids.into_iter().map(workload).collect()
    }

    fn restart(&self) {
        self.session.borrow_mut().restart();
    }

    fn peer(&self) -> Option<Peer> {
        self.session.borrow_mut().peer()
    }
}

/// Workloads that were prepared together. They are restored together, to share weights as before.
struct Group {
    session: Rc<RefCell<Session>>,
    job: Job,
    members: BTreeMap<Id, Member>,
}

/// A workload, with all that a new child needs to take it over.
struct Member {
    assignment: Assignment,
    /// Its resources, or what ended it.
    state: Reply<Option<Resources>>,
    /// The passes last asked for, and those chosen.
    passes: Option<(usize, usize)>,
    x: Option<Vec<f32>>,
    /// Whether y holds a run's output.
    ran: bool,
    /// Whether the child has yet to be told the three above.
    needs_restoring: bool,
}

impl Group {
    fn add(&mut self, assignment: &Assignment) -> Id {
        let mut session = self.session.borrow_mut();
        let member = Member {
            assignment: assignment.clone(),
            state: session.refuse_hung(&self.job, assignment).map(|()| None),
            passes: None,
            x: None,
            ran: false,
            needs_restoring: false,
        };
        let id = session.new_id();
        self.members.insert(id, member);
        id
    }

    fn member(&mut self, id: Id) -> &mut Member {
        self.members.get_mut(&id).expect("it has not been dropped")
    }

    fn alive(&self) -> Vec<(Id, Assignment)> {
        let alive = self
            .members
            .iter()
            .filter(|(_, member)| member.state.is_ok());
        alive
            .map(|(&id, member)| (id, member.assignment.clone()))
            .collect()
    }

    /// Leaves every member either held by the child or ended.
    fn stage(&mut self) {
        let members = self.alive();
        let mut staged = self.stage_together(&members);
        if staged.is_err() && members.len() > 1 {
            // A fault does not say whose it is, so each is tried alone.
            for member in members.chunks(1) {
                let id = member[0].0;
                match self.stage_together(member) {
                    Ok(()) => self.session.borrow_mut().release(id),
                    Err(fault) => self.end(id, &fault),
                }
            }
            staged = self.stage_together(&self.alive());
        }
        if let Err(fault) = staged {
            for (id, _) in self.alive() {
                self.end(id, &fault);
            }
        }
    }

    fn stage_together(&mut self, assignments: &[(Id, Assignment)]) -> Reply<()> {
        if assignments.is_empty() {
            return Ok(());
        }
        let states = self.session.borrow_mut().stage(&self.job, assignments)?;
        for ((id, _), state) in assignments.iter().zip(states) {
            let member = self.member(*id);
            member.state = state;
            member.needs_restoring = true;
        }
        Ok(())
    }

    fn end(&mut self, id: Id, fault: &WorkerError) {
        self.member(id).state = Err(fault.clone());
        let assignment = &self.members[&id].assignment;
        self.session
            .borrow_mut()
            .note_hang(&self.job, assignment, fault);
    }

    /// Makes a request of a workload, after restoring it if its child has ended.
    fn call<T: DeserializeOwned>(
        &mut self,
        id: Id,
        request: &Request,
        blobs: &[&[u8]],
    ) -> Reply<(T, Blobs)> {
        if self.member(id).state.is_ok() && !self.session.borrow().holds(id) {
            self.stage();
        }
        self.member(id).state.clone()?;
        let reply = self
            .restore(id)
            .and_then(|()| self.send(id, request, blobs));
        if let Err(fault) = &reply
            && fault.is_fault()
        {
            self.end(id, fault);
        }
        reply
    }

    fn restore(&mut self, id: Id) -> Reply<()> {
        if !std::mem::take(&mut self.member(id).needs_restoring) {
            return Ok(());
        }
        let member = &self.members[&id];
        if let Some((wanted, chosen)) = member.passes {
            let (again, _) = self.send::<usize>(id, &Request::SetPasses(id, wanted), &[])?;
            if again != chosen {
                // Its samples would be divided by the wrong number.
                let why = format!("a new worker makes {again} passes in place of {chosen}");
                return Err(WorkerError::Failed(why));
            }
        }
        if let Some(x) = &member.x {
            self.send::<()>(id, &Request::Load(id), &[bytemuck::cast_slice(x)])?;
        }
        if member.ran {
            self.send::<Duration>(id, &Request::Run(id), &[])?;
        }
        Ok(())
    }

    fn send<T: DeserializeOwned>(
        &self,
        id: Id,
        request: &Request,
        blobs: &[&[u8]],
    ) -> Reply<(T, Blobs)> {
        let mut session = self.session.borrow_mut();
        let passes = self.members[&id].passes.map_or(1, |(_, chosen)| chosen);
        let deadline = match request {
            Request::Run(_) | Request::RunLate(_) => session.timeouts.running(&self.job, passes),
            Request::Sustain(_, least) => session
                .timeouts
                .running(&self.job, passes)
                .saturating_add(3 * *least),
            // Setting the passes may copy weights.
            Request::SetPasses(..) => session.timeouts.staging(&self.job),
            _ => session.timeouts.asking(),
        };
        session.call(request, blobs, deadline)
    }
}

struct Remote {
    group: Rc<RefCell<Group>>,
    id: Id,
}

impl Timed for Remote {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        let mut group = self.group.borrow_mut();
        let (chosen, _) = group.call(self.id, &Request::SetPasses(self.id, wanted), &[])?;
        group.member(self.id).passes = Some((wanted, chosen));
        Ok(chosen)
    }

    fn run(&mut self) -> Result<Duration> {
        let mut group = self.group.borrow_mut();
        let (time, _) = group.call(self.id, &Request::Run(self.id), &[])?;
        group.member(self.id).ran = true;
        Ok(time)
    }

    fn sustain(&mut self, least: Duration) -> Result<Sustained> {
        let mut group = self.group.borrow_mut();
        Ok(group
            .call(self.id, &Request::Sustain(self.id, least), &[])?
            .0)
    }
}

impl Workload for Remote {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        let mut group = self.group.borrow_mut();
        group.member(self.id).ran = false;
        group.call::<()>(self.id, &Request::Load(self.id), &[bytemuck::cast_slice(x)])?;
        group.member(self.id).x = Some(x.to_vec());
        Ok(())
    }

    fn run_late(&mut self) -> Result<bool> {
        let mut group = self.group.borrow_mut();
        Ok(group.call(self.id, &Request::RunLate(self.id), &[])?.0)
    }

    fn output(&mut self) -> Result<Output> {
        let mut group = self.group.borrow_mut();
        let (overrun, blobs) = group.call(self.id, &Request::Output(self.id), &[])?;
        let y = blobs
            .iter()
            .map(|y| bytemuck::pod_collect_to_vec(y))
            .collect();
        Ok(Output { y, overrun })
    }

    fn idle_starts(&mut self) -> Result<f64> {
        let mut group = self.group.borrow_mut();
        Ok(group.call(self.id, &Request::IdleStarts(self.id), &[])?.0)
    }

    fn resources(&self) -> Option<Resources> {
        self.group.borrow().members[&self.id].state.clone().ok()?
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let mut group = self.group.borrow_mut();
        group.members.remove(&self.id);
        group.session.borrow_mut().release(self.id);
    }
}
