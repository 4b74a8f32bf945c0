//! All that qgemv asks of Linux beyond the standard library: system calls, shared libraries,
//! `/proc` and `/sys`.

mod library;
mod memory;
pub mod process;
mod processors;
pub mod signals;

use std::fs;
use std::path::Path;

pub(crate) use library::functions;
pub use library::{Library, c_text};
pub use memory::{
    HUGE_PAGE, Memory, advise_huge_pages, free_bytes, require_address_space, require_memory,
    require_pages,
};
pub use processors::{Affinity, Processors, parallelism, processor_name};

fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// What follows `key` on its line.
fn value<'a>(table: &'a str, key: &str) -> Option<&'a str> {
    let rest = table.lines().find_map(|line| line.strip_prefix(key))?;
    Some(rest.trim_start_matches([':', ' ', '\t']))
}
