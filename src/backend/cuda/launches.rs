//! Passes as launches of kernel files, one for each step.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use super::driver::Buffer;
use super::gpu::Gpu;
use super::late::{Late, Spans};
use super::programs::{LaunchPlan, Programs};
use super::resident::Resident;
use super::vectors::Vectors;
use super::workload::Passes;
use crate::backend::{Assignment, Job, Unsupported};
use crate::record::Resources;
use crate::step::{Fusion, Kind, NO_EXPERT, Op, Operand, Step};

struct Launch {
    plan: Rc<LaunchPlan>,
    weights: Rc<Resident>,
    /// The number of its first product.
    first: usize,
    /// With the weights of the first pass.
    step: Step<u64>,
    /// What it may touch only after its wait.
    awaited: Spans,
}

pub struct Launches {
    launches: Vec<Launch>,
    scratches: BTreeMap<Kind, Buffer>,
}

/// What a kernel with `fusions` computes of `job`, or why it cannot. `attends` if the attention
/// kernel goes with it.
pub fn steps(job: &Job, fusions: &[Fusion], attends: bool) -> Result<Vec<Step>> {
    let steps = job.steps(fusions);
    for step in &steps {
        let is_possible = match step.kind {
            Kind::Products => {
                let over_x = *step.y() == step.x && step.find(Op::Add).is_none();
                !over_x
                    && !job.products[step.own_products().start]
                        .chosen
                        .contains(&NO_EXPERT)
            }
            Kind::Attention => attends,
            Kind::Recurrence => false,
        };
        ensure!(
            is_possible,
            Unsupported("only for builds of llama.cpp".into())
        );
        if let Some(lacking) = step.fusions().find(|fusion| !fusions.contains(fusion)) {
            bail!(Unsupported(format!(
                "needs the feature {}",
                lacking.feature()
            )));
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
        let launch = |step: &Step| {
            let (first, layout) = (step.own_products().start, &vectors.layout);
            let plan = programs.plan(programs.program_for(assignment[first], job, step), step)?;
            let weights = weights(assignment[first])?;
            let results = step.results().into_iter().filter(|result| !result.halves);
            let awaited = results.map(|result| result.operand).chain(step.awaited());
            Ok(Launch {
                awaited: Spans::of(awaited.map(|operand| layout.at(operand))),
                step: step.map(&mut |operand| match *operand {
                    Operand::None => 0,
                    Operand::Weights(product) => weights.address(0, product),
                    _ => vectors.at(&layout.at(operand)),
                }),
                plan,
                weights,
                first,
            })
        };
        let launches: Vec<Launch> = steps.iter().map(launch).collect::<Result<_>>()?;

        let mut scratches = BTreeMap::new();
        for (kind, alike) in crate::support::grouped(&launches, |launch| launch.step.kind) {
            let sizes = alike.iter().map(|launch| launch.plan.scratch_bytes());
            let scratch = Buffer::new(&gpu.context, sizes.fold(1, usize::max))?;
            scratch.write(0, &vec![0_u8; scratch.len()])?;
            scratches.insert(kind, scratch);
        }
        Ok(Self {
            launches,
            scratches,
        })
    }

    fn start(&self, launch: &Launch, pass: usize) -> Result<()> {
        let mut step = launch.step.clone();
        for (matrix, product) in step.matrices.iter_mut().zip(launch.first..) {
            matrix.w = launch.weights.address(pass, product);
        }
        // SAFETY: the workload that owns the graph owns all the memory that the step points to.
        unsafe { launch.plan.launch(&step, self.scratches[&step.kind].at(0)) }
    }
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
        let pass = |pass| (self.launches.iter()).try_for_each(|launch| self.start(launch, pass));
        (0..passes).try_for_each(pass)
    }

    fn overlaps(&self) -> bool {
        self.launches.iter().any(|launch| launch.plan.overlaps())
    }

    fn queue_late(&self, late: &Late) -> Result<()> {
        for launch in &self.launches {
            if launch.plan.overlaps() {
                late.hide(&launch.awaited)?;
                // It must wait for its `prepare` too, so what that left before must be wrong.
                if launch.plan.prepares() {
                    self.start(launch, 0)?;
                }
                late.reveal(&launch.awaited)?;
            }
            self.start(launch, 0)?;
        }
        Ok(())
    }
}
