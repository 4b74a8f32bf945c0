//! ggml's CPU threads: on the processors of qgemv's own, and asleep between runs.

use std::ffi::c_int;

use anyhow::{Result, ensure};

use super::api::Handle;
use super::engine::Queue;
use super::library::Library;
use crate::linux::{Affinity, Processors};

const MASK_LEN: usize = 512;

/// `omp_pause_soft`.
const SOFT_PAUSE: c_int = 1;

/// `struct ggml_threadpool_params`, and room for it to grow.
#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    cpumask: [u8; MASK_LEN],
    n_threads: c_int,
    prio: c_int,
    poll: u32,
    strict_cpu: u8,
    paused: u8,
    spare: [u8; 4096],
}

impl Params {
    /// The build's defaults for `count` threads, once they have been seen to lie where they should.
    fn defaults(base: Library, count: c_int) -> Result<Self> {
        const UNWRITTEN: u8 = 0xaa;
        type Init = unsafe extern "C" fn(*mut Params, c_int);
        type Match = unsafe extern "C" fn(*const Params, *const Params) -> bool;
        // SAFETY: ggml.h declares them so, and any bytes are a `Params`.
        unsafe {
            let mut params: Self = std::mem::transmute([UNWRITTEN; size_of::<Self>()]);
            let init = base.function::<Init>("ggml_threadpool_params_init")?;
            let alike = base.function::<Match>("ggml_threadpool_params_match")?;
            init(&mut params, count);
            let is_as_expected = params.cpumask == [0; MASK_LEN]
                && (params.n_threads, params.strict_cpu, params.paused) == (count, 0, 0);
            // With zeros, a field that a later build adds and does not set is off.
            params = std::mem::zeroed();
            init(&mut params, count);
            // ggml compares what places the threads, and not whether they are paused.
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
    set_pool: unsafe extern "C" fn(Handle, Handle),
    set_count: unsafe extern "C" fn(Handle, c_int),
    pause: unsafe extern "C" fn(Handle),
    /// In a build with OpenMP, whose threads ggml's own pause leaves spinning.
    pause_openmp: Option<unsafe extern "C" fn(c_int) -> c_int>,
    /// Of the calling thread, which ggml pins as one of its workers.
    affinity: Affinity,
}

impl Threads {
    /// Takes the processors of qgemv's pool, so that both sides work on the same cores and caches.
    pub fn start(base: Library, cpu: Library, count: usize) -> Result<Self> {
        ensure!(count <= MASK_LEN, "ggml runs at most {MASK_LEN} threads");
        let (mut processors, affinity) = (Processors::allowed()?.pin_order(), Affinity::current()?);
        processors.truncate(count);
        let count = count as c_int;
        let mut params = Params::defaults(base, count)?;
        params.strict_cpu = 1;
        for id in processors {
            ensure!(
                id < MASK_LEN,
                "ggml cannot pin a thread to processor {id}; choose others with taskset"
            );
            params.cpumask[id] = 1;
        }
        // SAFETY: each type is the one that ggml-cpu.h or omp.h declares.
        unsafe {
            let new: unsafe extern "C" fn(*mut Params) -> Handle =
                cpu.function("ggml_threadpool_new")?;
            let threads = Self {
                pool: new(&mut params),
                count,
                set_pool: cpu.function("ggml_backend_cpu_set_threadpool")?,
                set_count: cpu.function("ggml_backend_cpu_set_n_threads")?,
                pause: cpu.function("ggml_threadpool_pause")?,
                pause_openmp: cpu.function("omp_pause_resource_all").ok(),
                affinity,
            };
            ensure!(
                !threads.pool.is_null(),
                "ggml could not start {count} threads"
            );
            threads.rest();
            Ok(threads)
        }
    }

    pub fn serve(&self, queue: &Queue) {
        // SAFETY: the queue is the CPU's, and the pool outlives it.
        unsafe {
            (self.set_count)(queue.raw, self.count);
            (self.set_pool)(queue.raw, self.pool);
        }
    }

    /// Stops the threads from spinning, which would slow the next candidate. A compute wakes them.
    pub fn rest(&self) {
        // SAFETY: the pool is live and idle.
        unsafe {
            (self.pause)(self.pool);
            if let Some(pause) = self.pause_openmp {
                pause(SOFT_PAUSE);
            }
        }
        // Threads that are started later would inherit a single processor.
        self.affinity.apply();
    }
}
