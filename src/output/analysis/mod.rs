//! A run's aggregates, computed once for every renderer.

mod builds;
mod coverage;
mod decode;
mod headline;
mod ladder;
mod roles;
mod shapes;
mod sweep;
mod timings;
mod token;

use std::collections::HashSet;

pub use crate::group::{distinct, grouped};
use crate::record::{Cache, Conditions, Kernel, Roof, Row, Run, Weights};

pub use builds::BuildChange;
pub use coverage::Coverage;
pub use decode::{DecodedToken, PartTotal};
pub use headline::{Headline, KernelTotal};
pub use ladder::{Ladder, LadderRow, TypeRanking};
pub use roles::RoleTime;
pub use shapes::ShapeResult;
pub use sweep::ThreadSweep;
pub use timings::{ByKernel, Total, is_faulty};
pub use token::{TokenReplay, TokenResult};

/// A roof that stays within this share is spoken of as one figure.
const STEADY_ROOF: f64 = 0.01;

pub struct Analysis<'a> {
    pub run: &'a Run,
    /// The model and the device; where another run has the same, also its file.
    pub name: String,
    /// Those of all the figures, unless they say otherwise: cold, at the largest thread count.
    pub conditions: Conditions,
    /// The labels of the ggml builds. Every `versus` has a ratio for each.
    pub builds: Vec<&'a str>,
    pub cold: ByKernel<'a>,
    /// The type with the most bytes comes first.
    pub ladders: Vec<Ladder<'a>>,
    pub shapes: Vec<ShapeResult<'a>>,
    pub replays: Vec<TokenReplay<'a>>,
    /// One for each build, in a run of `decode`.
    pub decodes: Vec<DecodedToken<'a>>,
    pub build_changes: Vec<BuildChange<'a>>,
    pub sweeps: Vec<ThreadSweep<'a>>,
    pub type_ranking: Option<TypeRanking<'a>>,
    pub coverage: Option<Coverage>,
}

impl<'a> Analysis<'a> {
    pub fn of(run: &'a Run, name: String) -> Self {
        let timed = run.rows.iter().filter(|row| row.timing().is_some());
        let conditions = Conditions {
            cache: Cache::Cold,
            batch: (timed.clone().map(|row| row.conditions.batch).min()).unwrap_or(1),
            threads: timed.filter_map(|row| row.conditions.threads).max(),
        };
        let builds = distinct(
            run.kernels
                .iter()
                .filter_map(|kernel| kernel.build.as_deref()),
        );
        let cold = ByKernel::of(run, conditions);
        let hot = ByKernel::of(run, conditions.hot());
        let shapes = ShapeResult::all(run, &cold, &builds);
        let replays = TokenReplay::all(run, conditions, &builds);
        Self {
            ladders: Ladder::all(run, &cold, &hot, &builds),
            build_changes: BuildChange::all(run, &shapes, &replays),
            sweeps: ThreadSweep::all(run, conditions),
            type_ranking: TypeRanking::of(run, &shapes),
            coverage: Coverage::of(run),
            decodes: DecodedToken::all(run),
            run,
            name,
            conditions,
            builds,
            shapes,
            replays,
            cold,
        }
    }

    /// The roof at the thread count of the figures.
    pub fn roof(&self) -> Option<&'a Roof> {
        let roofs = &self.run.roofs;
        let matching = roofs
            .iter()
            .find(|roof| roof.threads == self.conditions.threads);
        matching.or_else(|| roofs.iter().max_by_key(|roof| roof.threads))
    }

    /// The lowest and highest roof that a row was held to, if they stray from [`Self::roof`].
    pub fn roof_range(&self) -> Option<(f64, f64)> {
        let stated = self.roof()?.read_gbps;
        let rows = self
            .run
            .rows
            .iter()
            .filter(|row| row.conditions.threads == self.conditions.threads);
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
            0 | 1 => row.subject.role().to_owned(),
            _ => format!("{} {}", row.subject.role(), row.type_name),
        }
    }

    pub fn is_generated(&self) -> bool {
        let model = self.run.model.as_ref();
        model.is_some_and(|model| model.weights == Weights::Generated)
    }

    pub fn kernel(&self, row: &Row) -> Option<&'a Kernel> {
        self.run.kernels.iter().find(|kernel| row.is_of(kernel))
    }
}

pub fn pj_per_byte(row: &Row) -> Option<f64> {
    Some(row.timing()?.energy?.millijoules * 1e9 / row.bytes? as f64)
}
