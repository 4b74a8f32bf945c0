//! Handles the signals that would otherwise end a run with its results unsaved.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{io, mem, ptr};

use libc::{SIGBUS, SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

static PAGE_BYTES: AtomicUsize = AtomicUsize::new(0);
static LOST_PAGES: AtomicBool = AtomicBool::new(false);

/// Returns a flag that SIGINT, SIGTERM and SIGHUP set. Once it is set, a SIGINT exits at once with
/// `code`. SIGTERM and SIGHUP never exit, since `timeout` and a closing terminal send them twice.
pub fn stop_flag(code: i32) -> io::Result<Arc<AtomicBool>> {
    let stop = Arc::default();
    flag::register_conditional_shutdown(SIGINT, code, Arc::clone(&stop))?;
    // Under `nohup`, SIGHUP is ignored and must stay ignored.
    let hangup = (handler(SIGHUP) != libc::SIG_IGN).then_some(SIGHUP);
    for signal in [SIGINT, SIGTERM].into_iter().chain(hangup) {
        flag::register(signal, Arc::clone(&stop))?;
    }
    Ok(stop)
}

/// Makes a write past the limit on file sizes an error like any other. By default it kills the
/// process, which then leaves its unfinished file behind.
pub fn survive_size_limit() -> io::Result<()> {
    flag::register(SIGXFSZ, Arc::default()).map(drop)
}

fn handler(signal: c_int) -> libc::sighandler_t {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

/// Handles SIGBUS, so that a page which a mapped file no longer has reads as zeros instead of ending
/// the process. Results computed from mapped files are valid only while [`lost_pages`] is false.
pub fn survive_lost_pages() {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the form that `SA_SIGINFO` needs.
    unsafe {
        PAGE_BYTES.store(
            libc::sysconf(libc::_SC_PAGESIZE) as usize,
            Ordering::Relaxed,
        );
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = replace_page as *const () as libc::sighandler_t;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(SIGBUS, &action, ptr::null_mut());
    }
}

pub fn lost_pages() -> bool {
    LOST_PAGES.load(Ordering::SeqCst)
}

extern "C" fn replace_page(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    LOST_PAGES.store(true, Ordering::SeqCst);
    let bytes = PAGE_BYTES.load(Ordering::Relaxed);
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the kernel passes a valid `info`. The page that is replaced has no contents left, and
    // these calls take no lock of the process.
    unsafe {
        let page = (*info)
            .si_addr()
            .map_addr(|address| address / bytes * bytes);
        let replaced = (*info).si_code == libc::BUS_ADRERR
            && libc::mmap(page, bytes, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED;
        if !replaced {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}
