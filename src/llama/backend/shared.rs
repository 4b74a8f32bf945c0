//! What the back end shares with its workloads: the device, its threads and its memory.

use std::cell::{OnceCell, RefCell};

use anyhow::Result;

use super::scan::{Reader, SMALL_MATRIX_BYTES, Scan, Work};
use super::warm_up::WarmUp;
use crate::backend::{Memory, cold};
use crate::llama::ggml::engine::{Engine, Queue};
use crate::llama::ggml::peer::Seen;
use crate::llama::ggml::threads::Threads;
use crate::quant::F32;
use crate::system;

pub struct Shared {
    pub engine: Engine,
    /// ggml's thread pool, if the device is the CPU.
    pub threads: Option<Threads>,
    pub seen: RefCell<Seen>,
    /// The size of the last-level cache, which ggml does not report.
    cache_bytes: usize,
    eviction: OnceCell<(Queue, Reader, Scan)>,
    warm_up: RefCell<Option<WarmUp>>,
}

impl Shared {
    pub fn new(engine: Engine, threads: Option<usize>, cache_bytes: usize) -> Result<Self> {
        let start = |count| Threads::start(engine.libraries.backend, count);
        // The query creates a GPU's context now, while other workers are creating theirs.
        engine.memory();
        Ok(Self {
            threads: threads.map(start).transpose()?,
            engine,
            seen: RefCell::default(),
            cache_bytes,
            eviction: OnceCell::new(),
            warm_up: RefCell::default(),
        })
    }

    pub fn queue(&self) -> Result<Queue> {
        let queue = self.engine.queue()?;
        self.threads.iter().for_each(|pool| pool.serve(&queue));
        Ok(queue)
    }

    pub fn raise_clocks(&self) -> Result<()> {
        match &mut *self.warm_up.borrow_mut() {
            _ if !self.engine.is_other() => {}
            Some(warm_up) => warm_up.repeat()?,
            none => *none = Some(WarmUp::new(&self.engine, self.cache_bytes)?),
        }
        Ok(())
    }

    pub fn rest(&self) {
        self.threads.iter().for_each(Threads::rest);
    }
}

impl Memory for Shared {
    fn cache_bytes(&self) -> usize {
        self.cache_bytes
    }

    fn free_bytes(&self) -> Result<usize> {
        match self.engine.plain.on_host {
            true => system::free_bytes(),
            false => Ok(self.engine.memory().0),
        }
    }

    fn evict(&self) -> Result<()> {
        if self.eviction.get().is_none() {
            let bytes = cold::cold_bytes(self.cache_bytes);
            let scan = Scan::new(&self.engine, bytes, SMALL_MATRIX_BYTES)?;
            let reader = scan.reader(&self.engine, (Work::Product, &F32, 4096), 1)?;
            _ = self.eviction.set((self.queue()?, reader, scan));
        }
        let (queue, reader, _) = self.eviction.get().expect("it has been made");
        reader.read(queue)
    }
}
