//! Finds NVRTC and compiles with it.
//!
//! cudarc's loader knows one major version and only the system's search path, and its compiler
//! call has neither in-memory headers nor CUBIN output, so the library is bound here.

use std::env;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, anyhow, bail, ensure};
use libloading::Library;

use super::libraries;

type Program = *mut c_void;
type Strings = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;

/// A file to compile, with all that it includes.
pub struct Unit<'a> {
    pub file: &'a str,
    pub text: &'a str,
    /// Names and texts.
    pub headers: Vec<(&'a str, &'a str)>,
    pub options: Vec<String>,
}

pub struct Nvrtc {
    library: Library,
    /// Held so that NVRTC, which asks the loader for it by name, finds it outside the search path.
    _builtins: Vec<Library>,
    pub version: (u32, u32),
}

impl Nvrtc {
    /// An NVRTC that targets `sm_<arch>`, and whose code a driver for CUDA `driver_major` loads.
    pub fn find(arch: u32, driver_major: u32) -> Result<Self> {
        let mut rejected = Vec::new();
        for path in libraries::candidates("nvrtc", "QGEMV_NVRTC") {
            let Ok(nvrtc) = Self::load(&path) else {
                continue;
            };
            let (major, minor) = nvrtc.version;
            let reason = if major > driver_major {
                "is newer than the driver".to_owned()
            } else if !nvrtc.architectures()?.contains(&(arch as c_int)) {
                format!("cannot target sm_{arch}")
            } else {
                return Ok(nvrtc);
            };
            rejected.push(format!("NVRTC {major}.{minor} {reason}"));
        }
        rejected.sort();
        rejected.dedup();
        if rejected.is_empty() {
            rejected.push(match env::var_os("QGEMV_NVRTC") {
                Some(path) => format!("QGEMV_NVRTC={} is not NVRTC's library", path.display()),
                None => "NVRTC, which compiles the kernels, was not found".to_owned(),
            });
        }
        let (package, major) = match driver_major >= 13 && arch >= 75 {
            true => ("nvidia-cuda-nvrtc", 13),
            false => ("nvidia-cuda-nvrtc-cu12", 12),
        };
        bail!(
            "{}. Install the CUDA {major} toolkit, or run `pip install {package}` or `conda install \
             -c conda-forge cuda-nvrtc={major}`; QGEMV_NVRTC can name the libnvrtc.so file. \
             `--device cpu` needs none",
            rejected.join("; ")
        )
    }

    /// `find` would take an older one that another test has loaded, since it goes by name first.
    #[cfg(test)]
    pub fn newest() -> Option<Self> {
        let paths = libraries::candidates("nvrtc", "QGEMV_NVRTC");
        let loaded = paths.filter_map(|path| Self::load(&path).ok());
        loaded.max_by_key(|nvrtc| nvrtc.version)
    }

    fn load(path: &Path) -> Result<Self> {
        // SAFETY: these are NVIDIA's libraries, or the one that the user named as such.
        let open = |path: &Path| unsafe { Library::new(path) };
        let library = open(path)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: this is the function's signature in nvrtc.h.
        unsafe {
            type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
            library.get::<Version>(b"nvrtcVersion")?(&mut major, &mut minor);
        }
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        Ok(Self {
            library,
            _builtins: Vec::from_iter(open(&builtins).ok()),
            version: (major as u32, minor as u32),
        })
    }

    fn architectures(&self) -> Result<Vec<c_int>> {
        type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
        let mut count = 0;
        // SAFETY: these are the signatures in nvrtc.h, and the list is as long as NVRTC says.
        unsafe {
            self.library.get::<Query>(b"nvrtcGetNumSupportedArchs")?(&mut count);
            let mut list = vec![0; count as usize];
            self.library.get::<Query>(b"nvrtcGetSupportedArchs")?(list.as_mut_ptr());
            Ok(list)
        }
    }

    /// Returns the CUBIN and the compiler's warnings, or fails with its log.
    pub fn compile(&self, unit: &Unit) -> Result<(Vec<u8>, String)> {
        type Create = unsafe extern "C" fn(
            *mut Program,
            *const c_char,
            *const c_char,
            c_int,
            Strings,
            Strings,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

        let source = CStrings::new([unit.text, unit.file])?;
        let names = CStrings::new(unit.headers.iter().map(|header| header.0))?;
        let texts = CStrings::new(unit.headers.iter().map(|header| header.1))?;
        let options = CStrings::new(unit.options.iter().map(String::as_str))?;
        let mut program = null_mut();
        // SAFETY: these are the signatures in nvrtc.h; every list is as long as its count and
        // outlives the calls; the program is destroyed once, after its last use.
        unsafe {
            let created = self.library.get::<Create>(b"nvrtcCreateProgram")?(
                &mut program,
                source.pointers[0],
                source.pointers[1],
                names.pointers.len() as c_int,
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            );
            ensure!(created == 0, "NVRTC cannot start: error {created}");
            let (count, options) = (options.pointers.len() as c_int, options.pointers.as_ptr());
            let status =
                self.library.get::<Compile>(b"nvrtcCompileProgram")?(program, count, options);
            let (log, cubin) = (
                self.fetch(program, "ProgramLog"),
                self.fetch(program, "CUBIN"),
            );
            self.library.get::<Destroy>(b"nvrtcDestroyProgram")?(&mut program);

            let log = log?;
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
            // NVRTC calls every target before sm_75 deprecated, whatever the source.
            let of_source = |line: &&str| !line.starts_with("nvrtc: warning: Architectures");
            let log = log.to_string_lossy();
            let log = Vec::from_iter(log.trim().lines().filter(of_source)).join("\n");
            match status {
                0 => Ok((cubin?, log)),
                _ => Err(anyhow!("{} does not compile:\n{log}", unit.file)),
            }
        }
    }

    /// Calls `nvrtcGet<what>Size`, then `nvrtcGet<what>`.
    ///
    /// # Safety
    /// `program` must be live.
    unsafe fn fetch(&self, program: Program, what: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: both kinds of result have these signatures, and the buffer has the size given.
        unsafe {
            let get_size = format!("nvrtcGet{what}Size");
            self.library.get::<GetSize>(get_size.as_bytes())?(program, &mut size);
            let mut bytes = vec![0; size];
            if size > 0 {
                let get = format!("nvrtcGet{what}");
                self.library.get::<GetBytes>(get.as_bytes())?(program, bytes.as_mut_ptr());
            }
            Ok(bytes)
        }
    }
}

struct CStrings {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let owned = texts.into_iter().map(CString::new);
        let owned: Vec<_> = owned
            .collect::<Result<_, _>>()
            .context("a NUL byte in the source")?;
        Ok(Self {
            pointers: owned.iter().map(|text| text.as_ptr()).collect(),
            _owned: owned,
        })
    }
}
