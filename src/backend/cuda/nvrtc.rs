//! Finds NVRTC and compiles with it.
//!
//! cudarc's loader knows one major version and only the system's search path, and its compiler
//! call has neither in-memory headers nor CUBIN output, so the library is bound here.

use std::env;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::libraries;
use crate::system::{Library, functions};

type Program = *mut c_void;
type Strings = *const *const c_char;
type Get<T> = unsafe extern "C" fn(Program, *mut T) -> c_int;

functions! {
    Api, "nvrtc":
    fn Version(*mut c_int, *mut c_int) -> c_int;
    fn GetNumSupportedArchs(*mut c_int) -> c_int;
    fn GetSupportedArchs(*mut c_int) -> c_int;
    fn CreateProgram(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
    fn CompileProgram(Program, c_int, Strings) -> c_int;
    fn GetProgramLogSize(Program, *mut usize) -> c_int;
    fn GetProgramLog(Program, *mut u8) -> c_int;
    fn GetCUBINSize(Program, *mut usize) -> c_int;
    fn GetCUBIN(Program, *mut u8) -> c_int;
    fn DestroyProgram(*mut Program) -> c_int;
}

/// A file to compile, with all that it includes.
pub struct Unit<'a> {
    pub file: &'a str,
    pub text: &'a str,
    /// The name and text of each header.
    pub headers: Vec<(&'a str, &'a str)>,
    pub options: Vec<String>,
}

pub struct Nvrtc {
    api: &'static Api,
    pub version: (u32, u32),
}

impl Nvrtc {
    /// Finds an NVRTC that targets `sm_<arch>` and whose output a driver for CUDA `driver_major` loads.
    pub fn find(arch: u32, driver_major: u32) -> Result<Self> {
        let mut rejected = Vec::new();
        for path in libraries::candidates("nvrtc", "QGEMV_NVRTC") {
            let Ok(nvrtc) = Self::load(&path) else {
                continue;
            };
            let (major, minor) = nvrtc.version;
            let reason = if major > driver_major {
                "is newer than the driver".to_owned()
            } else if !nvrtc.architectures().contains(&(arch as c_int)) {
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

    /// The newest NVRTC. `find` tries bare names first, so it may get an older one that another
    /// test loaded.
    #[cfg(test)]
    pub fn newest() -> Option<Self> {
        let paths = libraries::candidates("nvrtc", "QGEMV_NVRTC");
        let loaded = paths.filter_map(|path| Self::load(&path).ok());
        loaded.max_by_key(|nvrtc| nvrtc.version)
    }

    fn load(path: &Path) -> Result<Self> {
        let api = Api::bind(Library::open(path)?)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { (api.Version)(&mut major, &mut minor) };
        // NVRTC loads its builtins by name, which fails outside the search path, so load them first.
        _ = Library::open(&path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")));
        let version = (major as u32, minor as u32);
        Ok(Self { api, version })
    }

    fn architectures(&self) -> Vec<c_int> {
        let mut count = 0;
        // SAFETY: the list is as long as NVRTC says.
        unsafe {
            (self.api.GetNumSupportedArchs)(&mut count);
            let mut list = vec![0; count as usize];
            (self.api.GetSupportedArchs)(list.as_mut_ptr());
            list
        }
    }

    /// Returns the CUBIN and the compiler's warnings, or fails with its log.
    pub fn compile(&self, unit: &Unit) -> Result<(Vec<u8>, String)> {
        let source = CStrings::new([unit.text, unit.file])?;
        let names = CStrings::new(unit.headers.iter().map(|header| header.0))?;
        let texts = CStrings::new(unit.headers.iter().map(|header| header.1))?;
        let options = CStrings::new(unit.options.iter().map(String::as_str))?;
        let (api, mut program) = (self.api, null_mut());
        // SAFETY: every list is as long as its count and outlives the calls, each result gets a
        // buffer of its size, and the program is destroyed once, after its last use.
        unsafe {
            let created = (api.CreateProgram)(
                &mut program,
                source.pointers[0],
                source.pointers[1],
                names.pointers.len() as c_int,
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            );
            ensure!(created == 0, "NVRTC cannot start: error {created}");
            let (count, options) = (options.pointers.len() as c_int, options.pointers.as_ptr());
            let status = (api.CompileProgram)(program, count, options);
            let fetch = |get_size: Get<usize>, get: Get<u8>| {
                let mut size = 0;
                get_size(program, &mut size);
                let mut bytes = vec![0; size];
                if size > 0 {
                    get(program, bytes.as_mut_ptr());
                }
                bytes
            };
            let log = fetch(api.GetProgramLogSize, api.GetProgramLog);
            let cubin = fetch(api.GetCUBINSize, api.GetCUBIN);
            (api.DestroyProgram)(&mut program);

            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
            // NVRTC calls every target before sm_75 deprecated, whatever the source.
            let of_source = |line: &&str| !line.starts_with("nvrtc: warning: Architectures");
            let log = log.to_string_lossy();
            let log = Vec::from_iter(log.trim().lines().filter(of_source)).join("\n");
            match status {
                0 => Ok((cubin, log)),
                _ => Err(anyhow!("{} does not compile:\n{log}", unit.file)),
            }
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
