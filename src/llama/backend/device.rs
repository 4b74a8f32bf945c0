//! Describes a device that only a ggml build can drive, and measures how fast ggml reads its memory.

use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::scan::{Read, Reader, SMALL_MATRIX_BYTES, Scan, Work};
use super::shared::Shared;
use crate::backend::DeviceName;
use crate::backend::{Memory, Unsupported, cold};
use crate::llama::ggml::api::Handle;
use crate::llama::ggml::engine::{Engine, Queue};
use crate::llama::ggml::library::text;
use crate::llama::ggml::locate::Folder;
use crate::quant::{F16, F32};
use crate::record::{DeviceInfo, DeviceKind};
use crate::step::Shape;

/// ggml does not report a cache size, so the cache is taken to be the memory divided by this. No
/// card has a larger share, and AMD's RDNA 2 has this much.
const MEMORY_OVER_CACHE: usize = 128;

/// The largest cache that is assumed. A ring of ten such caches is still five times an MI300X's 256 MB.
const MOST_CACHE_BYTES: usize = 128 << 20;

/// A stream reads up to this many cache sizes. In a shorter read, starting and draining would show.
const CACHES_IN_A_STREAM: usize = 32;

/// A device idles for some microseconds between nodes, so the roof uses matrices this large if it can.
const LARGE_MATRIX_BYTES: usize = 1 << 30;

/// The ways of reading memory that are tried. The fastest depends on the back end and the card.
const READS: [Read; 8] = [
    (Work::Product, &F32, 1024),
    (Work::Product, &F32, 4096),
    (Work::Product, &F32, 16384),
    (Work::Product, &F16, 2048),
    (Work::Product, &F16, 8192),
    (Work::Product, &F16, 32768),
    (Work::Sum, &F32, 1024),
    (Work::Sum, &F32, 16384),
];

/// The first device of each back end in `folder` that qgemv knows only through ggml.
pub fn other_backends(folder: &Path) -> Result<Vec<DeviceName>> {
    let mut names = Folder::find(folder)?.backend_names();
    // blas, zendnn and rpc have no memory of their own.
    names.retain(|name| !["cuda", "cpu", "blas", "zendnn", "rpc"].contains(&name.as_str()));
    Ok(names.iter().flat_map(|name| name.parse()).collect())
}

pub fn describe(engine: &Engine, device: Handle) -> DeviceInfo {
    let (api, memory_bytes) = (engine.api, engine.memory_of(device).1);
    let getters = [api.backend_dev_description, api.backend_dev_name];
    // SAFETY: a device is never freed, and both return a C string.
    let [name, arch] = getters.map(|get| unsafe { text(get?(device)) });
    let assumed = match memory_bytes {
        0 => MOST_CACHE_BYTES,
        bytes => (bytes / MEMORY_OVER_CACHE).next_multiple_of(1 << 20),
    };
    // An invalid QGEMV_LLC_MIB has been refused before any worker starts.
    let given = cold::given_cache_bytes().unwrap_or_default();
    DeviceInfo {
        kind: DeviceKind::Ggml,
        name: name.unwrap_or_default().trim().to_owned(),
        arch: arch.unwrap_or_default(),
        units: 0,
        cache_bytes: given.unwrap_or(assumed.min(MOST_CACHE_BYTES)),
        memory_bytes,
        pin_gbps: None,
        driver: None,
        compiler: None,
    }
}

/// The reads and the copy that measure the roof.
pub struct Streams {
    /// Each reader, with the number of passes that its graph now holds.
    readers: Vec<(Read, Queue, usize, Reader)>,
    scan: Scan,
    shared: Rc<Shared>,
}

impl Streams {
    pub fn new(shared: &Rc<Shared>) -> Result<Self> {
        let (engine, cache_bytes) = (&shared.engine, shared.cache_bytes());
        let bytes = (CACHES_IN_A_STREAM * cache_bytes).min(engine.memory().0 / 4 * 3);
        ensure!(
            bytes >= cold::cold_bytes(cache_bytes),
            "too little device memory is free to measure the roof"
        );
        let large = Shape::dense(&F32, LARGE_MATRIX_BYTES / 4 / 16384, 16384);
        let scan = (engine.computes(large, engine.plain)?)
            .then(|| Scan::new(engine, bytes, LARGE_MATRIX_BYTES).ok());
        let small = || Scan::new(engine, bytes, SMALL_MATRIX_BYTES);
        let (scan, mut readers) = (scan.flatten().map_or_else(small, Ok)?, Vec::new());
        for read in READS {
            match scan.reader(engine, read, 1) {
                Err(error) if error.is::<Unsupported>() => {}
                reader => readers.push((read, engine.queue()?, 1, reader?)),
            }
        }
        ensure!(
            readers.iter().any(|reader| reader.0 == READS[0]),
            "this ggml does not multiply f32 on the device, so it cannot measure the roof"
        );
        Ok(Self {
            shared: Rc::clone(shared),
            readers,
            scan,
        })
    }

    /// The readers' names, and the bytes that any stream moves in a pass.
    pub fn list(&self) -> (Vec<String>, usize) {
        let name = |&((work, format, cols), ..): &(Read, _, _, _)| match work {
            Work::Product => format!("MUL_MAT {} x{cols}", format.name),
            Work::Sum => format!("SUM_ROWS {} x{cols}", format.name),
        };
        (self.readers.iter().map(name).collect(), self.scan.bytes())
    }

    /// Times `passes` passes of the reader with this index, or of the copy if `reader` is `None`.
    pub fn run(&mut self, reader: Option<usize>, passes: usize) -> Result<Duration> {
        let Some((read, queue, present, reader)) = reader.map(|index| &mut self.readers[index])
        else {
            let start = Instant::now();
            (0..passes).for_each(|_| self.scan.copy());
            return Ok(start.elapsed());
        };
        // One graph holds all the passes, since Vulkan splits each graph into several submissions.
        if *present != passes {
            (*present, *reader) = (
                passes,
                self.scan.reader(&self.shared.engine, *read, passes)?,
            );
        }
        self.shared.raise_clocks()?;
        let start = Instant::now();
        reader.read(queue)?;
        Ok(start.elapsed())
    }
}
