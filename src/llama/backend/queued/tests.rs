//! The timing of ggml on CUDA, on a GPU with virtual time.

use std::cell::{Cell, RefCell};

use super::*;
use crate::quant::Q8_0;
use crate::record::Clock;
use crate::step::{Product, Shape};

/// In microseconds: a cold pass, a cached pass, waking an idle GPU, and a capture.
const PASS: u64 = 10;
const CACHED_PASS: u64 = 1;
const WAKING: u64 = 300;
const CAPTURE: u64 = 50_000;

const WHOLE: Ring = Ring {
    copies: 56,
    short: false,
};
const SHORT: Ring = Ring {
    copies: 41,
    short: true,
};

/// A fake GPU that runs its queued work in order. A copy stays cached until 55 others have been read.
#[derive(Default)]
struct Gpu {
    /// What the host spends on queueing a graph.
    host_us: u64,
    lacks_events: bool,
    copies: usize,
    epoch: std::cell::OnceCell<Instant>,
    now: Cell<u64>,
    busy_until: Cell<u64>,
    mark: Cell<u64>,
    read: RefCell<Vec<usize>>,
    idle_starts: Cell<u32>,
    captures: Cell<usize>,
    /// How many computes later than ggml 1.0 the build finishes capturing.
    late_by: u32,
}

struct Graph {
    copies: Vec<usize>,
    /// The computes since ggml last dropped its capture, and the time of the last.
    history: Cell<(u32, u64)>,
}

impl AsyncDevice for Gpu {
    type Graph = Graph;

    fn graph(&self, copies: Vec<usize>) -> Result<Graph> {
        Ok(Graph {
            copies,
            history: Cell::default(),
        })
    }

    fn compute(&self, graph: &Graph) -> Result<()> {
        let (computes, last) = graph.history.get();
        let computes = if self.now.get() - last > 10_000_000 {
            0
        } else {
            computes
        };
        let capturing = computes < 2 + self.late_by;
        self.captures.update(|count| count + usize::from(capturing));
        self.now
            .update(|now| now + if capturing { CAPTURE } else { self.host_us });
        graph.history.set((computes + 1, self.now.get()));
        if self.busy_until < self.now {
            self.busy_until.set(self.now.get() + WAKING);
        }
        let mut read = self.read.borrow_mut();
        for copy in graph.copies.iter().map(|copy| copy % self.copies) {
            let cached = read.iter().rev().take(55).any(|&recent| recent == copy);
            self.busy_until
                .update(|end| end + if cached { CACHED_PASS } else { PASS });
            read.push(copy);
        }
        Ok(())
    }

    fn finish(&self, _: &Graph) {
        self.now.update(|now| now.max(self.busy_until.get()));
    }

    fn mark(&self, _: &Graph, _: &Graph) -> bool {
        self.mark.set(self.busy_until.get());
        !self.lacks_events
    }

    fn wait_for_mark(&self) {
        self.now.update(|now| now.max(self.mark.get()));
    }

    fn evict(&self) -> Result<()> {
        self.read.take();
        Ok(())
    }

    fn start_from_idle(&self) -> Result<()> {
        self.idle_starts.update(|count| count + 1);
        Ok(())
    }

    fn captures(&self) -> usize {
        self.captures.get()
    }

    fn now(&self) -> Instant {
        *self.epoch.get_or_init(Instant::now) + Duration::from_micros(self.now.get())
    }
}

fn timer(ring: Ring, host_us: u64) -> Queued<Gpu> {
    let gpu = Gpu {
        host_us,
        copies: ring.copies,
        ..Gpu::default()
    };
    let product = Product::generated(Shape::dense(&Q8_0, 1, 32), 0);
    Queued::new(gpu, ring, &Job::cold(vec![product], Clock::Host)).unwrap()
}

/// How much longer a sample of about `wanted` passes takes than its cold passes alone would.
fn excess_us(timer: &mut Queued<Gpu>, wanted: usize) -> i64 {
    let passes = timer.set_passes(wanted).unwrap() as u64;
    timer.run().unwrap().as_micros() as i64 - (passes * PASS) as i64
}

#[test]
fn a_sample_holds_its_cold_passes_and_no_host_work_waking_or_capture() {
    for ring in [WHOLE, SHORT] {
        let mut timer = timer(ring, 100);
        for (wanted, pause_s) in [(1, 0), (30, 0), (1140, 0), (1140, 7), (1140, 11)] {
            timer.device.now.update(|now| now + pause_s * 1_000_000);
            assert_eq!(excess_us(&mut timer, wanted), 0, "{ring:?}, {wanted}");
        }
        assert_eq!(timer.device.idle_starts.get(), 0);
    }
}

#[test]
fn a_sample_in_which_the_build_captures_is_taken_again() {
    for ring in [WHOLE, SHORT] {
        let mut timer = timer(ring, 100);
        timer.device.late_by = 2;
        assert_eq!(excess_us(&mut timer, 224), 0, "{ring:?}");
    }
}

#[test]
fn a_slow_host_never_shortens_a_sample_and_is_reported_when_it_lengthens_one() {
    for ring in [WHOLE, SHORT] {
        let slowed = (0..6000).step_by(7).filter(|&host_us| {
            let mut timer = timer(ring, host_us);
            let (excess, reported) = (excess_us(&mut timer, 224), timer.device.idle_starts.get());
            assert_eq!(
                excess.signum(),
                i64::from(reported),
                "{ring:?}, {host_us} us"
            );
            excess > 0
        });
        assert!(slowed.count() > 0);
    }
}

#[test]
fn without_events_a_sample_starts_from_idle_and_is_still_cold() {
    for ring in [WHOLE, SHORT] {
        let mut timer = timer(ring, 100);
        timer.device.lacks_events = true;
        assert_eq!(excess_us(&mut timer, 1140), 100 + WAKING as i64);
        assert_eq!(timer.device.idle_starts.get(), 1);
    }
}

#[test]
fn a_graph_is_whole_laps_and_long_unless_little_is_wanted() {
    let mut timer = timer(WHOLE, 100);
    for (wanted, passes, replays) in [(1, 56, 1), (60, 112, 1), (1140, 224, 5)] {
        timer.set_passes(wanted).unwrap();
        assert_eq!((timer.passes, timer.replays), (passes, replays));
    }
}
