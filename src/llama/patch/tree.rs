//! A source tree of llama.cpp, and whether the patch fits it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::hooks::{ALIGNMENT, FILES, GRAPH_REUSE, HOOKS, Hook, MASK, knows_mask_rules};
use crate::backend::cuda::files;

/// Within a major version ggml only adds to what a node can mean, and the patch leaves a node with
/// any addition to llama.cpp. Another major version may give the same fields new meanings.
const MAJOR_VERSION: &str = "1";

/// The headers of ggml that the added code includes, directly or not.
const HEADERS: [&str; 7] = [
    "ggml/include/ggml.h",
    "ggml/include/ggml-backend.h",
    "ggml/include/ggml-cuda.h",
    "ggml/src/ggml-impl.h",
    "ggml/src/ggml-backend-impl.h",
    "ggml/src/ggml-cuda/common.cuh",
    "ggml/src/ggml-cuda/graph.cuh",
];

/// A file of the tree, without and with its hooks.
pub struct Edit {
    pub path: &'static str,
    pub before: Vec<u8>,
    pub after: Vec<u8>,
}

impl Edit {
    fn new(path: &'static str, before: Vec<u8>) -> Self {
        let after = before.clone();
        Self {
            path,
            before,
            after,
        }
    }

    fn add(&mut self, hook: &Hook) -> Result<(), String> {
        let mut lines = Vec::from_iter(super::lines(&self.after).into_iter().map(Vec::from));
        hook.insert(&mut lines)?;
        self.after = lines.concat();
        Ok(())
    }
}

/// Returns the tree's files with their hooks added. With `aligns`, ggml is made to align tensors to
/// 256 bytes. Fails with a list of all that the tree lacks, or if it already has `folder` or a hook.
pub fn edits(tree: &Path, folder: &str, aligns: bool) -> Result<Vec<Edit>> {
    let shown = tree.display();
    let read = |path: &str| {
        fs::read(tree.join(path))
            .with_context(|| format!("{shown} is not llama.cpp's source: cannot read {path}"))
    };
    let major = major_version(&String::from_utf8_lossy(&read("ggml/CMakeLists.txt")?));
    let major = major.with_context(|| {
        format!(
            "cannot tell which ggml {shown} has: ggml/CMakeLists.txt sets no GGML_VERSION_MAJOR"
        )
    })?;
    ensure!(
        major == MAJOR_VERSION,
        "the patch is for ggml {MAJOR_VERSION}.x, and {shown} has ggml {major}.x. {}",
        match &major[..] {
            "0" => "Update llama.cpp, or see qgemv's CHANGELOG.md for a patch that fits 0.26",
            _ => "A later qgemv may know it",
        }
    );

    let (mut edits, mut missing) = (Vec::new(), Vec::new());
    for path in FILES {
        let mut edit = Edit::new(path, read(path)?);
        let hooks = HOOKS.iter().chain(aligns.then_some(&ALIGNMENT));
        for hook in hooks.filter(|hook| hook.file == path) {
            ensure!(
                !String::from_utf8_lossy(&edit.before).contains(hook.line),
                "{shown} is patched already: {path} has `{}`. Take that patch out first, with \
                 `git apply -R` on the diff that you saved. Without the diff, let git restore the \
                 changed files, and delete {folder}",
                hook.line
            );
            missing.extend(edit.add(hook).err());
        }
        edits.push(edit);
    }
    // The hooks in libllama only save time, so they are left out of a tree that has moved on.
    let optional = |hooks: &[Hook], fits: fn(&str) -> bool| {
        let mut edit = Edit::new(hooks[0].file, read(hooks[0].file).ok()?);
        let fits = fits(&String::from_utf8_lossy(&edit.before));
        (fits && hooks.iter().all(|hook| edit.add(hook).is_ok())).then_some(edit)
    };
    edits.extend(optional(&[GRAPH_REUSE], |_| true));
    edits.extend(optional(&MASK, knows_mask_rules));
    ensure!(
        !tree.join(folder).exists(),
        "{shown} is patched already, in part: it has {folder}. Remove that first"
    );

    let headers = HEADERS.map(read).into_iter().collect::<Result<Vec<_>>>()?;
    let headers = String::from_utf8_lossy(&headers.concat()).into_owned();
    let declared = ggml_names(&headers);
    let code = files::llama()
        .into_iter()
        .filter(|file| !file.0.ends_with(".cmake"));
    let used = BTreeSet::from_iter(code.flat_map(|file| ggml_names(file.1)));
    missing.extend(
        (&used - &declared)
            .iter()
            .map(|name| format!("ggml's headers have no `{name}`")),
    );
    ensure!(
        missing.is_empty(),
        "the patch does not fit {shown}:\n  {}",
        missing.join("\n  ")
    );
    Ok(edits)
}

fn major_version(cmake: &str) -> Option<String> {
    let (_, rest) = cmake.split_once("set(GGML_VERSION_MAJOR")?;
    Some(rest.split_once(')')?.0.trim().into())
}

/// The `ggml_` and `GGML_` names in C++ source, outside its comments and strings.
fn ggml_names(source: &str) -> BTreeSet<&str> {
    let lines = source.lines().flat_map(|line| line.split("//").next());
    let code = lines.flat_map(|line| line.split('"').step_by(2));
    let words = code.flat_map(|code| code.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    words
        .filter(|word| word.starts_with("ggml_") || word.starts_with("GGML_"))
        .collect()
}
