//! Finding the shared libraries of a build or an installation of llama.cpp.

use std::env::consts::DLL_SUFFIX;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::support::distinct;

/// Where llama.cpp and ggml put `libggml-base`, shared or static, from any folder that a user may name.
const PLACES: &[&str] = &[
    "",
    "bin",
    "lib",
    "lib64",
    "ggml/src",
    "src",
    "build/bin",
    "build/ggml/src",
];

/// A folder of ggml's shared libraries.
#[derive(Debug)]
pub struct Folder {
    /// `libggml-base`.
    pub base: PathBuf,
    folder: PathBuf,
}

impl Folder {
    pub fn find(root: &Path) -> Result<Self> {
        let name = root.display();
        fs::read_dir(root).with_context(|| format!("cannot open the ggml folder {name}"))?;
        // The loader would search its own paths for a name without a slash.
        let root = root.canonicalize()?;
        let folders = || PLACES.iter().map(|place| root.join(place));
        for folder in folders() {
            if let Some(base) = shared_library(&folder, "libggml-base")? {
                return Ok(Self { base, folder });
            }
        }
        let holds = |file: &str| folders().any(|folder| folder.join(file).exists());
        if holds("libggml-base.a") || holds("libggml.a") {
            bail!(
                "{name} is a static build; configure it with -DBUILD_SHARED_LIBS=ON and build it again"
            );
        }
        if holds("libggml.so") {
            bail!(
                "{name} has libggml.so but no libggml-base.so: a part of a build, or one from before ggml was split into back ends"
            );
        }
        bail!(
            "no ggml in {name}; name the build folder of llama.cpp, or the one that holds libggml-base{DLL_SUFFIX}"
        )
    }

    /// A library that lies beside the base, such as `libggml` or `libllama`.
    pub fn library(&self, stem: &str) -> Result<Option<PathBuf>> {
        shared_library(&self.folder, stem)
    }

    /// `libllama`, and the `libggml` that it needs.
    pub fn llama(&self) -> Result<[PathBuf; 2]> {
        let find = |stem: &str| {
            self.library(stem)?.with_context(|| {
                format!(
                    "{} has no {stem}{DLL_SUFFIX}; build it with `cmake --build DIR --target llama`",
                    self.folder.display()
                )
            })
        };
        Ok([find("libllama")?, find("libggml")?])
    }

    /// All of the build's libraries.
    pub fn libraries(&self) -> Result<Vec<PathBuf>> {
        let mut all = self.backends()?;
        all.extend((self.backend_names().iter()).flat_map(|name| self.variants(name)));
        all.extend(self.library("libggml")?);
        all.extend(self.library("libllama")?);
        all.push(self.base.clone());
        Ok(all)
    }

    /// The name of every back end in the build, such as `cpu` and `vulkan`.
    pub fn backend_names(&self) -> Vec<String> {
        let folders = self.backend_folders("cpu");
        let entries = folders.flat_map(|folder| fs::read_dir(folder).into_iter().flatten());
        let name = |entry: fs::DirEntry| {
            let file = entry.file_name().into_string().ok()?;
            let rest = file.trim_start_matches("lib").strip_prefix("ggml-")?;
            Some(rest.split(['-', '.']).next()?.to_owned())
        };
        let mut names = distinct(entries.flatten().filter_map(name));
        names.retain(|name| {
            let is_built = !matches!(self.backend(name), Ok(None));
            name != "base" && (is_built || !self.variants(name).is_empty())
        });
        names.sort();
        names
    }

    /// The library of each back end, not counting variants for particular processors.
    pub fn backends(&self) -> Result<Vec<PathBuf>> {
        let names = self.backend_names().into_iter();
        names
            .filter_map(|name| self.backend(&name).transpose())
            .collect()
    }

    /// The library of the back end `name`, if there is one.
    pub fn backend(&self, name: &str) -> Result<Option<PathBuf>> {
        for folder in self.backend_folders(name) {
            if let Some(library) = shared_library(&folder, &format!("libggml-{name}"))? {
                return Ok(Some(library));
            }
        }
        Ok(None)
    }

    /// The back end built for several processors, as `libggml-cpu-haswell.so` and so on.
    pub fn variants(&self, name: &str) -> Vec<PathBuf> {
        let prefix = format!("libggml-{name}-");
        let is_variant = |file: &str| file.starts_with(&prefix) && file.ends_with(".so");
        let mut found = self
            .backend_folders(name)
            .map(|folder| files(&folder, is_variant));
        found.find(|files| !files.is_empty()).unwrap_or_default()
    }

    /// The folders that may hold the back end `name`. An installation keeps loadable back ends in
    /// `bin`, and a build of ggml alone keeps each in a folder of its own.
    fn backend_folders(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        let installed = self.folder.ends_with("lib") || self.folder.ends_with("lib64");
        let own = [
            self.folder.clone(),
            self.folder.join(format!("ggml-{name}")),
        ];
        own.into_iter()
            .chain(installed.then(|| self.folder.with_file_name("bin")))
    }
}

/// `STEM.so`, or failing that `STEM.so.0`, or `STEM.so.0.26.0`. The links come first because a
/// build folder keeps the files of earlier versions. macOS has `STEM.0.dylib` and so on, but CMake
/// names a loadable back end `STEM.so` there too.
fn shared_library(folder: &Path, stem: &str) -> Result<Option<PathBuf>> {
    let plain = format!("{stem}{DLL_SUFFIX}");
    for depth in 0..4 {
        let has_depth = |file: &str| {
            let rest = file.strip_prefix(stem).unwrap_or_default();
            let version = rest.strip_prefix(".so").or(rest.strip_suffix(".dylib"));
            version.is_some_and(|version| {
                version.matches('.').count() == depth
                    && version.chars().all(|c| c == '.' || c.is_ascii_digit())
            })
        };
        match &files(folder, has_depth)[..] {
            [] => {}
            [only] => return Ok(Some(only.clone())),
            _ => bail!(
                "{} has several versions of {stem}, and no {plain} to choose one",
                folder.display()
            ),
        }
    }
    Ok(None)
}

fn files(folder: &Path, wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_str().is_some_and(&wanted));
    let mut files: Vec<_> = named
        .map(|entry| entry.path())
        .filter(|path| path.is_file())
        .collect();
    files.sort();
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[&str]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for file in files {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        root
    }

    #[test]
    fn every_layout_is_found() {
        for (given, base, cuda) in [
            (
                "build",
                "build/bin/libggml-base.so",
                "build/bin/libggml-cuda.so",
            ),
            (
                "build/bin",
                "build/bin/libggml-base.so.0",
                "build/bin/libggml-cuda.so.0",
            ),
            ("", "lib/libggml-base.so.0.9.4", "bin/libggml-cuda.so"),
            ("lib", "lib/libggml-base.so.0", "bin/libggml-cuda.so"),
            ("", "bin/libggml-base.dylib", "bin/libggml-cuda.0.dylib"),
            ("", "lib/libggml-base.1.0.0.dylib", "bin/libggml-cuda.so"),
            ("", "src/libggml-base.so", "src/ggml-cuda/libggml-cuda.so"),
        ] {
            let root = tree(&[base, cuda]);
            let build = Folder::find(&root.path().join(given)).unwrap();
            assert!(build.base.ends_with(base));
            assert!(build.backend("cuda").unwrap().unwrap().ends_with(cuda));
            assert_eq!(build.backend("cpu").unwrap(), None);
            assert_eq!(build.backend_names(), ["cuda"]);
        }
    }

    #[test]
    fn stale_versions_are_never_guessed_between() {
        let versions = ["libggml-base.so.0.9.4", "libggml-base.so.0.26.0"];
        let error = Folder::find(tree(&versions).path()).unwrap_err();
        assert!(error.to_string().contains("several versions"));
        let root = tree(&[versions[0], versions[1], "libggml-base.so.0"]);
        assert!(
            Folder::find(root.path())
                .unwrap()
                .base
                .ends_with("libggml-base.so.0")
        );
    }
}
