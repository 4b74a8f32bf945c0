//! Owners of ggml's contexts and buffers.
//!
//! A [`Tensor`] is a bare pointer, as in ggml: whoever keeps one also keeps the [`Context`] that
//! made it and the [`Buffer`] that it lies in. ggml checks shapes and bounds itself, and aborts.

use std::cell::Cell;
use std::ops::Range;

use anyhow::{Context as _, Result, ensure};
use rayon::prelude::*;

use super::api::{Api, Handle, InitParams, TYPE_F32, TYPE_I32, Tensor, USAGE_WEIGHTS};
use crate::backend::Unsupported;
use crate::backend::carried::Store;
use crate::step::Shape;
use crate::system::{HUGE_PAGE, advise_huge_pages};

/// Bytes that every tensor is aligned to: a multiple of what any back end asks.
pub const ALIGNMENT: usize = 256;

/// The lengths of a product's x, which for each token has one vector, or one for each expert.
pub fn x_lengths(shape: Shape) -> [usize; 3] {
    let vectors = shape.x_len() / shape.cols / shape.batch;
    match shape.is_routed() {
        true => [shape.cols, vectors, shape.batch],
        false => [shape.cols, shape.batch, vectors],
    }
}

/// Descriptions of tensors and graphs, without their data.
pub struct Context {
    api: &'static Api,
    pub raw: Handle,
    /// The `ggml_gallocr_t` that holds the nodes' memory, if any. It is freed with the context.
    pub allocator: Cell<Option<Handle>>,
}

impl Context {
    /// Makes a context with room for this many tensors, and for a graph of `graph_size` nodes.
    pub fn new(api: &'static Api, tensors: usize, graph_size: usize) -> Result<Self> {
        // SAFETY: ggml allocates the pool itself, and a context is only asked if there is one.
        unsafe {
            let mem_size =
                tensors * (api.tensor_overhead)() + (api.graph_overhead_custom)(graph_size, false);
            let raw = (api.init)(InitParams {
                mem_size,
                mem_buffer: std::ptr::null_mut(),
                no_alloc: true,
            });
            ensure!(!raw.is_null(), "ggml could not make a context");
            ensure!(
                (api.get_no_alloc)(raw) && (api.get_mem_size)(raw) >= mem_size,
                "cannot establish the layout of ggml_init_params: a context is not as it was asked for"
            );
            Ok(Self {
                api,
                raw,
                allocator: Cell::new(None),
            })
        }
    }

    pub fn weights(&self, shape: Shape) -> Tensor {
        self.tensor(shape.format.id, [shape.cols, shape.rows, shape.stored()])
    }

    pub fn input(&self, shape: Shape) -> Tensor {
        self.tensor(TYPE_F32, x_lengths(shape))
    }

    /// The list of each token's experts, if the product is routed.
    pub fn ids(&self, shape: Shape) -> Option<Tensor> {
        shape
            .is_routed()
            .then(|| self.tensor(TYPE_I32, [shape.used(), shape.batch, 1]))
    }

    pub fn tensor(&self, type_id: u32, lengths: [usize; 3]) -> Tensor {
        let [cols, rows, matrices] = lengths.map(|length| length as i64);
        // SAFETY: the context is live.
        Tensor(unsafe { (self.api.new_tensor_3d)(self.raw, type_id, cols, rows, matrices) })
    }

    /// MUL_MAT, or with `ids` MUL_MAT_ID.
    pub fn product(&self, weights: Tensor, x: Tensor, ids: Option<Tensor>) -> Tensor {
        // SAFETY: the context and the tensors are live.
        Tensor(unsafe {
            match ids {
                Some(ids) => (self.api.mul_mat_id)(self.raw, weights.0, x.0, ids.0),
                None => (self.api.mul_mat)(self.raw, weights.0, x.0),
            }
        })
    }

    /// Makes a [`Self::product`] wait for `earlier`, by adding that as a source which no kernel
    /// reads. Call it once the graph is built, so that the graph's order and counts stay as they are.
    pub fn order_after(
        &self,
        product: Tensor,
        operands: [Tensor; 2],
        earlier: Tensor,
    ) -> Result<()> {
        /// The index of the first source after the weights, x and the expert ids.
        const UNUSED_SOURCE: usize = 3;
        // The sources have moved within the struct, so they are found by the first two.
        // SAFETY: the context holds a struct of pointers' alignment there, and the search ends
        // within it. ggml has always had more than four sources.
        unsafe {
            let words = product.0.cast::<Handle>();
            let mut places = 0..(self.api.tensor_overhead)() / size_of::<Handle>() - UNUSED_SOURCE;
            let holds = |&at: &usize| [0, 1].map(|i| *words.add(at + i)) == operands.map(|t| t.0);
            let unused = places.find(holds).map(|at| words.add(at + UNUSED_SOURCE));
            let unused = unused.filter(|&unused| (*unused).is_null());
            *unused.context(
                "cannot establish the layout of ggml_tensor: a product has no free source after \
                 its weights and x, by which to make it wait for the one before it",
            )? = earlier.0;
        }
        Ok(())
    }

    /// A graph that computes `nodes` in order.
    pub fn graph(&self, size: usize, nodes: &[Tensor]) -> Handle {
        // SAFETY: the context and the tensors are live.
        unsafe {
            let graph = (self.api.new_graph_custom)(self.raw, size, false);
            for node in nodes {
                (self.api.build_forward_expand)(graph, node.0);
            }
            graph
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: both are ours, and freed once.
        unsafe {
            (self.api.free)(self.raw);
            if let Some((free, allocator)) = self.api.gallocr_free.zip(self.allocator.get()) {
                free(allocator);
            }
        }
    }
}

/// One of ggml's buffer types: a kind of memory, and the layout that weights take in it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Storage {
    pub raw: Handle,
    pub on_host: bool,
}

impl Storage {
    /// The bytes that a tensor takes here, with any padding.
    pub fn bytes_of(self, api: &Api, tensor: Tensor) -> usize {
        // SAFETY: buffer types are never freed, and the tensor is live.
        unsafe { (api.backend_buft_get_alloc_size)(self.raw, tensor.0) }
    }

    /// The most bytes that a buffer should hold, unless one tensor is larger. For Vulkan it is a GiB.
    pub fn most_bytes(self, api: &Api) -> usize {
        let most = api.backend_buft_get_max_size.filter(|_| !self.on_host);
        // SAFETY: buffer types are never freed.
        let most = most.map_or(usize::MAX, |most| unsafe { most(self.raw) });
        most.saturating_sub(ALIGNMENT)
    }
}

/// Memory in which tensors are placed by hand.
pub struct Buffer {
    api: &'static Api,
    raw: Handle,
    start: *mut u8,
    len: usize,
    on_host: bool,
}

impl Buffer {
    pub fn new(api: &'static Api, storage: Storage, len: usize) -> Result<Self> {
        Self::aligned(api, storage, len, ALIGNMENT)
    }

    /// Makes a buffer marked as weights. On the host it gets huge pages, as qgemv's kernels and roof do.
    pub fn for_weights(api: &'static Api, storage: Storage, len: usize) -> Result<Self> {
        let page = if storage.on_host {
            HUGE_PAGE
        } else {
            ALIGNMENT
        };
        let buffer = Self::aligned(api, storage, len.next_multiple_of(page), page)?;
        // SAFETY: the buffer is live.
        unsafe { (api.backend_buffer_set_usage)(buffer.raw, USAGE_WEIGHTS) };
        if storage.on_host {
            advise_huge_pages(buffer.start, buffer.len);
        }
        Ok(buffer)
    }

    fn aligned(api: &'static Api, storage: Storage, len: usize, alignment: usize) -> Result<Self> {
        // SAFETY: buffer types are never freed.
        let raw = unsafe { (api.backend_buft_alloc_buffer)(storage.raw, len + alignment) };
        if raw.is_null() {
            let mib = len.div_ceil(1 << 20);
            return Err(Unsupported(format!("no room: ggml could not allocate {mib} MiB")).into());
        }
        // SAFETY: the buffer is live.
        let base = unsafe { (api.backend_buffer_get_base)(raw) };
        Ok(Self {
            api,
            raw,
            start: base.map_addr(|address| address.next_multiple_of(alignment)),
            len,
            on_host: storage.on_host,
        })
    }

    /// Gives a new tensor the memory at `offset`.
    pub fn place(&self, tensor: Tensor, offset: usize) -> Tensor {
        // SAFETY: both are live, and ggml checks that the tensor fits.
        unsafe {
            (self.api.backend_tensor_alloc)(self.raw, tensor.0, self.start.wrapping_add(offset))
        };
        tensor
    }

    /// Fills a tensor of this buffer. ggml repacks the weights if the buffer type does that.
    pub fn upload(&self, tensor: Tensor, bytes: &[u8]) {
        // SAFETY: the tensor is live, and ggml reads no more than the length given.
        unsafe { (self.api.backend_tensor_set)(tensor.0, bytes.as_ptr(), 0, bytes.len()) };
    }

    /// Overwrites the start of the buffer.
    pub fn write(&self, words: &[u32]) -> Result<()> {
        self.put(0, bytemuck::cast_slice(words))
    }

    /// Fills a buffer whose length is a multiple of the pattern's.
    pub fn fill(&self, pattern: &[u32]) -> Result<()> {
        self.write(pattern)?;
        self.spread(size_of_val(pattern), self.len)
    }

    pub fn read(&self) -> Result<Vec<u32>> {
        Ok(bytemuck::pod_collect_to_vec(
            &self.get(0..self.len / 4 * 4)?,
        ))
    }

    /// Fills a tensor of this buffer from another of its shape, and waits until that is done.
    pub fn copy(&self, from: Tensor, to: Tensor) {
        // SAFETY: both tensors are live, and ggml checks that they are alike.
        unsafe { (self.api.backend_tensor_copy)(from.0, to.0) };
    }

    /// Repeats the first `stride` bytes of a host buffer to make `copies` copies. Untouched pages
    /// cost nothing, so only the `needed` parts are written.
    pub fn replicate(&self, stride: usize, copies: usize, needed: &[Range<usize>]) {
        assert!(self.on_host && stride * copies <= self.len);
        // SAFETY: the memory is the host's and ours, and no graph is running.
        let all = unsafe { std::slice::from_raw_parts_mut(self.start, stride * copies) };
        let (first, rest) = all.split_at_mut(stride);
        // In order, so that the copies which are read first have left the caches by the end.
        rest.chunks_mut(stride).par_bridge().for_each(|copy| {
            for part in needed {
                copy[part.clone()].copy_from_slice(&first[part.clone()]);
            }
        });
    }

    /// Drops a stretch of a buffer in the host's memory from all caches.
    pub fn flush(&self, bytes: Range<usize>) {
        assert!(self.on_host && bytes.end <= self.len);
        // SAFETY: the memory is the host's and ours, and no graph is running.
        let all = unsafe { std::slice::from_raw_parts(self.start, self.len) };
        crate::backend::cpu::flush(&all[bytes]);
    }

    /// A stretch of the buffer as a tensor of floats.
    fn window(&self, context: &Context, offset: usize, bytes: usize) -> Tensor {
        self.place(context.tensor(TYPE_F32, [bytes / 4, 1, 1]), offset)
    }
}

impl Store for Buffer {
    fn put(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let context = Context::new(self.api, 1, 0)?;
        self.upload(self.window(&context, offset, bytes.len()), bytes);
        Ok(())
    }

    fn get(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let (context, mut bytes) = (Context::new(self.api, 1, 0)?, vec![0; range.len()]);
        let window = self.window(&context, range.start, bytes.len());
        // SAFETY: the tensor is live, and ggml writes no more than the length given.
        unsafe { (self.api.backend_tensor_get)(window.0, bytes.as_mut_ptr(), 0, bytes.len()) };
        Ok(bytes)
    }

    fn repeat(&self, len: usize, offset: usize) -> Result<()> {
        let context = Context::new(self.api, 2, 0)?;
        let [from, to] = [0, offset].map(|offset| self.window(&context, offset, len));
        self.copy(from, to);
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it is ours, and freed once.
        unsafe { (self.api.backend_buffer_free)(self.raw) };
    }
}
