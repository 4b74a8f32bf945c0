//! What the tests share.

use std::path::PathBuf;

use assert_cmd::Command;
use tempfile::TempDir;

/// The binary, with these arguments.
pub fn qgemv(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_qgemv"));
    command.args(args);
    command
}

/// Runs a command that must exit with `code`, and returns its standard output and error.
pub fn exits(command: &mut Command, code: i32) -> (String, String) {
    let output = command.assert().code(code).get_output().clone();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (text(output.stdout), text(output.stderr))
}

/// Two layers, with a K that suits the K-quants and one that does not.
pub const TINY: &str = "version = 1

[[model]]
name = 'tiny'
layers = 2
width = 256
ffn = 96
heads = 4
kv_heads = 2
head_size = 64
vocabulary = 40
";

/// A folder in which measuring commands run.
pub struct Workspace {
    folder: TempDir,
    sees_gpu: bool,
}

impl Workspace {
    /// Holds [`TINY`] as `m.gguf`, and hides any GPU.
    pub fn with_model(kind: &str) -> Self {
        let workspace = Self {
            sees_gpu: false,
            ..Self::on_gpu()
        };
        workspace.write("tiny.toml", TINY);
        workspace.run(
            &format!("synth tiny --models tiny.toml --type {kind} -o m.gguf"),
            0,
        );
        workspace
    }

    pub fn on_gpu() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            sees_gpu: true,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }

    /// qgemv with the words of `line`.
    pub fn command(&self, line: &str) -> std::process::Command {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_qgemv"));
        command
            .args(line.split(' '))
            .current_dir(self.folder.path());
        if !self.sees_gpu {
            command.env("CUDA_VISIBLE_DEVICES", "");
        }
        command
    }

    /// The standard output and error of a command that must exit with `code`.
    pub fn run(&self, line: &str, code: i32) -> (String, String) {
        exits(&mut self.command(line).into(), code)
    }
}
