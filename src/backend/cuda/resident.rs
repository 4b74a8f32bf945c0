//! A job's weights, caches and states in device memory, in enough copies to keep every launch cold.

use anyhow::{Result, ensure};

use super::driver::{Buffer, Grid};
use super::gpu::{Gpu, THREADS};
use crate::backend::carried::{self, Carried, Store};
use crate::backend::cold::{self, Ring};
use crate::backend::{Job, Unsupported};
use crate::step::Shape;

/// The most launches in a sample. A graph of more takes longer to build than to run.
const MOST_LAUNCHES: usize = 2048;

/// The alignment of each tensor, and also the fewest bytes of NaN that follow it.
const ALIGNMENT: usize = 256;

pub struct Resident {
    buffer: Buffer,
    /// The offset of each product's weights within a copy, followed by the length of a copy.
    offsets: Vec<usize>,
    ring: Ring,
    pub carried: Carried<Buffer>,
    pub most_passes: usize,
}

impl Resident {
    /// Uploads the weights in ggml's layout.
    pub fn upload(gpu: &Gpu, job: &Job) -> Result<Self> {
        let resident = Self::allocate(gpu, &Vec::from_iter(job.shapes()), job)?;
        for (product, &offset) in job.products.iter().zip(&resident.offsets) {
            resident.buffer.write(offset, &product.weights)?;
        }
        resident.replicate()
    }

    /// Makes a repacked copy in which each q8_0 or q4_0 tensor is a plane of quants and a plane of
    /// scales.
    pub fn planar(&self, gpu: &Gpu, job: &Job) -> Result<Self> {
        let shapes = Vec::from_iter(job.shapes());
        let split = gpu.memory.function("split_planes")?;
        Self::filled(gpu, &shapes, job, |index, to| {
            let (shape, from) = (shapes[index], self.address(0, index));
            let (bytes, block_bytes) = (shape.stored_bytes(), shape.format.block_bytes);
            let (blocks, block_halves) = (bytes / block_bytes, block_bytes / 2);
            let grid = Grid::plain((bytes / 2).div_ceil(THREADS), THREADS);
            // SAFETY: these are the kernel's parameters, and it stays within the tensor in both
            // buffers, which wait for the stream before they are freed.
            unsafe { split.launch(grid, &[&from, &to, &blocks, &block_halves]) }
        })
    }

    /// Makes the weights on the device. `fill(index, address)` writes the weights of product `index`.
    pub fn filled(
        gpu: &Gpu,
        shapes: &[Shape],
        job: &Job,
        fill: impl Fn(usize, u64) -> Result<()>,
    ) -> Result<Self> {
        let resident = Self::allocate(gpu, shapes, job)?;
        (0..shapes.len()).try_for_each(|index| fill(index, resident.address(0, index)))?;
        resident.replicate()
    }

    fn allocate(gpu: &Gpu, shapes: &[Shape], job: &Job) -> Result<Self> {
        let mut offsets = vec![0];
        for shape in shapes {
            let padded = shape.stored_bytes().next_multiple_of(ALIGNMENT) + ALIGNMENT;
            offsets.push(offsets[offsets.len() - 1] + padded);
        }
        let (len, free) = (offsets[shapes.len()], gpu.context.memory()?.0);
        let all = len + carried::copy_bytes(job);
        let (wanted_mb, free_mb) = (all / 1_000_000, free / 1_000_000);
        ensure!(
            all < free,
            Unsupported(format!(
                "needs {wanted_mb} MB; the device has {free_mb} free"
            ))
        );
        let in_a_graph = (MOST_LAUNCHES / job.launches()).max(1);
        let most = cold::room(free, all).min(in_a_graph);
        let of_mixers = job.mixers.iter().map(|mixer| mixer.read_bytes);
        let read: usize = shapes.iter().map(Shape::read_bytes).chain(of_mixers).sum();
        let pass = (job.launches(), read + job.stored_state_bytes());
        let ring = Ring::of_pass(job.cache, pass, gpu.info.cache_bytes, most);
        let buffer = Buffer::new(&gpu.context, ring.copies * len)?;
        if len > 0 {
            buffer.poison(len)?;
        }
        Ok(Self {
            carried: Carried::new(job, ring.copies, |len| Buffer::new(&gpu.context, len))?,
            buffer,
            offsets,
            ring,
            most_passes: if ring.short { ring.copies } else { in_a_graph },
        })
    }

    /// Fills the ring from its first copy.
    fn replicate(self) -> Result<Self> {
        self.buffer.spread(self.copy_bytes(), self.buffer.len())?;
        Ok(self)
    }

    fn copy_bytes(&self) -> usize {
        self.offsets[self.offsets.len() - 1]
    }

    /// The number of passes in one cycle through the ring, or `None` if the ring is short.
    pub fn lap(&self) -> Option<usize> {
        (!self.ring.short).then_some(self.ring.copies)
    }

    /// Where pass number `pass` finds the weights of a product.
    pub fn address(&self, pass: usize, product: usize) -> u64 {
        self.buffer
            .at(pass % self.ring.copies * self.copy_bytes() + self.offsets[product])
    }
}
