//! A job's weights, caches and states in ggml's buffers, in as many copies as the cold rule needs.

use std::cell::Cell;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::shared::Shared;
use crate::backend::carried::{self, Carried};
use crate::backend::cold::{self, FEWEST_LAUNCHES, HOST_GAP, Ring};
use crate::backend::cpu::CAN_FLUSH;
use crate::backend::{Job, Memory, Unsupported};
use crate::files::Identity;
use crate::llama::ggml::api::{Api, Tensor};
use crate::llama::ggml::tensor::{ALIGNMENT, Buffer, Context, Storage};
use crate::record::Cache;
use crate::step::{Operand, Product, Shape};
use crate::support::distinct;

/// The most products in one lap of the ring. On CUDA a lap is one graph, which takes time to capture.
const MOST_ON_DEVICE: usize = 3072;
const MOST_ON_HOST: usize = 16384;

/// A mixer has about as many nodes as this many products.
const MIXER_NODES: usize = 6;

/// On CUDA ggml reads a few rows at a time, even past a matrix's last row. In a model those bytes
/// are the next tensor's, but at the end of a buffer they can be an illegal address.
const ROWS_READ_TOGETHER: usize = 8;

/// The bytes per thread in a ring that is kept cold by flushing. That is enough for one sample.
const FLUSHED_BYTES: usize = 16 << 20;

/// A flushed ring is sized for at least this many threads. With few pages, placement moves the time more.
const FLUSHED_THREADS: usize = 6;

pub struct Weights {
    /// Whether [`Self::flush`] keeps the weights cold. A ring of ten caches takes seconds and
    /// gigabytes to fill on a server, which is too much for every worker restart in a comparison.
    pub is_flushed: bool,
    banks: Vec<Bank>,
    pub ring: Ring,
    pub carried: Carried<Buffer>,
    /// The next copy to read, for runs that go only part of the way round.
    cursor: Cell<usize>,
    /// The weights of every product in the first copy, then in the next, and so on.
    tensors: Vec<Tensor>,
    _context: Context,
    buffers: Vec<Vec<Buffer>>,
}

/// A key for the contents of a [`Weights`]. Jobs on the same dense tensors share it at any batch size.
#[derive(PartialEq)]
pub struct Upload {
    cache: Cache,
    storages: Vec<Storage>,
    /// For each product: its shape for one token, the matrices that it reads, and its bytes.
    products: Vec<(Shape, Vec<u32>, Identity)>,
    carried: Vec<Operand>,
}

impl Upload {
    pub fn of(job: &Job, storages: &[Storage]) -> Self {
        let describe = |product: &Product| {
            let read = distinct(product.chosen.iter().copied());
            (product.shape.in_batch(1), read, product.weights.identity())
        };
        Self {
            cache: job.cache,
            storages: storages.to_vec(),
            products: job.products.iter().map(describe).collect(),
            carried: (job
                .mixers
                .iter()
                .flat_map(|own| own.step.carried())
                .cloned())
            .collect(),
        }
    }

    pub fn is_of_files(&self) -> bool {
        (self.products.iter()).all(|(.., (file, _))| file.is_some())
    }
}

/// The weights of one copy that share a buffer, and so a storage.
struct Bank {
    storage: Storage,
    /// The bytes from one copy to the next.
    stride: usize,
    /// The parts of a copy that a pass reads.
    read: Vec<Range<usize>>,
}

impl Weights {
    /// Uploads each product's weights once, and makes the ring's other copies from that upload.
    pub fn new(shared: &Shared, job: &Job, storages: &[Storage]) -> Result<Self> {
        let (api, plain) = (shared.engine.api, shared.engine.plain);
        let (banks, places) = lay_out(api, &job.products, storages)?;
        let is_flushed = job.is_brief && CAN_FLUSH && shared.threads.is_some();
        let ring = size_ring(shared, job, &banks, is_flushed)?;
        let in_a_buffer = |bank: &Bank| (bank.storage.most_bytes(api) / bank.stride).max(1);
        let mut buffers = Vec::new();
        for bank in &banks {
            let buffer = |first: usize| {
                let copies = in_a_buffer(bank).min(ring.copies - first);
                Buffer::for_weights(api, bank.storage, bank.stride * copies)
            };
            let firsts = (0..ring.copies).step_by(in_a_buffer(bank));
            buffers.push(firsts.map(buffer).collect::<Result<Vec<_>>>()?);
        }

        let context = Context::new(api, ring.copies * places.len(), 0)?;
        let mut tensors = Vec::new();
        for copy in 0..ring.copies {
            for (index, (product, &(bank, offset))) in job.products.iter().zip(&places).enumerate()
            {
                let (each, own) = (in_a_buffer(&banks[bank]), &banks[bank]);
                let (buffer, start) = (&buffers[bank][copy / each], copy % each * own.stride);
                let tensor = buffer.place(context.weights(product.shape), start + offset);
                if copy == 0 {
                    buffer.upload(tensor, &product.weights);
                } else if !own.storage.on_host {
                    // A device may keep a tensor in a layout of its own, so copy tensors and not bytes.
                    buffer.copy(tensors[index], tensor);
                }
                tensors.push(tensor);
            }
        }
        for (bank, buffers) in banks.iter().zip(&buffers) {
            if bank.storage.on_host {
                buffers[0].replicate(bank.stride, ring.copies, &bank.read);
            }
        }
        Ok(Self {
            carried: Carried::new(job, ring.copies, |len| Buffer::new(api, plain, len))?,
            ring,
            cursor: Cell::new(0),
            tensors,
            _context: context,
            is_flushed,
            banks,
            buffers,
        })
    }

    /// The weights of each product in pass number `pass`, counted from the start of the ring.
    pub fn of_pass(&self, pass: usize) -> &[Tensor] {
        let products = self.tensors.len() / self.ring.copies;
        &self.tensors[pass % self.ring.copies * products..][..products]
    }

    /// Flushes the memory that these passes read out of all CPU caches.
    pub fn flush(&self, passes: Range<usize>) {
        for copy in passes.map(|pass| pass % self.ring.copies) {
            for (bank, buffers) in self.banks.iter().zip(&self.buffers) {
                let start = copy * bank.stride;
                for read in &bank.read {
                    buffers[0].flush(start + read.start..start + read.end);
                }
            }
            (self.carried.places(copy)).for_each(|(buffer, bytes)| buffer.flush(bytes));
        }
    }

    /// Has the next run start at the first copy.
    pub fn rewind(&self) {
        self.cursor.set(0);
    }

    /// Returns the next `count` passes, and moves the cursor past them. Workloads that share the
    /// ring share its cursor, so that none reads what another has just read.
    pub fn advance(&self, count: usize) -> Range<usize> {
        let start = self.cursor.get();
        self.cursor.set((start + count) % self.ring.copies);
        start..start + count
    }
}

/// A product's bank, and its offset in each copy there.
type Place = (usize, usize);

fn lay_out(
    api: &'static Api,
    products: &[Product],
    storages: &[Storage],
) -> Result<(Vec<Bank>, Vec<Place>)> {
    let context = Context::new(api, products.len(), 0)?;
    let (mut banks, mut places) = (Vec::<Bank>::new(), Vec::new());
    for (product, &storage) in products.iter().zip(storages) {
        let shape = product.shape;
        let bytes = storage.bytes_of(api, context.weights(shape));
        let spare_rows = match storage.on_host {
            true => 0,
            false => shape.rows.next_multiple_of(ROWS_READ_TOGETHER) - shape.rows,
        };
        let taken = bytes + spare_rows * shape.row_bytes();
        let room = storage.most_bytes(api).saturating_sub(taken + ALIGNMENT);
        let index = banks
            .iter()
            .position(|bank| bank.storage == storage && bank.stride <= room)
            .unwrap_or_else(|| {
                banks.push(Bank {
                    storage,
                    stride: if storage.on_host { HOST_GAP } else { 0 },
                    read: Vec::new(),
                });
                banks.len() - 1
            });
        let bank = &mut banks[index];
        let start = bank.stride;
        if bytes == shape.stored_bytes() {
            let matrix = |index: u32| start + index as usize * shape.matrix_bytes();
            let read = product.matrices().into_iter();
            bank.read
                .extend(read.map(|(index, _)| matrix(index)..matrix(index + 1)));
        } else {
            bank.read.push(start..start + bytes);
        }
        bank.stride += taken.next_multiple_of(ALIGNMENT);
        places.push((index, start));
    }
    Ok((banks, places))
}

fn size_ring(memory: &Shared, job: &Job, banks: &[Bank], is_flushed: bool) -> Result<Ring> {
    let copy_bytes = banks.iter().map(|bank| bank.stride).sum::<usize>() + carried::copy_bytes(job);
    let free = memory.free_bytes()?;
    let on_host = memory.engine.plain.on_host;
    let most_products = if on_host {
        MOST_ON_HOST
    } else {
        MOST_ON_DEVICE
    };
    let (size, cache_bytes) = (
        job.products.len() + MIXER_NODES * job.mixers.len(),
        memory.cache_bytes(),
    );
    let in_a_graph = (most_products / size).max(FEWEST_LAUNCHES);
    let mut most = cold::room(free, copy_bytes).min(in_a_graph);
    let pass_bytes = job.read_bytes() + job.stored_state_bytes();
    if let Some(threads) = memory.threads.as_ref().filter(|_| is_flushed) {
        let bytes = (threads.count as usize).max(FLUSHED_THREADS) * FLUSHED_BYTES;
        most = most.min(1 + bytes.div_ceil(pass_bytes.max(1)));
    }
    let mut ring = Ring::of_pass(job.cache, (job.launches(), pass_bytes), cache_bytes, most);
    if ring.short && pass_bytes < cold::cold_bytes(cache_bytes) {
        // The untimed lead-in would leave a lone copy in the cache.
        ring.copies = ring.copies.max(2);
    }
    let (needed, free) = ((ring.copies * copy_bytes).div_ceil(1 << 20), free >> 20);
    ensure!(
        needed <= free,
        Unsupported(format!("no room: needs {needed} MiB, and {free} are free"))
    );
    Ok(ring)
}
