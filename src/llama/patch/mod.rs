//! A unified diff that makes llama.cpp decode with one of qgemv's kernels.

mod folder;
mod hooks;
mod tree;

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use similar::TextDiff;

use crate::backend::cuda::KernelFile;
#[cfg(test)]
pub use folder::MIXES;

/// The folder that the diff adds, within llama.cpp's tree.
const FOLDER: &str = "ggml/src/ggml-cuda/qgemv";

/// The diff for the source tree at `tree`, which is only read. The first of `kernels` decides what
/// is fused, and each later kernel gets the products that the earlier kernels refuse.
pub fn diff(tree: &Path, kernels: &[KernelFile]) -> Result<Vec<u8>> {
    let mut diff = Vec::new();
    let aligns = kernels[0].interface == 1 && !kernels[0].features.batch;
    for edit in tree::edits(tree, FOLDER, aligns)? {
        add(&mut diff, edit.path, Some(&edit.before), &edit.after)?;
    }
    for (name, text) in folder::files(kernels)? {
        add(
            &mut diff,
            &format!("{FOLDER}/{name}"),
            None,
            text.as_bytes(),
        )?;
    }
    Ok(diff)
}

/// Appends one file's part of the diff, with no `diff --git` line. With that line git takes paths from
/// the top of the repository, and silently skips them if the tree is a subfolder of another repository.
fn add(diff: &mut Vec<u8>, path: &str, before: Option<&[u8]>, after: &[u8]) -> Result<()> {
    let old = before.map_or("/dev/null".into(), |_| format!("a/{path}"));
    writeln!(diff, "--- {old}\n+++ b/{path}")?;
    let (before, after) = (lines(before.unwrap_or_default()), lines(after));
    let changes = TextDiff::configure()
        .newline_terminated(true)
        .diff_slices(&before, &after);
    for hunk in changes.unified_diff().iter_hunks() {
        hunk.to_writer(&mut *diff)?;
    }
    Ok(())
}

/// Lines as git counts them, each with its ending.
fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').collect()
}
