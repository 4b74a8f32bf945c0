//! ggml's CPU thread pool. It uses the same processors as qgemv's own threads, and sleeps between runs.

use std::ffi::c_int;

use anyhow::{Result, ensure};

use super::api::Handle;
use super::engine::Queue;
use super::library::Library;
use crate::system::{Affinity, Processors, functions, has_extras};

const MASK_LEN: usize = 512;

/// `omp_pause_soft`.
const SOFT_PAUSE: c_int = 1;

/// `struct ggml_threadpool_params`, and room for it to grow.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    cpumask: [u8; MASK_LEN],
    n_threads: c_int,
    prio: c_int,
    poll: u32,
    strict_cpu: u8,
    paused: u8,
    spare: [u8; 4096],
}

functions! {
    Api, "":
    fn ggml_threadpool_params_init(*mut Params, c_int);
    fn ggml_threadpool_params_match(*const Params, *const Params) -> bool;
    fn ggml_threadpool_new(*mut Params) -> Handle;
    fn ggml_threadpool_pause(Handle);
    fn ggml_backend_cpu_set_threadpool(Handle, Handle);
    fn ggml_backend_cpu_set_n_threads(Handle, c_int);
    optional:
    // Present in a build with OpenMP, whose threads keep spinning after ggml's own pause.
    fn omp_pause_resource_all(c_int) -> c_int;
}

impl Params {
    /// The build's defaults for `count` threads. Fails unless the fields lie where `Params` has them.
    fn defaults(api: &Api, count: c_int) -> Result<Self> {
        const UNWRITTEN: u8 = 0xaa;
        let (init, alike) = (
            api.ggml_threadpool_params_init,
            api.ggml_threadpool_params_match,
        );
        // SAFETY: any bytes are a `Params`.
        unsafe {
            let mut params: Self = std::mem::transmute([UNWRITTEN; size_of::<Self>()]);
            init(&mut params, count);
            let is_as_expected = params.cpumask == [0; MASK_LEN]
                && (params.n_threads, params.strict_cpu, params.paused) == (count, 0, 0);
            // Start from zeros, so that a field that a later build adds and does not set is off.
            params = std::mem::zeroed();
            init(&mut params, count);
            // `ggml_threadpool_params_match` compares `strict_cpu`, and ignores `paused`.
            let (mut strict, mut paused) = (params, params);
            (strict.strict_cpu, paused.paused) = (1, 1);
            ensure!(
                is_as_expected && !alike(&params, &strict) && alike(&params, &paused),
                "cannot establish the layout of ggml_threadpool_params, and so cannot put ggml's \
                 threads on the processors that the roof is measured on"
            );
            Ok(params)
        }
    }
}

/// A pool that lasts as long as the process.
pub struct Threads {
    pub pool: Handle,
    pub count: c_int,
    api: &'static Api,
    /// The calling thread's original affinity. ggml pins that thread as one of its workers.
    affinity: Affinity,
}

impl Threads {
    /// Starts a pool on the processors of qgemv's own pool, so both work on the same cores and caches.
    pub fn start(cpu: Library, count: usize) -> Result<Self> {
        ensure!(count <= MASK_LEN, "ggml runs at most {MASK_LEN} threads");
        let (mut processors, affinity) = (Processors::allowed()?.pin_order(), Affinity::current()?);
        processors.truncate(if has_extras() { count } else { 0 });
        let count = count as c_int;
        let api = Api::bind(cpu)?;
        let mut params = Params::defaults(api, count)?;
        params.strict_cpu = 1;
        for id in processors {
            ensure!(
                id < MASK_LEN,
                "ggml cannot pin a thread to processor {id}; choose others with taskset"
            );
            params.cpumask[id] = 1;
        }
        // SAFETY: the layout of the parameters has been confirmed.
        let pool = unsafe { (api.ggml_threadpool_new)(&mut params) };
        ensure!(!pool.is_null(), "ggml could not start {count} threads");
        let threads = Self {
            pool,
            count,
            api,
            affinity,
        };
        threads.rest();
        Ok(threads)
    }

    pub fn serve(&self, queue: &Queue) {
        // SAFETY: the queue is the CPU's, and the pool outlives it.
        unsafe {
            (self.api.ggml_backend_cpu_set_n_threads)(queue.raw, self.count);
            (self.api.ggml_backend_cpu_set_threadpool)(queue.raw, self.pool);
        }
    }

    /// Stops the threads from spinning, which would slow the next candidate. A compute wakes them.
    pub fn rest(&self) {
        // SAFETY: the pool is live and idle.
        unsafe {
            (self.api.ggml_threadpool_pause)(self.pool);
            if let Some(pause) = self.api.omp_pause_resource_all {
                pause(SOFT_PAUSE);
            }
        }
        // Unpin this thread, or threads that it starts later would inherit a single processor.
        self.affinity.apply();
    }
}
