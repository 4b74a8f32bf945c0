//! Model files, the catalogue and downloads.

mod download;
mod fetch;
mod fixture;
mod hub;
mod inspect;
mod synth;

use std::process::Command;

use crate::support::{TINY, Workspace};

impl Workspace {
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
