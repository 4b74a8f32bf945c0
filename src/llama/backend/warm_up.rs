//! Bringing a device's clocks up before a sample.
//!
//! CUDA holds a card's clocks up while it has a context. Under Vulkan they fall when the card idles:
//! an H200 then ran at a fifth of its speed, in steady steps, for the first 0.4 s of work. So a short
//! read of known time comes before each sample, and is repeated until it takes that time again.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::scan::{Reader, SMALL_MATRIX_BYTES, Scan, Work};
use crate::llama::ggml::engine::{Engine, Queue};
use crate::quant::F32;

/// How long a device must work before its clocks are as high as they get.
const RAMP: Duration = Duration::from_millis(700);

/// The read is at least this long, so that the wait for it is mostly the device's work.
const LENGTH: Duration = Duration::from_micros(500);
const MOST_PASSES: usize = 1024;

/// A read that takes more than this many times the best time counts as slow.
const SLOW: f64 = 1.1;

pub struct WarmUp {
    queue: Queue,
    reader: Reader,
    scan: Scan,
    passes: usize,
    best: Duration,
}

impl WarmUp {
    /// Raises the clocks, and records how long the read then takes. The read fits in the cache, so
    /// that the core clock sets its time.
    pub fn new(engine: &Engine, cache_bytes: usize) -> Result<Self> {
        let scan = Scan::new(engine, cache_bytes / 4, SMALL_MATRIX_BYTES)?;
        let reader = |scan: &Scan, passes| scan.reader(engine, (Work::Product, &F32, 1024), passes);
        let mut warm_up = Self {
            queue: engine.queue()?,
            reader: reader(&scan, 1)?,
            scan,
            passes: 1,
            best: Duration::ZERO,
        };
        // The first read includes compiling, and does not count towards the ramp.
        warm_up.time()?;
        let mut spent = Duration::ZERO;
        while spent < RAMP {
            let time = warm_up.time()?;
            spent += time;
            if time < LENGTH && warm_up.passes < MOST_PASSES {
                warm_up.passes *= 2;
                warm_up.reader = reader(&warm_up.scan, warm_up.passes)?;
            }
        }
        warm_up.best = settle(Duration::ZERO, RAMP / 16, || warm_up.time())?;
        Ok(warm_up)
    }

    /// Returns once the clocks are up again.
    pub fn repeat(&mut self) -> Result<()> {
        self.best = settle(self.best, RAMP, || self.time())?;
        Ok(())
    }

    fn time(&self) -> Result<Duration> {
        let start = Instant::now();
        self.reader.read(&self.queue)?;
        Ok(start.elapsed())
    }
}

/// Repeats `read` until it is about as fast as `best`, and returns the new best time. A device that
/// does not get there within `ramp` has grown hot, and its fastest time in this call becomes the best.
fn settle(
    best: Duration,
    ramp: Duration,
    mut read: impl FnMut() -> Result<Duration>,
) -> Result<Duration> {
    let (mut spent, mut least) = (Duration::ZERO, Duration::MAX);
    while spent < ramp {
        let time = read()?;
        if time <= best.mul_f64(SLOW) {
            return Ok(best.min(time));
        }
        (spent, least) = (spent + time, least.min(time));
    }
    Ok(least)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `settle` with a best of 1 ms. Returns the number of reads, and the new best time.
    fn settled(times_us: impl Iterator<Item = u64>) -> (usize, u128) {
        let (mut times, mut count) = (times_us.map(Duration::from_micros), 0);
        let best = settle(Duration::from_millis(1), RAMP, || {
            count += 1;
            Ok(times.next().unwrap())
        });
        (count, best.unwrap().as_micros())
    }

    #[test]
    fn a_slow_device_is_kept_busy_until_it_is_fast_or_proves_to_stay_slow() {
        let steps = [[4850; 20], [3420; 20], [1040; 20]];
        assert_eq!(settled(steps.into_iter().flatten()), (41, 1000));
        assert_eq!(settled([900].into_iter()), (1, 900));
        assert_eq!(settled(std::iter::repeat(1400)), (500, 1400));
    }
}
