//! Runs external code in a child process, so that a crash loses only that code's results.
//!
//! The child runs a [`Service`], and the parent holds a [`Worker`] for it. Every service is treated
//! alike:
//!
//! - A child that dies, misses its deadline or reports a fault is killed, with all that it has
//!   started. The error names its signal and the last lines of its standard error.
//! - The next request starts a new child.
//! - A request that is refused as unsupported leaves the child as it is.

mod error;
mod process;
mod service;
mod timeouts;
pub mod wire;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;

use self::process::Process;
use crate::backend::Target;
use crate::support::{Observer, Silent};

pub use error::{Reply, WorkerError};
pub use service::{Answer, Service, serve};
pub use timeouts::Timeouts;
pub use wire::Blobs;

/// The parent's handle to service `S`. It replaces the child as needed, always with the same setup.
pub struct Worker<'a, S: Service> {
    pub timeouts: Timeouts,
    setup: S::Setup,
    observer: &'a dyn Observer,
    /// A child that has been sent the setup, and has not answered yet.
    starting: Cell<Option<Process>>,
    serving: RefCell<Option<Process>>,
    /// How many children have begun to serve.
    children: Cell<u64>,
}

impl<'a, S: Service> Worker<'a, S> {
    /// Makes a worker without starting a child. Its deadlines suit work on `target`.
    pub fn new(setup: S::Setup, target: Target) -> Result<Self> {
        Self::interruptible(setup, target, &Silent)
    }

    /// As `new`, for requests that may take minutes: each is abandoned as soon as `observer` interrupts.
    pub fn interruptible(
        setup: S::Setup,
        target: Target,
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        Ok(Self {
            timeouts: Timeouts::from_env(target)?,
            setup,
            observer,
            starting: Cell::default(),
            serving: RefCell::default(),
            children: Cell::default(),
        })
    }

    /// Ends any child. The next request starts another.
    pub fn stop(&self) {
        drop((self.serving.take(), self.starting.take()));
    }

    /// Ends any child and starts another without waiting for it, so that several workers can start in
    /// parallel. If the child cannot be started, the next request tries again and reports the error.
    pub fn restart(&self) {
        self.stop();
        self.starting.set(self.start().ok());
    }

    fn start(&self) -> Reply<Process> {
        let failed = |error| WorkerError::Failed(format!("cannot start a worker: {error}"));
        let mut process = Process::start(S::NAME, S::environment(&self.setup)).map_err(failed)?;
        process.send(&self.setup, &[], self.timeouts.opening())?;
        Ok(process)
    }

    /// Waits until a child serves, after starting one if there is none.
    pub fn open(&self) -> Reply<()> {
        if self.child().is_none() {
            let mut process = self.starting.take().map_or_else(|| self.start(), Ok)?;
            process.receive::<()>(self.timeouts.opening(), self.observer)?;
            self.serving.replace(Some(process));
            self.children.update(|count| count + 1);
        }
        Ok(())
    }

    /// The serial number of the current child, if any. When it changes, all the earlier child's
    /// state is lost.
    pub fn child(&self) -> Option<u64> {
        self.serving.borrow().as_ref().map(|_| self.children.get())
    }

    /// Sends a request with its blobs, and waits for the answer and the answer's blobs.
    pub fn call<T: DeserializeOwned>(
        &self,
        request: &S::Request,
        blobs: &[&[u8]],
        deadline: Duration,
    ) -> Reply<(T, Blobs)> {
        self.post(request, blobs, deadline)?;
        self.answer(deadline)
    }

    /// Sends a request without waiting. The next use of this worker must be [`Self::answer`].
    pub fn post(&self, request: &S::Request, blobs: &[&[u8]], deadline: Duration) -> Reply<()> {
        self.open()?;
        self.talk(|process| process.send(request, blobs, deadline))
    }

    /// Waits for the answer to the request that was posted.
    pub fn answer<T: DeserializeOwned>(&self, deadline: Duration) -> Reply<(T, Blobs)> {
        self.talk(|process| process.receive(deadline, self.observer))
    }

    fn talk<T>(&self, exchange: impl FnOnce(&mut Process) -> Reply<T>) -> Reply<T> {
        let mut process = self.serving.take().expect("it has been opened");
        let reply = exchange(&mut process);
        if !reply.as_ref().is_err_and(WorkerError::is_fault) {
            self.serving.replace(Some(process));
        }
        reply
    }

    /// Sends a quick request that needs no state in the child. If the child dies, the request is
    /// tried once more on a new child, since the first may have been killed from outside.
    pub fn ask<T: DeserializeOwned>(&self, request: &S::Request) -> Reply<T> {
        self.open()?;
        let ask = || Ok(self.call(request, &[], self.timeouts.asking())?.0);
        match ask() {
            Err(WorkerError::Died(_)) => ask(),
            reply => reply,
        }
    }

    /// Sends a request that frees something in the current child, and waits for it. Errors are ignored:
    /// if there is no child, or the request fails and so ends the child, the memory is free anyway.
    pub fn release(&self, request: &S::Request) {
        if self.child().is_some() {
            _ = self.call::<()>(request, &[], self.timeouts.asking());
        }
    }
}
