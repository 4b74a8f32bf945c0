//! Has Python compile the embedded Triton kernels.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use crate::backend::cuda::files;
use crate::quant::Format;

/// The output of build.py.
#[derive(Deserialize)]
pub struct Build {
    /// Triton's version.
    pub version: String,
    pub variants: Vec<Config>,
}

/// One compiled configuration, which is a candidate in tuning.
#[derive(Deserialize)]
pub struct Config {
    #[serde(with = "crate::quant::by_name")]
    pub format: &'static Format,
    file: String,
    #[serde(skip)]
    pub cubin: Vec<u8>,
    /// The matrix rows that each thread block computes.
    pub rows: usize,
    pub threads: usize,
    pub shared_bytes: u32,
    /// The number of parameters that Triton adds after those of gemv.py. They are passed as null.
    pub null_pointers: usize,
}

impl Build {
    /// Runs build.py with this interpreter, to compile the kernels for `sm_<arch>`.
    pub fn with(python: &Path, arch: u32) -> Result<Self> {
        const HINT: &str = "QGEMV_PYTHON can name a Python that has Triton 3.6";
        let temporary = tempfile::tempdir().context("cannot make a temporary folder")?;
        let folder = temporary.path();
        for (path, text) in files::matching("triton/*.py") {
            fs::write(folder.join(path.trim_start_matches("triton/")), text)?;
        }
        let mut command = Command::new(python);
        command
            .arg(folder.join("build.py"))
            .arg(arch.to_string())
            .arg(folder);
        let python = python.display();
        let output = match command.output() {
            Ok(output) => output,
            Err(error) => bail!("cannot run {python}: {error}; {HINT}"),
        };
        if !output.status.success() {
            let log = String::from_utf8_lossy(&output.stderr);
            let last = log.trim().lines().last().unwrap_or("no message");
            bail!("{python} cannot compile the kernels: {last}; {HINT}");
        }
        let manifest = fs::read(folder.join("variants.json"));
        let manifest = manifest.with_context(|| format!("{python} compiled nothing; {HINT}"))?;
        let mut build: Self = serde_json::from_slice(&manifest)?;
        for config in &mut build.variants {
            config.cubin = fs::read(folder.join(&config.file))?;
        }
        Ok(build)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::libraries::python;
    use crate::quant::{Q4_0, Q8_0};

    #[test]
    fn an_interpreter_that_is_missing_or_fails_is_named_with_the_remedy() {
        for (python, expected) in [
            ("/no/such/python", "cannot run /no/such/python: "),
            ("false", "false cannot compile the kernels: "),
            ("true", "true compiled nothing"),
        ] {
            let error = Build::with(Path::new(python), 90)
                .err()
                .unwrap()
                .to_string();
            assert!(
                error.starts_with(expected) && error.contains("QGEMV_PYTHON"),
                "{error}"
            );
        }
    }

    #[test]
    #[ignore = "needs Python with Triton"]
    fn triton_compiles_both_types_without_a_gpu() {
        let variants = Build::with(&python(), 90).unwrap().variants;
        for format in [&Q8_0, &Q4_0] {
            assert!(variants.iter().filter(|v| v.format == format).count() > 1);
        }
        assert!(variants.iter().all(|v| v.cubin.starts_with(b"\x7fELF")));
    }
}
