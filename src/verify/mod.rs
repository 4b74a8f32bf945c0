//! Decides whether a kernel's output is right.

mod attention;
mod attention_cases;
pub mod cases;
mod evaluate;
mod fused_cases;
mod input;
mod interval;
mod judge;
mod reference;
#[cfg(test)]
pub mod tests;
mod trial;

pub use evaluate::Task;
pub use input::Input;
pub use judge::judge;
pub use reference::Reference;
pub use trial::Trial;
