//! A job on the pool: each product is split by rows, and a barrier stands between it and the next.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use itertools::iproduct;

use super::activations::Scratch;
use super::image::Image;
use super::ladder::Routine;
use super::machine::Machine;
use super::pool::Member;
use super::rungs::Task;
use super::rungs::batch::{Batch, MOST_COLUMNS};
use crate::backend::guards::VectorLayout;
use crate::backend::{Job, Output, Timed, Workload};
use crate::record::Cache;
use crate::step::{Product, Shape};

/// One product of a job, as an assignment runs it.
struct Step {
    shape: Shape,
    routine: Routine,
    /// For each matrix that is read, the slots that use it. A slot is one GEMV, with its own part of y.
    slots: Vec<Vec<usize>>,
    /// Where x and y lie within [`Vectors`].
    x: Range<usize>,
    y: Range<usize>,
}

pub struct CpuWorkload {
    machine: Rc<Machine>,
    cache: Cache,
    steps: Vec<Step>,
    /// For each step, the image that holds its weights.
    images: Vec<Rc<Image>>,
    layout: VectorLayout,
    vectors: Vec<f32>,
    passes: usize,
}

impl CpuWorkload {
    pub fn new(
        machine: &Rc<Machine>,
        job: &Job,
        routines: &[Routine],
        images: Vec<Rc<Image>>,
    ) -> Result<Self> {
        let layout = VectorLayout::new(job)?;
        let step = |(index, product): (usize, &Product)| Step {
            shape: product.shape,
            slots: (product.matrices().into_iter().map(|(_, slots)| slots)).collect(),
            routine: routines[index],
            x: layout.inputs[index].clone(),
            y: layout.ys[index].clone(),
        };
        Ok(Self {
            machine: Rc::clone(machine),
            cache: job.cache,
            steps: job.products.iter().enumerate().map(step).collect(),
            images,
            vectors: vec![0.0; layout.len],
            layout,
            passes: 1,
        })
    }

    /// Runs the passes. Only for a sample are the weights first evicted or, in a hot job, warmed up.
    fn make_passes(&mut self, is_sample: bool) -> Result<Duration> {
        let (steps, passes, hot) = (&self.steps, self.passes, self.cache == Cache::Hot);
        let images: Vec<_> = self.images.iter().map(|image| image.bytes()).collect();
        let copies = if hot { 1 } else { passes };
        let weights: Vec<&[u8]> = iproduct!(0..copies, 0..steps.len())
            .map(|(copy, step)| &images[step][self.images[step].place(step, copy)])
            .collect();
        let vectors = Vectors::new(&mut self.vectors);
        let longest = steps.iter().map(|step| step.shape.cols).max().unwrap_or(0);
        let cold = if is_sample && !hot { &weights[..] } else { &[] };
        self.machine.run_cold(cold, |member| {
            let mut scratch = Scratch::new(longest, steps[0].shape.batch);
            let mut pass = |copy: usize| {
                for (step, weights) in steps.iter().zip(&weights[copy * steps.len()..]) {
                    step.run_share(member, weights, vectors, &mut scratch);
                    member.barrier();
                }
            };
            if is_sample && hot {
                pass(0);
            }
            member.timed(|| (0..passes).for_each(|index| pass(index % copies)));
        })
    }
}

impl Timed for CpuWorkload {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.passes = wanted.max(1);
        if self.cache == Cache::Cold {
            for image in &self.images {
                self.passes = image.multiply(self.passes)?;
            }
        }
        Ok(self.passes)
    }

    fn run(&mut self) -> Result<Duration> {
        self.make_passes(true)
    }
}

impl Workload for CpuWorkload {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        self.vectors
            .copy_from_slice(bytemuck::cast_slice(&self.layout.image(x)));
        Ok(())
    }

    /// Runs with no warm-up pass, whose results would hide a chained product that reads its x too early.
    fn compute(&mut self) -> Result<()> {
        self.make_passes(false).map(drop)
    }

    fn output(&mut self) -> Result<Output> {
        Ok(self.layout.output(bytemuck::cast_slice(&self.vectors)))
    }
}

impl Step {
    /// Computes one thread's rows, which may lie in several experts.
    fn run_share(&self, member: &Member, weights: &[u8], vectors: &Vectors, scratch: &mut Scratch) {
        let (shape, layout) = (self.shape, self.routine.layout);
        let (groups, group_bytes) = (layout.groups(shape), layout.group_bytes(shape));
        let mut share = member.share(self.slots.len() * groups);
        while !share.is_empty() {
            let matrix = share.start / groups;
            let end = share.end.min((matrix + 1) * groups);
            let row =
                |group: usize| ((group - matrix * groups) * layout.group_rows).min(shape.rows);
            let vectors_of = |slot: usize| {
                let x = self.x.start + shape.x_start(slot);
                let y = self.y.start + slot * shape.rows;
                // SAFETY: the threads' shares are disjoint, x is no part of this step's y, and a
                // barrier stands between this step and every other.
                unsafe { vectors.split(x..x + shape.cols, y + row(share.start)..y + row(end)) }
            };
            let format = shape.format;
            let weights = &weights[share.start * group_bytes..end * group_bytes];
            // A matrix can have more slots than the batch has tokens, if a token selects that
            // expert twice.
            for slots in self.slots[matrix].chunks(shape.batch) {
                match (slots, self.routine.run_batch) {
                    (slots @ [_, _, ..], Some(run)) => {
                        let mut xs: [&[f32]; MOST_COLUMNS] = Default::default();
                        let mut ys: [&mut [f32]; MOST_COLUMNS] = Default::default();
                        for (column, &slot) in slots.iter().enumerate() {
                            (xs[column], ys[column]) = vectors_of(slot);
                        }
                        let (xs, ys) = (&xs[..slots.len()], &mut ys[..slots.len()]);
                        let batch = Batch {
                            format,
                            weights,
                            xs,
                            ys,
                        };
                        run(batch, scratch);
                    }
                    (slots, _) => {
                        let (x, y) = vectors_of(slots[0]);
                        let task = Task {
                            format,
                            weights,
                            x,
                            y,
                        };
                        (self.routine.run)(task, scratch);
                    }
                }
            }
            share.start = end;
        }
    }
}

/// Floats that the threads of a run read and write in turn.
#[repr(transparent)]
struct Vectors([UnsafeCell<f32>]);

// SAFETY: the only access is through `split`, whose callers rule out races.
unsafe impl Sync for Vectors {}

impl Vectors {
    fn new(floats: &mut [f32]) -> &Self {
        // SAFETY: the layouts are the same, and the borrow is exclusive.
        unsafe { &*(std::ptr::from_mut(floats) as *const Self) }
    }

    /// # Safety
    /// While the results live, nothing else may write `x`, or read or write `y`.
    unsafe fn split<'a>(&self, x: Range<usize>, y: Range<usize>) -> (&'a [f32], &'a mut [f32]) {
        let (x, y) = (&self.0[x], &self.0[y]);
        // SAFETY: both are in bounds, and the caller answers for the rest.
        unsafe {
            (
                std::slice::from_raw_parts(x.as_ptr().cast(), x.len()),
                std::slice::from_raw_parts_mut(UnsafeCell::raw_get(y.as_ptr()), y.len()),
            )
        }
    }
}
