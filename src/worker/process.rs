//! One child process: starting it, talking to it against a deadline, and saying how it ended.

use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{Reply, WorkerError};
use super::timeouts::TIMEOUT;
use super::wire::{self, Blobs};
use crate::support::Observer;
use crate::system::process::{ending, this_program};

/// How often the parent checks the deadline and the observer while it waits for an answer.
const POLL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 200_000_000,
};

/// How much of the end of the child's standard error is kept, and how much of that is shown.
const TAIL_BYTES: usize = 8192;
const TAIL_LINES: usize = 4;
const LINE_CHARS: usize = 200;

/// A child process, which is killed and reaped when this is dropped.
pub struct Process {
    child: Child,
    /// Whether the child has been killed and waited for.
    ended: bool,
    channel: UnixStream,
    /// Yields the end of standard error, once that is closed.
    tail: Receiver<Vec<u8>>,
}

impl Process {
    /// Runs `qgemv worker SERVICE`.
    pub fn start(service: &str, environment: &[(String, String)]) -> io::Result<Self> {
        let (channel, far_end) = UnixStream::pair()?;
        let mut child = this_program()?
            .args(["worker", service])
            .stdin(OwnedFd::from(far_end))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            // ggml would start a debugger, and bury its message under a backtrace.
            .env("GGML_NO_BACKTRACE", "1")
            // With any other value, LLVM's OpenMP threads keep spinning when they are told to pause.
            .env("KMP_BLOCKTIME", "infinite")
            .envs(environment.iter().cloned())
            .spawn()?;
        let stderr = child.stderr.take().expect("it was piped");
        let (sender, tail) = mpsc::channel();
        std::thread::spawn(move || sender.send(read_tail(stderr)));
        Ok(Self {
            ended: false,
            child,
            channel,
            tail,
        })
    }

    pub fn send(
        &mut self,
        request: &impl Serialize,
        blobs: &[&[u8]],
        deadline: Duration,
    ) -> Reply<()> {
        // macOS refuses a timeout once the child has gone. Nothing can block then, and the child's
        // last reply may still be there to read.
        _ = self.channel.set_write_timeout(Some(deadline));
        let sent = wire::send(&self.channel, request, blobs);
        sent.map_err(|error| self.explain(&error, deadline))
    }

    /// Waits for the child's reply. After a fault the child is of no further use.
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        deadline: Duration,
        observer: &dyn Observer,
    ) -> Reply<(T, Blobs)> {
        let began = Instant::now();
        while !observer.interrupted() && !self.has_answered() {
            if began.elapsed() > deadline {
                return Err(self.explain(&ErrorKind::TimedOut.into(), deadline));
            }
        }
        if observer.interrupted() {
            return Err(WorkerError::Interrupted);
        }
        _ = self.channel.set_read_timeout(Some(deadline));
        let received = wire::receive::<Reply<T>>(&self.channel);
        let (reply, blobs) = received.map_err(|error| self.explain(&error, deadline))?;
        Ok((reply?, blobs))
    }

    /// Waits a moment for something to read, or for the channel to close.
    fn has_answered(&self) -> bool {
        let wanted = PollFd::new(&self.channel, PollFlags::IN);
        poll(&mut [wanted], Some(&POLL)) == Ok(1)
    }

    /// Ends a child that gave no proper reply, and says why it did not.
    fn explain(&mut self, error: &io::Error, deadline: Duration) -> WorkerError {
        let status = self.end();
        let tail = self.tail.recv_timeout(Duration::from_secs(1));
        let words = last_lines(&String::from_utf8_lossy(&tail.unwrap_or_default()));
        match (error.kind(), status) {
            (ErrorKind::WouldBlock | ErrorKind::TimedOut, _) => WorkerError::TimedOut(format!(
                "the worker did not answer within {:.1} s ({TIMEOUT} sets the limit){words}",
                deadline.as_secs_f64()
            )),
            (
                ErrorKind::UnexpectedEof
                | ErrorKind::BrokenPipe
                | ErrorKind::ConnectionReset
                | ErrorKind::NotConnected,
                Ok(status),
            ) => WorkerError::Died(format!("the worker {}{words}", ending(status))),
            _ => WorkerError::Failed(format!("cannot talk to the worker: {error}{words}")),
        }
    }

    /// Kills the child and all that it has started. A child that is already dying keeps its own status.
    fn end(&mut self) -> io::Result<ExitStatus> {
        if !std::mem::replace(&mut self.ended, true) {
            // Kill only once: after the wait, the process id may belong to another process.
            _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        self.child.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.end();
    }
}

/// Drains a pipe, so that its writer never blocks, and returns the last of it.
fn read_tail(mut pipe: impl Read) -> Vec<u8> {
    let mut tail = Vec::new();
    while let Ok(1..) = (&mut pipe).take(TAIL_BYTES as u64).read_to_end(&mut tail) {
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
    }
    tail
}

/// The last lines of standard error as the end of a one-line message; empty if there are none.
fn last_lines(stderr: &str) -> String {
    let lines = stderr
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty());
    let mut lines: Vec<String> = (lines.rev().take(TAIL_LINES))
        .map(|line| line.chars().take(LINE_CHARS).collect())
        .collect();
    lines.reverse();
    lines.dedup();
    if lines.is_empty() {
        return String::new();
    }
    format!(": {}", lines.join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_lines_survive_a_flood() {
        let stderr = "chatter\n".repeat(10_000) + "CUDA error: illegal access\n\n  in sync\n";
        let tail = String::from_utf8(read_tail(stderr.as_bytes())).unwrap();
        assert_eq!(tail.len(), TAIL_BYTES);
        let wanted = ": chatter; CUDA error: illegal access; in sync";
        assert_eq!(last_lines(&tail), wanted);
        assert_eq!(last_lines("\n"), "");
    }
}
