//! One case of `check` with its values made, and what kernels answer to it.

use std::iter::zip;

use super::candidate::{Candidate, Prepared, TOO_EARLY, prepare};
use super::harness::{Harness, KernelRef};
use crate::backend::{Job, Output, Precision, Workload};
use crate::quant::F8_E4M3;
use crate::record::{Cache, Outcome};
use crate::step::{Node, Op, Shape, Step};
use crate::verify::cases::Case;
use crate::verify::{Input, Reference, Task, first_format, judge, judge_node};

pub(super) enum Question {
    Node(Box<Node>),
    Trial(MadeTrial),
}

pub(super) struct MadeTrial {
    job: Job,
    inputs: Vec<Input>,
    /// For each product, its reference under each input; none unless its step is direct.
    references: Vec<Vec<Reference>>,
}

/// What a kernel computed, as a function that judges it on any thread; or why it computed nothing.
pub(super) type Answer<'a> = Result<Box<dyn FnOnce() -> Result<(), Outcome> + Send + 'a>, Outcome>;

/// A kernel's output under one input, and its output when x comes late, if that was tried.
type Outputs = (Output, Option<Output>);

impl Question {
    pub fn new(case: &Case, seed: u64) -> Self {
        if let Some(node) = case.node(seed) {
            return Self::Node(node.into());
        }
        let (job, inputs) = case.trial(seed);
        let mut references = vec![Vec::new(); job.products.len()];
        let xs: Vec<&[f32]> = inputs.iter().map(|input| &input.x[..]).collect();
        let direct = job.steps(&[]).into_iter().filter(Step::is_direct);
        for product in direct.flat_map(|step| step.own_products()) {
            references[product] = Reference::of(&job.products[product], &xs);
        }
        Self::Trial(MadeTrial {
            job,
            inputs,
            references,
        })
    }

    /// Runs the case with each of `entries`.
    pub fn ask(&self, harness: &Harness, entries: &[&KernelRef]) -> Vec<Answer<'_>> {
        match self {
            Self::Node(node) => Vec::from_iter(entries.iter().map(|e| compute(harness, e, node))),
            Self::Trial(trial) => trial.ask(harness, entries),
        }
    }
}

fn compute<'a>(harness: &Harness, entry: &KernelRef, node: &'a Node) -> Answer<'a> {
    let (backend, format) = (&harness.backends[entry.backend], first_format(node));
    let shape = node.weights.unwrap_or(Shape::dense(format, 64, 512));
    // A GPU also chooses its kernel by the strides, so no probe of a plain shape shows its rounding.
    let precision = backend
        .supports(entry.index, shape)?
        .max(match harness.threads {
            Some(_) => Precision::F32,
            None if format == &F8_E4M3 => Precision::Fp8,
            None => Precision::Half,
        });
    let output = backend.compute(entry.index, node)?;
    Ok(Box::new(move || {
        judge_node(&output, node, precision).map_err(Outcome::Wrong)
    }))
}

impl MadeTrial {
    fn ask(&self, harness: &Harness, entries: &[&KernelRef]) -> Vec<Answer<'_>> {
        let job = Job {
            cache: Cache::Hot,
            clock: harness.clock,
            ..self.job.clone()
        };
        let candidates = entries.iter().map(|e| Candidate::uniform(harness, e, &job));
        let answer = |(prepared, entry): (Prepared, &&KernelRef)| -> Answer {
            let (candidate, mut workload) = prepared?;
            let (steps, mut precisions) = (job.steps(&candidate.fusions), candidate.precisions);
            // ggml's GELU has 11 bits: a table of f16 on a CPU, and the fast tanh on CUDA.
            if entry.kernel.build.is_some()
                && steps.iter().any(|step| step.find(Op::Gelu).is_some())
            {
                (precisions.iter_mut()).for_each(|own| *own = Precision::Half.max(*own));
            }
            // A wrong result says more than a failure that follows it.
            let mut outputs = Vec::new();
            let ran = self.run(&mut *workload, &mut outputs);
            Ok(Box::new(move || {
                self.judge(&steps, &precisions, &outputs).and(ran)
            }))
        };
        zip(prepare(harness, &job, candidates.collect(), None), entries)
            .map(answer)
            .collect()
    }

    fn run(&self, workload: &mut dyn Workload, outputs: &mut Vec<Outputs>) -> Result<(), Outcome> {
        // In a second pass, a launch that ran too early would find the right x left by the first.
        workload.set_passes(1)?;
        for (index, input) in self.inputs.iter().enumerate() {
            workload.load(&input.x)?;
            workload.compute()?;
            outputs.push((workload.output()?, None));
            if index == 0 && workload.run_late()? {
                outputs[0].1 = Some(workload.output()?);
            }
        }
        Ok(())
    }

    fn judge(
        &self,
        steps: &[Step],
        precisions: &[Precision],
        outputs: &[Outputs],
    ) -> Result<(), Outcome> {
        let products = &self.job.products;
        for (index, (input, (output, late))) in zip(&self.inputs, outputs).enumerate() {
            let references = self.references.iter().map(|each| each.get(index)).collect();
            let task = Task {
                products,
                steps,
                precisions,
                input,
                references,
            };
            judge(output, &task).map_err(|fault| {
                Outcome::Wrong(match (products.len(), steps.len(), fault.product) {
                    (1, 1, _) => fault.what,
                    (all, _, at) if at < all => format!("product {at}, {}", fault.what),
                    (_, _, at) => format!("result {at}, {}", fault.what),
                })
            })?;
            if late
                .as_ref()
                .is_some_and(|late| judge(late, &task).is_err())
            {
                return Err(Outcome::Wrong(TOO_EARLY.into()));
            }
        }
        Ok(())
    }
}
