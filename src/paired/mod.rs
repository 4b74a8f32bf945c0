//! Paired comparison: short samples in random order, ratios within pairs, and several starts of
//! the workers. It knows no device.

mod estimate;
mod rounds;
mod schedule;
#[cfg(test)]
mod tests;

pub use estimate::Rule;
pub use rounds::Sampler;
pub use schedule::{Arena, Samples, compare, record};
