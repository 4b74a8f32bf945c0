//! Where a token's time goes.

use super::timings::{Timings, Total};
use super::{Analysis, grouped};

/// The tensors of one role, over all layers.
pub struct RoleTime {
    pub role: String,
    /// Under the best kernels.
    pub best: Total,
    /// Under each build, if it ran all of these tensors.
    pub builds: Vec<Option<Total>>,
}

impl RoleTime {
    /// The role that loses the most time comes first.
    pub fn all(analysis: &Analysis) -> Vec<Self> {
        let builds: Vec<_> = analysis
            .builds
            .iter()
            .map(|label| analysis.cold.build(label))
            .collect();
        let role = |(role, rows)| {
            let ours = Timings::of(rows);
            let best = ours.total()?;
            let same_tensors = |build: &Timings| {
                Total::of(ours.shared(build).1).filter(|total| total.count == best.count)
            };
            Some(Self {
                role,
                best,
                builds: builds.iter().map(same_tensors).collect(),
            })
        };
        let roles = grouped(analysis.rows_of(&analysis.shapes), |row| analysis.role(row));
        let mut roles: Vec<_> = roles.into_iter().filter_map(role).collect();
        roles.sort_by(|a, b| b.best.lost_us().total_cmp(&a.best.lost_us()));
        roles
    }
}
