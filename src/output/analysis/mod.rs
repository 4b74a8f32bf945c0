//! A run's aggregates, computed once for every renderer.

mod builds;
mod coverage;
mod duel;
mod ladder;
mod roles;
mod shapes;
mod sweep;
mod token;
mod track;
mod verdict;

use std::collections::HashSet;

pub use crate::group::{distinct, grouped};
use crate::record::{Cache, Kernel, Roof, Row, Run, Weights};

pub use builds::build_label;
pub use coverage::Coverage;
pub use duel::Duel;
pub use ladder::{Contest, Ladder, Rung};
pub use roles::RoleTime;
pub use shapes::ShapeResult;
pub use sweep::Sweep;
pub use token::{Replay, TokenResult};
pub use track::{Field, Total, is_faulty};
pub use verdict::{Standing, Verdict};

/// A roof that stays within this share is spoken of as one figure.
const STEADY_ROOF: f64 = 0.01;

/// Figures are of cold rows at the largest thread count, unless they say otherwise.
pub struct Analysis<'a> {
    pub run: &'a Run,
    pub threads: Option<usize>,
    /// The labels of the ggml builds. Every `versus` has a ratio for each.
    pub builds: Vec<&'a str>,
    pub cold: Field<'a>,
    /// The type with the most bytes comes first.
    pub ladders: Vec<Ladder<'a>>,
    pub shapes: Vec<ShapeResult<'a>>,
    pub replays: Vec<Replay<'a>>,
    pub duels: Vec<Duel<'a>>,
    pub sweeps: Vec<Sweep<'a>>,
    pub contest: Option<Contest<'a>>,
    pub coverage: Option<Coverage>,
}

impl<'a> Analysis<'a> {
    pub fn of(run: &'a Run) -> Self {
        let timed = run.rows.iter().filter(|row| row.timing().is_some());
        let threads = timed.filter_map(|row| row.threads).max();
        let builds = distinct(run.kernels.iter().filter_map(build_label));
        let cold = Field::of(run, Cache::Cold, threads);
        let hot = Field::of(run, Cache::Hot, threads);
        let shapes = ShapeResult::all(run, &cold, &builds);
        let replays = Replay::all(run, threads, &builds);
        Self {
            ladders: Ladder::all(run, &cold, &hot, &builds),
            duels: Duel::all(run, &cold, &shapes, &replays),
            sweeps: Sweep::all(run),
            contest: Contest::of(run, &shapes),
            coverage: Coverage::of(run),
            run,
            threads,
            builds,
            shapes,
            replays,
            cold,
        }
    }

    /// The roof at the thread count of the figures.
    pub fn roof(&self) -> Option<&'a Roof> {
        let roofs = &self.run.roofs;
        let matching = roofs.iter().find(|roof| roof.threads == self.threads);
        matching.or_else(|| roofs.iter().max_by_key(|roof| roof.threads))
    }

    /// The lowest and highest roof that a row was held to, if they stray from [`Self::roof`].
    pub fn roof_range(&self) -> Option<(f64, f64)> {
        let stated = self.roof()?.read_gbps;
        let rows = self
            .run
            .rows
            .iter()
            .filter(|row| row.threads == self.threads);
        let roofs = rows.filter_map(|row| Some(row.timing()?.roof_gbps));
        let (low, high) = (roofs.clone().reduce(f64::min)?, roofs.reduce(f64::max)?);
        let strays = |roof: f64| (roof / stated - 1.0).abs() > STEADY_ROOF;
        (strays(low) || strays(high)).then_some((low, high))
    }

    /// Each tensor's row under the best kernel for its shape, in the order that a token runs them.
    pub fn best_rows(&self) -> Vec<&'a Row> {
        let rows = self.shapes.iter().flat_map(|shape| &shape.rows);
        let best: HashSet<_> = rows.map(|&row| std::ptr::from_ref(row)).collect();
        let in_order = self.run.rows.iter();
        in_order
            .filter(|&row| best.contains(&std::ptr::from_ref(row)))
            .collect()
    }

    /// A row's role. Where each tensor ran in several types, its type too.
    pub fn role(&self, row: &Row) -> String {
        match self.run.settings.requantized.len() {
            0 | 1 => row.role.clone(),
            _ => format!("{} {}", row.role, row.type_name),
        }
    }

    pub fn is_generated(&self) -> bool {
        let model = self.run.model.as_ref();
        model.is_some_and(|model| model.weights == Weights::Generated)
    }

    pub fn kernel(&self, row: &Row) -> Option<&'a Kernel> {
        self.run
            .kernels
            .iter()
            .find(|kernel| kernel.name == row.kernel)
    }
}

pub fn pj_per_byte(row: &Row) -> Option<f64> {
    Some(row.timing()?.energy?.millijoules * 1e9 / row.bytes? as f64)
}
