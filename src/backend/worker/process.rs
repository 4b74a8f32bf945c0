//! One child process: starting it, talking to it against a deadline, and saying how it ended.

use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::patience::TIMEOUT;
use super::protocol::{Refusal, Reply};
use super::wire::{self, Blobs};

/// How much of the end of the child's standard error is kept, and how much of that is shown.
const TAIL_BYTES: usize = 8192;
const TAIL_LINES: usize = 4;
const LINE_CHARS: usize = 200;

/// Killed and reaped when dropped.
pub struct Process {
    child: Child,
    /// The process group that it leads, until that is killed.
    group: Option<libc::pid_t>,
    channel: UnixStream,
    /// Yields the end of standard error, once that is closed.
    tail: Receiver<Vec<u8>>,
}

impl Process {
    pub fn start() -> io::Result<Self> {
        let (channel, far_end) = UnixStream::pair()?;
        // By this name the program is still there after a rebuild has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("qgemv")
            .arg("worker")
            .stdin(OwnedFd::from(far_end))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            // ggml would start a debugger, and bury its message under a backtrace.
            .env("GGML_NO_BACKTRACE", "1")
            // With any other value, LLVM's OpenMP threads spin on when they are told to pause.
            .env("KMP_BLOCKTIME", "infinite")
            // Ctrl-C goes to the terminal's group, and must not cut a sample short.
            .process_group(0);
        // SAFETY: the closure makes one system call, and touches no memory.
        unsafe { command.pre_exec(die_with_parent) };
        let mut child = command.spawn()?;
        let stderr = child.stderr.take().expect("it was piped");
        let (sender, tail) = mpsc::channel();
        std::thread::spawn(move || sender.send(read_tail(stderr)));
        Ok(Self {
            group: Some(child.id() as libc::pid_t),
            child,
            channel,
            tail,
        })
    }

    /// Sends a request and awaits its reply. After a fault the process is of no further use.
    pub fn call<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        blobs: &[&[u8]],
        deadline: Duration,
    ) -> Reply<(T, Blobs)> {
        let exchange = || {
            self.channel.set_read_timeout(Some(deadline))?;
            self.channel.set_write_timeout(Some(deadline))?;
            wire::send(&self.channel, request, blobs)?;
            wire::receive::<Reply<T>>(&self.channel)
        };
        match exchange() {
            Ok((reply, blobs)) => Ok((reply?, blobs)),
            Err(error) => Err(self.inquest(&error, deadline)),
        }
    }

    /// Ends a child that gave no proper reply, and says why it did not.
    fn inquest(&mut self, error: &io::Error, deadline: Duration) -> Refusal {
        let status = self.end();
        let tail = self.tail.recv_timeout(Duration::from_secs(1));
        let words = last_words(&String::from_utf8_lossy(&tail.unwrap_or_default()));
        match (error.kind(), status) {
            (ErrorKind::WouldBlock | ErrorKind::TimedOut, _) => Refusal::Silent(format!(
                "the worker did not answer within {:.1} s ({TIMEOUT} sets the limit){words}",
                deadline.as_secs_f64()
            )),
            (
                ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset,
                Ok(status),
            ) => Refusal::Failed(format!("the worker {}{words}", ending(status))),
            _ => Refusal::Failed(format!("cannot talk to the worker: {error}{words}")),
        }
    }

    /// Ends the child and whatever it has started. One that is already dying keeps its own status.
    fn end(&mut self) -> io::Result<ExitStatus> {
        if let Some(group) = self.group.take() {
            // SAFETY: this takes two numbers. The child has not been reaped, so the group is its own.
            unsafe { libc::killpg(group, libc::SIGKILL) };
        }
        self.child.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.end();
    }
}

/// Has the kernel kill this process when its parent ends, even by SIGKILL and even if it hangs.
fn die_with_parent() -> io::Result<()> {
    // SAFETY: this `prctl` takes a signal number and nothing else.
    match unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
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

fn ending(status: ExitStatus) -> String {
    match (status.signal(), status.code()) {
        (Some(libc::SIGABRT), _) => "aborted (SIGABRT)".into(),
        (Some(libc::SIGSEGV), _) => "crashed (SIGSEGV)".into(),
        (Some(libc::SIGILL), _) => {
            "met an illegal instruction (SIGILL), as in a build for another processor".into()
        }
        (Some(libc::SIGKILL), _) => "was killed (SIGKILL), as when memory runs out".into(),
        (_, Some(code)) => format!("exited with code {code}"),
        _ => format!("crashed ({status})"),
    }
}

/// The last lines of standard error as the end of a one-line message; empty if there are none.
fn last_words(stderr: &str) -> String {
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
        assert_eq!(last_words(&tail), wanted);
        assert_eq!(last_words("\n"), "");
    }
}
