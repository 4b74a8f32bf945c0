//! A kernel file: its text, and what its `// qgemv-` lines declare.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::files::{self, File};
use super::nvrtc::{Nvrtc, Unit};
use crate::backend::Precision;
use crate::quant::{FORMATS, Format, Types};
use crate::record::{Kernel, Origin, Variant};
use crate::step::{Fusion, Kind, Step};
use crate::support::nearest;

/// The newest version of the kernel interface.
const INTERFACE: u32 = 3;

/// One kernel, ready to compile for any of its types.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelFile {
    pub kernel: Kernel,
    pub file: String,
    pub text: String,
    /// The version of the kernel interface that the file is written for.
    pub interface: u32,
    pub takes: Kind,
    /// The names of the formats that the kernel supports.
    pub types: Vec<String>,
    pub features: Features,
    /// The oldest architecture that the kernel runs on, such as 90.
    pub needs: u32,
    /// Macros to define, each as `NAME=VALUE`.
    pub defines: Vec<String>,
    /// Where else to look for headers.
    pub folder: Option<PathBuf>,
    /// Headers that take the place of the embedded ones of the same name.
    pub overrides: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Features {
    /// The kernel quantizes x to int8 if the weights are quantized.
    pub int8: bool,
    /// The kernel rounds to 16-bit floats.
    pub half: bool,
    /// The kernel needs q8_0 or q4_0 repacked as a plane of quants and a plane of scales.
    pub planar: bool,
    pub experts: bool,
    /// The kernel runs the products that share an x in one launch.
    pub groups: bool,
    /// The kernel takes up to eight tokens at once.
    pub batch: bool,
    // The remaining features need interface 2 or later: see `fused.cuh`.
    pub addends: bool,
    pub scales: bool,
    pub gate: bool,
    pub norm: bool,
    pub mixed: bool,
    pub router: bool,
    pub general: bool,
}

impl Features {
    /// Each feature's name, the interface versions that have it, and its flag.
    fn each(&mut self) -> [(&'static str, &'static [u32], &mut bool); 13] {
        [
            ("int8", &[1, 2, 3], &mut self.int8),
            ("half", &[1, 2, 3], &mut self.half),
            ("planar", &[1], &mut self.planar),
            ("experts", &[1, 2, 3], &mut self.experts),
            ("groups", &[1, 2, 3], &mut self.groups),
            ("batch", &[1, 2, 3], &mut self.batch),
            ("addends", &[2, 3], &mut self.addends),
            ("scales", &[2, 3], &mut self.scales),
            ("gate", &[2, 3], &mut self.gate),
            ("norm", &[2, 3], &mut self.norm),
            ("mixed", &[2, 3], &mut self.mixed),
            ("router", &[2, 3], &mut self.router),
            ("general", &[2, 3], &mut self.general),
        ]
    }

    /// The names of the declared features.
    pub fn names(mut self) -> Vec<&'static str> {
        let declared = self.each().into_iter().filter(|feature| *feature.2);
        declared.map(|feature| feature.0).collect()
    }

    fn declare(&mut self, name: &str) -> Result<()> {
        let names = self.each().map(|feature| feature.0);
        let Some(feature) = self.each().into_iter().find(|feature| feature.0 == name) else {
            bail!("unknown feature {name:?}{}", nearest(name, names));
        };
        *feature.2 = true;
        Ok(())
    }

    fn check(mut self, interface: u32) -> Result<()> {
        for (name, interfaces, declared) in self.each() {
            ensure!(
                !*declared || interfaces.contains(&interface),
                "the feature {name} is interface {}'s, and this file is for interface {interface}",
                interfaces[0]
            );
        }
        ensure!(
            !self.router || self.experts,
            "the feature router needs experts"
        );
        ensure!(!self.mixed || self.groups, "the feature mixed needs groups");
        Ok(())
    }
}

/// The architecture to compile for, and the one whose code paths to take.
#[derive(Clone, Copy)]
pub struct Architecture {
    pub real: u32,
    pub paths: u32,
}

impl Architecture {
    fn options(self) -> Vec<String> {
        vec![
            #[cfg(test)]
            "--ptxas-options=--warn-on-local-memory-usage".to_owned(),
            format!("--gpu-architecture=sm_{}", self.real),
            format!("-DARCH={}", 10 * self.paths),
            "--std=c++17".to_owned(),
            "--generate-line-info".to_owned(),
        ]
    }
}

/// Parses one of qgemv's own kernel files. The kernel is named after the file, less its number and
/// folder.
pub(super) fn embedded((file, text): File, origin: Origin) -> KernelFile {
    let name = file.rsplit('/').next().unwrap_or(file);
    let name = name.trim_start_matches(|c: char| c.is_ascii_digit() || c == '-');
    let name = name.trim_end_matches(".cu");
    KernelFile::parse(name, file, text, origin, &Types::default())
        .expect("the embedded kernels are well-formed")
}

/// The rungs, then the read-only kernel.
pub fn ladder() -> Vec<KernelFile> {
    let rungs = files::ladder()
        .into_iter()
        .map(|file| embedded(file, Origin::Ladder));
    rungs
        .chain([embedded(files::named("support/read.cu"), Origin::ReadOnly)])
        .collect()
}

/// The rungs for attention, the gated delta net, and vectors.
pub fn mixer_rungs() -> Vec<KernelFile> {
    let files = files::mixers().into_iter();
    files.map(|file| embedded(file, Origin::Ladder)).collect()
}

/// The rungs that the patch uses for products. Each gets the steps that the earlier rungs refuse.
pub fn top_rungs() -> [KernelFile; 4] {
    let general = ladder().into_iter().filter(|rung| rung.features.general);
    Vec::from_iter(general).try_into().expect("there are four")
}

/// Compiles a file that has no GEMV, and so no format.
pub fn compile_support(
    nvrtc: &Nvrtc,
    (file, text): File,
    arch: Architecture,
) -> Result<(Vec<u8>, String)> {
    let mut options = arch.options();
    options.extend(["-DBLOCK_LEN=1", "-DBLOCK_BYTES=1"].map(String::from));
    nvrtc.compile(&Unit {
        file,
        text,
        headers: files::includable(),
        options,
    })
}

impl KernelFile {
    pub fn parse(
        name: &str,
        file: &str,
        text: &str,
        origin: Origin,
        known: &Types,
    ) -> Result<Self> {
        let first_line = text.lines().next().and_then(|line| line.strip_prefix("//"));
        let about = first_line
            .map(str::trim)
            .filter(|line| !line.starts_with("qgemv-"));
        let about = about.map_or(file, |line| {
            line.split_once(": ").map_or(line, |parts| parts.1)
        });
        let mut source = Self {
            kernel: Kernel::new(name, about.trim_end_matches('.'), origin, Variant::Plain),
            file: file.to_owned(),
            text: text.to_owned(),
            interface: 0,
            takes: Kind::Products,
            types: Vec::new(),
            features: Features::default(),
            needs: 0,
            defines: Vec::new(),
            folder: None,
            overrides: BTreeMap::new(),
        };
        for (number, line) in (1..).zip(text.lines()) {
            let comment = line.trim().strip_prefix("//").map(str::trim_start);
            let declaration = comment.and_then(|text| text.strip_prefix("qgemv-")?.split_once(':'));
            if let Some((key, values)) = declaration {
                let values = values.split_once("//").map_or(values, |(before, _)| before);
                for value in values
                    .split([' ', '\t', ','])
                    .filter(|value| !value.is_empty())
                {
                    source
                        .declare(key, value, known)
                        .with_context(|| format!("{file}:{number}"))?;
                }
            }
        }
        ensure!(
            source.interface > 0,
            "{file} has no line `// qgemv-interface: 1`, or up to {INTERFACE}"
        );
        (source.features.check(source.interface)).with_context(|| file.to_owned())?;
        ensure!(
            !source.types.is_empty(),
            "{file} has no line such as `// qgemv-types: q4_0 q8_0`"
        );
        let planes_exist = source
            .types
            .iter()
            .all(|name| name == "q8_0" || name == "q4_0");
        ensure!(
            !source.features.planar || planes_exist && !source.features.experts,
            "{file}: planes exist only for dense q8_0 and q4_0 tensors"
        );
        if source.takes != Kind::Products {
            let role = source.takes.role();
            let is_other = |name: &&str| !["half", "batch"].contains(name);
            ensure!(
                source.interface == 3 && !source.features.names().iter().any(is_other),
                "{file}: a kernel for {role} has interface 3, and no features but half and batch"
            );
            source.kernel.role = Some(role.into());
        }
        source.kernel.variant = match source.features {
            _ if !source.fusions().is_empty() => Variant::Fused,
            Features { planar: true, .. } => Variant::Repacked,
            _ => Variant::Plain,
        };
        if source.features.planar && !source.kernel.about.contains("repack") {
            source.kernel.about += " (repacked)";
        }
        Ok(source)
    }

    fn declare(&mut self, key: &str, value: &str, known: &Types) -> Result<()> {
        match (key, value) {
            ("interface", _) => {
                let known = (1..=INTERFACE).find(|number| number.to_string() == value);
                self.interface = known.with_context(|| {
                    format!("written for interface {value}, but this qgemv has 1 to {INTERFACE}")
                })?;
            }
            ("types", "all") => self.types.extend(FORMATS.iter().map(|f| f.name.to_owned())),
            ("types", _) => self.types.push(known.format(value)?.name.to_owned()),
            ("step", _) => {
                let mut kinds = [
                    Kind::Products,
                    Kind::Attention,
                    Kind::Recurrence,
                    Kind::Vectors,
                ]
                .into_iter();
                let kind = kinds.find(|kind| kind.role() == value);
                self.takes = kind.context("expected products, attention, state or vectors")?;
            }
            ("features", _) => self.features.declare(value)?,
            ("needs", _) => {
                let number = value
                    .strip_prefix("sm_")
                    .and_then(|digits| digits.parse().ok());
                self.needs = number.context("expected an architecture such as sm_80")?;
            }
            _ => {
                let hint = nearest(key, ["interface", "step", "types", "features", "needs"]);
                bail!("unknown declaration qgemv-{key}{hint}")
            }
        }
        Ok(())
    }

    /// The kernel's declared types that qgemv knows without a build of ggml.
    pub fn formats(&self) -> impl Iterator<Item = &'static Format> {
        let known = Types::default();
        self.types.iter().flat_map(move |name| known.format(name))
    }

    /// Why the kernel cannot run `format` with these code paths, if it cannot.
    pub fn unsupported_reason(&self, format: &Format, arch: Architecture) -> Option<String> {
        if !self.types.iter().any(|name| name == format.name) {
            return Some(match format.is_foreign() {
                true => format!("no code for {}", format.name),
                false => format!("only for {}", self.types.join(", ")),
            });
        }
        (arch.paths < self.needs).then(|| format!("needs sm_{}", self.needs))
    }

    pub fn precision(&self, format: &Format) -> Precision {
        match self.features {
            Features { half: true, .. } => Precision::Half,
            Features { int8: true, .. } if format.block_len > 1 => Precision::Int8,
            _ => Precision::F32,
        }
    }

    /// The work that the kernel can fuse with a product. Interface 1 cannot sum experts, and a
    /// kernel for batches is asked to sum them only if it has a router.
    pub fn fusions(&self) -> Vec<Fusion> {
        let declared = self.features.names();
        let sums = self.interface > 1 && (self.features.router || !self.features.batch);
        let has = |&fusion: &Fusion| {
            declared.contains(&&*fusion.feature()) && (fusion != Fusion::Sum || sums)
        };
        Fusion::ALL.into_iter().filter(has).collect()
    }

    /// Specializes a kernel for attention or a recurrent state to these key and value head sizes.
    pub fn sized(&self, head: usize, value: usize) -> Self {
        let mut own = self.clone();
        (own.defines).extend([format!("HEAD_SIZE={head}"), format!("VALUE_SIZE={value}")]);
        own
    }

    /// The macros, as `NAME` or `NAME=VALUE`, that compile the kernel for one format, or for the
    /// several formats of a mixed launch.
    pub fn macros(&self, formats: &[&Format]) -> Vec<String> {
        let format = formats[0];
        let structs: Vec<_> = formats.iter().map(|f| f.name.to_uppercase()).collect();
        let mut macros = vec![
            format!("TYPE_{}", structs[0]),
            format!("BLOCK_LEN={}", format.block_len),
            format!("BLOCK_BYTES={}", format.block_bytes),
            format!("FORMAT_HEADER=\"formats/{}.cuh\"", format.name),
            format!("QGEMV_FORMAT={}", structs[0]),
            format!("QGEMV_INTERFACE={}", self.interface),
            format!("QGEMV_STEP_BYTES={}", size_of::<Step<u64>>()),
        ];
        macros.extend((formats.len() > 1).then(|| format!("QGEMV_FORMATS={}", structs.join(","))));
        macros.extend(self.features.batch.then(|| "QGEMV_BATCH".to_owned()));
        macros.extend(self.features.scales.then(|| "QGEMV_SCALES".to_owned()));
        macros.extend(self.features.general.then(|| "QGEMV_GENERAL".to_owned()));
        macros.extend(self.defines.iter().cloned());
        macros
    }

    /// Compiles the kernel, and returns the CUBIN and the compiler's warnings.
    pub fn compile(
        &self,
        nvrtc: &Nvrtc,
        formats: &[&Format],
        arch: Architecture,
    ) -> Result<(Vec<u8>, String)> {
        let mut options = arch.options();
        options.extend(self.macros(formats).iter().map(|text| format!("-D{text}")));
        options.extend(
            self.folder
                .iter()
                .map(|folder| format!("-I{}", folder.display())),
        );
        let embedded = files::includable().into_iter();
        let header = |(name, text): File| (name, self.overrides.get(name).map_or(text, |own| own));
        nvrtc.compile(&Unit {
            file: &self.file,
            // The include comes last, so that the log's line numbers match the file's.
            text: &format!("{}\n#include \"support/plan.cuh\"\n", self.text),
            headers: embedded
                .filter(|file| file.0 != self.file)
                .map(header)
                .collect(),
            options,
        })
    }
}

#[cfg(test)]
mod tests;
