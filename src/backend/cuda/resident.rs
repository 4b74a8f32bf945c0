//! A job's weights in device memory, in enough copies to keep every launch cold.

use anyhow::{Result, ensure};

use super::driver::{Buffer, Grid};
use super::gpu::{Gpu, THREADS};
use crate::backend::{FEWEST_LAUNCHES_IN_RING, Job, Unsupported};
use crate::matrix::Shape;
use crate::record::Cache;

/// The share of the free memory that one layout's copies may take, so that rivals have room.
const RING_SHARE: f64 = 0.3;

/// The most launches in a sample. A graph of more takes longer to build than to run.
const MOST_LAUNCHES: usize = 2048;

/// Of each tensor; also the least NaN after it.
const ALIGNMENT: usize = 256;

/// How many copies there are, and so how many passes a sample may make.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Ring {
    copies: usize,
    most_passes: usize,
    /// Whether going round it keeps every pass cold.
    endless: bool,
}

impl Ring {
    /// For passes of `launches` launches that read `read_bytes`, with room for `room` copies.
    ///
    /// L2 is emptied before each sample. A sample may go round the ring only if that takes
    /// `cold_bytes` of traffic; in a smaller ring it reads each copy once at most.
    fn cold(launches: usize, read_bytes: usize, cold_bytes: usize, room: usize) -> Self {
        let most_passes = (MOST_LAUNCHES / launches).max(1);
        let whole = cold_bytes
            .div_ceil(read_bytes)
            .max(FEWEST_LAUNCHES_IN_RING.div_ceil(launches));
        let copies = whole.min(most_passes).min(room);
        Self {
            copies,
            most_passes: if copies == whole { most_passes } else { copies },
            endless: copies == whole,
        }
    }
}

pub struct Resident {
    buffer: Buffer,
    /// Of each product within a copy, and then the length of a copy.
    offsets: Vec<usize>,
    ring: Ring,
}

impl Resident {
    /// The weights as ggml lays them out.
    pub fn upload(gpu: &Gpu, job: &Job) -> Result<Self> {
        let resident = Self::allocate(gpu, &Vec::from_iter(job.shapes()), job.cache)?;
        for (product, &offset) in job.products.iter().zip(&resident.offsets) {
            resident.buffer.write(offset, &product.weights)?;
        }
        resident.replicate()
    }

    /// The same weights with each q8_0 and q4_0 tensor as a plane of quants and a plane of scales.
    pub fn planar(&self, gpu: &Gpu, job: &Job) -> Result<Self> {
        let shapes = Vec::from_iter(job.shapes());
        let split = gpu.memory.function("split_planes")?;
        Self::filled(gpu, &shapes, job.cache, |index, to| {
            let (shape, from) = (shapes[index], self.address(0, index));
            let (bytes, block_bytes) = (shape.stored_bytes(), shape.format.block_bytes);
            let (blocks, block_halves) = (bytes / block_bytes, block_bytes / 2);
            let grid = Grid::plain((bytes / 2).div_ceil(THREADS), THREADS);
            // SAFETY: these are the kernel's parameters, and it stays within the tensor in both
            // buffers, which wait for the stream before they are freed.
            unsafe { split.launch(grid, &[&from, &to, &blocks, &block_halves]) }
        })
    }

    /// Weights that are made on the device: `fill` writes the product of an index to an address.
    pub fn filled(
        gpu: &Gpu,
        shapes: &[Shape],
        cache: Cache,
        fill: impl Fn(usize, u64) -> Result<()>,
    ) -> Result<Self> {
        let resident = Self::allocate(gpu, shapes, cache)?;
        (0..shapes.len()).try_for_each(|index| fill(index, resident.address(0, index)))?;
        resident.replicate()
    }

    fn allocate(gpu: &Gpu, shapes: &[Shape], cache: Cache) -> Result<Self> {
        let mut offsets = vec![0];
        for shape in shapes {
            let padded = shape.stored_bytes().next_multiple_of(ALIGNMENT) + ALIGNMENT;
            offsets.push(offsets[offsets.len() - 1] + padded);
        }
        let (len, free) = (offsets[shapes.len()], gpu.context.memory()?.0);
        let (wanted_mb, free_mb) = (len / 1_000_000, free / 1_000_000);
        ensure!(
            len < free,
            Unsupported(format!(
                "needs {wanted_mb} MB; the device has {free_mb} free"
            ))
        );
        let room = ((free as f64 * RING_SHARE) as usize / len).max(1);
        let read_bytes = shapes.iter().map(Shape::read_bytes).sum();
        let ring = match cache {
            Cache::Cold => Ring::cold(shapes.len(), read_bytes, gpu.cold_bytes(), room),
            Cache::Hot => Ring {
                copies: 1,
                most_passes: (MOST_LAUNCHES / shapes.len()).max(1),
                endless: false,
            },
        };
        let buffer = Buffer::new(&gpu.context, ring.copies * len)?;
        buffer.poison(len)?;
        Ok(Self {
            buffer,
            offsets,
            ring,
        })
    }

    /// Fills the ring from its first copy, doubling.
    fn replicate(self) -> Result<Self> {
        let mut filled = self.copy_bytes();
        while filled < self.buffer.len() {
            let len = filled.min(self.buffer.len() - filled);
            self.buffer.repeat(len, filled)?;
            filled += len;
        }
        Ok(self)
    }

    fn copy_bytes(&self) -> usize {
        self.offsets[self.offsets.len() - 1]
    }

    pub fn most_passes(&self) -> usize {
        self.ring.most_passes
    }

    /// The passes in one round of the ring, if rounds without end all stay cold.
    pub fn lap(&self) -> Option<usize> {
        self.ring.endless.then_some(self.ring.copies)
    }

    /// Where pass number `pass` finds the weights of a product.
    pub fn address(&self, pass: usize, product: usize) -> u64 {
        self.buffer
            .at(pass % self.ring.copies * self.copy_bytes() + self.offsets[product])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COLD: usize = 500 << 20;

    #[test]
    fn no_sample_meets_a_copy_twice_within_the_cold_distance() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let (launches, room) = (1 << rng.u32(..13), 1 << rng.u32(..16));
            let read_bytes = 18 << rng.u32(..30);
            let ring = Ring::cold(launches, read_bytes, COLD, room);
            assert!((1..=room).contains(&ring.copies) && ring.most_passes >= 1);
            if ring.most_passes > ring.copies || ring.endless {
                assert!(ring.copies * read_bytes >= COLD && ring.copies * launches >= 6);
            }
        }
    }

    #[test]
    fn a_large_token_needs_one_copy_and_a_large_head_several() {
        assert_eq!(Ring::cold(225, 3700 << 20, COLD, 10).copies, 1);
        assert_eq!(Ring::cold(1, 295 << 20, COLD, 100).copies, 6);
    }
}
