//! Each ggml build against the first, like against like.

use super::builds::{build_label, variant};
use super::track::{Field, is_faulty};
use super::{Replay, ShapeResult};
use crate::compare::{Change, Drift};
use crate::record::{Kernel, Run};

/// A kernel of a later build, against the same kernel of the first.
pub struct Duel<'a> {
    pub label: &'a str,
    /// Empty, `repacked` or `fused`.
    pub variant: &'a str,
    /// Whether either was wrong or failed anywhere in the run.
    pub faulty: bool,
    /// A type, a shape or `token`, and the change in time.
    pub lines: Vec<(&'a str, String, Change)>,
}

impl<'a> Duel<'a> {
    pub(super) fn all(
        run: &'a Run,
        cold: &Field<'a>,
        shapes: &[ShapeResult<'a>],
        replays: &[Replay<'a>],
    ) -> Vec<Self> {
        let drift = Drift::on(run.device.kind);
        let first = run.kernels.iter().find_map(build_label);
        let duel = |new: &'a Kernel| {
            let label = build_label(new).filter(|&label| Some(label) != first)?;
            let is_like = |old: &&Kernel| build_label(old) == first && variant(old) == variant(new);
            let old = run.kernels.iter().find(is_like)?;
            let on_shape = |shape: &ShapeResult<'a>| {
                let [old, new] = sides(run, [old, new], |kernel| {
                    let track = cold.track(kernel).only(|row| shape.holds(row));
                    track.total().map(|_| track)
                })?;
                let (old, new) = old.shared(&new);
                let change = Change::between(&old, &new, drift)?;
                Some((shape.type_name, shape.name.clone(), change))
            };
            let on_token = |replay: &Replay<'a>| {
                let [old, new] = sides(run, [old, new], |kernel| {
                    Some(replay.results.iter().find(|r| r.kernel == kernel)?.row)
                })?;
                let change = Change::between(&[old], &[new], drift)?;
                (old.bytes == new.bytes).then(|| (replay.type_name, "token".to_owned(), change))
            };
            let lines = shapes.iter().filter_map(on_shape);
            Some(Self {
                label,
                variant: variant(new),
                faulty: is_faulty(run, old) || is_faulty(run, new),
                lines: lines.chain(replays.iter().filter_map(on_token)).collect(),
            })
        };
        let duels = run.kernels.iter().filter_map(duel);
        duels.filter(|duel| !duel.lines.is_empty()).collect()
    }
}

/// What each kernel `ran`. Where only one build repacks, llama.cpp would run the other's plain kernel.
fn sides<T>(
    run: &Run,
    kernels: [&Kernel; 2],
    ran: impl Fn(&Kernel) -> Option<T>,
) -> Option<[T; 2]> {
    let plain = |kernel: &Kernel| {
        let name = kernel.name.strip_suffix("-repacked")?;
        ran(run.kernels.iter().find(|plain| plain.name == name)?)
    };
    match kernels.map(&ran) {
        [None, None] => None,
        [old, new] => Some([
            old.or_else(|| plain(kernels[0]))?,
            new.or_else(|| plain(kernels[1]))?,
        ]),
    }
}
