//! All that qgemv asks of the operating system beyond the standard library.
//!
//! Everything here has a portable form, which macOS uses. Linux adds its *extras*: pinned threads,
//! huge pages, files in memory, a signal when the parent dies, and what `/proc` and `/sys` say.
//! `QGEMV_PORTABLE=1` turns the extras off, so that the portable forms can be tested on Linux.

mod library;
#[cfg(target_os = "macos")]
mod macos;
mod memory;
pub mod process;
mod processors;
pub mod signals;

use std::fs;
use std::path::Path;

pub(crate) use library::functions;
pub use library::{Library, c_text, copy_libraries, loaded_libraries};
pub use memory::{
    HUGE_PAGE, Memory, advise_huge_pages, free_bytes, require_address_space, require_memory,
    require_pages,
};
pub use processors::{Affinity, Processors, parallelism, processor_name};

/// Whether Linux's extras are in use.
pub fn has_extras() -> bool {
    let turned_off = std::env::var_os("QGEMV_PORTABLE").is_some_and(|value| value == "1");
    cfg!(target_os = "linux") && !turned_off
}

/// Reads a file of `/proc` or `/sys`. Returns `None` if that fails or Linux's extras are off.
fn text(path: impl AsRef<Path>) -> Option<String> {
    let text = has_extras().then(|| fs::read_to_string(path))?;
    Some(text.ok()?.trim().to_owned())
}
