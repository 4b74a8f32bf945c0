//! Passes as launches of kernel files, one for each step.

use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use super::abi::{self, Fused};
use super::driver::Buffer;
use super::gpu::Gpu;
use super::late::{Late, Spans};
use super::programs::{LaunchPlan, Programs};
use super::resident::Resident;
use super::vectors::Vectors;
use super::workload::Passes;
use crate::backend::guards::{VectorLayout, Words};
use crate::backend::{Assignment, Job, Unsupported};
use crate::matrix::NO_EXPERT;
use crate::matrix::Shape;
use crate::record::Resources;
use crate::step::{Fusion, Gate, Softmax, Step, Vector, seeded};

struct Launch {
    plan: Rc<LaunchPlan>,
    weights: Rc<Resident>,
    /// The product of each matrix.
    products: Vec<usize>,
    /// Whole but for the weights, which differ from pass to pass.
    arguments: Fused,
    /// What it may touch only after its wait.
    awaited: Spans,
}

impl Launch {
    fn queue(&self, pass: usize) -> Result<()> {
        let mut arguments = self.arguments;
        for (matrix, &product) in arguments.matrices.iter_mut().zip(&self.products) {
            matrix.w = self.weights.address(pass, product);
        }
        // SAFETY: the workload that owns the graph owns all the memory that they point to.
        unsafe { self.plan.launch(&arguments) }
    }
}

pub struct Launches {
    launches: Vec<Launch>,
    _scratch: Buffer,
}

/// What a kernel with `fusions` computes of `job`, or why it cannot.
pub fn steps(job: &Job, fusions: &[Fusion]) -> Result<Vec<Step>> {
    let steps = job.steps(fusions);
    for step in &steps {
        let over_x = step.overwrites == Some(Vector::X) && step.residual != Some(Vector::X);
        let skips = job.products[step.products.start]
            .chosen
            .contains(&NO_EXPERT);
        ensure!(
            step.attention.is_none() && !over_x && !skips,
            Unsupported("only for builds of llama.cpp".into())
        );
        if let Some(lacking) = (step.fusions(&job.products)).find(|f| !fusions.contains(f)) {
            bail!(Unsupported(format!("needs the feature {}", lacking.name())));
        }
    }
    Ok(steps)
}

impl Launches {
    /// `weights` gives the layout that a kernel wants.
    pub fn new(
        gpu: &Rc<Gpu>,
        programs: &Programs,
        (job, steps): (&Job, &[Step]),
        assignment: &Assignment,
        vectors: &Vectors,
        mut weights: impl FnMut(usize) -> Result<Rc<Resident>>,
    ) -> Result<Self> {
        let launch = |(index, step): (usize, &Step)| {
            let kernel = assignment[step.products.start];
            let mut products = Vec::from_iter(step.products.clone());
            if step.gate.is_some() {
                products.reverse();
            }
            let shapes: Vec<Shape> = products.iter().map(|&p| job.products[p].shape).collect();
            let mut arguments = Fused::of(&shapes)?;
            fill_in(&mut arguments, steps, index, &products, vectors);
            let plan = programs.plan(kernel, &shapes, arguments)?;
            arguments.settings = plan.arguments.settings;
            Ok(Launch {
                plan,
                weights: weights(kernel)?,
                products,
                awaited: awaited(&vectors.layout, step, index, arguments.experts.early != 0),
                arguments,
            })
        };
        let mut launches: Vec<_> = (steps.iter().enumerate().map(launch)).collect::<Result<_>>()?;

        let sizes = launches.iter().map(|launch| launch.plan.scratch_bytes);
        let scratch = Buffer::new(&gpu.context, sizes.fold(1, usize::max))?;
        scratch.write(0, &vec![0_u8; scratch.len()])?;
        for launch in &mut launches {
            launch.arguments.scratch = scratch.at(0);
        }
        Ok(Self {
            launches,
            _scratch: scratch,
        })
    }
}

/// Gives the launch of step number `index` its fusions, and the addresses of its vectors.
fn fill_in(f: &mut Fused, steps: &[Step], index: usize, products: &[usize], vectors: &Vectors) {
    let (step, operands) = (&steps[index], &vectors.layout.operands[index]);
    let at = |words: &Option<Words>| words.as_ref().map_or(0, |words| vectors.at(words));
    for ((matrix, scales), &product) in f.matrices.iter_mut().zip(&mut f.scales).zip(products) {
        *scales = at(&operands.scales[product - step.products.start]);
        matrix.bias = at(&operands.biases[product - step.products.start]);
        matrix.y = vectors.y(product);
    }
    (f.x, f.residual) = (vectors.x(step.products.start), at(&operands.residual));
    if step.norm {
        (f.norm, f.epsilon) = (at(&operands.norm), seeded::EPSILON);
    }
    if let Some(gate) = step.gate {
        let (kind, alpha, limit) = match gate {
            Gate::Silu => (1, 0.0, 0.0),
            Gate::Gelu => (2, 0.0, 0.0),
            Gate::Clamped { alpha, limit } => (3, alpha, limit),
        };
        (f.gate, f.matrices[1].y) = (abi::Gate { kind, alpha, limit }, 0);
    }

    let experts = &mut f.experts;
    (experts.chosen, experts.weights) = (at(&operands.chosen), at(&operands.weights));
    (experts.logits, experts.sum) = (at(&operands.logits), step.sum.into());
    if let Some(routing) = step.routing {
        experts.scale = routing.scale;
        experts.normalize = (routing.softmax != Softmax::OfAll).into();
    }
    experts.early = (index > 0 && step.is_routed_early(&steps[index - 1])).into();
    f.release_late = (steps
        .get(index + 1)
        .is_some_and(|next| next.is_routed_early(step)))
    .into();
}

/// The ys of step number `index`, and what an earlier launch writes for it in decode.
fn awaited(layout: &VectorLayout, step: &Step, index: usize, early: bool) -> Spans {
    let operands = &layout.operands[index];
    let results = [&operands.residual, &operands.chosen, &operands.weights];
    Spans::of(
        (layout.ys[step.products.clone()].iter())
            .chain([&layout.inputs[step.products.start]])
            .chain(results.into_iter().flatten())
            .chain(operands.logits.iter().filter(|_| !early)),
    )
}

impl Passes for Launches {
    fn weights(&self) -> Vec<&Resident> {
        self.launches
            .iter()
            .map(|launch| &*launch.weights)
            .collect()
    }

    fn resources(&self) -> Option<Resources> {
        self.launches.first().map(|launch| launch.plan.resources)
    }

    fn queue(&self, passes: usize) -> Result<()> {
        let pass = |pass| (self.launches.iter()).try_for_each(|launch| launch.queue(pass));
        (0..passes).try_for_each(pass)
    }

    fn overlaps(&self) -> bool {
        self.launches.iter().any(|launch| launch.plan.grid.overlap)
    }

    fn queue_late(&self, late: &Late) -> Result<()> {
        for launch in &self.launches {
            if launch.plan.grid.overlap {
                late.hide(&launch.awaited)?;
                // It must wait for its `prepare` too, so what that left before must be wrong.
                if launch.plan.prepares() {
                    launch.queue(0)?;
                }
                late.reveal(&launch.awaited)?;
            }
            launch.queue(0)?;
        }
        Ok(())
    }
}
