//! The child's side: the trait that a service implements, and the loop that answers requests.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::WorkerError;
use super::wire::{self, Blobs};

/// What a child process does for its parent.
pub trait Service: Sized {
    /// The child is run as `qgemv worker NAME`.
    const NAME: &str;
    /// The first message, which says what to load.
    type Setup: Serialize + DeserializeOwned;
    type Request: Serialize + DeserializeOwned;

    /// Environment variables that the child starts with, besides the parent's.
    fn environment(_setup: &Self::Setup) -> &[(String, String)] {
        &[]
    }

    fn open(setup: Self::Setup) -> Result<Self>;

    fn answer(&mut self, request: Self::Request, blobs: Blobs) -> Result<Answer>;
}

/// A value, and the blobs that travel beside it.
#[derive(Default)]
pub struct Answer(serde_json::Value, Blobs);

impl Answer {
    pub fn of(value: impl Serialize) -> Result<Self> {
        Ok(Self(serde_json::to_value(value)?, Vec::new()))
    }

    /// An answer of `value`, with each of `lists` as a blob.
    pub fn with<T: bytemuck::Pod>((value, lists): (impl Serialize, Vec<Vec<T>>)) -> Result<Self> {
        let blobs = lists
            .into_iter()
            .map(|list| bytemuck::cast_slice(&list).to_vec());
        Ok(Self(serde_json::to_value(value)?, blobs.collect()))
    }
}

/// Serves the parent until it goes away.
pub fn serve<S: Service>() -> Result<()> {
    let parent = connect().context("a worker is started by qgemv itself")?;
    crate::system::process::end_with_parent()?;
    let reply = |result: Result<Answer>| match result {
        Ok(Answer(value, blobs)) => wire::send(parent, &Ok::<_, ()>(value), &blobs),
        Err(error) => wire::send(
            parent,
            &Err::<(), _>(WorkerError::from(error)),
            &Blobs::new(),
        ),
    };
    let mut service = match S::open(wire::receive(parent)?.0) {
        Ok(service) => service,
        Err(error) => return Ok(reply(Err(error))?),
    };
    reply(Ok(Answer::default()))?;
    loop {
        match wire::receive(parent) {
            Ok((request, blobs)) => reply(service.answer(request, blobs))?,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Moves the parent's socket off standard input, out of the external code's reach.
///
/// The socket stays open until the process ends. If unwinding from a C++ exception closed it, the
/// parent would kill the worker before the worker had printed why it aborts.
fn connect() -> io::Result<&'static UnixStream> {
    let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    channel.peer_addr()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    Ok(Box::leak(Box::new(channel)))
}
