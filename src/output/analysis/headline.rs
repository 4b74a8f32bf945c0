//! The headline result: the fastest kernel of each build, of the user and of qgemv, on the same bytes.

use super::timings::Total;
use super::{Analysis, Ladder, TokenReplay, is_right};
use crate::record::{Kernel, Origin};

/// The `best` replay takes the fastest rung for each tensor, so it often just times one rung a second
/// time. The headline names it only if it is more than this many times as fast as the fastest rung.
const LEAST_GAIN: f64 = 1.01;

/// The headline for one type. It reports real decode or the token replay if the run has either, and
/// otherwise the sum over the type's tensors.
pub struct Headline<'a> {
    pub type_name: &'a str,
    pub of_token: bool,
    /// The share of a whole token that was replayed, where that is known.
    pub share: Option<f64>,
    /// qgemv's speed as a multiple of the leading build's, with fused launches on both sides.
    pub fused: Option<f64>,
    /// The ggml builds that have no fault, last first, then the user's kernel, then qgemv's. Never
    /// empty. The first entry is called the leader.
    pub entries: Vec<KernelTotal<'a>>,
}

#[derive(Clone, Copy)]
pub struct KernelTotal<'a> {
    pub kernel: &'a Kernel,
    pub total: Total,
}

impl<'a> Headline<'a> {
    /// The run's headlines. If no token was timed, the type that is furthest from the roof comes first.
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
        let ladders = analysis.ladders.iter();
        let mut all =
            Vec::from_iter(ladders.filter_map(|ladder| Self::of_tensors(analysis, ladder)));
        all.sort_by(|a, b| (a.leader().total.pct_roof()).total_cmp(&b.leader().total.pct_roof()));
        all
    }

    /// Makes a headline from `right`, the kernels with no fault. Callers fill in the fields for a token.
    fn new(
        analysis: &Analysis,
        type_name: &'a str,
        right: impl Iterator<Item = (&'a Kernel, Option<Total>)>,
    ) -> Option<Self> {
        let right =
            right.filter_map(|(kernel, total)| total.map(|total| KernelTotal { kernel, total }));
        let entries = fastest_of_each(analysis, right.collect());
        (!entries.is_empty()).then_some(Self {
            type_name,
            of_token: false,
            share: None,
            fused: None,
            entries,
        })
    }

    fn of_decode(analysis: &Analysis<'a>) -> Option<Self> {
        let tokens = analysis.decodes.iter();
        let right = tokens.filter_map(|token| Some((analysis.kernel(token.row)?, token.total)));
        Some(Self {
            of_token: true,
            share: Some(1.0),
            ..Self::new(analysis, &analysis.decodes[0].row.type_name, right)?
        })
    }

    fn of_token(analysis: &Analysis, replay: &TokenReplay<'a>) -> Option<Self> {
        let results = (replay.results.iter()).filter(|own| !own.faulty && !own.kernel.fuses());
        let right = results.clone().map(|result| (result.kernel, result.total));
        let headline = Self::new(analysis, replay.type_name, right)?;
        let KernelTotal { kernel, total } = *headline.leader();
        let mut alike = results.filter(|result| result.row.bytes == Some(total.bytes));
        let fused = replay.fastest(true, |kernel| kernel.origin.is_ours());
        let build = analysis.builds.iter().position(|label| kernel.is_in(label));
        Some(Self {
            of_token: true,
            share: alike.find_map(|result| result.share),
            fused: fused.and_then(|(ours, _)| ours.versus[build?]),
            ..headline
        })
    }

    fn of_tensors(analysis: &Analysis<'a>, ladder: &Ladder<'a>) -> Option<Self> {
        let rungs = ladder.rungs.iter();
        let rungs = rungs.filter(|rung| !rung.faulty && rung.kernel.build.is_none());
        // A build goes by the name of its kernel that is the fastest on the largest tensor.
        let by_kernel = analysis.cold.only(|row| row.type_name == ladder.type_name);
        let builds = analysis.builds.iter().filter_map(|label| {
            let build = by_kernel.build(label);
            let largest = build.rows().max_by_key(|row| row.bytes)?;
            Some((analysis.kernel(largest)?, build.total()))
        });
        let right = rungs.map(|rung| (rung.kernel, rung.cold)).chain(builds);
        Self::new(analysis, ladder.type_name, right)
    }

    pub fn leader(&self) -> &KernelTotal<'a> {
        &self.entries[0]
    }

    /// `q4_0 token`.
    pub fn subject(&self, analysis: &Analysis) -> String {
        let what = match (analysis.decodes.is_empty(), self.of_token) {
            (false, _) => "decode",
            (true, true) => "token",
            (true, false) => "tensors",
        };
        format!("{} {what}", self.type_name)
    }

    /// Whole tokens per second, if the measured part of a batch takes `us`.
    pub fn tokens_per_second(&self, analysis: &Analysis, us: f64) -> Option<f64> {
        Some(self.share? * analysis.tokens_per_second(us))
    }
}

/// Picks the fastest kernel of each build, of the user and of qgemv, in that order. Drops a pick
/// that read a different number of bytes than the first.
fn fastest_of_each<'a>(analysis: &Analysis, right: Vec<KernelTotal<'a>>) -> Vec<KernelTotal<'a>> {
    let fastest = |admit: &dyn Fn(&Kernel) -> bool| {
        let admitted = right.iter().filter(|entry| admit(entry.kernel));
        admitted.max_by(|a, b| a.total.cmp_speed(&b.total))
    };
    let any = fastest(&|kernel| kernel.origin.is_ours());
    let rung = fastest(&|kernel| kernel.origin.is_ours() && kernel.origin != Origin::Best);
    let is_as_good = |rung: &&KernelTotal| {
        any.is_some_and(|KernelTotal { total, .. }| {
            rung.total.bytes == total.bytes && rung.total.us <= LEAST_GAIN * total.us
        })
    };
    let ours = rung.filter(is_as_good).or(any);
    let users = fastest(&|kernel| kernel.origin == Origin::User);
    let labels = (analysis.builds.iter().rev()).filter(|label| is_right(analysis.run, label));
    let builds = labels.map(|&label| fastest(&|kernel| kernel.is_in(label)));
    let mut fastest_of_each: Vec<_> = builds.chain([users, ours]).flatten().copied().collect();
    let bytes = fastest_of_each.first().map(|leader| leader.total.bytes);
    fastest_of_each.retain(|entry| Some(entry.total.bytes) == bytes);
    fastest_of_each
}
