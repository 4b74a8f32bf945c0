//! Each ggml build against the first, and each of the user's kernels against their first.

use super::{ShapeResult, TokenReplay};
use crate::compare::Drift;
use crate::record::{Change, Conditions, Kernel, Run};

/// Two rivals on one job.
pub struct Rivalry<'a> {
    /// The base, and the one that is set against it.
    pub kernels: [&'a Kernel; 2],
    pub type_name: &'a str,
    /// A shape, `token` or `decode`.
    pub subject: String,
    /// Or why there is none.
    pub change: Result<Change, &'a str>,
}

impl<'a> Rivalry<'a> {
    /// From the run's paired samples, if it has any.
    pub(super) fn paired(run: &'a Run, conditions: Conditions) -> Option<Vec<Self>> {
        let kernel = |name: &str| run.kernels.iter().find(|kernel| kernel.name == name);
        let lines = run.pairings.as_ref()?.lines.iter();
        let own = lines.filter(|l| (l.batch, l.threads) == (conditions.batch, conditions.threads));
        let rivalries = own.filter_map(|line| {
            let setback = line.setback.as_ref();
            Some(Self {
                kernels: [kernel(&line.base)?, kernel(&line.new)?],
                type_name: &line.type_name,
                subject: line.subject.clone(),
                change: (line.change).ok_or(setback.map_or("not reached", |own| &own.status)),
            })
        });
        Some(rivalries.collect())
    }

    /// From the builds' rows, as `compare` judges two runs. Release 0.1.0 saved nothing else.
    pub(super) fn unpaired(
        run: &'a Run,
        shapes: &[ShapeResult<'a>],
        replays: &[TokenReplay<'a>],
    ) -> Vec<Self> {
        let drift = Drift::on(run.device.kind);
        let first = run.kernels.iter().find_map(|k| k.build.as_deref());
        let pair = |new: &'a Kernel| {
            let first = new.build.as_ref().and(first)?;
            let base = run.kernels.iter().find(|k| new.compares_with(k, first))?;
            Some([base, new])
        };
        let on_shape = |kernels, shape: &ShapeResult<'a>| {
            let [old, new] = sides(run, kernels, |kernel| {
                let timings = shape.by_kernel.timings(kernel);
                timings.total().map(|_| timings)
            })?;
            let (old, new) = old.shared(&new);
            Some(Self {
                kernels,
                type_name: shape.type_name,
                subject: shape.name.clone(),
                change: Ok(drift.change(&old, &new)?),
            })
        };
        let on_token = |kernels, replay: &TokenReplay<'a>| {
            let [old, new] = sides(run, kernels, |kernel| {
                Some(replay.results.iter().find(|r| r.kernel == kernel)?.row)
            })?;
            Some(Self {
                kernels,
                type_name: replay.type_name,
                subject: (old.bytes == new.bytes).then(|| "token".into())?,
                change: Ok(drift.change(&[old], &[new])?),
            })
        };
        let mut all = Vec::new();
        for kernels in run.kernels.iter().filter_map(pair) {
            all.extend(shapes.iter().filter_map(|shape| on_shape(kernels, shape)));
            all.extend(replays.iter().filter_map(|token| on_token(kernels, token)));
        }
        all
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
