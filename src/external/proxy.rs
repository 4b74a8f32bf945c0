//! The parent's side: a back end and workloads that outlive the children that run them.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::de::DeserializeOwned;

use super::protocol::{Action, Id, PackedJob, Prepared, Request};
use super::server::BackendService;
use crate::backend::{
    Assignment, Backend, Job, Output, Precision, Preparing, Sustained, Timed, Workload,
};
use crate::quant::Format;
use crate::record::{Kernel, Peer, Resources};
use crate::step::{Fusion, Node, Shape};
use crate::worker::{Blobs, Reply, Worker, WorkerError, wire};

/// A back end in a worker, and what is remembered of it from one child to the next.
pub struct Proxy {
    worker: Worker<'static, BackendService>,
    kernels: Vec<Kernel>,
    peer: RefCell<Option<Peer>>,
    supported: RefCell<HashMap<(usize, Shape), Reply<Precision>>>,
    /// The kernels and types that hung, with the error. Retrying would wait out the deadline on
    /// every tensor.
    hung: RefCell<HashMap<(usize, &'static Format), String>>,
    hung_nodes: RefCell<HashMap<String, String>>,
    next_id: Cell<Id>,
}

impl Proxy {
    pub fn open(worker: Worker<'static, BackendService>) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Rc::new(Self {
            kernels: worker.ask(&Request::Kernels)?,
            peer: RefCell::new(worker.ask(&Request::Peer)?),
            worker,
            supported: RefCell::default(),
            hung: RefCell::default(),
            hung_nodes: RefCell::default(),
            next_id: Cell::default(),
        })))
    }
}

impl Backend for Rc<Proxy> {
    fn kernels(&self) -> Vec<Kernel> {
        self.kernels.clone()
    }

    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision> {
        let ask = || self.worker.ask(&Request::Supports(kernel, shape));
        let mut supported = self.supported.borrow_mut();
        let reply = supported.entry((kernel, shape)).or_insert_with(ask);
        Ok(reply.clone()?)
    }

    fn fusions(&self, kernel: usize) -> Result<Vec<Fusion>> {
        match self.kernels[kernel].fuses() {
            true => Ok(self.worker.ask(&Request::Fusions(kernel))?),
            false => Ok(Vec::new()),
        }
    }

    fn repacks(&self, kernel: usize) -> bool {
        self.worker.ask(&Request::Repacks(kernel)).unwrap_or(true)
    }

    fn prepare(&self, job: &Job, assignments: &[Assignment]) -> Vec<Result<Box<dyn Workload>>> {
        self.begin(job, assignments.to_vec(), None)()
    }

    fn begin(
        &self,
        job: &Job,
        assignments: Vec<Assignment>,
        passes: Option<usize>,
    ) -> Preparing<'static> {
        let mut group = Group {
            proxy: Rc::clone(self),
            job: job.clone(),
            members: BTreeMap::new(),
        };
        let ids = Vec::from_iter(assignments.iter().map(|assignment| group.add(assignment)));
        let posted = group.post(&group.alive(), passes);
        Box::new(move || {
            group.prepare(posted);
            let group = Rc::new(RefCell::new(group));
            let workload = |id| {
                let remote = Remote(Rc::clone(&group), id);
                group.borrow().members[&id].state.clone()?;
                Ok(Box::new(remote) as Box<dyn Workload>)
            };
            ids.into_iter().map(workload).collect()
        })
    }

    fn compute(&self, kernel: usize, node: &Node) -> Result<Output> {
        let blobs = node.sources.each_ref().map(|source| &source.bytes[..]);
        let request = Request::Compute(kernel, node.clone().into());
        // An operation is checked in hundreds of forms, so after one hang the others are not tried.
        if let Some(why) = self.hung_nodes.borrow().get(&node.op) {
            bail!("not run, as it hung on {} before: {why}", node.op);
        }
        let reply = (self.worker).call(&request, &blobs, self.worker.timeouts.asking());
        if let Err(WorkerError::TimedOut(why)) = &reply {
            (self.hung_nodes.borrow_mut()).insert(node.op.clone(), why.clone());
        }
        let (overrun, y) = reply?;
        let y = wire::floats(&y);
        Ok(Output { y, overrun })
    }

    fn restart(&self) {
        self.worker.restart();
    }

    /// The latest description from a child, unless an earlier one knew more about the use of CUDA graphs.
    fn peer(&self) -> Option<Peer> {
        let mut known = self.peer.borrow_mut();
        if let Some(known) = &mut *known
            && self.worker.child().is_some()
            && let Ok(Some(peer)) = self.worker.ask::<Option<Peer>>(&Request::Peer)
            && peer.cuda_graphs >= known.cuda_graphs
        {
            *known = peer;
        }
        known.clone()
    }
}

/// Workloads that were prepared together. They are restored together, to share weights as before.
struct Group {
    proxy: Rc<Proxy>,
    job: Job,
    members: BTreeMap<Id, Member>,
}

/// A workload, with all that a new child needs to take it over.
struct Member {
    assignment: Assignment,
    state: Prepared,
    /// The number of the child that has prepared this workload.
    child: Option<u64>,
    /// The number of passes last requested, and the number that the back end chose.
    passes: Option<(usize, usize)>,
    x: Option<Vec<f32>>,
    /// Whether y holds a run's output.
    ran: bool,
    /// Whether `passes`, `x` and `ran` have yet to be replayed in the current child.
    needs_restoring: bool,
}

impl Group {
    fn add(&mut self, assignment: &Assignment) -> Id {
        let (hung, mut uses) = (
            self.proxy.hung.borrow(),
            assignment.iter().zip(self.job.shapes()),
        );
        let hang = uses.find_map(|(&kernel, shape)| hung.get(&(kernel, shape.format)));
        let member = Member {
            assignment: assignment.clone(),
            state: hang.map_or(Ok(None), |why| Err(WorkerError::Failed(why.clone()))),
            child: None,
            passes: None,
            x: None,
            ran: false,
            needs_restoring: false,
        };
        let id = self.proxy.next_id.replace(self.proxy.next_id.get() + 1);
        self.members.insert(id, member);
        id
    }

    fn member(&mut self, id: Id) -> &mut Member {
        self.members.get_mut(&id).expect("it has not been dropped")
    }

    fn alive(&self) -> Vec<Id> {
        let ids = self.members.keys().copied();
        ids.filter(|id| self.members[id].state.is_ok()).collect()
    }

    fn is_held(&self, id: Id) -> bool {
        let child = self.members[&id].child;
        child.is_some() && child == self.proxy.worker.child()
    }

    /// Prepares the live members, for which `post` has been called. Afterwards each is either held by
    /// the current child or has failed.
    fn prepare(&mut self, posted: Reply<()>) {
        let alive = self.alive();
        let mut prepared = posted.and_then(|()| self.collect(&alive));
        if prepared.is_err() && alive.len() > 1 {
            // A fault does not say which workload caused it, so try each alone.
            for id in alive {
                match self.prepare_together(&[id]) {
                    Ok(()) => self.release(id),
                    Err(fault) => self.end(id, &fault),
                }
            }
            prepared = self.prepare_together(&self.alive());
        }
        if let Err(fault) = prepared {
            self.alive().into_iter().for_each(|id| self.end(id, &fault));
        }
    }

    fn prepare_together(&mut self, ids: &[Id]) -> Reply<()> {
        self.post(ids, None)?;
        self.collect(ids)
    }

    /// Asks the child to prepare these members.
    fn post(&self, ids: &[Id], passes: Option<usize>) -> Reply<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let (worker, (job, blobs)) = (&self.proxy.worker, PackedJob::pack(&self.job));
        let members = ids
            .iter()
            .map(|id| (*id, self.members[id].assignment.clone()));
        let request = Request::Prepare(job, members.collect(), passes);
        let blobs = Vec::from_iter(blobs.iter().map(|blob| &**blob));
        worker.post(&request, &blobs, worker.timeouts.preparing(&self.job))
    }

    /// Waits for the answer to `post`.
    fn collect(&mut self, ids: &[Id]) -> Reply<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let worker = &self.proxy.worker;
        let (states, _) = worker.answer::<Vec<Prepared>>(worker.timeouts.preparing(&self.job))?;
        let child = worker.child();
        for (&id, state) in ids.iter().zip(states) {
            let member = self.member(id);
            member.child = child.filter(|_| state.is_ok());
            member.state = state;
            member.needs_restoring = true;
        }
        Ok(())
    }

    /// Frees a workload in the child, and waits until its memory is free for others.
    fn release(&mut self, id: Id) {
        if self.is_held(id) {
            self.member(id).child = None;
            self.proxy.worker.release(&Request::Drop(id));
            // Fetch the child's description of the build now, or a later fault would lose it.
            self.proxy.peer();
        }
    }

    fn end(&mut self, id: Id, fault: &WorkerError) {
        self.member(id).state = Err(fault.clone());
        if let WorkerError::TimedOut(reason) = fault {
            let uses = self.members[&id].assignment.iter().zip(self.job.shapes());
            for (&kernel, Shape { format, .. }) in uses {
                let why = format!("not run, as it hung on {} before: {reason}", format.name);
                self.proxy.hung.borrow_mut().insert((kernel, format), why);
            }
        }
    }

    /// Makes a request of a workload, after restoring it if its child has ended.
    fn call<T: DeserializeOwned>(
        &mut self,
        id: Id,
        action: Action,
        x: &[f32],
    ) -> Reply<(T, Blobs)> {
        if self.member(id).state.is_ok() && !self.is_held(id) {
            self.prepare(self.post(&self.alive(), None));
        }
        self.member(id).state.clone()?;
        let reply = self.restore(id).and_then(|()| self.send(id, action, x));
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
            let (again, _) = self.send::<usize>(id, Action::SetPasses(wanted), &[])?;
            if again != chosen {
                // The workload's sample times would be divided by the wrong number of passes.
                let why = format!("a new worker makes {again} passes in place of {chosen}");
                return Err(WorkerError::Failed(why));
            }
        }
        if let Some(x) = &member.x {
            self.send::<()>(id, Action::Load, x)?;
        }
        if member.ran {
            self.send::<Duration>(id, Action::Run, &[])?;
        }
        Ok(())
    }

    fn send<T: DeserializeOwned>(&self, id: Id, action: Action, x: &[f32]) -> Reply<(T, Blobs)> {
        let (worker, job) = (&self.proxy.worker, &self.job);
        let passes = self.members[&id].passes.map_or(1, |(_, chosen)| chosen);
        let running = worker.timeouts.running(job, passes);
        let deadline = match action {
            Action::Run | Action::RunLate => running,
            Action::Sustain(least) => running.saturating_add(3 * least),
            // Setting the passes may copy weights.
            Action::SetPasses(_) => worker.timeouts.preparing(job),
            Action::Load | Action::Output | Action::IdleStarts => worker.timeouts.asking(),
        };
        let request = Request::Workload(id, action);
        worker.call(&request, &[bytemuck::cast_slice(x)], deadline)
    }
}

/// One member of a group, as a workload.
struct Remote(Rc<RefCell<Group>>, Id);

impl Remote {
    fn call<T: DeserializeOwned>(&self, action: Action) -> Result<T> {
        Ok(self.0.borrow_mut().call(self.1, action, &[])?.0)
    }

    fn member(&self) -> RefMut<'_, Member> {
        RefMut::map(self.0.borrow_mut(), |group| group.member(self.1))
    }
}

impl Timed for Remote {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        let chosen = self.call(Action::SetPasses(wanted))?;
        self.member().passes = Some((wanted, chosen));
        Ok(chosen)
    }

    fn run(&mut self) -> Result<Duration> {
        self.call(Action::Run).inspect(|_| self.member().ran = true)
    }

    fn sustain(&mut self, least: Duration) -> Result<Sustained> {
        self.call(Action::Sustain(least))
    }
}

impl Workload for Remote {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        self.member().ran = false;
        self.0.borrow_mut().call::<()>(self.1, Action::Load, x)?;
        self.member().x = Some(x.to_vec());
        Ok(())
    }

    fn run_late(&mut self) -> Result<bool> {
        self.call(Action::RunLate)
    }

    fn output(&mut self) -> Result<Output> {
        let (overrun, y) = self.0.borrow_mut().call(self.1, Action::Output, &[])?;
        let y = wire::floats(&y);
        Ok(Output { y, overrun })
    }

    fn idle_starts(&mut self) -> Result<f64> {
        self.call(Action::IdleStarts)
    }

    fn resources(&self) -> Option<Resources> {
        self.member().state.clone().ok()?
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let mut group = self.0.borrow_mut();
        group.release(self.1);
        group.members.remove(&self.1);
    }
}
