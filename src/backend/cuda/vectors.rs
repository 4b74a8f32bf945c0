//! A job's x and every y in device memory, between guard zones.

use std::ops::Range;

use anyhow::Result;
use half::f16;

use super::driver::Buffer;
use super::gpu::Gpu;
use crate::backend::{GUARD_FLOATS, Job, Output, POISON};
use crate::matrix::Shape;

pub struct Vectors {
    x: Buffer,
    /// Every product's y, with guard zones between.
    y: Buffer,
    /// In floats.
    y_spans: Vec<Range<usize>>,
    chained: bool,
    half_x: bool,
}

impl Vectors {
    pub fn new(gpu: &Gpu, job: &Job) -> Result<Self> {
        let mut y_len = GUARD_FLOATS;
        let y_span = |shape: Shape| {
            let start = y_len;
            y_len += shape.y_len().next_multiple_of(64) + GUARD_FLOATS;
            start..start + shape.y_len()
        };
        let y_spans = job.shapes().map(y_span).collect();
        Ok(Self {
            y: Buffer::new(&gpu.context, 4 * y_len)?,
            x: Buffer::new(&gpu.context, 4 * (job.x_len() + GUARD_FLOATS))?,
            y_spans,
            chained: job.chained,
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
        match product.checked_sub(1).filter(|_| self.chained) {
            Some(before) => self.y(before),
            None => self.x.at(0),
        }
    }

    pub fn y(&self, product: usize) -> u64 {
        self.y.at(4 * self.y_spans[product].start)
    }

    pub fn poison_y(&self) -> Result<()> {
        self.y.poison(self.y.len())
    }

    pub fn load(&self, x: &[f32]) -> Result<()> {
        self.poison_y()?;
        self.x.poison(self.x.len())?;
        if !self.half_x {
            return self.x.write(0, x);
        }
        let halves = x.iter().map(|&value| f16::from_f32(value).to_bits());
        self.x.write(0, &Vec::from_iter(halves))
    }

    pub fn output(&self) -> Result<Output> {
        let floats: Vec<f32> = self.y.read()?;
        let spans = || self.y_spans.iter();
        let starts = spans().map(|span| span.start).chain([floats.len()]);
        let ends = [0].into_iter().chain(spans().map(|span| span.end));
        let mut guards = ends.zip(starts).map(|(end, start)| &floats[end..start]);
        let touched = guards.position(|guard| guard.iter().any(|float| float.to_bits() != POISON));
        Ok(Output {
            y: spans().map(|span| floats[span.clone()].to_vec()).collect(),
            overrun: touched.map(|guard| guard.saturating_sub(1)),
        })
    }
}
