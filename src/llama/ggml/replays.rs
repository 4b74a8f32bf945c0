//! Whether a build replays CUDA graphs, from the calls that it makes to the CUDA runtime.
//!
//! ggml has no function that says so, and what it logs changes between versions. So the back end's
//! imports of two runtime functions are redirected to a wrapper that counts each call and passes it on.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use plthook::ObjectFile;

/// The same source is compiled for HIP and MUSA.
const RUNTIMES: [&str; 3] = ["cuda", "hip", "musa"];

const FUNCTIONS: [&str; 2] = ["GraphLaunch", "StreamBeginCapture"];
const LAUNCH: usize = 0;
const CAPTURE: usize = 1;

/// The type of both functions: each takes two arguments that fit a register, and returns a status.
type Function = unsafe extern "C" fn(usize, usize) -> c_int;

static ORIGINALS: [OnceLock<Function>; 2] = [const { OnceLock::new() }; 2];
static CALLS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// Starts to count the calls of the back end at `path`, which must be loaded and not have computed yet.
pub fn watch(path: &Path) {
    if let Ok(library) = ObjectFile::open_file(path) {
        divert::<LAUNCH>(&library);
        divert::<CAPTURE>(&library);
    }
}

/// Whether the back end has launched a graph so far. `None` if it does not import the function,
/// because it was built without graphs or has the runtime linked into it.
pub fn seen() -> Option<bool> {
    (ORIGINALS[LAUNCH].get()).map(|_| CALLS[LAUNCH].load(Ordering::Relaxed) > 0)
}

/// How many graph captures the back end has begun so far.
pub fn captures() -> usize {
    CALLS[CAPTURE].load(Ordering::Relaxed)
}

fn divert<const WHICH: usize>(library: &ObjectFile) {
    let names = RUNTIMES.map(|runtime| format!("{runtime}{}", FUNCTIONS[WHICH]));
    let mut names = names.iter().filter(|_| ORIGINALS[WHICH].get().is_none());
    // SAFETY: each can be called as a `Function`. The library was opened with RTLD_NOW, so the
    // address that is replaced is the runtime's own, and no library is ever unloaded.
    unsafe {
        let counter = count::<WHICH> as *const c_void;
        if let Some(mut import) = names.find_map(|name| library.replace(name, counter).ok()) {
            import.discard();
            let address = import.original_address();
            _ = ORIGINALS[WHICH].set(std::mem::transmute::<*const c_void, Function>(address));
        }
    }
}

unsafe extern "C" fn count<const WHICH: usize>(first: usize, second: usize) -> c_int {
    CALLS[WHICH].fetch_add(1, Ordering::Relaxed);
    // SAFETY: these are the arguments that the build meant for that function.
    unsafe { ORIGINALS[WHICH].wait()(first, second) }
}

#[cfg(target_os = "linux")]
#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::llama::ggml::library::Library;

    #[test]
    fn a_launch_is_seen_and_still_reaches_the_runtime() {
        let folder = tempfile::tempdir().unwrap();
        let compile = |name: &str, source: &str, flags: &[&Path]| {
            let (file, library) = (folder.path().join("source.c"), folder.path().join(name));
            std::fs::write(&file, source).unwrap();
            let mut cc = Command::new("cc");
            cc.args(["-shared", "-fPIC", "-Wl,-z,relro,-z,now", "-o"]);
            let status = cc.args([&library, &file]).args(flags).status();
            assert!(status.unwrap().success());
            (Library::open(&library).unwrap(), library)
        };
        let head = "int cudaGraphLaunch(char *graph, char *stream)";
        let source = format!("{head} {{ return graph - stream; }}");
        let (_, runtime) = compile("libruntime.so", &source, &[]);
        watch(&runtime);
        assert_eq!(seen(), None);

        let source = format!("{head}; int run() {{ return cudaGraphLaunch((char *)7, 0); }}");
        let (backend, path) = compile("libbackend.so", &source, &[&runtime]);
        watch(&path);
        assert_eq!(seen(), Some(false));
        // SAFETY: it is defined above.
        let status = unsafe { backend.function::<extern "C" fn() -> c_int>("run").unwrap()() };
        assert_eq!((status, seen()), (7, Some(true)));
    }
}
