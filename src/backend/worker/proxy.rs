//! The parent's side: a back end and workloads that outlive the children behind them.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;

use super::Guest;
use super::patience::Patience;
use super::protocol::{Id, Refusal, Reply, Request};
use super::session::Session;
use super::wire::Blobs;
use crate::backend::{Backend, Job, Lineup, Output, Precision, Stint, Target, Timed, Workload};
use crate::matrix::Shape;
use crate::record::{Kernel, Peer, Resources};

pub struct Proxy {
    session: Rc<RefCell<Session>>,
    kernels: Vec<Kernel>,
    supported: RefCell<HashMap<(usize, Shape), Reply<Precision>>>,
}

impl Proxy {
    pub fn start(target: Target, guest: Guest) -> Result<Self> {
        let (session, kernels) = Session::start((target, guest), Patience::from_env(target)?)?;
        Ok(Self {
            session: Rc::new(RefCell::new(session)),
            kernels,
            supported: RefCell::default(),
        })
    }
}

impl Backend for Proxy {
    fn kernels(&self) -> Vec<Kernel> {
        self.kernels.clone()
    }

    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision> {
        let ask = || (self.session.borrow_mut()).ask(&Request::Supports(kernel, shape));
        let mut supported = self.supported.borrow_mut();
        Ok(supported
            .entry((kernel, shape))
            .or_insert_with(ask)
            .clone()?)
    }

    fn repacks(&self, kernel: usize) -> bool {
        let answer = self.session.borrow_mut().ask(&Request::Repacks(kernel));
        answer.unwrap_or(true)
    }

    fn overlaps(&self, kernel: usize, shape: Shape) -> bool {
        let request = Request::Overlaps(kernel, shape);
        self.session.borrow_mut().ask(&request).unwrap_or(false)
    }

    fn prepare(&self, job: &Job, lineups: &[Lineup]) -> Vec<Result<Box<dyn Workload>>> {
        let mut batch = Batch {
            session: Rc::clone(&self.session),
            job: job.clone(),
            members: BTreeMap::new(),
        };
        let ids: Vec<Id> = lineups.iter().map(|lineup| batch.enrol(lineup)).collect();
        batch.stage();
        let batch = Rc::new(RefCell::new(batch));
        let workload = |id| {
            let remote = Remote {
                batch: Rc::clone(&batch),
                id,
            };
            batch.borrow().members[&id].state.clone()?;
            Ok(Box::new(remote) as Box<dyn Workload>)
        };
        ids.into_iter().map(workload).collect()
    }

    fn peer(&self) -> Option<Peer> {
        self.session.borrow_mut().peer()
    }
}

/// Workloads that were prepared together. They are restored together, to share weights as before.
struct Batch {
    session: Rc<RefCell<Session>>,
    job: Job,
    members: BTreeMap<Id, Member>,
}

/// A workload, with all that a new child needs to take it over.
struct Member {
    lineup: Lineup,
    /// Its resources, or what ended it.
    state: Reply<Option<Resources>>,
    /// The passes last asked for, and those chosen.
    passes: Option<(usize, usize)>,
    x: Option<Vec<f32>>,
    /// Whether y holds a run's output.
    ran: bool,
    /// Whether the child has yet to be told the three above.
    behind: bool,
}

impl Batch {
    fn enrol(&mut self, lineup: &Lineup) -> Id {
        let mut session = self.session.borrow_mut();
        let member = Member {
            lineup: lineup.clone(),
            state: session.admit(&self.job, lineup).map(|()| None),
            passes: None,
            x: None,
            ran: false,
            behind: false,
        };
        let id = session.new_id();
        self.members.insert(id, member);
        id
    }

    fn member(&mut self, id: Id) -> &mut Member {
        self.members.get_mut(&id).expect("it has not been dropped")
    }

    fn survivors(&self) -> Vec<(Id, Lineup)> {
        let alive = self
            .members
            .iter()
            .filter(|(_, member)| member.state.is_ok());
        alive
            .map(|(&id, member)| (id, member.lineup.clone()))
            .collect()
    }

    /// Leaves every member either held by the child or ended.
    fn stage(&mut self) {
        let suspects = self.survivors();
        let mut staged = self.stage_together(&suspects);
        if staged.is_err() && suspects.len() > 1 {
            // A fault does not say whose it is, so each is tried alone.
            for suspect in suspects.chunks(1) {
                let id = suspect[0].0;
                match self.stage_together(suspect) {
                    Ok(()) => self.session.borrow_mut().release(id),
                    Err(fault) => self.end(id, &fault),
                }
            }
            staged = self.stage_together(&self.survivors());
        }
        if let Err(fault) = staged {
            for (id, _) in self.survivors() {
                self.end(id, &fault);
            }
        }
    }

    fn stage_together(&mut self, lineups: &[(Id, Lineup)]) -> Reply<()> {
        if lineups.is_empty() {
            return Ok(());
        }
        let states = self.session.borrow_mut().stage(&self.job, lineups)?;
        for ((id, _), state) in lineups.iter().zip(states) {
            let member = self.member(*id);
            member.state = state;
            member.behind = true;
        }
        Ok(())
    }

    fn end(&mut self, id: Id, fault: &Refusal) {
        self.member(id).state = Err(fault.clone());
        let lineup = &self.members[&id].lineup;
        self.session.borrow_mut().blame(&self.job, lineup, fault);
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
            .catch_up(id)
            .and_then(|()| self.send(id, request, blobs));
        if let Err(fault) = &reply
            && fault.is_fault()
        {
            self.end(id, fault);
        }
        reply
    }

    fn catch_up(&mut self, id: Id) -> Reply<()> {
        if !std::mem::take(&mut self.member(id).behind) {
            return Ok(());
        }
        let member = &self.members[&id];
        if let Some((wanted, chosen)) = member.passes {
            let (again, _) = self.send::<usize>(id, &Request::SetPasses(id, wanted), &[])?;
            if again != chosen {
                // Its samples would be divided by the wrong number.
                let why = format!("a new worker makes {again} passes in place of {chosen}");
                return Err(Refusal::Failed(why));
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
            Request::Run(_) => session.patience.running(&self.job, passes),
            Request::Sustain(_, least) => session
                .patience
                .running(&self.job, passes)
                .saturating_add(3 * *least),
            // Setting the passes may copy weights.
            Request::SetPasses(..) => session.patience.staging(&self.job),
            _ => session.patience.asking(),
        };
        session.call(request, blobs, deadline)
    }
}

struct Remote {
    batch: Rc<RefCell<Batch>>,
    id: Id,
}

impl Timed for Remote {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        let mut batch = self.batch.borrow_mut();
        let (chosen, _) = batch.call(self.id, &Request::SetPasses(self.id, wanted), &[])?;
        batch.member(self.id).passes = Some((wanted, chosen));
        Ok(chosen)
    }

    fn run(&mut self) -> Result<Duration> {
        let mut batch = self.batch.borrow_mut();
        let (time, _) = batch.call(self.id, &Request::Run(self.id), &[])?;
        batch.member(self.id).ran = true;
        Ok(time)
    }

    fn sustain(&mut self, least: Duration) -> Result<Stint> {
        let mut batch = self.batch.borrow_mut();
        Ok(batch
            .call(self.id, &Request::Sustain(self.id, least), &[])?
            .0)
    }
}

impl Workload for Remote {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        let mut batch = self.batch.borrow_mut();
        batch.member(self.id).ran = false;
        batch.call::<()>(self.id, &Request::Load(self.id), &[bytemuck::cast_slice(x)])?;
        batch.member(self.id).x = Some(x.to_vec());
        Ok(())
    }

    fn output(&mut self) -> Result<Output> {
        let mut batch = self.batch.borrow_mut();
        let (overrun, blobs) = batch.call(self.id, &Request::Output(self.id), &[])?;
        let y = blobs
            .iter()
            .map(|y| bytemuck::pod_collect_to_vec(y))
            .collect();
        Ok(Output { y, overrun })
    }

    fn idle_starts(&mut self) -> Result<f64> {
        let mut batch = self.batch.borrow_mut();
        Ok(batch.call(self.id, &Request::IdleStarts(self.id), &[])?.0)
    }

    fn resources(&self) -> Option<Resources> {
        self.batch.borrow().members[&self.id].state.clone().ok()?
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let mut batch = self.batch.borrow_mut();
        batch.members.remove(&self.id);
        batch.session.borrow_mut().release(self.id);
    }
}
