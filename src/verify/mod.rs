//! Decides whether a kernel's output is right.

pub mod cases;
mod input;
mod judge;
mod reference;

pub use input::Input;
pub use judge::judge;
pub use reference::Reference;
