//! Which ggml build a kernel belongs to, and which of a build's kernels it is set against.

use crate::record::{Kernel, Origin};

/// The label of the ggml build that a kernel belongs to.
pub fn build_label(kernel: &Kernel) -> Option<&str> {
    let name = kernel.name.as_str();
    let name = name
        .strip_suffix("-fused")
        .filter(|_| kernel.fuses)
        .unwrap_or(name);
    (kernel.origin == Origin::Ggml).then(|| name.strip_suffix("-repacked").unwrap_or(name))
}

/// What follows the label in the name of a build's kernel: nothing, `repacked` or `fused`.
pub fn variant(kernel: &Kernel) -> &str {
    let label = build_label(kernel).unwrap_or(&kernel.name);
    kernel.name[label.len()..].trim_start_matches('-')
}

/// Whether `rival` stands for the build `label` against `kernel`. Another build's kernel meets only
/// its like, and any other kernel the plain and the repacked one.
pub fn meets(kernel: &Kernel, rival: &Kernel, label: &str) -> bool {
    let like = match build_label(kernel) {
        Some(own) => own != label && variant(kernel) == variant(rival),
        None => kernel.fuses == rival.fuses,
    };
    like && build_label(rival) == Some(label)
}
