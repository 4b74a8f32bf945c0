//! A job's x, every y and the other operands in device memory, between guard zones.

use std::cell::RefCell;

use anyhow::Result;
use half::f16;

use super::driver::Buffer;
use super::gpu::Gpu;
use crate::backend::guards::{VectorLayout, Words};
use crate::backend::{Job, Output};
use crate::step::Step;

pub struct Vectors {
    pub buffer: Buffer,
    pub layout: VectorLayout,
    /// The x that was last loaded.
    x: RefCell<Vec<f32>>,
    half_x: bool,
}

impl Vectors {
    /// For a kernel that fuses nothing.
    pub fn new(gpu: &Gpu, job: &Job) -> Result<Self> {
        Self::of_steps(gpu, job, &job.steps(&[]))
    }

    pub fn of_steps(gpu: &Gpu, job: &Job, steps: &[Step]) -> Result<Self> {
        let layout = VectorLayout::of_steps(job, steps)?;
        Ok(Self {
            buffer: Buffer::new(&gpu.context, 4 * layout.len)?,
            layout,
            x: RefCell::default(),
            half_x: false,
        })
    }

    /// The same, with x rounded to f16 when it is loaded.
    pub fn with_half_x(self) -> Self {
        Self {
            half_x: true,
            ..self
        }
    }

    pub fn at(&self, words: &Words) -> u64 {
        self.buffer.at(4 * words.start)
    }

    /// The address of a product's input.
    pub fn x(&self, product: usize) -> u64 {
        self.at(&self.layout.inputs[product])
    }

    pub fn y(&self, product: usize) -> u64 {
        self.at(&self.layout.ys[product])
    }

    /// Undoes all that runs have written.
    pub fn reset(&self) -> Result<()> {
        match self.layout.overwrites_operands() {
            true => self.load(&self.x.take()),
            false => self.buffer.poison(4 * self.layout.x.start),
        }
    }

    pub fn load(&self, x: &[f32]) -> Result<()> {
        self.x.replace(x.to_vec());
        if !self.half_x {
            return self.buffer.write(0, &self.layout.image(x));
        }
        self.buffer.write(0, &self.layout.image(&[]))?;
        let halves = x.iter().map(|&value| f16::from_f32(value).to_bits());
        (self.buffer).write(4 * self.layout.x.start, &Vec::from_iter(halves))
    }

    pub fn output(&self) -> Result<Output> {
        Ok(self.layout.output(&self.buffer.read()?))
    }
}
