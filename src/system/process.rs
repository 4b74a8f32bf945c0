//! This process, and those that it starts.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::thread;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use tempfile::TempPath;

/// Paths under which a process finds its open files.
pub const DESCRIPTORS: [&str; 3] = ["/dev/stderr", "/dev/fd", "/proc/self/fd"];

/// A command that runs this program in its own process group, which Ctrl-C does not reach. Once the
/// child has called [`end_with_parent`], it ends with this process, even after SIGKILL or if it hangs.
pub fn this_program() -> io::Result<Command> {
    let mut command = match super::has_extras() {
        // This path still works after a rebuild has replaced the program's file.
        true => Command::new("/proc/self/exe"),
        false => Command::new(std::env::current_exe()?),
    };
    command.arg0("qgemv").process_group(0);
    Ok(command)
}

/// Has this process killed when its parent ends: by Linux's death signal, or else by a polling thread.
pub fn end_with_parent() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if super::has_extras() {
        return Ok(rustix::process::set_parent_process_death_signal(Some(
            Signal::KILL,
        ))?);
    }
    let parent = parent_id();
    let watch = move || {
        while parent_id() == parent {
            thread::sleep(Duration::from_secs(1));
        }
        kill_process(getpid(), Signal::KILL)
    };
    thread::Builder::new().spawn(watch).map(drop)
}

/// A file that a child can open by its path, for as long as this value lives. Linux keeps it in
/// memory, and elsewhere it is a temporary file.
pub struct SharedFile {
    pub path: PathBuf,
    pub file: File,
    _removal: Option<TempPath>,
}

impl SharedFile {
    pub fn new() -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        if super::has_extras() {
            let file = rustix::fs::memfd_create("weights", rustix::fs::MemfdFlags::CLOEXEC)?;
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&file);
            return Ok(Self {
                path: format!("/proc/{}/fd/{descriptor}", std::process::id()).into(),
                file: file.into(),
                _removal: None,
            });
        }
        let (file, path) = tempfile::NamedTempFile::with_prefix("qgemv-")?.into_parts();
        Ok(Self {
            path: path.to_path_buf(),
            file,
            _removal: Some(path),
        })
    }
}

/// Returns a path by which a child can open the file that `path` names in this process. A path such
/// as `/dev/stdin` would name another file in the child.
pub fn path_for_child(path: &Path) -> Option<PathBuf> {
    let is_own = path.starts_with(format!("/proc/{}/fd", std::process::id()));
    // On macOS the entries of /dev/fd are not links.
    let real = (path.canonicalize().ok()).filter(|real| !real.starts_with("/dev/fd"));
    real.or(is_own.then(|| path.to_owned()))
}

/// Describes how a process ended, as a phrase to follow its name, such as "crashed (SIGSEGV)".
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

/// The number of this process's children. Only the CUDA back end needs it, so it works only on Linux.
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
