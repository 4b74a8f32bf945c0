//! A unified diff that makes llama.cpp decode with one of qgemv's kernels.

mod folder;
mod hooks;

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;
use similar::TextDiff;

use crate::backend::cuda::KernelFile;
#[cfg(test)]
pub use folder::MIXES;

/// The folder that the diff adds, within llama.cpp's tree.
const FOLDER: &str = "ggml/src/ggml-cuda/qgemv";

/// The diff for the source tree at `tree`, which is only read. The first of `kernels` takes one
/// token, and the last takes batches if it has that feature.
pub fn diff(tree: &Path, kernels: &[KernelFile]) -> Result<String> {
    let mut diff = String::new();
    let aligns = kernels[0].interface == 1 && !kernels[0].features.batch;
    for edit in hooks::edits(tree, FOLDER, aligns)? {
        add(&mut diff, edit.path, Some(&edit.before), &edit.after)?;
    }
    for (name, text) in folder::files(kernels)? {
        add(&mut diff, &format!("{FOLDER}/{name}"), None, &text)?;
    }
    Ok(diff)
}

fn add(diff: &mut String, path: &str, before: Option<&str>, after: &str) -> Result<()> {
    let (old, new) = (format!("a/{path}"), format!("b/{path}"));
    writeln!(diff, "diff --git {old} {new}")?;
    let old = match before {
        Some(_) => &old,
        None => {
            writeln!(diff, "new file mode 100644")?;
            "/dev/null"
        }
    };
    let lines = TextDiff::from_lines(before.unwrap_or_default(), after);
    Ok(write!(diff, "{}", lines.unified_diff().header(old, &new))?)
}
