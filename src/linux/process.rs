//! This process, and those that it starts.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Signal, set_parent_process_death_signal};

/// Paths under which a process finds its open files.
pub const DESCRIPTORS: [&str; 3] = ["/dev/stderr", "/dev/fd", "/proc/self/fd"];

/// This program again. It leads a process group of its own, which Ctrl-C does not reach, and the
/// kernel kills it when this process ends, even by SIGKILL and even if it hangs.
pub fn this_program() -> Command {
    let die_with_parent = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
    // By this name the program is still there after a rebuild has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("qgemv").process_group(0);
    // SAFETY: the closure makes one system call, and touches no memory.
    unsafe { command.pre_exec(die_with_parent) };
    command
}

/// An empty file in memory, and the path by which a child can open it. It goes with this process.
pub fn memory_file() -> io::Result<(PathBuf, File)> {
    let file = File::from(memfd_create("weights", MemfdFlags::CLOEXEC)?);
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    Ok((path.into(), file))
}

/// The path by which a child can open what `path` is to this process: `/dev/stdin`, for one, would
/// be another file there.
pub fn path_for_child(path: &Path) -> Option<PathBuf> {
    let is_own = path.starts_with(format!("/proc/{}/fd", std::process::id()));
    (path.canonicalize().ok()).or(is_own.then(|| path.to_owned()))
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
