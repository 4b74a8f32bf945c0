//! Real decode: the time of each build's token, and where that time goes.

use itertools::Itertools;

use super::Analysis;
use super::timings::Total;
use crate::output::units::duration;
use crate::record::{Cache, Conditions, DISTURBED, Decode, Overhead, Row, Run, Scenario, Subject};
use crate::support::grouped;

pub struct DecodedToken<'a> {
    /// The row of the whole token.
    pub row: &'a Row,
    /// `None` if the build was wrong or failed.
    pub total: Option<Total>,
    pub record: Option<&'a Decode>,
    /// The launches that multiply weights, in order.
    pub gemvs: Vec<&'a Row>,
    /// The GEMVs by role and type, then each overhead. Empty if the token was not traced.
    pub parts: Vec<PartTotal<'a>>,
}

pub struct PartTotal<'a> {
    pub role: &'a str,
    pub type_name: &'a str,
    /// `None` for GEMVs.
    pub overhead: Option<Overhead>,
    pub total: Total,
}

impl PartTotal<'_> {
    /// `40.0 us in ffn_up q4_0`, or `12.0 us in attention`.
    pub fn loss(&self) -> String {
        let lost = duration(self.total.lost_us());
        match self.overhead {
            Some(_) => format!("{lost} in {}", self.role),
            None => format!("{lost} in {} {}", self.role, self.type_name),
        }
    }
}

impl<'a> Analysis<'a> {
    /// Every build's token in every scenario.
    pub fn all_decodes(&self) -> impl Iterator<Item = (&Self, &DecodedToken<'a>)> + Clone {
        (self.each_scenario()).flat_map(|at| std::iter::repeat(at).zip(&at.decodes))
    }

    /// A build's whole token, if it has a time.
    pub fn decoded(&self, build: &str) -> Option<Total> {
        self.decodes.iter().find(|own| own.build() == build)?.total
    }

    /// The time of `step`, a step of several draft tokens, as a multiple of the same build's time
    /// for a single token with the same cache and batch. `None` for a single token or a prompt.
    pub fn step_cost(&self, step: &DecodedToken) -> Option<f64> {
        let at = step.row.conditions.scenario();
        let is_single = |own: &&Self| own.conditions.scenario() == Scenario { draft: 1, ..at };
        let single = self
            .each_scenario()
            .find(is_single)?
            .decoded(step.build())?;
        (at.draft > 1 && !at.is_prompt()).then_some(step.total?.us / single.us)
    }
}

impl<'a> DecodedToken<'a> {
    pub(super) fn all(run: &'a Run, at: Scenario) -> Vec<Self> {
        let tokens = run.rows.iter().filter(|row| row.subject == Subject::Decode);
        let tokens = tokens.filter(|row| row.conditions.scenario() == at);
        tokens.map(|row| Self::of(run, row)).collect()
    }

    fn of(run: &'a Run, row: &'a Row) -> Self {
        let within = Conditions {
            cache: Cache::Decode,
            ..row.conditions
        };
        let is_part = |part: &&Row| part.conditions == within;
        let rows = (run.rows.iter().filter(is_part)).filter(|part| part.kernel == row.kernel);
        let groups = grouped(rows.clone(), |part| (part.subject.role(), &*part.type_name));
        let parts = groups.into_iter().filter_map(|((role, type_name), rows)| {
            Some(PartTotal {
                role,
                type_name,
                overhead: match rows[0].subject {
                    Subject::Overhead(overhead) => Some(overhead),
                    _ => None,
                },
                total: Total::of(rows)?,
            })
        });
        Self {
            row,
            total: Total::of([row]),
            record: (run.decodes.iter()).find(|own| {
                (&*own.build, own.at) == (row.kernel_name(), row.conditions.scenario())
            }),
            gemvs: rows.filter(|part| part.is_tensor()).collect(),
            parts: parts.collect(),
        }
    }

    pub fn build(&self) -> &'a str {
        self.row.kernel_name()
    }

    pub fn is_disturbed(&self) -> bool {
        self.row.outcome.note().contains(DISTURBED)
    }

    /// The token's time if the GEMVs together took no longer than their bytes do at the roof. GEMVs
    /// can seem to beat the roof when their weights were fetched during earlier launches.
    pub fn us_with_gemvs_at_roof(&self) -> Option<f64> {
        Some(self.total?.us - Total::of(self.gemvs.iter().copied())?.lost_us().max(0.0))
    }

    /// The parts by their time above the roof, the largest first.
    pub fn losses(&self) -> impl Iterator<Item = &PartTotal<'a>> {
        (self.parts.iter()).sorted_by(|a, b| b.total.lost_us().total_cmp(&a.total.lost_us()))
    }
}
