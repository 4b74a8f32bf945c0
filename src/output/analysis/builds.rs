//! Each ggml build against the first, variant by variant.

use super::timings::is_faulty;
use super::{ShapeResult, TokenReplay};
use crate::compare::{Change, Drift};
use crate::record::{Kernel, Run, Variant};

/// A kernel of a later build, against the same kernel of the first.
pub struct BuildChange<'a> {
    pub label: &'a str,
    pub variant: Variant,
    /// Whether either was wrong or failed anywhere in the run.
    pub faulty: bool,
    /// A type, a shape or `token`, and the change in time.
    pub lines: Vec<(&'a str, String, Change)>,
}

impl<'a> BuildChange<'a> {
    pub(super) fn all(
        run: &'a Run,
        shapes: &[ShapeResult<'a>],
        replays: &[TokenReplay<'a>],
    ) -> Vec<Self> {
        let drift = Drift::on(run.device.kind);
        let first = run
            .kernels
            .iter()
            .find_map(|kernel| kernel.build.as_deref());
        let pair = |new: &'a Kernel| {
            let (label, first) = (new.build.as_deref()?, first?);
            let old = run
                .kernels
                .iter()
                .find(|old| new.compares_with(old, first))?;
            let on_shape = |shape: &ShapeResult<'a>| {
                let [old, new] = sides(run, [old, new], |kernel| {
                    let timings = shape.by_kernel.timings(kernel);
                    timings.total().map(|_| timings)
                })?;
                let (old, new) = old.shared(&new);
                let change = Change::between(&old, &new, drift)?;
                Some((shape.type_name, shape.name.clone(), change))
            };
            let on_token = |replay: &TokenReplay<'a>| {
                let [old, new] = sides(run, [old, new], |kernel| {
                    Some(replay.results.iter().find(|r| r.kernel == kernel)?.row)
                })?;
                let change = Change::between(&[old], &[new], drift)?;
                (old.bytes == new.bytes).then(|| (replay.type_name, "token".to_owned(), change))
            };
            let lines = shapes.iter().filter_map(on_shape);
            Some(Self {
                label,
                variant: new.variant,
                faulty: is_faulty(run, old) || is_faulty(run, new),
                lines: lines.chain(replays.iter().filter_map(on_token)).collect(),
            })
        };
        let build_changes = run.kernels.iter().filter_map(pair);
        build_changes
            .filter(|pair| !pair.lines.is_empty())
            .collect()
    }
}

/// What `ran` finds for the old kernel and the new. Where only one build repacks a tensor, the other
/// is taken by its plain kernel, which is what llama.cpp would run.
fn sides<T>(
    run: &Run,
    kernels: [&Kernel; 2],
    ran: impl Fn(&Kernel) -> Option<T>,
) -> Option<[T; 2]> {
    let plain = |kernel: &Kernel| {
        ran(run
            .kernels
            .iter()
            .find(|plain| kernel.falls_back_to(plain))?)
    };
    match kernels.map(&ran) {
        [None, None] => None,
        [old, new] => Some([
            old.or_else(|| plain(kernels[0]))?,
            new.or_else(|| plain(kernels[1]))?,
        ]),
    }
}
