//! A persistent pool of pinned threads.
//!
//! The caller wakes the pool once for a whole sample and sleeps until it is done, so the caller is
//! never pinned and the pool goes to sleep between samples. Within a sample the hand-off from one
//! GEMV to the next is a spinning barrier.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::system::Affinity;

/// How often a thread spins at a barrier before it assumes that another was descheduled, and yields.
const SPINS: usize = 1 << 13;

pub struct Pool {
    threads: ThreadPool,
    spins: usize,
}

/// What the threads of one run share.
#[derive(Default)]
struct Shared {
    arrivals: Arrivals,
    size: usize,
    spins: usize,
    panicked: AtomicBool,
    /// From the first thread's start to the last one's end.
    timed: Mutex<Option<Range<Instant>>>,
}

/// Counts arrivals at all barriers of a run, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Arrivals(AtomicUsize);

/// One thread's view of a run.
pub struct Member<'a> {
    index: usize,
    shared: &'a Shared,
}

impl Pool {
    /// Pins `size` threads to `processors` in order, going round again if there are too few.
    pub fn new(size: usize, processors: &[usize]) -> Result<Self> {
        let spins = if size > processors.len() { 0 } else { SPINS };
        let processors = processors.to_vec();
        let threads = ThreadPoolBuilder::new()
            .num_threads(size)
            .thread_name(|index| format!("gemv-{index}"))
            .start_handler(move |index| {
                Affinity::of(&[processors[index % processors.len()]]).apply()
            })
            .build()
            .with_context(|| format!("cannot start {size} threads"))?;
        Ok(Self { threads, spins })
    }

    pub fn size(&self) -> usize {
        self.threads.current_num_threads()
    }

    /// Runs `work` on every thread, and returns the time that it spent in [`Member::timed`].
    pub fn run(&mut self, work: impl Fn(&Member) + Sync) -> Result<Duration> {
        let shared = &Shared {
            size: self.size(),
            spins: self.spins,
            ..Shared::default()
        };
        self.threads.broadcast(|thread| {
            let index = thread.index();
            if catch_unwind(AssertUnwindSafe(|| work(&Member { index, shared }))).is_err() {
                shared.panicked.store(true, Ordering::Relaxed);
            }
        });
        ensure!(
            !shared.panicked.load(Ordering::Relaxed),
            "a CPU kernel panicked"
        );
        let timed = shared.timed.lock().unwrap().take();
        Ok(timed.map_or(Duration::ZERO, |timed| timed.end - timed.start))
    }

    /// Has each thread fill its share of `bytes`, in whole `unit`s. `fill` gets the index of the
    /// share's first unit, and the share.
    pub fn fill(
        &mut self,
        mut bytes: &mut [u8],
        unit: usize,
        fill: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<()> {
        let (units, size) = (bytes.len() / unit, self.size());
        let cut = |index| bytes.split_off_mut(..share(units, index, size).len() * unit);
        let parts: Vec<_> = (0..size).filter_map(cut).map(Mutex::new).collect();
        let work = |member: &Member| {
            let mut part = parts[member.index].lock().unwrap();
            fill(member.share(units).start, &mut part);
        };
        self.run(work).map(drop)
    }
}

impl Member<'_> {
    /// This thread's range when `count` items are split evenly among the threads, in order.
    pub fn share(&self, count: usize) -> Range<usize> {
        share(count, self.index, self.shared.size)
    }

    /// Waits for all threads. Whatever a thread wrote before the barrier is visible to all after it.
    pub fn barrier(&self) {
        let shared = self.shared;
        let arrivals = &shared.arrivals.0;
        let all = (arrivals.fetch_add(1, Ordering::AcqRel) + 1).next_multiple_of(shared.size);
        let mut spins = 0;
        while arrivals.load(Ordering::Acquire) < all {
            if spins < shared.spins {
                spins += 1;
                std::hint::spin_loop();
            } else if shared.panicked.load(Ordering::Relaxed) {
                resume_unwind(Box::new(()));
            } else {
                thread::yield_now();
            }
        }
    }

    /// Times `work`, once all threads are awake and ready. Each thread reads the clock for itself,
    /// so a thread that is held up can only lengthen the time.
    pub fn timed(&self, work: impl FnOnce()) {
        self.barrier();
        let start = Instant::now();
        work();
        let end = Instant::now();
        // Wait here, since a thread that went to sleep would wake the caller or the scheduler while
        // others are still being timed.
        self.barrier();
        let mut timed = self.shared.timed.lock().unwrap();
        let all = timed.get_or_insert(start..end);
        *all = all.start.min(start)..all.end.max(end);
    }
}

fn share(count: usize, index: usize, size: usize) -> Range<usize> {
    count * index / size..count * (index + 1) / size
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::Processors;

    fn allowed() -> Vec<usize> {
        Processors::allowed().unwrap().pin_order()
    }

    #[test]
    fn no_thread_passes_a_barrier_early_even_with_too_few_processors() {
        let mut pool = Pool::new(5, &allowed()[..1]).unwrap();
        let arrived = AtomicUsize::new(0);
        let work = |member: &Member| {
            for round in 1..=20 {
                arrived.fetch_add(1, Ordering::Relaxed);
                member.barrier();
                assert!(arrived.load(Ordering::Relaxed) >= 5 * round);
            }
        };
        pool.run(work).unwrap();
        assert_eq!(arrived.into_inner(), 100);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn threads_are_pinned_and_the_caller_is_not() {
        let processors = allowed();
        let mut pool = Pool::new(3, &processors).unwrap();
        let work =
            |member: &Member| assert_eq!(allowed(), [processors[member.index % processors.len()]]);
        pool.run(work).unwrap();
        assert_eq!(allowed(), processors);
    }

    #[test]
    fn the_time_covers_the_slowest_thread() {
        let nap = |member: &Member| thread::sleep(Duration::from_millis(5 * member.index as u64));
        let mut pool = Pool::new(3, &allowed()).unwrap();
        let time = pool.run(|member| member.timed(|| nap(member))).unwrap();
        assert!(time >= Duration::from_millis(10));
    }

    #[test]
    fn a_panic_fails_the_run_and_spares_the_pool() {
        let mut pool = Pool::new(2, &allowed()).unwrap();
        let failing = |member: &Member| member.timed(|| assert_eq!(member.index, 0));
        assert!(pool.run(failing).is_err());
        let mut bytes = [9; 10];
        pool.fill(&mut bytes, 2, |first, part| part.fill(first as u8))
            .unwrap();
        assert_eq!(bytes, [0, 0, 0, 0, 2, 2, 2, 2, 2, 2]);
    }
}
