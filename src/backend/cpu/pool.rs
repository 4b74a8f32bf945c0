//! A persistent pool of pinned threads.
//!
//! The caller wakes the pool once for a whole sample and sleeps until it is done, so the caller is
//! never pinned and the pool never spins between samples. Within a sample the hand-off from one
//! GEMV to the next is a spinning barrier.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::host;

/// Spins at a barrier before a thread supposes that its partner has lost its processor.
const PATIENCE: usize = 1 << 13;

type Work<'a> = dyn Fn(&Member) + Sync + 'a;

pub struct Pool {
    team: Arc<Team>,
    threads: Vec<JoinHandle<()>>,
}

struct Team {
    size: usize,
    patience: usize,
    orders: Mutex<Orders>,
    wake: Condvar,
    done: Condvar,
    arrivals: Arrivals,
    panicked: AtomicBool,
}

#[derive(Default)]
struct Orders {
    /// How many have been given.
    count: u64,
    /// `None` tells the threads to end.
    work: Option<&'static Work<'static>>,
    busy: usize,
    /// From the first thread's start to the last one's end.
    timed: Option<Range<Instant>>,
}

/// Counts arrivals at all barriers of a run, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Arrivals(AtomicUsize);

/// One thread's view of a run.
pub struct Member<'a> {
    index: usize,
    team: &'a Team,
}

impl Pool {
    /// Pins `size` threads to `seats` in order, going round again if there are too few.
    pub fn new(size: usize, seats: &[usize]) -> Result<Self> {
        let team = Arc::new(Team {
            size,
            patience: if size > seats.len() { 0 } else { PATIENCE },
            orders: Mutex::default(),
            wake: Condvar::new(),
            done: Condvar::new(),
            arrivals: Arrivals::default(),
            panicked: AtomicBool::new(false),
        });
        let threads = Vec::new();
        let mut pool = Self { team, threads };
        for (index, &seat) in (0..size).zip(seats.iter().cycle()) {
            let team = Arc::clone(&pool.team);
            let thread = thread::Builder::new().name(format!("gemv-{index}"));
            let thread = thread.spawn(move || {
                host::pin(seat);
                Member { index, team: &team }.serve();
            });
            pool.threads
                .push(thread.with_context(|| format!("cannot start {size} threads"))?);
        }
        Ok(pool)
    }

    pub fn size(&self) -> usize {
        self.team.size
    }

    /// Runs `work` on every thread, and returns the time that it spent in [`Member::timed`].
    pub fn run(&mut self, work: impl Fn(&Member) + Sync) -> Result<Duration> {
        let team = &*self.team;
        // SAFETY: only the lifetime changes, and every thread is done with it before we return.
        let work = unsafe { std::mem::transmute::<&Work<'_>, &'static Work<'static>>(&work) };
        team.arrivals.0.store(0, Ordering::Relaxed);
        team.give(Some(work));
        let orders = team.orders.lock().unwrap();
        let mut orders = team.done.wait_while(orders, |o| o.busy > 0).unwrap();
        orders.work = None;
        let timed = orders.timed.take();
        ensure!(
            !team.panicked.swap(false, Ordering::Relaxed),
            "a CPU kernel panicked"
        );
        Ok(timed.map_or(Duration::ZERO, |timed| timed.end - timed.start))
    }

    /// Has each thread fill its share of `bytes`, in whole `unit`s. `fill` is told the first one.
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
            fill(
                member.share(units).start,
                &mut parts[member.index].lock().unwrap(),
            );
        };
        self.run(work).map(drop)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.team.give(None);
        for thread in self.threads.drain(..) {
            // Its panics were caught and reported by `run`.
            let _ = thread.join();
        }
    }
}

impl Team {
    fn give(&self, work: Option<&'static Work<'static>>) {
        let mut orders = self.orders.lock().unwrap();
        (orders.count, orders.work, orders.busy) = (orders.count + 1, work, self.size);
        drop(orders);
        self.wake.notify_all();
    }
}

impl Member<'_> {
    /// This thread's run of `count` things that are split evenly, in order.
    pub fn share(&self, count: usize) -> Range<usize> {
        share(count, self.index, self.team.size)
    }

    /// Waits for all threads. What any wrote before it, all see after it.
    pub fn barrier(&self) {
        let team = self.team;
        let arrivals = &team.arrivals.0;
        let all = (arrivals.fetch_add(1, Ordering::AcqRel) + 1).next_multiple_of(team.size);
        let mut spins = 0;
        while arrivals.load(Ordering::Acquire) < all {
            if spins < team.patience {
                spins += 1;
                std::hint::spin_loop();
            } else if team.panicked.load(Ordering::Relaxed) {
                resume_unwind(Box::new(()));
            } else {
                thread::yield_now();
            }
        }
    }

    /// Times `work`, once all threads are awake and ready. Each reads the clock for itself, so a
    /// thread that is held up can only lengthen the time.
    pub fn timed(&self, work: impl FnOnce()) {
        self.barrier();
        let start = Instant::now();
        work();
        let end = Instant::now();
        // No thread goes to sleep, and wakes the caller or the scheduler, while another is timed.
        self.barrier();
        let mut orders = self.team.orders.lock().unwrap();
        let all = orders.timed.get_or_insert(start..end);
        *all = all.start.min(start)..all.end.max(end);
    }

    fn serve(&self) {
        let team = self.team;
        for served in 0.. {
            let orders = team.orders.lock().unwrap();
            let work = team
                .wake
                .wait_while(orders, |o| o.count == served)
                .unwrap()
                .work;
            let Some(work) = work else { return };
            if catch_unwind(AssertUnwindSafe(|| work(self))).is_err() {
                team.panicked.store(true, Ordering::Relaxed);
            }
            let mut orders = team.orders.lock().unwrap();
            orders.busy -= 1;
            if orders.busy == 0 {
                team.done.notify_one();
            }
        }
    }
}

fn share(count: usize, index: usize, size: usize) -> Range<usize> {
    count * index / size..count * (index + 1) / size
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::host::Processors;

    fn allowed() -> Vec<usize> {
        Processors::allowed().unwrap().seats()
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
    fn threads_are_pinned_and_the_caller_is_not() {
        let seats = allowed();
        let mut pool = Pool::new(3, &seats).unwrap();
        let work = |member: &Member| assert_eq!(allowed(), [seats[member.index % seats.len()]]);
        pool.run(work).unwrap();
        assert_eq!(allowed(), seats);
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
