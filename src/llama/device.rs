//! A device that only a build of ggml can drive, such as Vulkan's: a worker answers for it.

use std::cell::RefCell;
use std::ffi::OsString;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::backend::{Streams, describe_device};
use super::ggml::Engine;
use crate::backend::{Clocks, Device, Memory, Stream, Target, Timed};
use crate::record::{Clock, DeviceInfo};
use crate::worker::{Parent, Process, Timeouts};

/// A sample starts from an idle device, and must dwarf the wait for its first submission.
const CLOCKS: Clocks = &[(Clock::Host, Duration::from_millis(10))];

/// After the first message, which is the build's folder and the [`Target`].
#[derive(Serialize, Deserialize)]
enum Request {
    Describe,
    /// Every device of the same back end.
    DescribeAll,
    FreeBytes,
    /// Takes the memory of the [`Streams`], and lists them.
    Hold,
    Run(Option<usize>, usize),
    Release,
}

/// The child's side: serves the parent until it goes away.
pub fn serve() -> Result<()> {
    let parent = Parent::connect()?;
    let Some(((folder, target), _)) = parent.receive::<(OsString, Target)>()? else {
        return Ok(());
    };
    let engine = match Engine::open(Path::new(&folder), target) {
        Ok(engine) => engine,
        Err(error) => return Ok(parent.reply::<()>(Err(error))?),
    };
    parent.reply(Ok(()))?;
    let describe = |device| describe_device(&engine, device);
    let mut held = None;
    while let Some((request, _)) = parent.receive()? {
        match request {
            Request::Describe => parent.reply(Ok(describe(engine.device))),
            Request::DescribeAll => {
                parent.reply(Ok(Vec::from_iter(engine.devices().map(describe))))
            }
            Request::FreeBytes => parent.reply(Ok(engine.memory().0)),
            Request::Hold => parent.reply(Streams::new(&engine).map(|new| held.insert(new).list())),
            Request::Run(reader, passes) => {
                let streams = held.as_mut().context("no streams are held");
                parent.reply(streams.and_then(|streams| streams.run(reader, passes)))
            }
            Request::Release => {
                held = None;
                parent.reply(Ok(()))
            }
        }?;
    }
    Ok(())
}

struct Worker {
    process: RefCell<Process>,
    timeouts: Timeouts,
}

impl Worker {
    fn start(folder: &Path, target: Target) -> Result<Self> {
        let timeouts = Timeouts::from_env(target)?;
        let mut process = Process::start(&["--device"]).context("cannot start a worker")?;
        process.call::<()>(&(folder.as_os_str(), target), &[], timeouts.opening())?;
        Ok(Self {
            process: RefCell::new(process),
            timeouts,
        })
    }

    /// For a request that moves this many bytes on the device.
    fn ask<T: DeserializeOwned>(&self, request: Request, bytes: usize) -> Result<T> {
        let deadline = self.timeouts.reading(bytes as f64);
        Ok(self.process.borrow_mut().call(&request, &[], deadline)?.0)
    }
}

/// The devices of `target`'s back end, in the build in `folder`.
pub fn list(folder: &Path, target: Target) -> Result<Vec<DeviceInfo>> {
    Worker::start(folder, target)?.ask(Request::DescribeAll, 0)
}

pub fn open(folder: &Path, target: Target, roof_gbps: Option<f64>) -> Result<Box<dyn Device>> {
    let worker = Rc::new(Worker::start(folder, target)?);
    Ok(Box::new(GgmlDevice {
        info: worker.ask(Request::Describe, 0)?,
        worker,
        held: RefCell::default(),
        roof_gbps,
    }))
}

struct GgmlDevice {
    worker: Rc<Worker>,
    info: DeviceInfo,
    held: RefCell<Weak<Held>>,
    roof_gbps: Option<f64>,
}

/// The worker's streams, which it frees when this is dropped.
struct Held {
    worker: Rc<Worker>,
    readers: Vec<String>,
    bytes: usize,
}

impl Drop for Held {
    fn drop(&mut self) {
        // If this fails the worker is gone, and its memory with it.
        _ = self.worker.ask::<()>(Request::Release, 0);
    }
}

impl GgmlDevice {
    fn hold(&self) -> Result<Rc<Held>> {
        if let Some(held) = self.held.borrow().upgrade() {
            return Ok(held);
        }
        let (readers, bytes) = self.worker.ask(Request::Hold, 0)?;
        let held = Rc::new(Held {
            worker: Rc::clone(&self.worker),
            readers,
            bytes,
        });
        self.held.replace(Rc::downgrade(&held));
        Ok(held)
    }
}

fn stream(held: &Rc<Held>, reader: Option<usize>) -> Stream {
    Stream {
        name: reader.map_or("copy", |index| &held.readers[index]).into(),
        bytes: held.bytes,
        timed: Box::new(Passes {
            held: Rc::clone(held),
            reader,
            passes: 1,
        }),
    }
}

struct Passes {
    held: Rc<Held>,
    reader: Option<usize>,
    passes: usize,
}

impl Timed for Passes {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.passes = wanted;
        Ok(wanted)
    }

    fn run(&mut self) -> Result<Duration> {
        let request = Request::Run(self.reader, self.passes);
        self.held.worker.ask(request, self.passes * self.held.bytes)
    }
}

impl Memory for GgmlDevice {
    fn cache_bytes(&self) -> usize {
        self.info.cache_bytes
    }

    fn free_bytes(&self) -> Result<usize> {
        self.worker.ask(Request::FreeBytes, 0)
    }

    fn evict(&self) -> Result<()> {
        bail!("each build empties this device's caches for itself")
    }
}

impl Device for GgmlDevice {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn clocks(&self) -> Clocks {
        CLOCKS
    }

    fn readers(&self, _: Clock) -> Result<Vec<Stream>> {
        let held = self.hold()?;
        let reader = |index| stream(&held, Some(index));
        Ok((0..held.readers.len()).map(reader).collect())
    }

    fn copier(&self, _: Clock) -> Result<Stream> {
        Ok(stream(&self.hold()?, None))
    }

    fn given_roof(&self) -> Option<f64> {
        self.roof_gbps
    }
}
