//! A user's kernel file, with the variants that `-D` makes of it.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::files;
use super::source::KernelFile;
use crate::quant::Types;
use crate::record::Origin;
use crate::support::read_text;

/// The most variants of one file. Each is compiled, checked and timed.
const MOST_VARIANTS: usize = 512;

/// A macro and the values to try, written `NAME=a,b,c`. `NAME` alone means 1.
#[derive(Clone, Debug)]
pub struct Sweep {
    name: String,
    values: Vec<String>,
}

impl FromStr for Sweep {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, values) = text.split_once('=').unwrap_or((text, "1"));
        let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        ensure!(is_name, "{name:?} is not a macro's name");
        let values: Vec<String> = values.split(',').map(|value| value.trim().into()).collect();
        ensure!(
            values.iter().all(|value| !value.is_empty()),
            "a value of {name} is empty"
        );
        let name = name.to_owned();
        Ok(Self { name, values })
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.values.join(","))
    }
}

/// The variants of one file, for a worker to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UserKernels {
    pub sources: Vec<KernelFile>,
}

impl UserKernels {
    /// Reads `path`, and makes a kernel for each combination of the sweeps' values.
    pub fn from_file(path: &Path, sweeps: &[Sweep], types: &Types) -> Result<Self> {
        let text = read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let mut source = KernelFile::parse(&name, &file, &text, Origin::User, types)?;

        // A header beside the file overrides the embedded one, so that a copy of `kernels` can be
        // edited without rebuilding qgemv.
        let mut folder = std::path::absolute(path)?.with_file_name("");
        // In such a copy, kernels with a role lie one folder down but include headers from the top.
        if source
            .kernel
            .role
            .as_ref()
            .is_some_and(|role| folder.ends_with(role))
        {
            folder.pop();
        }
        let embedded = files::includable().into_iter();
        for (name, _) in embedded.filter(|file| !files::FIXED.contains(&file.0)) {
            source
                .overrides
                .extend(read_text(&folder.join(name)).map(|text| (name.to_owned(), text)));
        }
        source.folder = Some(folder);

        let mut variants = vec![(Vec::new(), Vec::new())];
        for (index, Sweep { name, values }) in sweeps.iter().enumerate() {
            ensure!(
                sweeps[..index].iter().all(|s| s.name != *name),
                "-D {name} is given twice"
            );
            let count = variants.len() * values.len();
            ensure!(
                count <= MOST_VARIANTS,
                "-D makes more than {MOST_VARIANTS} variants"
            );
            let extend = |(defines, shown): (Vec<String>, Vec<String>)| {
                values.iter().map(move |value| {
                    let define = [format!("{name}={value}")];
                    let swept = &define[..usize::from(values.len() > 1)];
                    ([&defines, &define[..]].concat(), [&shown, swept].concat())
                })
            };
            variants = variants.into_iter().flat_map(extend).collect();
        }
        let variant = |(defines, shown): (Vec<String>, Vec<String>)| {
            let mut source = source.clone();
            if !shown.is_empty() {
                source.kernel.name += &format!("[{}]", shown.join(" "));
            }
            if !defines.is_empty() {
                source.kernel.about += &format!(", with {}", defines.join(" "));
            }
            KernelFile { defines, ..source }
        };
        let sources = variants.into_iter().map(variant).collect();
        Ok(Self { sources })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_names_its_variants_by_what_differs() {
        let path = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/mine.cu"));
        let sweeps = ["WARPS=4,8", "FAST", "U=1,2"].map(|text| text.parse().unwrap());
        let sources = UserKernels::from_file(path, &sweeps, &Types::default())
            .unwrap()
            .sources;
        assert_eq!(sources.len(), 4);
        assert_eq!(sources[1].kernel.name, "mine[WARPS=4 U=2]");
        assert_eq!(sources[1].defines, ["WARPS=4", "FAST=1", "U=2"]);
    }

    #[test]
    fn a_file_with_a_byte_order_mark_reads_the_same() {
        let text = "\u{feff}// qgemv-interface: 1\r\n// qgemv-types: q8_0  // for now\r\n";
        let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &wide] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            let source = &UserKernels::from_file(file.path(), &[], &Types::default())
                .unwrap()
                .sources[0];
            assert_eq!(
                (&source.text[..], &source.types[..]),
                (&text[3..], &["q8_0".to_owned()][..])
            );
        }
    }

    #[test]
    fn an_older_copy_of_the_kernels_keeps_its_parts_but_not_its_interfaces() {
        let copy = tempfile::tempdir().unwrap();
        std::fs::create_dir(copy.path().join("parts")).unwrap();
        for name in ["mine.cu", "qgemv.cuh", "fused.cuh", "parts/ring.cuh"] {
            let text = "// qgemv-interface: 1\n// qgemv-types: q8_0\n";
            std::fs::write(copy.path().join(name), text).unwrap();
        }
        let own = UserKernels::from_file(&copy.path().join("mine.cu"), &[], &Types::default());
        assert!(
            own.unwrap().sources[0]
                .overrides
                .keys()
                .eq(["parts/ring.cuh"])
        );
    }

    #[test]
    fn a_malformed_sweep_is_refused() {
        for text in ["=1", "1A=2", "A B=1", "A=", "A=1,,2"] {
            assert!(text.parse::<Sweep>().is_err(), "{text}");
        }
    }
}
