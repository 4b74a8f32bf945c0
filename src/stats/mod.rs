//! All of qgemv's statistics. Nothing here knows a device.
//!
//! The [`Sampler`] takes every timing sample, and `median` turns samples into a time with an
//! interval. `ratio` gives the verdict on every change of time. The interval behind that verdict
//! comes from `starts` if both sides were timed in pairs, and from `runs` if they were saved apart.

mod median;
mod ratio;
mod runs;
mod sampler;
mod schedule;
mod starts;

pub use median::{Estimate, median, timing};
pub use runs::Drift;
pub use sampler::{Calibrated, MIN_ROUNDS, Sampler, Samples, Sustained, Timed};
pub use schedule::{Executor, SampleFn, Start, add_start, compare};
pub use starts::Criteria;

#[cfg(test)]
mod tests {
    mod runs;
    mod starts;
}
