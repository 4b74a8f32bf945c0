//! Loading one build's libraries, and no other's.
//!
//! Only `libggml-base` and the one back end are opened, each by its path. The back end then finds
//! its base already loaded, so neither `LD_LIBRARY_PATH` nor a copied build's `RUNPATH` has a say.
//! `libggml` is only a registry, and needs every back end to load, so it is opened for libllama alone.

use std::env::consts::DLL_SUFFIX;
use std::ffi::{c_int, c_void};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::locate::Folder;
pub use crate::system::{Library, c_text as text};
use crate::system::{copy_libraries, loaded_libraries};

/// A pointer to any of ggml's objects.
pub type Handle = *mut c_void;

pub struct Libraries {
    pub base: Library,
    pub backend: Library,
    /// The back end's file.
    pub path: PathBuf,
    /// The back end's name, as its file spells it.
    pub name: &'static str,
    /// A warning for the user about which files were loaded, or how.
    pub warning: Option<String>,
}

impl Libraries {
    /// Loads the back end `name`, such as `cpu`, of the build in `root`.
    pub fn open(root: &Path, name: &'static str) -> Result<Self> {
        let build = Folder::find(root)?;
        let (plain, variants) = (build.backend(name)?, build.variants(name));
        let (root, option) = (root.display(), name.to_uppercase());
        let only = plain.as_ref().or(variants.first()).with_context(|| {
            format!(
                "{root} was built without {option}: it has no libggml-{name}{DLL_SUFFIX}. \
                 Build it with -DGGML_{option}=ON, or choose another --device; it has {}",
                build.backend_names().join(", ")
            )
        })?;
        let base = Library::open(&build.base)?;
        let (chosen, backend) = match &variants[..] {
            [] => (
                only.as_path(),
                Library::open(only).map_err(name_the_loader)?,
            ),
            variants => best_variant(variants)?,
        };
        let unused = plain.as_deref().filter(|&plain| plain != chosen);
        let warning =
            unused.map(|plain| format!("uses {}, not {}", chosen.display(), plain.display()));
        refuse_other_builds(&build)?;
        let warning = warning.or(copy_afresh().err().map(|why| format!("{why:#}")));
        Ok(Self {
            base,
            backend,
            path: chosen.to_owned(),
            name,
            warning,
        })
    }

    /// Loads only the libggml-base of the build in `root`, and says where that is.
    pub fn base(root: &Path) -> Result<(Library, PathBuf)> {
        let path = Folder::find(root)?.base;
        Ok((Library::open(&path)?, path))
    }

    /// Loads the libllama of the build in `root`. Its base and CPU back end must be loaded already.
    pub fn llama(root: &Path) -> Result<Library> {
        let build = Folder::find(root)?;
        let [llama, registry] = build.llama()?;
        // A back end that fails to load matters only if libggml links to it, and then libggml fails too.
        for backend in build.backends()? {
            _ = Library::open(&backend);
        }
        Library::open(&registry)?;
        let llama = Library::open(&llama)?;
        refuse_other_builds(&build)?;
        // If the system forbids the copy, `open` has already warned of that.
        _ = copy_afresh();
        Ok(llama)
    }

    /// Starts the back end, whether it was built to be loaded or to be linked.
    pub fn registry(&self) -> Result<Handle> {
        let linked = format!("ggml_backend_{}_reg", in_functions(self.name));
        // SAFETY: both are declared to take nothing and return a `ggml_backend_reg_t`.
        let registry = unsafe {
            let find = |name| {
                self.backend
                    .function::<unsafe extern "C" fn() -> Handle>(name)
            };
            find("ggml_backend_init").or_else(|_| find(&linked))?()
        };
        ensure!(
            !registry.is_null(),
            "ggml's {} back end did not start: its driver is missing, or too old",
            self.name
        );
        Ok(registry)
    }
}

/// The back end's name as its function names spell it. HIP and MUSA are CUDA's source, recompiled.
pub fn in_functions(backend: &str) -> &str {
    match backend {
        "hip" | "musa" => "cuda",
        "vulkan" => "vk",
        other => other,
    }
}

fn name_the_loader(error: anyhow::Error) -> anyhow::Error {
    match error.to_string().contains("libvulkan.so") {
        true => anyhow!("{error}; install Vulkan's loader, which is libvulkan1 in Debian"),
        false => error,
    }
}

/// Loads the variant that ggml itself would choose. ggml skips a variant that fails to load, and
/// silently runs slower, but this returns an error.
fn best_variant(variants: &[PathBuf]) -> Result<(&Path, Library)> {
    let (mut best, mut best_score) = (None, 0);
    for path in variants {
        let library = Library::open(path)?;
        // SAFETY: ggml-backend-impl.h declares it so. A variant that cannot run here scores 0.
        let score = unsafe { library.function::<extern "C" fn() -> c_int>("ggml_backend_score") };
        let score = score.map_or(0, |score| score());
        if score > best_score {
            (best, best_score) = (Some((path.as_path(), library)), score);
        }
    }
    best.with_context(|| {
        format!(
            "neither {} nor any other variant runs here",
            variants[0].display()
        )
    })
}

/// Moves the loaded libraries of llama.cpp into fresh pages. Where a file's pages lie decides which
/// cache lines its code shares, so two copies of one build can differ by 5% for as long as they stay in
/// the page cache. New pages in each worker turn that bias into noise, which a comparison can measure.
fn copy_afresh() -> Result<()> {
    let is_own =
        |name: &str| name.starts_with("lib") && (name.contains("ggml") || name.contains("llama"));
    copy_libraries(is_own)
        .context("cannot copy its libraries in memory, so their placement may bias a comparison")
}

/// Fails if another build's ggml is in this process, through an environment variable or another soname.
fn refuse_other_builds(build: &Folder) -> Result<()> {
    // macOS looks in these folders first, even for a library that is opened by its whole path.
    let variable = match cfg!(target_os = "macos") {
        true => "DYLD_LIBRARY_PATH",
        false => "LD_PRELOAD",
    };
    let own = build.libraries()?.into_iter();
    let own: Vec<PathBuf> = own.map(fs::canonicalize).collect::<Result<_, _>>()?;
    for path in loaded_libraries()? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ensure!(
            !name.starts_with("libggml") || own.contains(&path),
            "{} was loaded beside this build's own libraries, and could be timed in their place; \
             see to {variable}, or build again in an empty folder",
            path.display()
        );
    }
    Ok(())
}
