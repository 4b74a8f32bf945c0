//! A job's x and every y in device memory, between guard zones.

use anyhow::Result;
use half::f16;

use super::driver::Buffer;
use super::gpu::Gpu;
use crate::backend::guards::VectorLayout;
use crate::backend::{Job, Output};

pub struct Vectors {
    buffer: Buffer,
    layout: VectorLayout,
    half_x: bool,
}

impl Vectors {
    pub fn new(gpu: &Gpu, job: &Job) -> Result<Self> {
        let layout = VectorLayout::new(job)?;
        Ok(Self {
            buffer: Buffer::new(&gpu.context, 4 * layout.len)?,
            layout,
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

    /// The address of a product's input.
    pub fn x(&self, product: usize) -> u64 {
        self.buffer.at(4 * self.layout.inputs[product].start)
    }

    pub fn y(&self, product: usize) -> u64 {
        self.buffer.at(4 * self.layout.ys[product].start)
    }

    pub fn poison_y(&self) -> Result<()> {
        self.buffer.poison(4 * self.layout.x.start)
    }

    pub fn load(&self, x: &[f32]) -> Result<()> {
        self.buffer.poison(self.buffer.len())?;
        let offset = 4 * self.layout.x.start;
        if !self.half_x {
            return self.buffer.write(offset, x);
        }
        let halves = x.iter().map(|&value| f16::from_f32(value).to_bits());
        self.buffer.write(offset, &Vec::from_iter(halves))
    }

    pub fn output(&self) -> Result<Output> {
        Ok(self.layout.output(&self.buffer.read()?))
    }
}
