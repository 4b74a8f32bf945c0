//! Each ggml build against the first, like against like.

use super::track::{Field, is_faulty, variant};
use super::{Replay, ShapeResult, build_label};
use crate::compare::{Change, Drift};
use crate::record::{Kernel, Row, Run};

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
                let [old, new] = [old, new].map(|k| cold.track(k).only(|row| shape.holds(row)));
                let (old, new) = old.shared(&new);
                let change = Change::between(&old, &new, drift)?;
                Some((shape.type_name, shape.name.clone(), change))
            };
            let on_token = |replay: &Replay<'a>| {
                let row = |kernel: &Kernel| -> Option<&Row> {
                    Some(replay.results.iter().find(|r| r.kernel == kernel)?.row)
                };
                let (old, new) = (row(old)?, row(new)?);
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
