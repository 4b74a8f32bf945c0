//! A worker's end of the channel to the process that started it.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{Reply, WorkerError};
use super::wire::{self, Blobs};
use crate::linux::process::close_stdin;

/// Open until the process ends. If a C++ exception closed it on its way up, the parent would kill
/// the worker before that had said why it aborts.
pub struct Parent(&'static UnixStream);

impl Parent {
    /// Moves the parent's socket off standard input, out of the external code's reach.
    pub fn connect() -> Result<Self> {
        let take = || -> io::Result<UnixStream> {
            let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
            channel.peer_addr()?;
            close_stdin()?;
            Ok(channel)
        };
        let channel = take().context("a worker is started by qgemv itself")?;
        Ok(Self(Box::leak(Box::new(channel))))
    }

    /// `None` once the parent has gone away.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Blobs)>> {
        match wire::receive(self.0) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            received => received.map(Some),
        }
    }

    pub fn reply<T: Serialize>(&self, result: Result<T>) -> io::Result<()> {
        wire::send(self.0, &result.map_err(WorkerError::from), &[])
    }

    /// Replies with a blob alone.
    pub fn reply_with_blob<T: bytemuck::Pod>(&self, result: Result<Vec<T>>) -> io::Result<()> {
        match result {
            Ok(list) => wire::send(self.0, &Reply::Ok(()), &[bytemuck::cast_slice(&list)]),
            Err(error) => self.reply::<()>(Err(error)),
        }
    }

    /// Replies with a value, and a blob for each list of floats.
    pub fn reply_with_floats<T: Serialize>(
        &self,
        result: Result<(T, Vec<Vec<f32>>)>,
    ) -> io::Result<()> {
        match result {
            Ok((value, floats)) => {
                let blobs = Vec::from_iter(floats.iter().map(|list| bytemuck::cast_slice(list)));
                wire::send(self.0, &Reply::Ok(value), &blobs)
            }
            Err(error) => self.reply::<()>(Err(error)),
        }
    }
}
