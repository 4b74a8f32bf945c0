//! A device that only a build of ggml can drive, such as a Vulkan GPU. A worker process accesses it.

use std::cell::RefCell;
use std::ffi::OsString;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::backend::{Shared, Streams, describe_device};
use super::ggml::Engine;
use crate::backend::{Clocks, Device, Memory, Stream, Target, Timed};
use crate::record::{Clock, DeviceInfo};
use crate::worker::{Answer, Blobs, Service, Worker};

/// A sample starts from an idle device, and must dwarf the wait for its first submission.
const CLOCKS: Clocks = &[(Clock::Host, Duration::from_millis(10))];

#[derive(Serialize, Deserialize)]
pub enum Request {
    Describe,
    /// Describes every device of the same back end.
    DescribeAll,
    FreeBytes,
    /// Allocates the memory of the [`Streams`], and lists them.
    Hold,
    Run(Option<usize>, usize),
    Release,
}

pub struct DeviceService {
    held: Option<Streams>,
    shared: Rc<Shared>,
}

impl Service for DeviceService {
    const NAME: &str = "device";
    /// The build's folder, and the device.
    type Setup = (OsString, Target);
    type Request = Request;

    fn open((folder, target): Self::Setup) -> Result<Self> {
        let engine = Engine::open(folder.as_ref(), target)?;
        let cache_bytes = describe_device(&engine, engine.device).cache_bytes;
        let shared = Rc::new(Shared::new(engine, None, cache_bytes)?);
        Ok(Self { shared, held: None })
    }

    fn answer(&mut self, request: Request, _: Blobs) -> Result<Answer> {
        let (engine, held) = (&self.shared.engine, &mut self.held);
        let describe = |device| describe_device(engine, device);
        match request {
            Request::Describe => Answer::of(describe(engine.device)),
            Request::DescribeAll => Answer::of(Vec::from_iter(engine.devices().map(describe))),
            Request::FreeBytes => Answer::of(engine.memory().0),
            Request::Hold => Answer::of(held.insert(Streams::new(&self.shared)?).list()),
            Request::Run(reader, passes) => {
                let streams = held.as_mut().context("no streams are held")?;
                Answer::of(streams.run(reader, passes)?)
            }
            Request::Release => {
                *held = None;
                Ok(Answer::default())
            }
        }
    }
}

type DeviceWorker = Worker<'static, DeviceService>;

/// The devices of `target`'s back end, in the build in `folder`.
pub fn list(folder: &Path, target: Target) -> Result<Vec<DeviceInfo>> {
    Ok(DeviceWorker::new((folder.into(), target), target)?.ask(&Request::DescribeAll)?)
}

pub fn open(folder: &Path, target: Target, roof_gbps: Option<f64>) -> Result<Box<dyn Device>> {
    let worker = Rc::new(Worker::new((folder.into(), target), target)?);
    Ok(Box::new(GgmlDevice {
        info: worker.ask(&Request::Describe)?,
        worker,
        held: RefCell::default(),
        roof_gbps,
    }))
}

struct GgmlDevice {
    worker: Rc<DeviceWorker>,
    info: DeviceInfo,
    held: RefCell<Weak<Held>>,
    roof_gbps: Option<f64>,
}

/// The worker's streams, which it frees when this is dropped.
struct Held {
    worker: Rc<DeviceWorker>,
    readers: Vec<String>,
    bytes: usize,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.worker.release(&Request::Release);
    }
}

impl GgmlDevice {
    fn hold(&self) -> Result<Rc<Held>> {
        if let Some(held) = self.held.borrow().upgrade() {
            return Ok(held);
        }
        let (readers, bytes) = self.worker.ask(&Request::Hold)?;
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
        let Held { worker, bytes, .. } = &*self.held;
        let deadline = worker.timeouts.reading((self.passes * bytes) as f64);
        Ok(worker.call(&request, &[], deadline)?.0)
    }
}

impl Memory for GgmlDevice {
    fn cache_bytes(&self) -> usize {
        self.info.cache_bytes
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.worker.ask(&Request::FreeBytes)?)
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
