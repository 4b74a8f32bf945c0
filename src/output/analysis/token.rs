//! The token replay's rows, set against each other.

use super::grouped;
use super::timings::{Total, is_faulty};
use crate::record::{Conditions, Kernel, Row, Run};

/// One token's tensors, replayed cold under each kernel.
pub struct TokenReplay<'a> {
    pub type_name: &'a str,
    /// In ladder order, with the fusing kernels last.
    pub results: Vec<TokenResult<'a>>,
}

pub struct TokenResult<'a> {
    pub kernel: &'a Kernel,
    pub row: &'a Row,
    pub faulty: bool,
    pub total: Option<Total>,
    /// The same replay's time when cache-hot.
    pub hot_us: Option<f64>,
    /// The share of a whole token's bytes that was replayed, where that is known.
    pub share: Option<f64>,
    /// The speed as a multiple of each build's. Only replays of the same bytes are compared, fused
    /// with fused and unfused with unfused.
    pub versus: Vec<Option<f64>>,
}

impl<'a> TokenReplay<'a> {
    pub(super) fn all(run: &'a Run, conditions: Conditions, builds: &[&str]) -> Vec<Self> {
        let rows = run
            .rows
            .iter()
            .filter(|row| row.is_token() && row.conditions == conditions);
        let rows = rows.filter(|row| row.timing().is_some() || row.outcome.is_fault());
        // Two requantized models can both be of mixed types, and then only their sizes differ.
        let groups = grouped(rows, |row| {
            let size = row.bytes.filter(|_| row.type_name == "mixed");
            (row.type_name.as_str(), size)
        });
        // The size of a token is known only for all the requantized models together. That tells
        // whether every replay is whole, but not which falls short, or by how much.
        let models = run.settings.requantized.len();
        let sizes = groups
            .iter()
            .filter_map(|(_, rows)| rows.iter().find_map(|row| row.bytes_of_one_token()));
        let together = (groups.len() == models).then(|| sizes.fold(0, u64::saturating_add));
        let share = |row: &Row| {
            let model = run
                .model
                .as_ref()
                .filter(|model| model.unsized_tensors == 0 && model.slice().is_none())?;
            let bytes = match models {
                0 | 1 => row.bytes_of_one_token()?,
                _ => together.filter(|&together| together == model.token_bytes)?,
            };
            Some(bytes as f64 / model.token_bytes as f64).filter(|&share| share <= 1.0)
        };
        let replay = |((type_name, _), rows): &(_, Vec<_>)| Self {
            type_name: *type_name,
            results: results(run, rows, builds, share),
        };
        groups.iter().map(replay).collect()
    }

    /// The fastest replay of the most bytes, among the fault-free kernels whose fusing matches `fuses`.
    /// Each fused rung does more work than the one before it, so only the last fused rung counts.
    pub fn fastest(
        &self,
        fuses: bool,
        admit: impl Fn(&Kernel) -> bool,
    ) -> Option<(&TokenResult<'a>, Total)> {
        let right = self.results.iter().filter(|result| !result.faulty);
        let is_fused_rung = |kernel: &Kernel| kernel.fuses() && kernel.origin.is_ours();
        let timed = right.clone().filter(|result| result.total.is_some());
        let top = timed
            .map(|result| result.kernel)
            .rfind(|kernel| is_fused_rung(kernel));
        right
            .filter(|result| !is_fused_rung(result.kernel) || Some(result.kernel) == top)
            .filter(|result| result.kernel.competes())
            .filter(|result| result.kernel.fuses() == fuses && admit(result.kernel))
            .filter_map(|result| Some((result, result.total?)))
            .max_by(|(_, a), (_, b)| a.cmp_speed(b))
    }
}

impl TokenResult<'_> {
    /// Whole tokens a second. What was left out of the replay is taken to run at the same rate.
    pub fn tokens_per_second(&self) -> Option<f64> {
        Some(1e6 * self.share? * self.row.conditions.scenario().tokens() as f64 / self.total?.us)
    }

    pub fn is_whole(&self) -> bool {
        self.share == Some(1.0)
    }
}

fn results<'a>(
    run: &'a Run,
    rows: &[&'a Row],
    builds: &[&str],
    share: impl Fn(&Row) -> Option<f64>,
) -> Vec<TokenResult<'a>> {
    let of_kernel = |kernel: &'a Kernel| {
        let own = rows.iter().filter(|row| row.is_of(kernel));
        own.map(move |&row| (kernel, row))
    };
    let mut entries: Vec<_> = run.kernels.iter().flat_map(of_kernel).collect();
    entries.sort_by_key(|(kernel, _)| kernel.fuses());
    let ratio = |kernel: &Kernel, row: &Row, label: &str| {
        let is_baseline = |other: &Kernel| kernel.compares_with(other, label);
        // Without its faulty kernel, a build would look slower than it is.
        if (run.kernels.iter()).any(|other| is_baseline(other) && is_faulty(run, other)) {
            return None;
        }
        let baselines = (entries.iter())
            .filter(|(other, theirs)| is_baseline(other) && theirs.bytes == row.bytes);
        let times = baselines.filter_map(|(_, theirs)| Some(theirs.timing()?.us));
        Some(times.min_by(f64::total_cmp)? / row.timing()?.us)
    };
    let hot = |row: &Row| {
        let twin = run.rows.iter().find(|other| {
            other.conditions == row.conditions.hot()
                && (&other.subject, &other.type_name) == (&row.subject, &row.type_name)
                && (&other.kernel, other.bytes) == (&row.kernel, row.bytes)
        });
        Some(twin?.timing()?.us)
    };
    let result = |&(kernel, row): &(&'a Kernel, &'a Row)| TokenResult {
        kernel,
        row,
        faulty: is_faulty(run, kernel),
        total: Total::of([row]),
        hot_us: hot(row),
        share: share(row).filter(|_| kernel.competes()),
        versus: builds
            .iter()
            .map(|label| ratio(kernel, row, label))
            .collect(),
    };
    entries.iter().map(result).collect()
}
