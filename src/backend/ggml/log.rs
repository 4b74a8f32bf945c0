//! Listening to ggml's log, which is the only place where it says that it uses CUDA graphs.

use std::ffi::{c_char, c_int, c_void};
use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::api::Api;
use super::library::text;

/// Of `enum ggml_log_level`.
const WARN: c_int = 3;
const ERROR: c_int = 4;

/// Logged, in release builds too, just before a graph is captured and launched.
const CAPTURE: &str = "CUDA graph warmup complete";

static CAPTURED: AtomicBool = AtomicBool::new(false);
static FIRST_ERROR: Mutex<Option<String>> = Mutex::new(None);

pub fn listen(api: &Api) {
    // SAFETY: `hear` has the callback's type, and needs no data.
    unsafe { (api.log_set)(hear, std::ptr::null_mut()) };
}

/// Forgets the errors so far, which were of no consequence.
pub fn clear_errors() {
    *FIRST_ERROR.lock().expect("no one panics with it") = None;
}

pub fn captured_a_graph() -> bool {
    CAPTURED.load(Ordering::Relaxed)
}

/// The first error names the cause, and later ones what failed because of it.
pub fn first_error() -> Option<String> {
    FIRST_ERROR.lock().ok()?.clone()
}

/// # Safety
/// `line` must be null or a C string.
pub unsafe extern "C" fn hear(level: c_int, line: *const c_char, _: *mut c_void) {
    // SAFETY: ggml passes a C string.
    let line = unsafe { text(line) }.unwrap_or_default();
    CAPTURED.fetch_or(line.contains(CAPTURE), Ordering::Relaxed);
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
