//! Mapping the bytes of an input file, and writing an output file.

mod bytes;
mod destination;

pub use bytes::{Bytes, Identity};
pub use destination::Destination;
