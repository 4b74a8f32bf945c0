//! The streams that measure a GPU's memory: readers of several designs, and a copy.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::driver::{Buffer, Graph, Grid};
use super::gpu::{Gpu, THREADS};
use crate::backend::carried::Store;
use crate::backend::{Stream, Timed};
use crate::record::Clock;

/// The bytes of one pass. A shorter read would spend a visible share of its time ramping up and down.
const STREAM_BYTES: usize = 4 << 30;

pub fn readers(gpu: &Rc<Gpu>, clock: Clock) -> Result<Vec<Stream>> {
    let data = Rc::new(random_data(gpu)?);
    let (sms, vectors) = (gpu.info.units, data.len() / 16);
    let flat = |loads: usize| vectors.div_ceil(loads * THREADS);
    let mut designs = vec![
        ("flat x1", "read1", flat(1)),
        ("flat x2", "read2", flat(2)),
        ("flat x4", "read4", flat(4)),
        ("flat x8", "read8", flat(8)),
        ("grid-stride x4", "read4", 8 * sms),
        ("grid-stride x8", "read8", 4 * sms),
    ];
    let hopper = gpu.arch.real >= 90;
    if hopper {
        designs.extend([
            ("bulk x2", "read_bulk", 2 * sms),
            ("bulk flat", "read_bulk", flat(8)),
        ]);
    }
    let reader = |(name, kernel, blocks): (&str, &str, usize)| {
        let (function, data) = (gpu.memory.function(kernel)?, Rc::clone(&data));
        // A fully resident grid would run beside the next pass from start to end, and the two would share
        // lines in L2. So only large grids overlap, since they meet the next pass only at their tail.
        let grid = Grid {
            overlap: hopper && blocks > 64 * sms,
            ..Grid::plain(blocks, THREADS)
        };
        // SAFETY: these are every reader's parameters, and the closure keeps the data alive.
        let pass = move || unsafe { function.launch(grid, &[&data.at(0), &vectors, &data.at(0)]) };
        let timed = Box::new(Reader {
            graph: None,
            pass,
            gpu: Rc::clone(gpu),
            clock,
        });
        let (name, bytes) = (name.to_owned(), 16 * vectors);
        Ok(Stream { name, bytes, timed })
    };
    designs.into_iter().map(reader).collect()
}

pub fn copier(gpu: &Rc<Gpu>, clock: Clock) -> Result<Stream> {
    let data = random_data(gpu)?;
    Ok(Stream {
        name: "copy".to_owned(),
        bytes: data.len(),
        timed: Box::new(Copier {
            passes: 1,
            gpu: Rc::clone(gpu),
            data,
            clock,
        }),
    })
}

fn random_data(gpu: &Gpu) -> Result<Buffer> {
    gpu.evict()?;
    let len = STREAM_BYTES.min(gpu.context.memory()?.0 / 4 * 3) >> 20 << 20;
    ensure!(
        len >= gpu.cold_bytes(),
        "too little device memory is free to measure the roof"
    );
    gpu.random(len)
}

/// Times a reader just as a kernel is timed: an eviction, then all the passes in one graph.
struct Reader<F> {
    graph: Option<Graph>,
    pass: F,
    gpu: Rc<Gpu>,
    clock: Clock,
}

impl<F: Fn() -> Result<()>> Timed for Reader<F> {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        let passes = || (0..wanted).try_for_each(|_| (self.pass)());
        self.graph = Some(Graph::capture(&self.gpu.context, passes)?);
        Ok(wanted)
    }

    fn run(&mut self) -> Result<Duration> {
        let graph = self.graph.as_ref().expect("the passes were set");
        self.gpu.evict()?;
        self.gpu.context.time(self.clock, || graph.launch())
    }
}

/// Copies one half of the data over the other. It uses no graph, since the driver copies more
/// slowly there.
struct Copier {
    passes: usize,
    gpu: Rc<Gpu>,
    data: Buffer,
    clock: Clock,
}

impl Timed for Copier {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.passes = wanted;
        Ok(wanted)
    }

    fn run(&mut self) -> Result<Duration> {
        let half = self.data.len() / 2;
        let copies = || (0..self.passes).try_for_each(|_| self.data.repeat(half, half));
        self.gpu.evict()?;
        self.gpu.context.time(self.clock, copies)
    }
}
