//! Records every kernel launch of this process with CUPTI: its arguments, and when it ran.
//!
//! CUDA graphs and overlapping launches stay as they are. The structs are the leading fields of
//! CUPTI's, which have been the same since CUDA 11.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;

use super::libraries;

type Pointer = *mut c_void;
type NextRecord = unsafe extern "C" fn(*mut u8, usize, *mut *const KernelRecord) -> c_int;
type ParamInfo = unsafe extern "C" fn(Pointer, usize, *mut usize, *mut usize) -> c_int;

const DRIVER_API: u32 = 1;
const API_EXIT: u32 = 1;
const CONCURRENT_KERNEL: u32 = 10;
const FLUSH_FORCED: u32 = 1;

/// The callback ids of `cuLaunchKernel`, `cuLaunchCooperativeKernel` and their `_ptsz` forms.
const PLAIN_LAUNCHES: [u32; 4] = [307, 442, 477, 478];
/// Those of `cuLaunchKernelEx`.
const EXTENDED_LAUNCHES: [u32; 2] = [652, 653];

const BUFFER_BYTES: usize = 1 << 20;

/// `CUpti_CallbackData`.
#[repr(C)]
struct CallbackData {
    site: u32,
    function_name: *const c_char,
    params: *const c_void,
}

/// `cuLaunchKernel_params`.
#[repr(C)]
struct PlainLaunch {
    function: Pointer,
    grid: [u32; 3],
    block_and_shared: [u32; 4],
    stream: Pointer,
    arguments: *const *const u8,
}

/// `cuLaunchKernelEx_params`. A `CUlaunchConfig` begins with its grid.
#[repr(C)]
struct ExtendedLaunch {
    grid: *const [u32; 3],
    function: Pointer,
    arguments: *const *const u8,
}

/// `CUpti_ActivityKernel5` and later.
#[repr(C)]
struct KernelRecord {
    kind: u32,
    _cache: [u32; 3],
    start: u64,
    end: u64,
    _place: [u32; 5],
    grid: [u32; 3],
    _resources: [u32; 7],
    correlation: u32,
    _grid_id: u64,
    name: *const c_char,
    _queueing: [u64; 4],
    graph_node: u64,
}

/// A launch as the host made it, whether it ran or was captured in a graph.
pub struct Call {
    pub grid: [u32; 3],
    /// Its arguments in words of eight bytes. Shorter ones are left out.
    pub words: Vec<u64>,
}

/// A kernel that ran. Times are in nanoseconds.
pub struct Execution {
    pub name: CString,
    pub grid: [u32; 3],
    pub start: u64,
    pub end: u64,
    /// The host's call, then the node of the graph that it launched. Both count up.
    order: (u32, u64),
}

/// What the callbacks need.
struct Functions {
    next_record: NextRecord,
    /// For a `CUkernel` and for a `CUfunction`: a launch may be given either.
    param_info: [ParamInfo; 2],
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();
static CALLS: Mutex<Vec<Call>> = Mutex::new(Vec::new());
static EXECUTIONS: Mutex<Vec<Execution>> = Mutex::new(Vec::new());

/// Recording, which goes on until the process ends.
pub struct Cupti(&'static Library);

impl Cupti {
    pub fn start() -> Result<Self> {
        const REFUSED: &str = "CUPTI cannot trace under a profiler or a sanitizer. If none is \
                               running, it may not suit this driver";
        // SAFETY: these are NVIDIA's libraries, or the one that the user named as such.
        let open = |path: &std::path::Path| unsafe { Library::new(path) };
        let mut refusal = None;
        for library in libraries::candidates("cupti", "QGEMV_CUPTI").flat_map(|path| open(&path)) {
            let cupti = Self(Box::leak(Box::new(library)));
            match cupti.subscribe() {
                Ok(subscriber) => return cupti.enable(subscriber).map(|()| cupti),
                Err(error) => refusal = Some(format!("{error:#}. {REFUSED}")),
            }
        }
        bail!(
            "{}. Install the CUDA toolkit, or run `pip install nvidia-cuda-cupti` (for CUDA 12, \
             nvidia-cuda-cupti-cu12) or `conda install -c conda-forge cuda-cupti`; QGEMV_CUPTI can \
             name the libcupti.so file",
            refusal.unwrap_or("CUPTI, which traces the kernels, was not found".into())
        )
    }

    /// The calls and the executions since the last time, each in the order of their launches. The
    /// device must be idle.
    pub fn take(&self) -> Result<(Vec<Call>, Vec<Execution>)> {
        type Flush = unsafe extern "C" fn(u32) -> c_int;
        // SAFETY: cupti_activity.h declares it so.
        self.check(unsafe { self.0.get::<Flush>(b"cuptiActivityFlushAll")?(FLUSH_FORCED) })?;
        let calls = std::mem::take(&mut *CALLS.lock().expect("no callback panics"));
        let mut executions = std::mem::take(&mut *EXECUTIONS.lock().expect("no callback panics"));
        executions.sort_by_key(|execution| execution.order);
        Ok((calls, executions))
    }

    fn subscribe(&self) -> Result<Pointer> {
        type Subscribe = unsafe extern "C" fn(*mut Pointer, *const c_void, Pointer) -> c_int;
        let mut subscriber = null_mut();
        // SAFETY: cupti_callbacks.h declares it so, and `on_launch` is a `CUpti_CallbackFunc`.
        self.check(unsafe {
            let subscribe = self.0.get::<Subscribe>(b"cuptiSubscribe")?;
            subscribe(&mut subscriber, on_launch as *const c_void, null_mut())
        })?;
        Ok(subscriber)
    }

    fn enable(&self, subscriber: Pointer) -> Result<()> {
        type EnableCallback = unsafe extern "C" fn(u32, Pointer, u32, u32) -> c_int;
        type Register = unsafe extern "C" fn(*const c_void, *const c_void) -> c_int;
        type EnableActivity = unsafe extern "C" fn(u32) -> c_int;
        // SAFETY: each type is the one that cuda.h or CUPTI's headers declare, as are those of the
        // two buffer callbacks. Neither library is ever unloaded.
        unsafe {
            let driver = Box::leak(Box::new(Library::new("libcuda.so.1")?));
            let param_info = |name: &[u8]| {
                let function = driver.get::<ParamInfo>(name).map(|function| *function);
                function.context("tracing needs a driver for CUDA 12.4 or later")
            };
            _ = FUNCTIONS.set(Functions {
                next_record: *self.0.get(b"cuptiActivityGetNextRecord")?,
                param_info: [
                    param_info(b"cuKernelGetParamInfo")?,
                    param_info(b"cuFuncGetParamInfo")?,
                ],
            });
            let enable = self.0.get::<EnableCallback>(b"cuptiEnableCallback")?;
            for id in PLAIN_LAUNCHES.into_iter().chain(EXTENDED_LAUNCHES) {
                self.check(enable(1, subscriber, DRIVER_API, id))?;
            }
            let register = self.0.get::<Register>(b"cuptiActivityRegisterCallbacks")?;
            self.check(register(give_buffer as _, take_buffer as _))?;
            self.check(self.0.get::<EnableActivity>(b"cuptiActivityEnable")?(
                CONCURRENT_KERNEL,
            ))
        }
    }

    fn check(&self, status: c_int) -> Result<()> {
        type Describe = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
        let mut text = c"an unknown error".as_ptr();
        // SAFETY: cupti_result.h declares it so, and it gives a static string.
        ensure!(status == 0, "CUPTI failed with {}", unsafe {
            self.0.get::<Describe>(b"cuptiGetResultString")?(status, &mut text);
            match text.is_null() {
                true => status.to_string().into(),
                false => CStr::from_ptr(text).to_string_lossy(),
            }
        });
        Ok(())
    }
}

unsafe extern "C" fn on_launch(_: Pointer, _domain: u32, id: u32, data: *const CallbackData) {
    // SAFETY: CUPTI passes the parameters of the function that `id` names, which is still running.
    let call = unsafe {
        // By the end of a launch its kernel is loaded, and can be asked about.
        if (*data).site != API_EXIT {
            return;
        }
        let (function, grid, arguments) = if EXTENDED_LAUNCHES.contains(&id) {
            let launch = &*(*data).params.cast::<ExtendedLaunch>();
            (launch.function, *launch.grid, launch.arguments)
        } else {
            let launch = &*(*data).params.cast::<PlainLaunch>();
            (launch.function, launch.grid, launch.arguments)
        };
        let words = argument_words(function, arguments).unwrap_or_default();
        Call { grid, words }
    };
    CALLS.lock().expect("no callback panics").push(call);
}

/// # Safety
/// `arguments` must be null, or point to a pointer for each parameter of `function`.
unsafe fn argument_words(function: Pointer, arguments: *const *const u8) -> Option<Vec<u64>> {
    let size_by = |param_info: ParamInfo, index: usize| {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the driver refuses a handle of the other kind, and an index past the last.
        (unsafe { param_info(function, index, &mut offset, &mut size) } == 0).then_some(size)
    };
    let mut ways = FUNCTIONS.get()?.param_info.into_iter();
    let param_info = ways.find(|&way| !arguments.is_null() && size_by(way, 0).is_some())?;
    let sizes = (0..).map_while(|index| size_by(param_info, index));
    let words = sizes.enumerate().flat_map(|(index, size)| {
        // SAFETY: the caller answers for the pointers, and the driver for the sizes.
        let bytes = unsafe { std::slice::from_raw_parts(*arguments.add(index), size) };
        bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes)
    });
    Some(words.collect())
}

unsafe extern "C" fn give_buffer(buffer: *mut *mut u8, size: *mut usize, most: *mut usize) {
    // SAFETY: CUPTI passes three places to write to, and `take_buffer` gets the memory back.
    unsafe { (*buffer, *size, *most) = (libc::calloc(BUFFER_BYTES, 1).cast(), BUFFER_BYTES, 0) };
}

unsafe extern "C" fn take_buffer(_: Pointer, _: u32, buffer: *mut u8, _: usize, filled: usize) {
    let next_record = FUNCTIONS.get().expect("set before recording").next_record;
    let mut executions = EXECUTIONS.lock().expect("no callback panics");
    let mut record = std::ptr::null();
    // SAFETY: the buffer is from `give_buffer`, and every record in it begins with its kind.
    unsafe {
        while next_record(buffer, filled, &mut record) == 0 {
            if (*record).kind == CONCURRENT_KERNEL {
                let record = &*record;
                let name = (!record.name.is_null()).then(|| CStr::from_ptr(record.name));
                executions.push(Execution {
                    name: name.unwrap_or_default().into(),
                    grid: record.grid,
                    start: record.start,
                    end: record.end,
                    order: (record.correlation, record.graph_node),
                });
            }
        }
        libc::free(buffer.cast());
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn fields_lie_where_cupti_s_headers_put_them() {
        let offsets = [
            offset_of!(KernelRecord, start),
            offset_of!(KernelRecord, grid),
            offset_of!(KernelRecord, correlation),
            offset_of!(KernelRecord, name),
            offset_of!(KernelRecord, graph_node),
            offset_of!(PlainLaunch, arguments),
        ];
        assert_eq!(offsets, [16, 52, 92, 104, 144, 48]);
    }
}
