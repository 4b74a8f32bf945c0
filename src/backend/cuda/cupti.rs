//! Records every kernel launch of this process with CUPTI: its arguments, and when it ran.
//!
//! CUDA graphs and overlapping launches stay as they are. Only the leading fields of CUPTI's structs
//! are read, which have been the same since CUDA 11.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result, bail};
use cudarc::cupti::sys::CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL as KERNEL;
use cudarc::cupti::sys::{
    self, CUpti_ActivityKernel9 as KernelRecord, CUpti_driver_api_trace_cbid as Id,
};

use super::libraries;
use crate::system::{Library, c_text, functions};

type Pointer = *mut c_void;

const PLAIN_LAUNCHES: [u32; 4] = [
    Id::CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel as u32,
    Id::CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz as u32,
    Id::CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel as u32,
    Id::CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz as u32,
];
const EXTENDED_LAUNCHES: [u32; 2] = [
    Id::CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx as u32,
    Id::CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz as u32,
];

const BUFFER_BYTES: usize = 1 << 20;

// cudarc's own loader knows only the system's search path, and panics if a function is missing.
functions! {
    Api, "cupti":
    fn Subscribe(*mut Pointer, *const c_void, Pointer) -> c_int;
    fn EnableCallback(u32, Pointer, sys::CUpti_CallbackDomain, u32) -> c_int;
    fn ActivityRegisterCallbacks(*const c_void, *const c_void) -> c_int;
    fn ActivityEnable(sys::CUpti_ActivityKind) -> c_int;
    fn ActivityGetNextRecord(*mut u8, usize, *mut *const KernelRecord) -> c_int;
    fn ActivityFlushAll(u32) -> c_int;
    fn GetResultString(c_int, *mut *const c_char) -> c_int;
}

// A launch may be given a `CUkernel` or a `CUfunction`.
functions! {
    Driver, "cu":
    fn KernelGetParamInfo(Pointer, usize, *mut usize, *mut usize) -> c_int;
    fn FuncGetParamInfo(Pointer, usize, *mut usize, *mut usize) -> c_int;
}

/// A kernel launch call on the host, whether it ran at once or was captured in a graph.
pub struct Call {
    pub grid: [u32; 3],
    /// The kernel's arguments as 8-byte words. Arguments shorter than that are left out.
    pub words: Vec<u64>,
}

/// A kernel that ran. Times are in nanoseconds.
pub struct Execution {
    pub name: CString,
    pub grid: [u32; 3],
    pub start: u64,
    pub end: u64,
    /// The sort key for launch order: the id of the host's call, then the id of the graph node.
    order: (u32, u64),
}

/// The function tables, kept here for the callbacks.
static FUNCTIONS: OnceLock<(&Api, &Driver)> = OnceLock::new();
static CALLS: Mutex<Vec<Call>> = Mutex::new(Vec::new());
static EXECUTIONS: Mutex<Vec<Execution>> = Mutex::new(Vec::new());

/// A handle to the recording, which goes on until the process ends.
pub struct Cupti(&'static Api);

impl Cupti {
    pub fn start() -> Result<Self> {
        const REFUSED: &str = "CUPTI cannot trace under a profiler or a sanitizer. If none is \
                               running, it may not suit this driver";
        let mut refusal = None;
        let libraries = libraries::candidates("cupti", "QGEMV_CUPTI");
        for api in libraries.flat_map(|path| Api::bind(Library::open(&path)?)) {
            let (cupti, mut subscriber) = (Self(api), null_mut());
            // SAFETY: `on_launch` is a `CUpti_CallbackFunc`.
            let status = unsafe { (api.Subscribe)(&mut subscriber, on_launch as _, null_mut()) };
            match cupti.check(status) {
                Ok(()) => return cupti.enable(subscriber).map(|()| cupti),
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

    /// Returns the calls and executions recorded since the previous `take`, each in launch order.
    /// The device must be idle.
    pub fn take(&self) -> Result<(Vec<Call>, Vec<Execution>)> {
        let forced = sys::CUpti_ActivityFlag::CUPTI_ACTIVITY_FLAG_FLUSH_FORCED;
        // SAFETY: it takes a flag and nothing else.
        self.check(unsafe { (self.0.ActivityFlushAll)(forced as u32) })?;
        let calls = std::mem::take(&mut *CALLS.lock().expect("no callback panics"));
        let mut executions = std::mem::take(&mut *EXECUTIONS.lock().expect("no callback panics"));
        executions.sort_by_key(|execution| execution.order);
        Ok((calls, executions))
    }

    fn enable(&self, subscriber: Pointer) -> Result<()> {
        let (api, driver) = (
            self.0,
            Driver::bind(Library::open("libcuda.so.1".as_ref())?),
        );
        let driver = driver.context("tracing needs a driver for CUDA 12.4 or later")?;
        _ = FUNCTIONS.set((api, driver));
        let domain = sys::CUpti_CallbackDomain::CUPTI_CB_DOMAIN_DRIVER_API;
        // SAFETY: the subscriber is live, and the two buffer callbacks have CUPTI's types.
        unsafe {
            for id in PLAIN_LAUNCHES.into_iter().chain(EXTENDED_LAUNCHES) {
                self.check((api.EnableCallback)(1, subscriber, domain, id))?;
            }
            let register = api.ActivityRegisterCallbacks;
            self.check(register(give_buffer as _, take_buffer as _))?;
            self.check((api.ActivityEnable)(KERNEL))
        }
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: it gives a static string, or null.
        let text = unsafe {
            (self.0.GetResultString)(status, &mut text);
            c_text(text)
        };
        bail!("CUPTI failed with {}", text.unwrap_or(status.to_string()))
    }
}

/// Whether `name` is one of the kernels with which qgemv's patch plans a launch. Such a kernel may
/// run while ggml captures a graph, but is not part of that graph.
///
/// # Safety
/// `name` is null or a C string.
unsafe fn only_plans(name: *const c_char) -> bool {
    // SAFETY: the caller answers for `name`.
    unsafe { c_text(name) }.is_some_and(|name| name.starts_with("qgemv_plan"))
}

unsafe extern "C" fn on_launch(_: Pointer, _: u32, id: u32, data: *const sys::CUpti_CallbackData) {
    // SAFETY: CUPTI passes the parameters of the function that `id` names, which is still running.
    // Those of a cooperative launch are a plain one's without the last, which is not read.
    let call = unsafe {
        // Wait for the call's exit: by then the kernel is loaded and its parameters can be queried.
        if (*data).callbackSite != sys::CUpti_ApiCallbackSite::CUPTI_API_EXIT
            || only_plans((*data).symbolName)
        {
            return;
        }
        let (function, grid, arguments) = if EXTENDED_LAUNCHES.contains(&id) {
            let launch = &*(*data)
                .functionParams
                .cast::<sys::cuLaunchKernelEx_params>();
            let config = &*launch.config;
            let grid = [config.gridDimX, config.gridDimY, config.gridDimZ];
            (launch.f, grid, launch.kernelParams)
        } else {
            let launch = (*data).functionParams.cast::<sys::cuLaunchKernel_params>();
            let grid = [(*launch).gridDimX, (*launch).gridDimY, (*launch).gridDimZ];
            ((*launch).f, grid, (*launch).kernelParams)
        };
        let words = argument_words(function.cast(), arguments.cast()).unwrap_or_default();
        Call { grid, words }
    };
    CALLS.lock().expect("no callback panics").push(call);
}

/// # Safety
/// `arguments` must be null, or point to a pointer for each parameter of `function`.
unsafe fn argument_words(function: Pointer, arguments: *const *const u8) -> Option<Vec<u64>> {
    type ParamInfo = unsafe extern "C" fn(Pointer, usize, *mut usize, *mut usize) -> c_int;
    let size_by = |param_info: ParamInfo, index: usize| {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the driver refuses a handle of the other kind, and an index past the last.
        (unsafe { param_info(function, index, &mut offset, &mut size) } == 0).then_some(size)
    };
    let (_, driver) = FUNCTIONS.get()?;
    let mut ways = [driver.KernelGetParamInfo, driver.FuncGetParamInfo].into_iter();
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
    let (api, _) = FUNCTIONS.get().expect("set before recording");
    let mut executions = EXECUTIONS.lock().expect("no callback panics");
    let mut record = std::ptr::null();
    // SAFETY: the buffer is from `give_buffer`, and every record in it begins with its kind.
    unsafe {
        while (api.ActivityGetNextRecord)(buffer, filled, &mut record) == 0 {
            if *record.cast::<u32>() == KERNEL as u32 && !only_plans((*record).name) {
                let record = &*record;
                let name = (!record.name.is_null()).then(|| CStr::from_ptr(record.name));
                executions.push(Execution {
                    name: name.unwrap_or_default().into(),
                    grid: [record.gridX, record.gridY, record.gridZ].map(|size| size as u32),
                    start: record.start,
                    end: record.end,
                    order: (record.correlationId, record.graphNodeId),
                });
            }
        }
        libc::free(buffer.cast());
    }
}
