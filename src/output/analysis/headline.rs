//! The headline: our best kernel and the others, on the same bytes.

use super::timings::{Total, is_faulty};
use super::{Analysis, Ladder, TokenReplay};
use crate::record::{Kernel, Origin};

/// For one type: its real token or its token replay if there is one, and else the sum over its tensors.
pub struct Headline<'a> {
    pub type_name: &'a str,
    pub of_token: bool,
    /// The share of a whole token that was replayed, where that is known.
    pub share: Option<f64>,
    /// With fused launches on both sides, our speed as a multiple of the first build's.
    pub fused: Option<f64>,
    /// Never empty. Ours comes first, then the user's, then each ggml build that has no fault.
    pub entries: Vec<KernelTotal<'a>>,
}

#[derive(Clone, Copy)]
pub struct KernelTotal<'a> {
    pub kernel: &'a Kernel,
    pub total: Total,
}

impl<'a> Headline<'a> {
    pub fn all(analysis: &Analysis<'a>) -> Vec<Self> {
        if !analysis.decodes.is_empty() {
            return Vec::from_iter(Self::of_decode(analysis));
        }
        let replays = analysis.replays.iter();
        let of_tokens: Vec<_> = replays
            .filter_map(|replay| Self::of_token(analysis, replay))
            .collect();
        if !of_tokens.is_empty() {
            return of_tokens;
        }
        analysis
            .ladders
            .iter()
            .filter_map(|ladder| Self::of_tensors(analysis, ladder))
            .collect()
    }

    fn of_decode(analysis: &Analysis<'a>) -> Option<Self> {
        let right = analysis.decodes.iter().filter_map(|token| {
            Some(KernelTotal {
                kernel: analysis.kernel(token.row)?,
                total: token.total?,
            })
        });
        let entries = fastest_of_each(analysis, right.collect());
        (!entries.is_empty()).then_some(Self {
            type_name: &analysis.decodes[0].row.type_name,
            of_token: true,
            share: Some(1.0),
            fused: None,
            entries,
        })
    }

    fn of_token(analysis: &Analysis, replay: &TokenReplay<'a>) -> Option<Self> {
        let results = replay
            .results
            .iter()
            .filter(|result| !result.faulty && !result.kernel.fuses());
        let right = results.clone().filter_map(|result| {
            Some(KernelTotal {
                kernel: result.kernel,
                total: result.total?,
            })
        });
        let entries = fastest_of_each(analysis, right.collect());
        let bytes = entries.first()?.total.bytes;
        let alike = results.filter(|result| result.row.bytes == Some(bytes));
        let share = alike.filter_map(|result| result.share).next();
        let fused = replay.fastest(true, |kernel| kernel.origin.is_ours());
        Some(Self {
            fused: fused.and_then(|(ours, _)| *ours.versus.first()?),
            type_name: replay.type_name,
            of_token: true,
            share,
            entries,
        })
    }

    fn of_tensors(analysis: &Analysis<'a>, ladder: &Ladder<'a>) -> Option<Self> {
        let rungs = ladder.rungs.iter();
        let rungs = rungs.filter(|rung| !rung.faulty && rung.kernel.build.is_none());
        let right = rungs.filter_map(|rung| {
            Some(KernelTotal {
                kernel: rung.kernel,
                total: rung.cold?,
            })
        });
        // A build goes by the name of its kernel that is the fastest on the largest tensor.
        let by_kernel = analysis.cold.only(|row| row.type_name == ladder.type_name);
        let builds = analysis.builds.iter().filter_map(|label| {
            let build = by_kernel.build(label);
            Some(KernelTotal {
                kernel: analysis.kernel(build.rows().max_by_key(|row| row.bytes)?)?,
                total: build.total()?,
            })
        });
        let entries = fastest_of_each(analysis, right.chain(builds).collect());
        (!entries.is_empty()).then_some(Self {
            type_name: ladder.type_name,
            of_token: false,
            share: None,
            fused: None,
            entries,
        })
    }

    pub fn leader(&self) -> &KernelTotal<'a> {
        &self.entries[0]
    }

    /// The ggml builds, with the leader's speed as a multiple of each.
    pub fn versus_builds(&self) -> impl Iterator<Item = (&KernelTotal<'a>, f64)> {
        let builds = self.entries[1..]
            .iter()
            .filter(|entry| entry.kernel.build.is_some());
        builds.map(|build| (build, build.total.us / self.leader().total.us))
    }
}

/// The fastest kernel of ours, of the user's and of each build, if it read as many bytes as the first.
fn fastest_of_each<'a>(analysis: &Analysis, right: Vec<KernelTotal<'a>>) -> Vec<KernelTotal<'a>> {
    let fastest = |admit: &dyn Fn(&Kernel) -> bool| {
        let admitted = right.iter().filter(|entry| admit(entry.kernel));
        admitted.max_by(|a, b| {
            a.total
                .bytes
                .cmp(&b.total.bytes)
                .then(b.total.us.total_cmp(&a.total.us))
        })
    };
    let ours = fastest(&|kernel| kernel.origin.is_ours());
    let users = fastest(&|kernel| kernel.origin == Origin::User);
    // With a faulty kernel left out, a build would stand at less than its strongest.
    let is_right = |label: &&&str| {
        let mut kernels = analysis.run.kernels.iter().filter(|kernel| !kernel.fuses());
        !kernels.any(|kernel| kernel.is_in(label) && is_faulty(analysis.run, kernel))
    };
    let labels = analysis.builds.iter().filter(is_right);
    let mut builds: Vec<_> = labels
        .map(|&label| fastest(&|kernel| kernel.is_in(label)))
        .collect();
    // Among builds alone, the last is the one under test.
    if ours.or(users).is_none() && !builds.is_empty() {
        builds.rotate_right(1);
    }
    let mut fastest_of_each: Vec<_> = [ours, users]
        .into_iter()
        .chain(builds)
        .flatten()
        .copied()
        .collect();
    let bytes = fastest_of_each.first().map(|leader| leader.total.bytes);
    fastest_of_each.retain(|entry| Some(entry.total.bytes) == bytes);
    fastest_of_each
}
