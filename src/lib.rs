//! Measures how far each decode GEMV of a GGUF model is from the memory roof.

mod backend;
mod bytes;
mod cli;
mod compare;
mod destination;
mod matrix;
mod measure;
mod model;
mod observer;
mod output;
mod probe;
mod quant;
mod random;
mod record;
mod run;
mod stats;
mod suggest;
mod text;
mod verify;

#[doc(hidden)]
pub use cli::main;
