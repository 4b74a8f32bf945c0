//! Owned handles for the parts of the CUDA driver API that qgemv uses.
//!
//! Everything is queued on one stream, from one thread. Each handle keeps its context alive.

use std::ffi::{CString, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use bytemuck::Pod;
use cudarc::driver::sys::{self, CUevent_flags::CU_EVENT_DEFAULT, CUresult};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};

use crate::backend::Unsupported;
use crate::backend::carried::Store;
use crate::record::Clock;

pub use sys::{CUdevice_attribute as DeviceAttribute, CUfunction_attribute as FunctionAttribute};

/// Turns a driver error into a message. Running out of memory becomes `Unsupported`, not a failure.
pub fn explain(error: DriverError) -> anyhow::Error {
    if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        return Unsupported("out of device memory".into()).into();
    }
    match error.error_string() {
        Ok(text) => anyhow!("CUDA: {}", text.to_string_lossy()),
        Err(_) => anyhow!("CUDA: {:?}", error.0),
    }
}

/// The number of devices, which is at least one, or why there is none.
pub fn device_count() -> Result<usize> {
    // SAFETY: loading the driver's library runs only its own initializers.
    let present = unsafe { sys::is_culib_present() };
    ensure!(present, "there is no NVIDIA driver (libcuda.so.1)");
    let count = CudaContext::device_count().map_err(explain)?;
    ensure!(count > 0, "the NVIDIA driver finds no device");
    Ok(count as usize)
}

/// The newest CUDA that the driver runs, as major and minor.
pub fn cuda_version() -> Result<(u32, u32)> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }
        .result()
        .map_err(explain)?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// A device's primary context, which the CUDA runtime shares, and a stream in it.
pub struct Context {
    pub device: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    events: [CudaEvent; 2],
}

impl Context {
    pub fn new(ordinal: usize) -> Result<Rc<Self>> {
        let open = || {
            let device = CudaContext::new(ordinal)?;
            // SAFETY: one stream orders all our work, so cudarc need not.
            unsafe { device.disable_event_tracking() };
            let event = || device.new_event(Some(CU_EVENT_DEFAULT));
            Ok(Rc::new(Self {
                stream: device.new_stream()?,
                events: [event()?, event()?],
                device,
            }))
        };
        open().map_err(explain)
    }

    pub fn attribute(&self, attribute: DeviceAttribute) -> Result<usize> {
        Ok(self.device.attribute(attribute).map_err(explain)? as usize)
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (free, total) = result::mem_get_info().map_err(explain)?;
        // An integrated GPU shares the host's memory, and the driver counts the page cache as used.
        match self.attribute(DeviceAttribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? {
            0 => Ok((free, total)),
            _ => Ok((crate::system::free_bytes()?.min(total), total)),
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().map_err(explain)
    }

    /// Times the work that `work` queues, not counting what is already on the stream. With the
    /// event clock, that earlier work hides the host's cost of queueing.
    pub fn time(&self, clock: Clock, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        if clock == Clock::Host {
            self.synchronize()?;
            let start = Instant::now();
            work()?;
            self.synchronize()?;
            return Ok(start.elapsed());
        }
        let [start, end] = &self.events;
        start.record(&self.stream).map_err(explain)?;
        work()?;
        end.record(&self.stream).map_err(explain)?;
        let ms = start.elapsed_ms(end).map_err(explain)?;
        Ok(Duration::from_secs_f64(f64::from(ms) / 1e3))
    }

    pub fn raw_stream(&self) -> sys::CUstream {
        self.stream.cu_stream()
    }
}

/// Device memory.
pub struct Buffer {
    context: Rc<Context>,
    address: u64,
    len: usize,
}

impl Buffer {
    /// Allocates `len` bytes, uninitialized.
    pub fn new(context: &Rc<Context>, len: usize) -> Result<Self> {
        // SAFETY: the memory is freed once, on drop.
        let address = unsafe { result::malloc_sync(len.max(1)) }.map_err(explain)?;
        let context = Rc::clone(context);
        Ok(Self {
            context,
            address,
            len,
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn at(&self, offset: usize) -> u64 {
        self.span(offset, 0)
    }

    fn span(&self, offset: usize, len: usize) -> u64 {
        assert!(offset + len <= self.len);
        self.address + offset as u64
    }

    /// Sets the first `len` bytes to 0xff, which is a NaN in every float format.
    pub fn poison(&self, len: usize) -> Result<()> {
        let stream = self.context.raw_stream();
        // SAFETY: the span lies within the buffer.
        unsafe { result::memset_d8_async(self.span(0, len), 0xff, len, stream) }.map_err(explain)
    }

    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        let to = self.span(offset, size_of_val(values));
        // SAFETY: the span lies within the buffer, and `values` outlives the wait below.
        unsafe { result::memcpy_htod_async(to, values, self.context.raw_stream()) }
            .map_err(explain)?;
        self.context.synchronize()
    }

    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        self.read_from(0, self.len / size_of::<T>())
    }

    fn read_from<T: Pod>(&self, offset: usize, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        let from = self.span(offset, size_of_val(&values[..]));
        // SAFETY: the span lies within the buffer, and `values` outlives the wait below.
        unsafe { result::memcpy_dtoh_async(&mut values, from, self.context.raw_stream()) }
            .map_err(explain)?;
        self.context.synchronize()?;
        Ok(values)
    }
}

impl Store for Buffer {
    fn put(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.write(offset, bytes)
    }

    fn get(&self, bytes: Range<usize>) -> Result<Vec<u8>> {
        self.read_from(bytes.start, bytes.len())
    }

    fn repeat(&self, len: usize, offset: usize) -> Result<()> {
        assert!(len <= offset);
        let (to, stream) = (self.span(offset, len), self.context.raw_stream());
        // SAFETY: both spans lie within the buffer, and do not overlap.
        unsafe { result::memcpy_dtod_async(to, self.address, len, stream) }.map_err(explain)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // After a fault every call fails, and the memory goes with the process.
        _ = self.context.synchronize();
        // SAFETY: the buffer owns the allocation, and no queued work is left to use it.
        _ = unsafe { result::free_sync(self.address) };
    }
}

/// A loaded CUBIN.
pub struct Module {
    context: Rc<Context>,
    raw: sys::CUmodule,
}

impl Module {
    pub fn load(context: &Rc<Context>, cubin: &[u8]) -> Result<Rc<Self>> {
        // SAFETY: `cubin` is a whole image from a compiler, and the driver copies it.
        let raw = unsafe { result::module::load_data(cubin.as_ptr().cast()) }.map_err(explain)?;
        let context = Rc::clone(context);
        Ok(Rc::new(Self { context, raw }))
    }

    pub fn function(self: &Rc<Self>, name: &str) -> Result<Function> {
        // SAFETY: the module is loaded.
        let found = unsafe { result::module::get_function(self.raw, CString::new(name)?) };
        let raw = found.map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_NOT_FOUND => anyhow!("no extern \"C\" kernel named {name}"),
            _ => explain(error),
        })?;
        let module = Rc::clone(self);
        Ok(Function { module, raw })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: every function holds its module, so none is left.
        _ = unsafe { result::module::unload(self.raw) };
    }
}

/// The geometry of a launch.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: (u32, u32),
    pub threads: u32,
    pub shared_bytes: u32,
    pub cluster: u32,
    /// Whether the launch may start before the previous one ends (programmatic dependent launch).
    pub overlap: bool,
}

impl Grid {
    pub fn plain(blocks: usize, threads: usize) -> Self {
        Self {
            blocks: (blocks as u32, 1),
            threads: threads as u32,
            shared_bytes: 0,
            cluster: 1,
            overlap: false,
        }
    }
}

/// A kernel's parameter.
pub trait Parameter {}

impl<T: Pod> Parameter for T {}

#[derive(Clone)]
pub struct Function {
    module: Rc<Module>,
    raw: sys::CUfunction,
}

impl Function {
    pub fn attribute(&self, attribute: FunctionAttribute) -> Result<i32> {
        // SAFETY: the function's module is loaded.
        unsafe { result::function::get_function_attribute(self.raw, attribute) }.map_err(explain)
    }

    pub fn set_attribute(&self, attribute: FunctionAttribute, value: i32) -> Result<()> {
        // SAFETY: the function's module is loaded.
        unsafe { result::function::set_function_attribute(self.raw, attribute, value) }
            .map_err(explain)
    }

    /// How many of `grid`'s blocks an SM holds at once.
    pub fn resident_blocks(&self, grid: Grid) -> Result<usize> {
        use result::occupancy::max_active_block_per_multiprocessor as query;
        // SAFETY: the function's module is loaded.
        let blocks = unsafe { query(self.raw, grid.threads as i32, grid.shared_bytes as usize) };
        Ok(blocks.map_err(explain)? as usize)
    }

    /// Queues a launch.
    ///
    /// # Safety
    /// `parameters` must be those of the kernel, and the memory that they point to must live until
    /// the launch, or the last replay of a graph that holds it, has ended.
    pub unsafe fn launch(&self, grid: Grid, parameters: &[&dyn Parameter]) -> Result<()> {
        use sys::CUlaunchAttributeID::*;
        let attribute = |id, words: [u32; 3]| {
            let mut value = [0_u32; 16];
            value[..3].copy_from_slice(&words);
            // SAFETY: the value is a union of plain integers and pointers, 64 bytes long.
            let value =
                unsafe { std::mem::transmute::<[u32; 16], sys::CUlaunchAttributeValue>(value) };
            let pad = [0; 4];
            sys::CUlaunchAttribute { id, pad, value }
        };
        let mut attributes = Vec::new();
        if grid.overlap {
            attributes.push(attribute(
                CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                [1, 0, 0],
            ));
        }
        if grid.cluster > 1 {
            attributes.push(attribute(
                CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                [grid.cluster, 1, 1],
            ));
        }
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks.0,
            gridDimY: grid.blocks.1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: self.module.context.raw_stream(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let pointer = |&parameter: &&dyn Parameter| (&raw const *parameter).cast_mut().cast();
        let mut pointers: Vec<*mut c_void> = parameters.iter().map(pointer).collect();
        // SAFETY: the caller vouches for the parameters, which the driver copies before it returns.
        unsafe { sys::cuLaunchKernelEx(&config, self.raw, pointers.as_mut_ptr(), null_mut()) }
            .result()
            .map_err(explain)
    }
}

/// An instantiated CUDA graph, which replays launches in stream order with no host work between them.
pub struct Graph {
    context: Rc<Context>,
    raw: sys::CUgraphExec,
}

impl Graph {
    /// Records what `work` queues.
    pub fn capture(context: &Rc<Context>, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let stream = context.raw_stream();
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let mut raw = null_mut();
        // SAFETY: the stream is live, the capture ends even if `work` fails, and the recording is
        // destroyed once, after its last use.
        unsafe {
            result::stream::begin_capture(stream, mode).map_err(explain)?;
            let queued = work();
            let made = result::stream::end_capture(stream).and_then(|recording| {
                let made = sys::cuGraphInstantiateWithFlags(&mut raw, recording, 0).result();
                made.and(result::graph::destroy(recording))
            });
            let context = Rc::clone(context);
            let graph = made.map(|()| Self { context, raw });
            queued.and(graph.map_err(explain))
        }
    }

    pub fn launch(&self) -> Result<()> {
        // SAFETY: the graph is live, and whoever recorded its launches vouched for their memory.
        unsafe { result::graph::launch(self.raw, self.context.raw_stream()) }.map_err(explain)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is destroyed once; the driver lets a replay in flight end first.
        _ = unsafe { result::graph::exec_destroy(self.raw) };
    }
}
