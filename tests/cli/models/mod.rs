//! Model files, the catalogue and downloads.

mod download;
mod fetch;
mod fixture;
mod hub;
mod inspect;
mod synth;

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use crate::support::{TINY, Workspace};

pub fn signal(child: &Child, signal: i32) {
    // SAFETY: the process is our child, and has not been waited for.
    unsafe { libc::kill(child.id() as i32, signal) };
}

impl Workspace {
    /// [`Self::command`], with an address space of `bytes`.
    pub fn limited(&self, line: &str, bytes: u64) -> Command {
        let mut command = self.command(line);
        let limit = libc::rlimit {
            rlim_cur: bytes,
            rlim_max: bytes,
        };
        // SAFETY: `setrlimit` may be called between `fork` and `exec`.
        unsafe {
            command.pre_exec(move || {
                libc::setrlimit(libc::RLIMIT_AS, &limit);
                Ok(())
            })
        };
        command
    }

    /// Runs the `llama-quantize` that `QGEMV_LLAMA_QUANTIZE` names.
    fn llama_quantize(&self, from: &str, to: &str, kind: &str) {
        let program =
            std::env::var_os("QGEMV_LLAMA_QUANTIZE").expect("QGEMV_LLAMA_QUANTIZE is set");
        let output = Command::new(program)
            .args([self.path(from), self.path(to)])
            .arg(kind)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}
