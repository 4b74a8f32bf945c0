//! This process, and those that it starts.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};

/// Paths under which a process finds its open files.
pub const DESCRIPTORS: [&str; 3] = ["/dev/stderr", "/dev/fd", "/proc/self/fd"];

/// This program again. It leads a process group of its own, which Ctrl-C does not reach, and the
/// kernel kills it when this process ends, even by SIGKILL and even if it hangs.
pub fn this_program() -> Command {
    let die_with_parent = || {
        // SAFETY: this `prctl` takes a signal number and nothing else.
        match unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // By this name the program is still there after a rebuild has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("qgemv").process_group(0);
    // SAFETY: the closure makes one system call, and touches no memory.
    unsafe { command.pre_exec(die_with_parent) };
    command
}

/// An empty file in memory, and the path by which a child can open it. It goes with this process.
pub fn memory_file() -> io::Result<(PathBuf, File)> {
    // SAFETY: the name is a C string, and a descriptor that is returned is new and ours.
    let file = unsafe {
        match libc::memfd_create(c"weights".as_ptr(), libc::MFD_CLOEXEC) {
            ..0 => return Err(io::Error::last_os_error()),
            descriptor => File::from_raw_fd(descriptor),
        }
    };
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    Ok((path.into(), file))
}

/// The path by which a child can open what `path` is to this process: `/dev/stdin`, for one, would
/// be another file there.
pub fn path_for_child(path: &Path) -> Option<PathBuf> {
    let is_own = path.starts_with(format!("/proc/{}/fd", std::process::id()));
    (path.canonicalize().ok()).or(is_own.then(|| path.to_owned()))
}

/// Kills a child that [`this_program`] started, and whatever that has started. It must not have
/// been waited for, or its number could be another's by now.
pub fn kill_group(child: &Child) {
    // SAFETY: this takes two numbers.
    unsafe { libc::killpg(child.id() as libc::pid_t, libc::SIGKILL) };
}

/// Waits up to `time` for a channel to have something to read, or to be closed.
pub fn becomes_readable(channel: &impl AsRawFd, time: Duration) -> bool {
    let mut wanted = libc::pollfd {
        fd: channel.as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: it is given one entry, which outlives the call.
    unsafe { libc::poll(&mut wanted, 1, time.as_millis() as i32) > 0 }
}

/// How a process ended, to follow its name in a sentence.
pub fn ending(status: ExitStatus) -> String {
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

/// Makes standard input read as empty.
pub fn close_stdin() -> io::Result<()> {
    let null = File::open("/dev/null")?;
    // SAFETY: both descriptors are open, and nothing is reading standard input.
    match unsafe { libc::dup2(null.as_raw_fd(), libc::STDIN_FILENO) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// The files that this process has mapped, shared libraries among them.
pub fn mapped_files() -> Result<Vec<PathBuf>> {
    let maps = fs::read("/proc/self/maps").context("cannot read /proc/self/maps")?;
    let path = |line: &str| Some(line[line.find('/')?..].into());
    Ok(String::from_utf8_lossy(&maps)
        .lines()
        .filter_map(path)
        .collect())
}

/// How many processes this one has started.
pub fn children() -> usize {
    let own = std::process::id().to_string();
    let stats = glob::glob("/proc/[0-9]*/stat")
        .into_iter()
        .flatten()
        .flatten();
    let is_child = |stat: &String| {
        let after_name = stat.rsplit(')').next().unwrap_or_default();
        after_name.split_whitespace().nth(1) == Some(&own)
    };
    stats.flat_map(fs::read_to_string).filter(is_child).count()
}
