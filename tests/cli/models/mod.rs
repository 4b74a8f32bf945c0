//! Model files, the catalogue and downloads.

mod fetch;
mod fixture;
mod hub;
mod inspect;
mod synth;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::{TINY, exits};

/// A folder in which commands run, with caches of their own and no way to a network.
struct Sandbox {
    folder: TempDir,
    endpoint: String,
}

impl Sandbox {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            folder,
            endpoint: "no-endpoint".into(),
        }
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// qgemv with the words of `line`.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_qgemv"));
        command
            .args(line.split(' '))
            .current_dir(self.folder.path())
            .env_clear();
        command
            .env("HF_HOME", self.path("hf"))
            .env("HF_ENDPOINT", &self.endpoint);
        command.env("QGEMV_CACHE", self.path("cache"));
        command
    }

    /// The standard output and error of a command that must succeed.
    fn run(&self, line: &str) -> (String, String) {
        exits(&mut self.command(line).into(), 0)
    }

    /// Runs a command that must be refused with `cause` in its message.
    #[track_caller]
    fn refuses(&self, line: &str, cause: &str) {
        let (out, error) = exits(&mut self.command(line).into(), 2);
        assert!(
            out.is_empty() && error.contains(cause),
            "wanted {cause:?}: {error}"
        );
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
