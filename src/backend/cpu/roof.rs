//! The readers and the copy that measure memory, with the kernels' own threads, pages and cold rule.

use std::rc::Rc;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;

use super::cache::{self, LINE};
use super::machine::Machine;
use super::rungs::read::{self, Reader};
use crate::backend::{Stream, Timed};

/// What all threads read in a pass, which is the shortest sample. A sample of several passes reads
/// them as one stretch, with no barrier between.
const PASS_BYTES: usize = 8 << 20;

pub fn readers(machine: &Rc<Machine>) -> Result<Vec<Stream>> {
    let buffer_bytes = machine.roof_buffer()?.pages.len();
    let bytes = PASS_BYTES.min(buffer_bytes / 2);
    let stream = |(name, reader): (&str, Reader)| Stream {
        name: name.to_owned(),
        bytes,
        timed: Box::new(Reading {
            machine: Rc::clone(machine),
            reader,
            bytes,
            most_passes: buffer_bytes / bytes,
            passes: 1,
        }),
    };
    Ok(read::readers(machine.isa).into_iter().map(stream).collect())
}

pub fn copier(machine: &Rc<Machine>) -> Result<Stream> {
    Ok(Stream {
        name: "copy".to_owned(),
        bytes: machine.roof_buffer()?.pages.len(),
        timed: Box::new(Copying(Rc::clone(machine))),
    })
}

/// Times one reader. Each pass reads the next part of the roof's buffer.
struct Reading {
    machine: Rc<Machine>,
    reader: Reader,
    bytes: usize,
    most_passes: usize,
    passes: usize,
}

impl Timed for Reading {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.passes = wanted.clamp(1, self.most_passes);
        Ok(self.passes)
    }

    fn run(&mut self) -> Result<Duration> {
        let (len, reader) = (self.passes * self.bytes, self.reader);
        let mut buffer = self.machine.roof_buffer()?;
        if buffer.cursor + len > buffer.pages.len() {
            buffer.cursor = 0;
        }
        buffer.cursor += len;
        let stretch = &buffer.pages[buffer.cursor - len..buffer.cursor];
        // Where lines cannot be flushed, the rest of the buffer has evicted this part since it was
        // last read.
        let cold = cache::CAN_FLUSH.then_some(stretch);
        self.machine.run_cold(cold.as_slice(), |member| {
            let lines = member.share(len / LINE);
            member.timed(|| _ = reader(&stretch[lines.start * LINE..lines.end * LINE]));
        })
    }
}

/// Copies one half of the buffer over the other: too much for the writes to stay in a cache.
struct Copying(Rc<Machine>);

impl Timed for Copying {
    fn set_passes(&mut self, _: usize) -> Result<usize> {
        Ok(1)
    }

    fn run(&mut self) -> Result<Duration> {
        let mut buffer = self.0.roof_buffer()?;
        let (half, mut pool) = (buffer.pages.len() / 2, self.0.pool());
        let (from, to) = buffer.pages.split_at_mut(half);
        let part = half.div_ceil(pool.size());
        let parts = Mutex::new(from.chunks(part).zip(to.chunks_mut(part)));
        pool.run(|member| {
            let (from, to) = parts.lock().unwrap().next().unwrap_or_default();
            cache::flush(from);
            member.timed(|| to.copy_from_slice(from));
            // Dirty lines would be written back during the next candidate's sample.
            cache::flush(to);
        })
    }
}
