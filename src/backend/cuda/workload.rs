//! A job as a CUDA graph of launches in stream order.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;

use super::abi::{GROUP, Gemv};
use super::driver::{Buffer, Graph};
use super::gpu::Gpu;
use super::programs::{Plan, Programs};
use super::resident::Resident;
use crate::backend::{GUARD_FLOATS, Job, Lineup, Output, POISON, Timed, Workload};
use crate::matrix::{Link, Shape};
use crate::record::{Cache, Clock, Resources};

/// One launch of a pass.
struct Step {
    plan: Rc<Plan>,
    weights: Rc<Resident>,
    /// One product, or a group.
    products: Range<usize>,
    /// Whole but for the weights, which differ from pass to pass.
    arguments: Gemv,
    /// The bytes that the launch before may ask for ahead: none of experts, which are chosen late.
    known_bytes: usize,
}

pub struct Launches {
    graph: Option<Graph>,
    steps: Vec<Step>,
    gpu: Rc<Gpu>,
    cache: Cache,
    clock: Clock,
    x: Buffer,
    /// Every product's y, with guard zones between.
    y: Buffer,
    /// In floats.
    y_spans: Vec<Range<usize>>,
    _scratch: Buffer,
    _experts: Buffer,
}

impl Launches {
    /// `weights` gives the layout that a kernel wants.
    pub fn new(
        gpu: &Rc<Gpu>,
        programs: &Programs,
        job: &Job,
        lineup: &Lineup,
        mut weights: impl FnMut(usize) -> Result<Rc<Resident>>,
    ) -> Result<Self> {
        let shapes: Vec<Shape> = job.shapes().collect();
        let groups = groups(job, lineup, |kernel| {
            programs.sources[kernel].features.groups
        });
        let plan =
            |group: &Range<usize>| programs.plan(lineup[group.start], &shapes[group.clone()]);
        let plans = groups.iter().map(plan).collect::<Result<Vec<_>>>()?;

        let mut y_len = GUARD_FLOATS;
        let y_span = |shape: &Shape| {
            let start = y_len;
            y_len += shape.y_len().next_multiple_of(64) + GUARD_FLOATS;
            start..start + shape.y_len()
        };
        let y_spans: Vec<_> = shapes.iter().map(y_span).collect();
        let y = Buffer::new(&gpu.context, 4 * y_len)?;
        let x = Buffer::new(&gpu.context, 4 * (job.x_len() + GUARD_FLOATS))?;
        let scratch_bytes = plans.iter().map(|plan| plan.scratch_bytes).max();
        let scratch = Buffer::new(&gpu.context, scratch_bytes.unwrap_or(0))?;
        let chosen: Vec<u32> = job.products.iter().flat_map(|p| p.chosen.clone()).collect();
        let experts = Buffer::new(&gpu.context, 4 * chosen.len())?;
        experts.write(0, &chosen)?;

        let y_of = |product: usize| y.at(4 * y_spans[product].start);
        let step = |(products, plan): (Range<usize>, Rc<Plan>)| {
            let (first, shape) = (products.start, shapes[products.start]);
            let chosen_before: usize = shapes[..first].iter().map(Shape::used).sum();
            let mut arguments = Gemv {
                x: if job.chained && first > 0 {
                    y_of(first - 1)
                } else {
                    x.at(0)
                },
                y: y_of(first),
                scratch: scratch.at(0),
                experts: shape.experts.map_or(0, |_| experts.at(4 * chosen_before)),
                ..plan.arguments
            };
            for (sibling, product) in arguments.siblings.iter_mut().zip(products.clone().skip(1)) {
                sibling.y = y_of(product);
            }
            let alone = shape.experts.is_none() && products.len() == 1;
            Ok(Step {
                weights: weights(lineup[first])?,
                known_bytes: if alone { shape.stored_bytes() } else { 0 },
                plan,
                products,
                arguments,
            })
        };
        Ok(Self {
            steps: groups
                .into_iter()
                .zip(plans)
                .map(step)
                .collect::<Result<_>>()?,
            graph: None,
            gpu: Rc::clone(gpu),
            cache: job.cache,
            clock: job.clock,
            x,
            y,
            y_spans,
            _scratch: scratch,
            _experts: experts,
        })
    }

    fn queue(&self, passes: usize) -> Result<()> {
        let pass = |pass| self.steps.iter().map(move |step| (pass, step));
        let mut launches = (0..passes).flat_map(pass).peekable();
        while let Some((pass, step)) = launches.next() {
            let mut arguments = step.arguments;
            let mut weights = step.products.clone().map(|p| step.weights.address(pass, p));
            arguments.w = weights.next().expect("a step has a product");
            for (sibling, w) in arguments.siblings.iter_mut().zip(weights) {
                sibling.w = w;
            }
            if let Some((pass, next)) = launches.peek().filter(|(_, next)| next.known_bytes > 0) {
                arguments.next_w = next.weights.address(*pass, next.products.start);
                arguments.next_bytes = next.known_bytes as u64;
            }
            let gemv = (&step.plan.gemv, step.plan.grid);
            let prepare = step
                .plan
                .prepare
                .as_ref()
                .map(|(function, grid)| (function, *grid));
            for (function, grid) in prepare.into_iter().chain([gemv]) {
                // SAFETY: the interface gives both kernels this one parameter, and `self` owns the
                // graph and all the memory that it points to.
                unsafe { function.launch(grid, &[&arguments])? };
            }
        }
        Ok(())
    }
}

/// The products of each launch: one, or those that share an x where the kernel `merges` them.
fn groups(job: &Job, lineup: &Lineup, merges: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
    let mut groups: Vec<Range<usize>> = Vec::new();
    for (index, product) in job.products.iter().enumerate() {
        let joins = |group: &Range<usize>| {
            let (first, shape) = (job.products[group.start].shape, product.shape);
            merges(lineup[index])
                && lineup[index] == lineup[group.start]
                && product.link != Link::Follows
                && group.len() < GROUP
                && shape.experts.is_none()
                && Shape {
                    rows: first.rows,
                    ..shape
                } == first
        };
        match groups.last_mut() {
            Some(group) if joins(group) => group.end += 1,
            _ => groups.push(index..index + 1),
        }
    }
    groups
}

impl Timed for Launches {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        let limits = self.steps.iter().map(|step| step.weights.most_passes());
        let passes = limits.fold(wanted, usize::min);
        self.graph = Some(Graph::capture(&self.gpu.context, || self.queue(passes))?);
        Ok(passes)
    }

    fn run(&mut self) -> Result<Duration> {
        let graph = self.graph.as_ref().expect("the passes were set");
        match self.cache {
            Cache::Cold => self.gpu.evict()?,
            Cache::Hot => {
                graph.launch()?;
                // What is checked must come from the launches that are timed.
                self.y.poison(self.y.len())?;
            }
        }
        self.gpu.context.time(self.clock, || graph.launch())
    }
}

impl Workload for Launches {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        self.y.poison(self.y.len())?;
        self.x.poison(self.x.len())?;
        self.x.write(0, x)
    }

    fn output(&mut self) -> Result<Output> {
        let floats: Vec<f32> = self.y.read()?;
        let starts = self
            .y_spans
            .iter()
            .map(|span| span.start)
            .chain([floats.len()]);
        let ends = [0]
            .into_iter()
            .chain(self.y_spans.iter().map(|span| span.end));
        let mut guards = ends.zip(starts).map(|(end, start)| &floats[end..start]);
        let touched = guards.position(|guard| guard.iter().any(|float| float.to_bits() != POISON));
        Ok(Output {
            y: self
                .y_spans
                .iter()
                .map(|span| floats[span.clone()].to_vec())
                .collect(),
            overrun: touched.map(|guard| guard.saturating_sub(1)),
        })
    }

    fn resources(&self) -> Option<Resources> {
        self.steps.first().map(|step| step.plan.resources)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matrix::Product;
    use crate::quant::{Q4_0, Q8_0};

    #[test]
    fn only_products_of_one_type_that_share_an_x_are_grouped() {
        use Link::*;
        let links = [
            Follows, SharesX, SharesX, Follows, Follows, Gated, Follows, SharesX,
        ];
        let product = |(index, link)| Product {
            link,
            ..Product::generated(
                Shape::dense(if index == 7 { &Q8_0 } else { &Q4_0 }, 1 + index, 32),
                0,
            )
        };
        let job = Job {
            products: links.into_iter().enumerate().map(product).collect(),
            cache: Cache::Cold,
            clock: Clock::Event,
            chained: false,
        };
        assert_eq!(
            groups(&job, &vec![0; 8], |_| true),
            [0..3, 3..4, 4..6, 6..7, 7..8]
        );
        assert_eq!(groups(&job, &vec![0; 8], |_| false).len(), 8);
    }
}
