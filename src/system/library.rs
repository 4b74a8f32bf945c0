//! Shared libraries that are loaded at run time, and tables of their functions.

use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

/// A shared library that is never unloaded, so its functions may be kept.
#[derive(Clone, Copy, Debug)]
pub struct Library(&'static (unix::Library, PathBuf));

impl Library {
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: it is one of NVIDIA's libraries, or one that the user asked qgemv to run.
        let library = unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
        let library = library.map_err(|error| {
            let (start, reason) = (format!("{}: ", path.display()), error.to_string());
            anyhow!("cannot load {start}{}", reason.trim_start_matches(&start))
        })?;
        Ok(Self(Box::leak(Box::new((library, path.to_owned())))))
    }

    /// A function of this library or of one that it needs.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Result<F> {
        let (library, path) = (&self.0.0, self.0.1.display());
        // SAFETY: the caller answers for the type.
        let symbol = unsafe { library.get::<F>(name.as_bytes()) };
        Ok(*symbol.map_err(|_| anyhow!("{path} has no {name}; it may be too old, or too new"))?)
    }
}

/// The real paths of the shared libraries in this process, perhaps among other files.
pub fn loaded_libraries() -> Result<Vec<PathBuf>> {
    #[cfg(target_os = "macos")]
    let paths = super::macos::images();
    #[cfg(not(target_os = "macos"))]
    let paths: Vec<PathBuf> = {
        let maps = std::fs::read("/proc/self/maps")
            .map_err(|error| anyhow!("cannot read /proc/self/maps: {error}"))?;
        let path = |line: &str| Some(line[line.find('/')?..].into());
        (String::from_utf8_lossy(&maps).lines().filter_map(path)).collect()
    };
    let real = |path: PathBuf| path.canonicalize().unwrap_or(path);
    Ok(paths.into_iter().map(real).collect())
}

/// On Linux, gives this process its own copy of the code and constants of each loaded library whose
/// file name is `wanted`. The copy is in fresh pages, at the same addresses.
pub fn copy_libraries(wanted: impl Fn(&str) -> bool) -> std::io::Result<()> {
    /// A larger mapping holds GPU code, which the host never runs.
    const MOST_BYTES: usize = 32 << 20;
    if !super::has_extras() {
        return Ok(());
    }
    let stretch = |line: &str| {
        let name = line.rsplit_once('/')?.1;
        let (addresses, rest) = line.split_once(' ')?;
        let (start, end) = addresses.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        let access = match rest.get(..4)? {
            "r-xp" => libc::PROT_READ | libc::PROT_EXEC,
            "r--p" => libc::PROT_READ,
            _ => return None,
        };
        let is_copied = name.contains(".so") && wanted(name) && end? - start? <= MOST_BYTES;
        is_copied.then_some((start? as *mut u8, end? - start?, access))
    };
    let maps = std::fs::read("/proc/self/maps")?;
    for (start, len, access) in String::from_utf8_lossy(&maps).lines().filter_map(stretch) {
        // A page is copied when it is first written. If they were written in order, the pages would
        // often be placed just as the previous worker's were.
        let mut offsets = Vec::from_iter((0..len).step_by(4096));
        fastrand::shuffle(&mut offsets);
        // SAFETY: no library is ever unloaded, this stretch is private and loses no access, and
        // each write changes nothing.
        unsafe {
            let allow = |access| match libc::mprotect(start.cast(), len, access) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            };
            allow(access | libc::PROT_WRITE)?;
            for page in offsets.into_iter().map(|offset| start.add(offset)) {
                page.write_volatile(page.read_volatile());
            }
            allow(access)?;
        }
    }
    Ok(())
}

/// Declares a struct of C function pointers, each named without the common prefix and typed as in
/// its header. `bind` looks them up in a library, which may lack the functions after `optional:`.
macro_rules! functions {
    (
        $table:ident, $prefix:literal:
        $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*
        $(optional: $(fn $optional:ident($($its_argument:ty),*) $(-> $its_result:ty)?;)*)?
    ) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $($(pub $optional: Option<unsafe extern "C" fn($($its_argument),*) $(-> $its_result)?>,)*)?
        }

        impl $table {
            pub fn bind(library: crate::system::Library) -> anyhow::Result<&'static Self> {
                // SAFETY: whoever declares a function answers for its type.
                let table = unsafe {
                    Self {
                        $($name: library.function(concat!($prefix, stringify!($name)))?,)*
                        $($($optional: library.function(concat!($prefix, stringify!($optional))).ok(),)*)?
                    }
                };
                Ok(Box::leak(Box::new(table)))
            }
        }
    };
}

pub(crate) use functions;

/// # Safety
/// `pointer` must be null or point to a C string.
pub unsafe fn c_text(pointer: *const c_char) -> Option<String> {
    if pointer.is_null() {
        return None;
    }
    // SAFETY: the caller answers for a pointer that is not null.
    let text = unsafe { CStr::from_ptr(pointer) };
    Some(text.to_string_lossy().into_owned())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    /// The KiB of the unwinder's code that this process has a copy of.
    fn copied_kib() -> usize {
        let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let is_code = |line: &&str| line.contains(" r-xp ") && line.contains("libgcc_s");
        let mut own = smaps.lines().skip_while(|line| !is_code(line));
        let size = own.find_map(|line| line.strip_prefix("Anonymous:"));
        size.unwrap().replace("kB", "").trim().parse().unwrap()
    }

    #[test]
    fn a_copied_library_has_pages_of_its_own_and_still_runs() {
        assert_eq!(copied_kib(), 0);
        super::copy_libraries(|name| name.starts_with("libgcc_s")).unwrap();
        assert_eq!(copied_kib() > 0, crate::system::has_extras());
        assert!(std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(()))).is_err());
    }
}
