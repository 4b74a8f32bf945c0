//! The two things that only macOS's own calls can tell.

use std::ffi::{c_char, c_int};
use std::path::PathBuf;
use std::ptr;

use super::c_text;

// See the manual page dyld(3).
unsafe extern "C" {
    /// Returns null for an index past the last image.
    safe fn _dyld_get_image_name(index: u32) -> *const c_char;
}

/// The paths by which the program and its libraries were loaded.
pub fn images() -> Vec<PathBuf> {
    // SAFETY: a name is null or a C string, which lasts because no library is ever unloaded.
    let names = (0..).map_while(|index| unsafe { c_text(_dyld_get_image_name(index)) });
    names.map(PathBuf::from).collect()
}

/// The number of physical cores of the fastest kind. Before version 12, macOS does not report it.
pub fn performance_cores() -> Option<usize> {
    let (mut cores, mut bytes): (c_int, _) = (0, size_of::<c_int>());
    let (name, value) = (c"hw.perflevel0.physicalcpu".as_ptr(), &raw mut cores);
    // SAFETY: the call writes at most `bytes` to `value`, and sets nothing.
    let status = unsafe { libc::sysctlbyname(name, value.cast(), &mut bytes, ptr::null_mut(), 0) };
    (status == 0 && cores > 0).then_some(cores as usize)
}
