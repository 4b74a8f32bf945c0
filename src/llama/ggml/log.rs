//! Listening to ggml's log, for the reasons that it gives when something fails.

use std::ffi::{c_char, c_int, c_void};
use std::io::{self, Write};
use std::sync::Mutex;

use anyhow::Result;

use super::api::Logger;
use super::library::{Library, text};

/// Values of `enum ggml_log_level`.
const WARN: c_int = 3;
const ERROR: c_int = 4;

static FIRST_ERROR: Mutex<Option<String>> = Mutex::new(None);

/// Runs `questions` with the log muted, as the build logs refusals as errors, and listens afterwards.
pub fn listen_after<T>(base: Library, questions: impl FnOnce() -> T) -> Result<T> {
    extern "C" fn ignore(_: c_int, _: *const c_char, _: *mut c_void) {}
    // SAFETY: ggml.h declares it so, and neither callback needs data.
    unsafe {
        let set = base.function::<unsafe extern "C" fn(Logger, *mut c_void)>("ggml_log_set")?;
        set(ignore, std::ptr::null_mut());
        let answers = questions();
        set(hear, std::ptr::null_mut());
        Ok(answers)
    }
}

/// Forgets the errors so far, which were of no consequence.
pub fn clear_errors() {
    *FIRST_ERROR.lock().expect("no one panics with it") = None;
}

/// The first error in the log. It names the cause, and later errors only name what failed as a result.
pub fn first_error() -> Option<String> {
    FIRST_ERROR.lock().ok()?.clone()
}

/// # Safety
/// `line` must be null or a C string.
pub unsafe extern "C" fn hear(level: c_int, line: *const c_char, _: *mut c_void) {
    // SAFETY: ggml passes a C string.
    let line = unsafe { text(line) }.unwrap_or_default();
    if level == WARN || level == ERROR {
        // The parent keeps the end of this pipe, to explain an abort.
        _ = io::stderr().write_all(line.as_bytes());
    }
    if level == ERROR
        && let Ok(mut first) = FIRST_ERROR.lock()
    {
        first.get_or_insert_with(|| line.trim().to_owned());
    }
}
