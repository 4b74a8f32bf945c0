//! A buffer far larger than any cache, and products that only serve to read it.

use anyhow::Result;

use super::api::Handle;
use super::engine::{Engine, Queue};
use super::tensor::{ALIGNMENT, Buffer, Context};
use crate::matrix::Shape;
use crate::quant::Format;

/// What is uploaded, and then repeated on the device.
const PATTERN_BYTES: usize = 1 << 20;

/// The largest tensor that every Vulkan device takes.
const MOST_MATRIX_BYTES: usize = 128 << 20;

pub struct Scan {
    buffer: Buffer,
    bytes: usize,
}

/// Independent products that together read a [`Scan`] once.
pub struct Reader {
    graph: Handle,
    _context: Context,
    _vectors: Buffer,
}

impl Scan {
    pub fn new(engine: &Engine, bytes: usize) -> Result<Self> {
        let bytes = bytes.next_multiple_of(PATTERN_BYTES);
        let buffer = Buffer::for_weights(engine.api, engine.plain, bytes)?;
        // Random, so that nothing can compress it, and a normal number in every float type.
        let mut rng = fastrand::Rng::with_seed(0);
        let word = |_| rng.u32(..) & 0x83ff_83ff | 0x3800_3800;
        buffer.write(&Vec::from_iter((0..PATTERN_BYTES / 4).map(word)))?;
        let all = std::slice::from_ref(&(0..PATTERN_BYTES));
        buffer.replicate(PATTERN_BYTES, bytes / PATTERN_BYTES, all)?;
        Ok(Self { buffer, bytes })
    }

    /// Takes the buffer for matrices of a float type whose rows, of `cols`, divide a mebibyte.
    pub fn reader(&self, engine: &Engine, format: &'static Format, cols: usize) -> Result<Reader> {
        let starts = (0..self.bytes).step_by(MOST_MATRIX_BYTES);
        let shape = |start: usize| {
            let bytes = MOST_MATRIX_BYTES.min(self.bytes - start);
            Shape::dense(format, bytes / format.row_bytes(cols), cols)
        };
        let (count, stride) = (
            starts.len(),
            (4 * shape(0).rows).next_multiple_of(ALIGNMENT),
        );
        let context = Context::new(engine.api, 2 * count + 1, 2 * count + 1)?;
        let vectors = Buffer::new(engine.api, engine.plain, 4 * cols + count * stride)?;
        vectors.write(&vec![0.5_f32.to_bits(); cols])?;
        let x = vectors.place(context.input(shape(0)), 0);
        let product = |(index, start): (usize, usize)| {
            let weights = self.buffer.place(context.weights(shape(start)), start);
            vectors.place(context.product(weights, x, None), 4 * cols + index * stride)
        };
        let products = Vec::from_iter(starts.enumerate().map(product));
        Ok(Reader {
            graph: context.graph(2 * count + 1, &products),
            _context: context,
            _vectors: vectors,
        })
    }
}

impl Reader {
    /// Reads the buffer this many times, and waits until that is done.
    pub fn read(&self, queue: &Queue, passes: usize) -> Result<()> {
        let result = (0..passes).try_for_each(|_| queue.compute(self.graph));
        queue.finish();
        result
    }
}
