//! What the CPU device and its workloads share: the thread pool, and the means to keep weights cold.

use std::cell::{OnceCell, RefCell, RefMut};
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;

use super::cache::{self, LINE};
use super::pages::Pages;
use super::pool::{Member, Pool};
use super::rungs::read::typical;
use super::simd::{Isa, for_isa};
use crate::backend::cold;
use crate::support::substream;
use crate::system::{Processors, free_bytes};

/// The least size of the roof's buffer, whatever a virtual machine says of its cache.
const LEAST_ROOF_BYTES: usize = 256 << 20;

pub struct Machine {
    pub isa: Isa,
    pub cache_bytes: usize,
    pool: RefCell<Pool>,
    buffer: OnceCell<RefCell<RoofBuffer>>,
    /// Buffers kept from finished jobs. Faulting in new pages takes longer than timing a small tensor.
    spare: RefCell<Vec<Pages>>,
}

/// Random data, far larger than the last cache, that the readers move through.
pub struct RoofBuffer {
    pub pages: Pages,
    /// Where the last reader stopped.
    pub cursor: usize,
}

impl Machine {
    pub fn new(threads: usize, isa: Isa) -> Result<Self> {
        let processors = Processors::allowed()?;
        Ok(Self {
            isa,
            cache_bytes: cold::given_cache_bytes()?.unwrap_or(processors.cache_bytes()),
            pool: RefCell::new(Pool::new(threads, &processors.pin_order())?),
            buffer: OnceCell::new(),
            spare: RefCell::default(),
        })
    }

    pub fn pool(&self) -> RefMut<'_, Pool> {
        self.pool.borrow_mut()
    }

    pub fn cold_bytes(&self) -> usize {
        cold::cold_bytes(self.cache_bytes)
    }

    /// Runs `work` on the pool, with none of the bytes of `cold` in any cache.
    pub fn run_cold(&self, cold: &[&[u8]], work: impl Fn(&Member) + Sync) -> Result<Duration> {
        if !cache::CAN_FLUSH && !cold.is_empty() {
            self.evict()?;
        }
        self.pool().run(|member| {
            for bytes in cold {
                cache::flush(&bytes[member.share(bytes.len())]);
            }
            work(member);
        })
    }

    /// Empties the caches by reading all of the roof's buffer.
    pub fn evict(&self) -> Result<()> {
        let (buffer, isa) = (self.roof_buffer()?, self.isa);
        let bytes = &buffer.pages[..];
        let work = |member: &Member| for_isa!(isa, typical(&bytes[member.share(bytes.len())]));
        self.pool().run(work).map(drop)
    }

    pub fn roof_buffer(&self) -> Result<RefMut<'_, RoofBuffer>> {
        if let Some(buffer) = self.buffer.get() {
            return Ok(buffer.borrow_mut());
        }
        let pages = self.random_pages().context("cannot measure the roof")?;
        let buffer = RefCell::new(RoofBuffer { pages, cursor: 0 });
        Ok(self.buffer.get_or_init(|| buffer).borrow_mut())
    }

    fn random_pages(&self) -> Result<Pages> {
        let mut len = self.cold_bytes().max(LEAST_ROOF_BYTES);
        if cold::given_cache_bytes()?.is_some() {
            len = self.cold_bytes();
        } else if cache::CAN_FLUSH {
            // With flushing a smaller buffer is just as cold, and the weights need room too.
            len = len.min(free_bytes()? / 2).max(LEAST_ROOF_BYTES / 4) / LINE * LINE;
        }
        let mut pages = Pages::with_capacity(len)?;
        pages.grow(len)?;
        self.pool().fill(&mut pages, LINE, |first, part| {
            Rng::with_seed(substream(0, first as u64)).fill(part);
            cache::flush(part);
        })?;
        Ok(pages)
    }

    /// A buffer of at least this capacity, with any length and contents.
    pub fn take_pages(&self, capacity: usize) -> Result<Pages> {
        let mut spare = self.spare.borrow_mut();
        match spare.pop() {
            Some(pages) if pages.capacity() >= capacity => Ok(pages),
            _ => {
                spare.clear();
                Pages::with_capacity(capacity.max(self.cold_bytes()))
            }
        }
    }

    /// Keeps a buffer for the next job, unless it is a large one.
    pub fn return_pages(&self, pages: Pages) {
        if pages.len() <= self.cold_bytes() {
            self.spare.borrow_mut().push(pages);
        }
    }
}
