//! The `kernels` folder, embedded.

use std::sync::LazyLock;

use include_dir::{Dir, include_dir};

/// A path within `kernels`, and that file's text.
pub type File = (&'static str, &'static str);

/// Headers that must match the Rust code and each other, so a user's copy may not replace them. The
/// interfaces only grow, so a kernel that was written for an older copy of them compiles with these.
pub const FIXED: [&str; 5] = [
    "qgemv.cuh",
    "fused.cuh",
    "step.h",
    "support/plan.cuh",
    "support/views.cuh",
];

static FOLDER: Dir = include_dir!("$CARGO_MANIFEST_DIR/kernels");

static ALL: LazyLock<Vec<File>> = LazyLock::new(|| {
    let files = FOLDER.dirs().chain([&FOLDER]).flat_map(Dir::files);
    let texts = files.filter_map(|file| Some((file.path().to_str()?, file.contents_utf8()?)));
    let mut all = Vec::from_iter(texts);
    all.sort_unstable();
    all
});

/// The files whose paths match a pattern such as `probes/*.cu`, in order.
pub fn matching(pattern: &str) -> Vec<File> {
    let pattern = glob::Pattern::new(pattern).expect("the patterns are well-formed");
    ALL.iter()
        .copied()
        .filter(|file| pattern.matches(file.0))
        .collect()
}

pub fn named(path: &str) -> File {
    *ALL.iter()
        .find(|file| file.0 == path)
        .expect("it is in the folder")
}

/// The rungs for matrix-vector products, in order.
pub fn ladder() -> Vec<File> {
    matching("[0-9][0-9]-*.cu")
}

/// The rungs for attention, for the recurrent state and for vector operations, each set in order.
pub fn mixers() -> Vec<File> {
    matching("*/[0-9][0-9]-*.cu")
}

/// What a kernel may include: the headers and the rungs.
pub fn includable() -> Vec<File> {
    [matching("*.cuh"), vec![named("step.h")], ladder(), mixers()].concat()
}

/// The sources of the llama.cpp patch. The pattern skips editors' files such as `.name` and `name~`.
pub fn llama() -> Vec<File> {
    matching("llama/[a-z]*[a-z]")
}
