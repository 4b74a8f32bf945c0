//! The token replay's rows, set against each other.

use super::grouped;
use super::track::{Total, build_label, is_faulty};
use crate::compare::{Change, Drift};
use crate::record::{Cache, Kernel, Origin, Row, Run};

/// The replays of one type in one cache state.
pub struct Replay<'a> {
    pub type_name: &'a str,
    pub cache: Cache,
    /// In ladder order, with the fusing kernels last.
    pub results: Vec<TokenResult<'a>>,
    /// For each build after the first, its time against the first's.
    pub duels: Vec<Option<Change>>,
}

pub struct TokenResult<'a> {
    pub kernel: &'a Kernel,
    pub row: &'a Row,
    pub faulty: bool,
    pub total: Option<Total>,
    /// The share of a whole token's bytes that was replayed, where that is known.
    pub share: Option<f64>,
    /// Only against a replay of the same bytes, which fuses if this one does.
    pub versus: Vec<Option<f64>>,
}

impl<'a> Replay<'a> {
    pub(super) fn all(run: &'a Run, threads: Option<usize>, builds: &[&str]) -> Vec<Self> {
        let rows = run
            .rows
            .iter()
            .filter(|row| row.is_token() && row.threads == threads);
        let rows = rows.filter(|row| row.timing().is_some() || row.outcome.is_fault());
        let groups = grouped(rows, |row| (row.cache, row.type_name.as_str()));
        let replay = |((cache, type_name), rows): (_, Vec<_>)| {
            let mut replay = Self {
                type_name,
                cache,
                results: results(run, &rows, builds),
                duels: Vec::new(),
            };
            let duels = builds
                .iter()
                .skip(1)
                .map(|later| replay.duel(builds[0], later, Drift::on(run.device.kind)));
            replay.duels = duels.collect();
            replay
        };
        let mut replays: Vec<_> = groups.into_iter().map(replay).collect();
        replays.sort_by_key(|replay| replay.cache);
        replays
    }

    fn duel(&self, first: &str, later: &str, drift: Drift) -> Option<Change> {
        let row = |label| {
            Some(
                self.fastest(false, |kernel| build_label(kernel) == Some(label))?
                    .0
                    .row,
            )
        };
        let (old, new) = (row(first)?, row(later)?);
        Change::between(&[old], &[new], drift).filter(|_| old.bytes == new.bytes)
    }

    /// The fastest sound replay of the most bytes, among those that fuse or those that do not.
    pub fn fastest(
        &self,
        fuses: bool,
        admit: impl Fn(&Kernel) -> bool,
    ) -> Option<(&TokenResult<'a>, Total)> {
        let sound = self.results.iter().filter(|result| !result.faulty);
        sound
            .filter(|result| result.kernel.origin != Origin::Cublas)
            .filter(|result| result.kernel.fuses == fuses && admit(result.kernel))
            .filter_map(|result| Some((result, result.total?)))
            .max_by(|(_, a), (_, b)| a.bytes.cmp(&b.bytes).then(b.us.total_cmp(&a.us)))
    }
}

impl TokenResult<'_> {
    /// Whole tokens a second. What was left out of the replay is taken to run at the same rate.
    pub fn tokens_per_second(&self) -> Option<f64> {
        Some(1e6 * self.share? / self.total?.us)
    }

    pub fn is_whole(&self) -> bool {
        self.share == Some(1.0)
    }
}

fn results<'a>(run: &'a Run, rows: &[&'a Row], builds: &[&str]) -> Vec<TokenResult<'a>> {
    let of_kernel = |kernel: &'a Kernel| {
        let own = rows.iter().filter(|row| row.kernel == kernel.name);
        own.map(move |&row| (kernel, row))
    };
    let mut entries: Vec<_> = run.kernels.iter().flat_map(of_kernel).collect();
    entries.sort_by_key(|(kernel, _)| kernel.fuses);
    let ratio = |kernel: &Kernel, row: &Row, label: &str| {
        let rivals = entries.iter().filter(|(rival, theirs)| {
            build_label(rival) == Some(label)
                && rival.fuses == kernel.fuses
                && theirs.bytes == row.bytes
        });
        let times = rivals.filter_map(|(_, theirs)| Some(theirs.timing()?.us));
        let ratio = times.min_by(f64::total_cmp)? / row.timing()?.us;
        (build_label(kernel) != Some(label)).then_some(ratio)
    };
    let result = |&(kernel, row): &(&'a Kernel, &'a Row)| TokenResult {
        kernel,
        row,
        faulty: is_faulty(run, kernel),
        total: Total::of([row]),
        share: share(run, row).filter(|_| kernel.origin != Origin::Cublas),
        versus: builds
            .iter()
            .map(|label| ratio(kernel, row, label))
            .collect(),
    };
    entries.iter().map(result).collect()
}

fn share(run: &Run, row: &Row) -> Option<f64> {
    let model = run.model.as_ref()?;
    let known = model.unsized_tensors == 0 && run.settings.requantized.is_empty();
    Some(row.bytes? as f64 / model.token_bytes as f64).filter(|&share| known && share <= 1.0)
}
