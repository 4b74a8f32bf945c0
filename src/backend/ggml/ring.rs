//! A job's weights in ggml's buffers, in as many copies as the cold rule needs.

use std::cell::Cell;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::api::Api;
use super::tensor::{ALIGNMENT, Buffer, Context, Storage, Tensor};
use crate::backend::{COLD_CACHES, Device, FEWEST_LAUNCHES_IN_RING, HOST_GAP, Job, Unsupported};
use crate::matrix::Product;
use crate::record::Cache;

/// The most products in a lap. On CUDA a lap is one graph, which takes time to capture.
const MOST_ON_CUDA: usize = 3072;
const MOST_ON_HOST: usize = 16384;

/// How many copies there are, and whether going round them is enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub copies: usize,
    /// The ring is too short to be cold: a run must evict first, and read no copy twice.
    pub short: bool,
}

impl Extent {
    /// For passes of `read_bytes`, where no more than `most` copies can be had.
    fn cold(read_bytes: usize, cache_bytes: usize, most: usize) -> Self {
        let needed = (COLD_CACHES * cache_bytes).div_ceil(read_bytes.max(1));
        let vast = read_bytes >= 2 * COLD_CACHES * cache_bytes;
        let wanted = if vast {
            1
        } else {
            needed.max(FEWEST_LAUNCHES_IN_RING)
        };
        Self {
            copies: wanted.min(most),
            short: most < needed,
        }
    }
}

pub struct Ring {
    pub extent: Extent,
    /// The next copy to read, for runs that go only part of the way round.
    cursor: Cell<usize>,
    /// Every product of one copy, then of the next.
    tensors: Vec<Tensor>,
    _context: Context,
    _buffers: Vec<Buffer>,
}

/// The weights of one copy that share a storage, and so a buffer.
struct Bank {
    storage: Storage,
    /// From one copy to the next.
    stride: usize,
    /// The parts of a copy that a pass reads.
    read: Vec<Range<usize>>,
}

impl Ring {
    /// Uploads each product once, to its storage, and copies it there.
    pub fn new(
        api: &'static Api,
        device: &dyn Device,
        job: &Job,
        storages: &[Storage],
    ) -> Result<Self> {
        let (banks, places) = lay_out(api, &job.products, storages)?;
        let extent = extent(device, job, &banks)?;
        let buffer =
            |bank: &Bank| Buffer::for_weights(api, bank.storage, bank.stride * extent.copies);
        let buffers: Vec<Buffer> = banks.iter().map(buffer).collect::<Result<_>>()?;

        let context = Context::new(api, extent.copies * places.len(), 0)?;
        let mut tensors = Vec::new();
        for copy in 0..extent.copies {
            for (product, &(bank, offset)) in job.products.iter().zip(&places) {
                let offset = copy * banks[bank].stride + offset;
                let tensor = buffers[bank].place(context.weights(product.shape), offset);
                if copy == 0 {
                    buffers[bank].upload(tensor, &product.weights);
                }
                tensors.push(tensor);
            }
        }
        for (bank, buffer) in banks.iter().zip(&buffers) {
            buffer.replicate(bank.stride, extent.copies, &bank.read)?;
        }
        Ok(Self {
            extent,
            cursor: Cell::new(0),
            tensors,
            _context: context,
            _buffers: buffers,
        })
    }

    /// The weights of each product, for a pass that counts from the start of the ring.
    pub fn weights(&self, pass: usize) -> &[Tensor] {
        let products = self.tensors.len() / self.extent.copies;
        &self.tensors[pass % self.extent.copies * products..][..products]
    }

    /// The next `count` passes. Workloads that share the ring share its cursor, so that none
    /// reads what another has just read.
    pub fn advance(&self, count: usize) -> Range<usize> {
        let start = self.cursor.get();
        self.cursor.set((start + count) % self.extent.copies);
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
        let index = banks
            .iter()
            .position(|bank| bank.storage == storage)
            .unwrap_or_else(|| {
                banks.push(Bank {
                    storage,
                    stride: if storage.on_host { HOST_GAP } else { 0 },
                    read: Vec::new(),
                });
                banks.len() - 1
            });
        let (bank, shape) = (&mut banks[index], product.shape);
        let (start, bytes) = (bank.stride, storage.bytes_of(api, context.weights(shape)));
        if bytes == shape.stored_bytes() {
            let matrix = |index: u32| start + index as usize * shape.matrix_bytes();
            bank.read.extend(
                product
                    .chosen
                    .iter()
                    .map(|&index| matrix(index)..matrix(index + 1)),
            );
        } else {
            bank.read.push(start..start + bytes);
        }
        bank.stride += bytes.next_multiple_of(ALIGNMENT);
        places.push((index, start));
    }
    Ok((banks, places))
}

fn extent(device: &dyn Device, job: &Job, banks: &[Bank]) -> Result<Extent> {
    let copy_bytes: usize = banks.iter().map(|bank| bank.stride).sum();
    let free = device.free_bytes()?;
    let on_host = banks.iter().any(|bank| bank.storage.on_host);
    let most_products = if on_host { MOST_ON_HOST } else { MOST_ON_CUDA };
    // Half of the memory is left for rivals that are staged later.
    let most = (free / 2 / copy_bytes)
        .min((most_products / job.products.len()).max(FEWEST_LAUNCHES_IN_RING));
    let mut extent = match job.cache {
        Cache::Cold => Extent::cold(job.read_bytes(), device.info().cache_bytes, most.max(1)),
        Cache::Hot => Extent {
            copies: 1,
            short: false,
        },
    };
    if extent.short {
        // One of them is for the untimed lead-in.
        extent.copies = extent.copies.max(2);
    }
    let (needed, free) = ((extent.copies * copy_bytes).div_ceil(1 << 20), free >> 20);
    ensure!(
        needed <= free,
        Unsupported(format!("no room: needs {needed} MiB, and {free} are free"))
    );
    Ok(extent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_spans_ten_caches_or_says_that_it_is_short() {
        let extent = |read_bytes, most| {
            let Extent { copies, short } = Extent::cold(read_bytes, 50, most);
            (copies, short)
        };
        assert_eq!(extent(9, 1000), (56, false));
        assert_eq!(extent(295, 1000), (6, false));
        assert_eq!(extent(295, 3), (3, false));
        assert_eq!(extent(3600, 1000), (1, false));
        assert_eq!(extent(1, 100), (100, true));
    }
}
