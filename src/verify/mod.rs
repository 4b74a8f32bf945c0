//! Decides whether a kernel's output is right.

mod attention;
pub mod cases;
mod evaluate;
mod extreme;
mod forms;
mod fused_cases;
mod heads;
mod input;
mod interval;
mod judge;
mod mixer_cases;
#[cfg(test)]
mod mixer_tests;
mod node;
mod piece;
mod recurrence;
mod reference;
#[cfg(test)]
pub mod tests;
mod vector_cases;
mod vectors;

pub use evaluate::{Task, evaluate_given};
pub use extreme::is_extreme;
pub use input::Input;
pub use interval::{Interval, nmse};
pub use judge::{Passed, judge};
pub use node::{first_format, judge_node};
pub use reference::Reference;

/// What a case of `qgemv check` asks of a kernel: a job, under each of these inputs.
pub type Trial = (crate::backend::Job, Vec<Input>);
