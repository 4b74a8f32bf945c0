//! The headline: our best kernel and its rivals, on the same bytes.

use super::builds::build_label;
use super::track::{Total, is_faulty};
use super::{Analysis, Ladder, Replay};
use crate::record::{Kernel, Origin};

/// For one type: its token replay if there is one, and else the sum over its tensors.
pub struct Verdict<'a> {
    pub type_name: &'a str,
    pub of_token: bool,
    /// The share of a whole token that was replayed, where that is known.
    pub share: Option<f64>,
    /// With fused launches on both sides, our speed as a multiple of the first build's.
    pub fused: Option<f64>,
    /// Never empty. Ours comes first, then the user's, then each sound ggml build.
    pub standings: Vec<Standing<'a>>,
}

#[derive(Clone, Copy)]
pub struct Standing<'a> {
    pub kernel: &'a Kernel,
    pub total: Total,
}

impl<'a> Verdict<'a> {
    pub fn all(analysis: &Analysis<'a>) -> Vec<Self> {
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

    fn of_token(analysis: &Analysis, replay: &Replay<'a>) -> Option<Self> {
        let results = replay
            .results
            .iter()
            .filter(|result| !result.faulty && !result.kernel.fuses);
        let sound = results.clone().filter_map(|result| {
            Some(Standing {
                kernel: result.kernel,
                total: result.total?,
            })
        });
        let standings = podium(analysis, sound.collect());
        let bytes = standings.first()?.total.bytes;
        let alike = results.filter(|result| result.row.bytes == Some(bytes));
        let share = alike.filter_map(|result| result.share).next();
        let fused = replay.fastest(true, |kernel| kernel.origin.is_ours());
        Some(Self {
            fused: fused.and_then(|(ours, _)| *ours.versus.first()?),
            type_name: replay.type_name,
            of_token: true,
            share,
            standings,
        })
    }

    fn of_tensors(analysis: &Analysis<'a>, ladder: &Ladder<'a>) -> Option<Self> {
        let rungs = ladder.rungs.iter();
        let rungs = rungs.filter(|rung| !rung.faulty && rung.kernel.origin != Origin::Ggml);
        let sound = rungs.filter_map(|rung| {
            Some(Standing {
                kernel: rung.kernel,
                total: rung.cold?,
            })
        });
        // A build goes by the name of its kernel that is the fastest on the largest tensor.
        let field = analysis.cold.only(|row| row.type_name == ladder.type_name);
        let builds = analysis.builds.iter().filter_map(|label| {
            let build = field.build(label);
            Some(Standing {
                kernel: analysis.kernel(build.rows().max_by_key(|row| row.bytes)?)?,
                total: build.total()?,
            })
        });
        let standings = podium(analysis, sound.chain(builds).collect());
        (!standings.is_empty()).then_some(Self {
            type_name: ladder.type_name,
            of_token: false,
            share: None,
            fused: None,
            standings,
        })
    }

    pub fn leader(&self) -> &Standing<'a> {
        &self.standings[0]
    }

    /// The ggml builds, with the leader's speed as a multiple of each.
    pub fn rivals(&self) -> impl Iterator<Item = (&Standing<'a>, f64)> {
        let builds = self.standings[1..]
            .iter()
            .filter(|standing| standing.kernel.origin == Origin::Ggml);
        builds.map(|build| (build, build.total.us / self.leader().total.us))
    }
}

/// The fastest of each party. Only those that read as many bytes as the first are kept.
fn podium<'a>(analysis: &Analysis, sound: Vec<Standing<'a>>) -> Vec<Standing<'a>> {
    let fastest = |admit: &dyn Fn(&Kernel) -> bool| {
        let party = sound.iter().filter(|standing| admit(standing.kernel));
        party.max_by(|a, b| {
            a.total
                .bytes
                .cmp(&b.total.bytes)
                .then(b.total.us.total_cmp(&a.total.us))
        })
    };
    let ours = fastest(&|kernel| kernel.origin.is_ours());
    let users = fastest(&|kernel| kernel.origin == Origin::User);
    // With a faulty kernel left out, a build would stand at less than its strongest.
    let is_sound = |label: &&&str| {
        let mut kernels = analysis.run.kernels.iter().filter(|kernel| !kernel.fuses);
        !kernels.any(|kernel| build_label(kernel) == Some(label) && is_faulty(analysis.run, kernel))
    };
    let labels = analysis.builds.iter().filter(is_sound);
    let mut builds: Vec<_> = labels
        .map(|&label| fastest(&|kernel| build_label(kernel) == Some(label)))
        .collect();
    // Among builds alone, the last is the one under test.
    if ours.or(users).is_none() && !builds.is_empty() {
        builds.rotate_right(1);
    }
    let mut podium: Vec<_> = [ours, users]
        .into_iter()
        .chain(builds)
        .flatten()
        .copied()
        .collect();
    let bytes = podium.first().map(|leader| leader.total.bytes);
    podium.retain(|standing| Some(standing.total.bytes) == bytes);
    podium
}
