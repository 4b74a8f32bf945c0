//! A run's aggregates, computed once for every renderer.

mod coverage;
mod decode;
mod headline;
mod ladder;
mod shapes;
mod sweep;
mod timings;
mod token;

use std::collections::{BTreeSet, HashSet};

use crate::record::{Cache, Conditions, Kernel, Origin, Roof, Row, Run, Scenario, Weights};
pub use crate::support::{distinct, grouped};

pub use coverage::Coverage;
pub use decode::{DecodedToken, PartTotal};
pub use headline::{Headline, KernelTotal};
pub use ladder::{Ladder, LadderRow};
pub use shapes::ShapeResult;
pub use sweep::Series;
pub use timings::{ByKernel, Timings, Total, is_faulty};
pub use token::{TokenReplay, TokenResult};

/// If the rows' roofs stay within this fraction of the stated roof, reports give only that one figure.
const STEADY_ROOF: f64 = 0.01;

pub const BEST_KERNEL: &str = "the best kernel";

pub struct Analysis<'a> {
    pub run: &'a Run,
    /// The model and the device, plus the run's file if another run has the same model and device.
    pub name: String,
    /// The conditions that the figures below were measured under: cold, at one thread count and
    /// in one scenario.
    pub conditions: Conditions,
    /// The labels of the ggml builds. Every `versus` field holds one speed ratio per build, in this order.
    pub builds: Vec<&'a str>,
    pub cold: ByKernel<'a>,
    /// The type with the most bytes comes first.
    pub ladders: Vec<Ladder<'a>>,
    /// Each shape with its fastest kernel, which is llama.cpp's only if no other ran correctly.
    pub shapes: Vec<ShapeResult<'a>>,
    /// Each shape with the code that the user brought: the last build with no fault, or else the
    /// fastest `--cu` kernel. Empty if there is neither.
    pub users_shapes: Vec<ShapeResult<'a>>,
    pub replays: Vec<TokenReplay<'a>>,
    /// One for each build, in a run of `decode`.
    pub decodes: Vec<DecodedToken<'a>>,
    pub type_ranking: Vec<(&'a str, Total)>,
    pub coverage: Option<Coverage>,
    /// The analyses of the run's other batches, drafts and caches. Filled only for the first scenario.
    pub larger: Vec<Analysis<'a>>,
    /// The analyses of this scenario at lower thread counts. Filled only for the first scenario.
    fewer_threads: Vec<Analysis<'a>>,
}

impl<'a> Analysis<'a> {
    pub fn of(run: &'a Run, name: String) -> Self {
        let ran = (run.rows.iter()).filter(|row| row.timing().is_some() || row.outcome.is_fault());
        let all = BTreeSet::from_iter(ran.map(|row| row.conditions.scenario()));
        let timed = run.rows.iter().filter(|row| row.timing().is_some());
        let mut counts = BTreeSet::from_iter(timed.filter_map(|row| row.conditions.threads));
        let (first, most) = (all.first().copied().unwrap_or_default(), counts.pop_last());
        let at = |scenario, threads| Self::at(run, name.clone(), scenario, threads);
        Self {
            larger: all.iter().skip(1).map(|&own| at(own, most)).collect(),
            fewer_threads: counts.iter().map(|&own| at(first, Some(own))).collect(),
            ..at(first, most)
        }
    }

    fn at(run: &'a Run, name: String, at: Scenario, threads: Option<usize>) -> Self {
        let conditions = Conditions::new(Cache::Cold, threads, at);
        let builds = distinct(
            run.kernels
                .iter()
                .filter_map(|kernel| kernel.build.as_deref()),
        );
        let cold = ByKernel::of(run, conditions);
        let hot = ByKernel::of(run, conditions.hot());
        let shapes = ShapeResult::all(run, &cold, &builds, ByKernel::best);
        let of = |admit: &dyn Fn(&Kernel) -> bool| {
            ShapeResult::all(run, &cold, &builds, |shape| shape.fastest(admit))
        };
        let right = builds.iter().rev().filter(|label| is_right(run, label));
        let users_shapes = right
            .map(|label| of(&|kernel| kernel.is_in(label)))
            .find(|shapes| !shapes.is_empty())
            .unwrap_or_else(|| of(&|kernel| kernel.origin == Origin::User));
        let replays = TokenReplay::all(run, conditions, &builds);
        Self {
            ladders: Ladder::all(run, &cold, &hot, &builds),
            type_ranking: ladder::type_ranking(run, &shapes),
            coverage: Coverage::of(run, at.batch).filter(|_| at.kv.is_none()),
            decodes: DecodedToken::all(run, at),
            larger: Vec::new(),
            fewer_threads: Vec::new(),
            run,
            name,
            conditions,
            builds,
            shapes,
            users_shapes,
            replays,
            cold,
        }
    }

    pub fn each_scenario(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::once(self).chain(&self.larger)
    }

    /// The scenarios that differ from this one only in their batch.
    pub fn each_batch(&self) -> impl Iterator<Item = &Self> + Clone {
        let rest = |at: &Self| (at.conditions.kv, at.conditions.draft);
        self.each_scenario()
            .filter(move |at| rest(at) == rest(self))
    }

    /// The results of every token replay.
    pub fn replayed(&self) -> impl Iterator<Item = &TokenResult<'a>> {
        self.replays.iter().flat_map(|replay| &replay.results)
    }

    /// Tokens per second, if one step of this scenario takes `us`.
    pub fn tokens_per_second(&self, us: f64) -> f64 {
        1e6 * self.conditions.scenario().tokens() as f64 / us
    }

    /// The batch of the figures, unless the whole run is at batch 1.
    pub fn named_batch(&self) -> Option<usize> {
        Some(self.conditions.batch).filter(|&batch| batch > 1 || self.each_batch().count() > 1)
    }

    /// The name and the shapes of what the summary is about: the user's code, or else the best kernels.
    pub fn focus(&self) -> (&'a str, &[ShapeResult<'a>]) {
        let Some(first) = self.users_shapes.first() else {
            return (BEST_KERNEL, &self.shapes);
        };
        let is_one = (self.users_shapes.iter()).all(|shape| shape.kernel == first.kernel);
        let name = is_one.then_some(&*first.kernel.name);
        let name = first.kernel.build.as_deref().or(name);
        (name.unwrap_or("your best kernel"), &self.users_shapes)
    }

    /// The roof at the thread count of the figures.
    pub fn roof(&self) -> Option<&'a Roof> {
        let roofs = &self.run.roofs;
        let matching = roofs
            .iter()
            .find(|roof| roof.threads == self.conditions.threads);
        matching.or_else(|| roofs.iter().max_by_key(|roof| roof.threads))
    }

    /// The lowest and highest roof among the rows, if either strays from [`Self::roof`].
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

    /// The rows of `shapes`, in the order that a token runs them.
    pub fn rows_of<'s>(
        &'s self,
        shapes: impl IntoIterator<Item = &'s ShapeResult<'a>>,
    ) -> Vec<&'a Row> {
        let rows = shapes.into_iter().flat_map(|shape| &shape.rows);
        let best: HashSet<_> = rows.map(|&row| std::ptr::from_ref(row)).collect();
        let in_order = self.run.rows.iter();
        in_order
            .filter(|&row| best.contains(&std::ptr::from_ref(row)))
            .collect()
    }

    /// [`Self::rows_of`] the shapes that `pick` selects, followed by the rows of the mixers
    /// (attention and recurrent state) that it selects for the same batch at each depth.
    pub fn with_mixers(
        &self,
        pick: impl for<'k> Fn(&'k Self) -> &'k [ShapeResult<'a>],
    ) -> Vec<&'a Row> {
        let is_beside =
            |at: &&Self| at.conditions.kv.is_some() && at.conditions.batch == self.conditions.batch;
        let all = std::iter::once(self).chain(self.larger.iter().filter(is_beside));
        all.flat_map(|at| at.rows_of(pick(at))).collect()
    }

    /// A row's role, as a label. Adds the depth and cache for a mixer from another scenario, or
    /// else the type if each tensor ran in several types.
    pub fn role(&self, row: &Row) -> String {
        let at = row.conditions.scenario();
        match self.run.settings.requantized.len() {
            _ if at.kv.is_some() && at != self.conditions.scenario() => {
                format!("{}, {}", row.subject.role(), super::units::with_depth(at))
            }
            0 | 1 => row.subject.role().to_owned(),
            _ => format!("{} {}", row.subject.role(), row.type_name),
        }
    }

    pub fn is_generated(&self) -> bool {
        let model = self.run.model.as_ref();
        model.is_some_and(|model| model.weights == Weights::Generated)
    }

    pub fn kernel(&self, row: &Row) -> Option<&'a Kernel> {
        self.run.kernel(row.kernel.as_ref()?)
    }
}

/// Whether none of a build's unfused kernels has a fault. Callers leave out the whole build
/// otherwise, because without only the faulty kernel the build would look slower than it is.
fn is_right(run: &Run, build: &str) -> bool {
    let mut kernels = run.kernels.iter().filter(|kernel| !kernel.fuses());
    !kernels.any(|kernel| kernel.is_in(build) && is_faulty(run, kernel))
}

/// Each item of each group's list, together with its group.
pub fn nested<'a, G, T: 'a>(groups: &'a [G], items: fn(&'a G) -> &'a [T]) -> Vec<(&'a G, &'a T)> {
    let each = |group| std::iter::repeat(group).zip(items(group));
    groups.iter().flat_map(each).collect()
}

pub fn pj_per_byte(row: &Row) -> Option<f64> {
    Some(row.timing()?.energy?.millijoules * 1e9 / row.bytes? as f64)
}
