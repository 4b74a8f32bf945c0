//! Memory far larger than any cache, and graphs that only serve to read it.

use anyhow::{Context as _, Result, ensure};

use crate::backend::Unsupported;
use crate::llama::ggml::api::{Handle, TYPE_F32, Tensor};
use crate::llama::ggml::engine::{Engine, Queue};
use crate::llama::ggml::tensor::{ALIGNMENT, Buffer, Context};
use crate::quant::Format;
use crate::step::Shape;

/// The size of the random pattern that is repeated to fill the buffers.
const PATTERN_BYTES: usize = 1 << 20;

/// The largest tensor that every Vulkan device takes.
pub const SMALL_MATRIX_BYTES: usize = 128 << 20;

/// Buffers of one size, each read as a matrix.
pub struct Scan {
    buffers: Vec<Buffer>,
    each: usize,
    /// Each buffer as a vector of floats.
    wholes: Vec<Tensor>,
    _context: Context,
}

/// What a reader does with each row.
#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Product,
    Sum,
}

/// A way to read a scan: the operation, the float type that its bytes are read as, and the row length.
pub type Read = (Work, &'static Format, usize);

/// A graph of passes over a [`Scan`]. A device may run the nodes of one pass side by side, but the
/// next pass writes the same results, and so must wait.
pub struct Reader {
    graph: Handle,
    _context: Context,
    _vectors: Buffer,
}

impl Scan {
    pub fn new(engine: &Engine, bytes: usize, matrix_bytes: usize) -> Result<Self> {
        let count = bytes.div_ceil(matrix_bytes).next_multiple_of(2);
        let each = bytes.div_ceil(count).next_multiple_of(PATTERN_BYTES);
        let buffer = |_| Buffer::for_weights(engine.api, engine.plain, each);
        let buffers: Vec<Buffer> = (0..count).map(buffer).collect::<Result<_>>()?;
        let context = Context::new(engine.api, count, 0)?;
        let whole = |buffer: &Buffer| buffer.place(context.tensor(TYPE_F32, [each / 4, 1, 1]), 0);
        let wholes = Vec::from_iter(buffers.iter().map(whole));

        // Random bits that nothing can compress, masked to be normal numbers in every float type.
        let mut rng = fastrand::Rng::with_seed(0);
        let word = |_| rng.u32(..) & 0x83ff_83ff | 0x3800_3800;
        let pattern = Vec::from_iter((0..PATTERN_BYTES / 4).map(word));
        buffers[0].fill(&pattern)?;
        for (buffer, &whole) in buffers.iter().zip(&wholes).skip(1) {
            buffer.copy(wholes[0], whole);
        }
        Ok(Self {
            buffers,
            each,
            wholes,
            _context: context,
        })
    }

    pub fn bytes(&self) -> usize {
        self.buffers.len() * self.each
    }

    /// Copies half of the buffers over the other half, and waits until that is done.
    pub fn copy(&self) {
        for (pair, buffers) in self.wholes.chunks(2).zip(self.buffers.chunks(2)) {
            buffers[1].copy(pair[0], pair[1]);
        }
    }

    /// Builds a graph that reads all buffers `passes` times. A row's size must divide a mebibyte.
    pub fn reader(
        &self,
        engine: &Engine,
        (work, format, cols): Read,
        passes: usize,
    ) -> Result<Reader> {
        engine.knows(format)?;
        let shape = Shape::dense(format, self.each / format.row_bytes(cols), cols);
        let stride = (4 * shape.rows).next_multiple_of(ALIGNMENT);
        let (count, lacking) = (self.buffers.len(), || Unsupported("no such read".into()));
        let size = 2 * count * passes + 1;
        let context = Context::new(engine.api, size, size)?;
        let vectors = Buffer::new(engine.api, engine.plain, 4 * cols + count * stride)?;
        vectors.write(&vec![0.5_f32.to_bits(); cols])?;
        let x = vectors.place(context.input(shape), 0);
        let mut nodes = Vec::new();
        for (index, buffer) in self.buffers.iter().enumerate().cycle().take(count * passes) {
            let matrix = buffer.place(context.weights(shape), 0);
            let node = match work {
                Work::Product => context.product(matrix, x, None),
                Work::Sum => {
                    let sum_rows = engine.api.sum_rows.with_context(lacking)?;
                    // SAFETY: the context and the tensor are live.
                    unsafe { sum_rows(context.raw, matrix) }
                }
            };
            ensure!(engine.supports(node), lacking());
            nodes.push(vectors.place(node, 4 * cols + index * stride));
        }
        Ok(Reader {
            graph: context.graph(size, &nodes),
            _context: context,
            _vectors: vectors,
        })
    }
}

impl Reader {
    /// Computes the graph, and waits until it is done.
    pub fn read(&self, queue: &Queue) -> Result<()> {
        let result = queue.compute(self.graph);
        queue.finish();
        result
    }
}
