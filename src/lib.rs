//! Measures how far each decode GEMV of a GGUF model is from the memory roof.
//!
//! The `qgemv` command is the whole tool. The library offers its core: checking and timing every
//! kernel on one tensor, cache-cold. The roof is the highest rate at which qgemv can read the
//! device's memory, and is measured in the same call.
//!
//! ```no_run
//! use qgemv::{Device, measure_tensor};
//!
//! for row in measure_tensor("llama-7b.q4_0.gguf", "blk.0.ffn_up.weight", Device::Auto)? {
//!     match row.timing {
//!         Ok(timing) => println!("{}: {:.1}% of the roof", row.kernel, timing.pct_roof),
//!         Err(why) => println!("{}: {why}", row.kernel),
//!     }
//! }
//! # Ok::<(), qgemv::Error>(())
//! ```

mod api;
mod backend;
mod cli;
mod compare;
mod decode;
mod external;
mod files;
mod llama;
mod model;
mod output;
mod probe;
mod quant;
mod record;
mod run;
mod stats;
mod step;
mod support;
mod system;
mod verify;
mod worker;

pub use api::{Device, Error, Measurement, Setback, Timing, gemv_tensors, measure_tensor};
#[doc(hidden)]
pub use cli::main;
