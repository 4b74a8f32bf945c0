//! Passes as launches of kernels that follow `qgemv.cuh`.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;

use super::abi::{GROUP, Gemv};
use super::driver::Buffer;
use super::gpu::Gpu;
use super::programs::{LaunchPlan, Programs};
use super::resident::Resident;
use super::vectors::Vectors;
use super::workload::Passes;
use crate::backend::{Assignment, Job};
use crate::matrix::{Link, Shape};
use crate::record::Resources;

/// One launch of a pass.
struct Step {
    plan: Rc<LaunchPlan>,
    weights: Rc<Resident>,
    /// One product, or a group.
    products: Range<usize>,
    /// Whole but for the weights, which differ from pass to pass.
    arguments: Gemv,
}

pub struct Launches {
    steps: Vec<Step>,
    _scratch: Buffer,
    _experts: Buffer,
}

impl Launches {
    /// `weights` gives the layout that a kernel wants.
    pub fn new(
        gpu: &Rc<Gpu>,
        programs: &Programs,
        job: &Job,
        assignment: &Assignment,
        vectors: &Vectors,
        mut weights: impl FnMut(usize) -> Result<Rc<Resident>>,
    ) -> Result<Self> {
        let shapes: Vec<Shape> = job.shapes().collect();
        let groups = groups(job, assignment, |kernel| {
            programs.sources[kernel].features.groups
        });
        let plan =
            |group: &Range<usize>| programs.plan(assignment[group.start], &shapes[group.clone()]);
        let plans = groups.iter().map(plan).collect::<Result<Vec<_>>>()?;

        let scratch_bytes = plans.iter().map(|plan| plan.scratch_bytes).max();
        let scratch = Buffer::new(&gpu.context, scratch_bytes.unwrap_or(0))?;
        scratch.write(0, &vec![0u8; scratch.len()])?;
        let chosen: Vec<u32> = job.products.iter().flat_map(|p| p.chosen.clone()).collect();
        let experts = Buffer::new(&gpu.context, 4 * chosen.len())?;
        experts.write(0, &chosen)?;

        let step = |(products, plan): (Range<usize>, Rc<LaunchPlan>)| {
            let (first, shape) = (products.start, shapes[products.start]);
            let chosen_before: usize = shapes[..first].iter().map(Shape::used).sum();
            let mut arguments = Gemv {
                x: vectors.x(first),
                y: vectors.y(first),
                scratch: scratch.at(0),
                experts: shape.experts.map_or(0, |_| experts.at(4 * chosen_before)),
                ..plan.arguments
            };
            for (sibling, product) in arguments.siblings.iter_mut().zip(products.clone().skip(1)) {
                sibling.y = vectors.y(product);
            }
            Ok(Step {
                weights: weights(assignment[first])?,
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
            _scratch: scratch,
            _experts: experts,
        })
    }
}

impl Passes for Launches {
    fn weights(&self) -> Vec<&Resident> {
        self.steps.iter().map(|step| &*step.weights).collect()
    }

    fn resources(&self) -> Option<Resources> {
        self.steps.first().map(|step| step.plan.resources)
    }

    fn queue(&self, passes: usize) -> Result<()> {
        let pass = |pass| self.steps.iter().map(move |step| (pass, step));
        for (pass, step) in (0..passes).flat_map(pass) {
            let mut arguments = step.arguments;
            let mut weights = step.products.clone().map(|p| step.weights.address(pass, p));
            arguments.w = weights.next().expect("a step has a product");
            for (sibling, w) in arguments.siblings.iter_mut().zip(weights) {
                sibling.w = w;
            }
            let gemv = (&step.plan.gemv, step.plan.grid);
            let prepare = step
                .plan
                .prepare
                .as_ref()
                .map(|(function, grid)| (function, *grid));
            for (function, grid) in prepare.into_iter().chain([gemv]) {
                // SAFETY: the interface gives both kernels this one parameter, and the workload
                // that owns the graph owns all the memory that it points to.
                unsafe { function.launch(grid, &[&arguments])? };
            }
        }
        Ok(())
    }
}

/// The products of each launch: one, or those that share an x where the kernel `merges` them.
fn groups(job: &Job, assignment: &Assignment, merges: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
    let mut groups: Vec<Range<usize>> = Vec::new();
    for (index, product) in job.products.iter().enumerate() {
        let joins = |group: &Range<usize>| {
            let (first, shape) = (job.products[group.start].shape, product.shape);
            merges(assignment[index])
                && assignment[index] == assignment[group.start]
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matrix::Product;
    use crate::quant::{Q4_0, Q8_0};
    use crate::record::Clock;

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
        let job = Job::cold(
            links.into_iter().enumerate().map(product).collect(),
            Clock::Event,
        );
        assert_eq!(
            groups(&job, &vec![0; 8], |_| true),
            [0..3, 3..4, 4..6, 6..7, 7..8]
        );
        assert_eq!(groups(&job, &vec![0; 8], |_| false).len(), 8);
    }
}
