//! An output file: checked before the work, and written whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

#[derive(Debug, PartialEq)]
pub struct Destination {
    /// Absolute, with links resolved, so that two spellings of one file are equal.
    path: PathBuf,
}

impl Destination {
    /// Makes sure that `path` can be written and is none of `inputs`. Changes nothing.
    /// `-` is standard output, and a link is followed.
    pub fn check(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        Self::resolve(path, inputs).with_context(|| format!("cannot write {}", path.display()))
    }

    fn resolve(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        if path == Path::new("-") {
            ensure!(!io::stdout().is_terminal(), "standard output is a terminal");
            return Ok(Self {
                path: "/dev/fd/1".into(),
            });
        }
        let names_folder = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(!names_folder, "it names a folder");
        let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        let path = if let Some(existing) = identity(path) {
            let is_input = inputs.iter().any(|input| identity(input) == Some(existing));
            ensure!(!is_input, "it is an input of this command");
            if is_stream(path) {
                return Ok(Self { path: path.into() });
            }
            ensure!(
                !path.metadata()?.permissions().readonly(),
                "it is read-only"
            );
            File::options().write(true).open(path)?;
            path.canonicalize()?
        } else {
            // A name can also be too long, or a loop of links.
            if let Err(error) = path.metadata()
                && error.kind() != ErrorKind::NotFound
            {
                return Err(error.into());
            }
            if let Ok(target) = path.read_link() {
                return Self::resolve(&path.with_file_name("").join(target), inputs);
            }
            let path = std::path::absolute(path)?;
            let (folder, name) = path
                .parent()
                .zip(path.file_name())
                .context("no file name")?;
            let missing = || format!("no folder {}", folder.display());
            folder.canonicalize().with_context(missing)?.join(name)
        };
        let destination = Self { path };
        destination.scratch()?;
        Ok(destination)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_stream(&self) -> bool {
        is_stream(&self.path)
    }

    /// Replaces the file with what `fill` writes. If that fails, the file is as it was.
    pub fn write(&self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let buffered = |file: &File| -> Result<()> {
            let mut writer = BufWriter::new(file);
            fill(&mut writer)?;
            Ok(writer.flush()?)
        };
        let write = || -> Result<()> {
            if self.is_stream() {
                return buffered(&File::options().append(true).open(&self.path)?);
            }
            let scratch = self.scratch()?;
            buffered(scratch.as_file())?;
            if let Ok(old) = self.path.metadata() {
                scratch.as_file().set_permissions(old.permissions())?;
            }
            scratch.persist(&self.path)?;
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn scratch(&self) -> Result<NamedTempFile> {
        let folder = self.path.parent().context("no folder")?;
        Ok(tempfile::Builder::new()
            .prefix(".qgemv-")
            .suffix(".part")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?)
    }
}

/// Whether `path` must be appended to and not replaced: a device, a pipe, or an open descriptor,
/// which may lead to a log file.
fn is_stream(path: &Path) -> bool {
    let descriptors = crate::system::process::DESCRIPTORS;
    path.exists() && !path.is_file() || descriptors.iter().any(|name| path.starts_with(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.json");
        fs::write(&path, "old").unwrap();
        let result = Destination::check(&path, &[]).unwrap().write(|file| {
            file.write_all(b"half")?;
            anyhow::bail!("disk full")
        });
        assert!(result.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_private_file_stays_private_and_a_log_keeps_its_lines() {
        let log = NamedTempFile::new().unwrap();
        fs::write(&log, "old ").unwrap();
        let write = |path: &Path| {
            let destination = Destination::check(path, &[]).unwrap();
            destination
                .write(|file| Ok(file.write_all(b"new")?))
                .unwrap();
            fs::read_to_string(&log).unwrap()
        };
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(&log);
        assert_eq!(write(format!("/dev/fd/{descriptor}").as_ref()), "old new");
        assert_eq!(write(log.path()), "new");
        assert_eq!(log.path().metadata().unwrap().mode() & 0o777, 0o600);
    }

    #[test]
    fn an_input_is_refused_under_any_name() {
        let folder = tempfile::tempdir().unwrap();
        let [model, hard, soft] = ["m.gguf", "hard", "soft"].map(|name| folder.path().join(name));
        fs::write(&model, "GGUF").unwrap();
        fs::hard_link(&model, &hard).unwrap();
        std::os::unix::fs::symlink(&model, &soft).unwrap();
        for path in [&model, &hard, &soft] {
            let error = Destination::check(path, std::slice::from_ref(&model)).unwrap_err();
            assert!(format!("{error:#}").contains("is an input"));
        }
    }
}
