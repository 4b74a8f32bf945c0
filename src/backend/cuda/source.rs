//! A kernel file: its text, and what its `// qgemv-` lines declare.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::abi::INTERFACE;
use super::files::{self, File};
use super::nvrtc::{Nvrtc, Unit};
use crate::backend::Precision;
use crate::quant::{FORMATS, Format};
use crate::record::{Kernel, Origin, Variant};
use crate::step::Fusion;
use crate::suggest::nearest;

/// One kernel, ready to compile for any of its types.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelFile {
    pub kernel: Kernel,
    pub file: String,
    pub text: String,
    /// The version of the kernel interface that it is written for.
    pub interface: u32,
    /// Names of the formats that it takes.
    pub types: Vec<String>,
    pub features: Features,
    /// The oldest architecture that it runs on, such as 90.
    pub needs: u32,
    /// `NAME=VALUE`.
    pub defines: Vec<String>,
    /// Where else to look for headers.
    pub folder: Option<PathBuf>,
    /// Headers that take the place of the embedded ones of the same name.
    pub overrides: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Features {
    /// It quantizes x, where the weights are quantized.
    pub int8: bool,
    /// It rounds to 16-bit floats.
    pub half: bool,
    /// It wants q8_0 or q4_0 as a plane of quants and a plane of scales.
    pub planar: bool,
    pub experts: bool,
    /// It takes the products that share an x in one launch.
    pub groups: bool,
    /// It takes up to eight tokens at once.
    pub batch: bool,
    // The rest are interface 2's: see `fused.cuh`.
    pub addends: bool,
    pub gate: bool,
    pub norm: bool,
    pub mixed: bool,
    pub router: bool,
}

impl Features {
    /// Each by its name, with the interfaces that have it.
    fn each(&mut self) -> [(&'static str, RangeInclusive<u32>, &mut bool); 11] {
        [
            ("int8", 1..=2, &mut self.int8),
            ("half", 1..=2, &mut self.half),
            ("planar", 1..=1, &mut self.planar),
            ("experts", 1..=2, &mut self.experts),
            ("groups", 1..=2, &mut self.groups),
            ("batch", 1..=1, &mut self.batch),
            ("addends", 2..=2, &mut self.addends),
            ("gate", 2..=2, &mut self.gate),
            ("norm", 2..=2, &mut self.norm),
            ("mixed", 2..=2, &mut self.mixed),
            ("router", 2..=2, &mut self.router),
        ]
    }

    /// Those that are declared.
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
                interfaces.start()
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

/// The rungs, then the read-only kernel.
pub fn ladder() -> Vec<KernelFile> {
    let rungs = files::LADDER.iter().map(|&file| (file, Origin::Ladder));
    let parse = |((file, text), origin): (File, Origin)| {
        let name = file.trim_start_matches(|c: char| c.is_ascii_digit() || c == '-');
        let name = name.trim_start_matches("support/").trim_end_matches(".cu");
        KernelFile::parse(name, file, text, origin).expect("the embedded kernels are well-formed")
    };
    rungs
        .chain([(files::READ, Origin::ReadOnly)])
        .map(parse)
        .collect()
}

/// The rungs with every idea: for one token, and for a batch.
pub fn top_rungs() -> [KernelFile; 2] {
    [false, true].map(|batch| {
        let is_top = |rung: &KernelFile| rung.kernel.fuses() && rung.features.batch == batch;
        ladder().into_iter().rfind(is_top).expect("both exist")
    })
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
        headers: files::HEADERS.to_vec(),
        options,
    })
}

impl KernelFile {
    pub fn parse(name: &str, file: &str, text: &str, origin: Origin) -> Result<Self> {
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
                        .declare(key, value)
                        .with_context(|| format!("{file}:{number}"))?;
                }
            }
        }
        ensure!(
            source.interface > 0,
            "{file} has no line `// qgemv-interface: 1`, or {INTERFACE}"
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

    fn declare(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, value) {
            ("interface", _) => {
                let known = (1..=INTERFACE).find(|number| number.to_string() == value);
                self.interface = known.with_context(|| {
                    format!("written for interface {value}, but this qgemv has 1 to {INTERFACE}")
                })?;
            }
            ("types", "all") => self.types.extend(FORMATS.iter().map(|f| f.name.to_owned())),
            ("types", _) => self.types.push(Format::by_name(value)?.name.to_owned()),
            ("features", _) => self.features.declare(value)?,
            ("needs", _) => {
                let number = value
                    .strip_prefix("sm_")
                    .and_then(|digits| digits.parse().ok());
                self.needs = number.context("expected an architecture such as sm_80")?;
            }
            _ => {
                let hint = nearest(key, ["interface", "types", "features", "needs"]);
                bail!("unknown declaration qgemv-{key}{hint}")
            }
        }
        Ok(())
    }

    pub fn formats(&self) -> impl Iterator<Item = &'static Format> {
        self.types.iter().flat_map(|name| Format::by_name(name))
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

    /// What it does in a launch besides one product. Interface 1 has no sum of experts.
    pub fn fusions(&self) -> Vec<Fusion> {
        use Fusion::*;
        let (declared, all) = (
            self.features.names(),
            [Groups, Addends, Gate, Norm, Mixed, Sum, Router],
        );
        let has = |&fusion: &Fusion| {
            declared.contains(&fusion.name()) && (fusion != Sum || self.interface > 1)
        };
        all.into_iter().filter(has).collect()
    }

    /// Each `NAME` or `NAME=VALUE` that it is compiled with: for one format, or for the several of a
    /// mixed launch.
    pub fn macros(&self, formats: &[&Format]) -> Vec<String> {
        let format = formats[0];
        let structs: Vec<_> = formats.iter().map(|f| f.name.to_uppercase()).collect();
        let mut macros = vec![
            format!("TYPE_{}", structs[0]),
            format!("BLOCK_LEN={}", format.block_len),
            format!("BLOCK_BYTES={}", format.block_bytes),
            format!("FORMAT_HEADER=\"formats/{}.cuh\"", format.name),
            format!("QGEMV_FORMAT={}", structs[0]),
        ];
        macros.extend((formats.len() > 1).then(|| format!("QGEMV_FORMATS={}", structs.join(","))));
        macros.extend(self.features.batch.then(|| "QGEMV_BATCH".to_owned()));
        macros.extend(self.defines.iter().cloned());
        macros
    }

    /// The header that follows its text, with the kernel that runs its `plan`.
    pub fn entry(&self) -> &'static str {
        match self.interface {
            1 => "support/entry.cuh",
            _ => "support/fused_entry.cuh",
        }
    }

    /// The CUBIN, and the compiler's warnings.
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
        let embedded = files::HEADERS.iter().chain(files::LADDER);
        let header =
            |&(name, text): &File| (name, self.overrides.get(name).map_or(text, |own| own));
        nvrtc.compile(&Unit {
            file: &self.file,
            // After the text, so that the log's line numbers are the file's own.
            text: &format!("{}\n#include \"{}\"\n", self.text, self.entry()),
            headers: embedded
                .filter(|file| file.0 != self.file)
                .map(header)
                .collect(),
            options,
        })
    }
}

#[cfg(test)]
mod tests {
    use rayon::prelude::*;

    use super::*;
    use crate::quant::{F16, IQ2_XS, Q4_0, Q4_K, Q6_K, Q8_0};

    const HEAD: &str = "// qgemv-interface: 1\n// qgemv-types: Q4_0, q8_0\n";

    fn parse(text: &str) -> Result<KernelFile, String> {
        KernelFile::parse("mine", "mine.cu", text, Origin::User)
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn declarations_survive_a_windows_editor() {
        let text = format!("// mine: an idea.\n{HEAD}  //qgemv-features: int8\n");
        let source = parse(&text.replace('\n', "\r\n")).unwrap();
        assert_eq!(source.kernel.about, "an idea");
        assert_eq!(Vec::from_iter(source.formats()), [&Q4_0, &Q8_0]);
        assert_eq!(source.precision(&Q4_0), Precision::Int8);
    }

    #[test]
    fn bad_declarations_are_refused_by_line() {
        for (text, expected) in [
            ("", "has no line `// qgemv-interface: 1`"),
            (
                "// qgemv-interface: 3",
                "mine.cu:1: written for interface 3",
            ),
            (
                &format!("{HEAD}// qgemv-features: norm"),
                "norm is interface 2's",
            ),
            (
                "// qgemv-features: planar\n// qgemv-interface: 2",
                "planar is interface 1's",
            ),
            (
                "// qgemv-features: router\n// qgemv-interface: 2",
                "router needs experts",
            ),
            ("// qgemv-interface: 1", "qgemv-types"),
            (
                &format!("{HEAD}// qgemv-features: in8"),
                "mine.cu:3: unknown feature \"in8\"; did",
            ),
            (
                &format!("{HEAD}// qgemv-features: planar experts"),
                "only for dense",
            ),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn only_interface_2_sums_its_experts() {
        let fusions = |interface| {
            let head = HEAD.replace('1', interface);
            let source = parse(&format!("{head}// qgemv-features: experts")).unwrap();
            (source.fusions(), source.kernel.fuses())
        };
        assert_eq!(fusions("1"), (vec![], false));
        assert_eq!(fusions("2"), (vec![Fusion::Sum], true));
    }

    fn compiler(arch: u32) -> (Nvrtc, Architecture) {
        let (real, paths) = (arch, arch);
        // NVRTC 12 takes one of each pair of like architectures, and the newest takes the rest.
        let major = if [86, 120].contains(&arch) { 12 } else { 13 };
        (
            Nvrtc::find(arch, major).unwrap(),
            Architecture { real, paths },
        )
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_errors_carry_the_file_s_own_line_numbers() {
        let (nvrtc, arch) = compiler(90);
        let source = parse(&format!("{HEAD}#include \"qgemv.cuh\"\nint x = missing;\n")).unwrap();
        let error = source
            .compile(&nvrtc, &[&Q4_0], arch)
            .unwrap_err()
            .to_string();
        assert!(error.contains("mine.cu(4): error"), "{error}");
    }

    const ARCHITECTURES: [u32; 9] = [90, 60, 75, 80, 86, 89, 100, 120, 121];

    /// The formats and architectures to compile a file for: each at least once, and not every pair,
    /// since no format's header asks for the architecture. A file that only adds to another rung
    /// differs by how x is held and no more, so one format of each such kind stands for the rest.
    fn builds(source: &KernelFile) -> Vec<(Vec<&'static Format>, u32)> {
        let adds_to_a_rung = source.interface > 1 || source.text.contains(".cu\"");
        let formats: Vec<_> = match source.features {
            Features { router: true, .. } => {
                vec![vec![&Q4_0], vec![&F16], vec![&IQ2_XS, &Q4_K]]
            }
            Features { mixed: true, .. } => vec![vec![&Q4_K, &Q6_K]],
            Features { batch: true, .. } if !adds_to_a_rung => {
                vec![vec![&Q4_0], vec![&Q4_K], vec![&IQ2_XS], vec![&F16]]
            }
            _ if adds_to_a_rung => vec![vec![&Q4_0]],
            _ => source.formats().map(|format| vec![format]).collect(),
        };
        let archs = Vec::from_iter(ARCHITECTURES.into_iter().filter(|&a| a >= source.needs));
        // The top rung's code holds that of the fused rungs below it.
        let is_held = source.interface > 1 && !source.features.router && source.needs == 90
            || source.features.batch && adds_to_a_rung;
        let count = formats.len().max(if is_held { 1 } else { archs.len() });
        let pairs = formats.into_iter().cycle().zip(archs.into_iter().cycle());
        pairs.take(count).collect()
    }

    #[test]
    fn no_format_s_header_asks_for_the_architecture() {
        for (name, text) in files::HEADERS {
            let asks = text.contains("ARCH") && name.starts_with("formats/");
            assert!(!asks, "{name}");
        }
    }

    /// The rung that takes slices is too slow to compile for every type.
    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_every_quantized_format_s_slice() {
        let text = "#include \"parts/format.cuh\"
template <class... F> __device__ float scales(RowBytes<2> row) {
  return ((F::slice(row, 7).factor + F::minima(row, 3).factor) + ...);
}
__device__ Launch plan(Gemv g, Gpu) { return {(int)scales<QGEMV_FORMATS>({g.w})}; }";
        let formats = Vec::from_iter(FORMATS.iter().copied().filter(|f| f.block_len > 1));
        let (source, (nvrtc, arch)) = (parse(&format!("{HEAD}{text}")).unwrap(), compiler(90));
        assert_clean(source.compile(&nvrtc, &formats, arch), "slices");
    }

    /// A stack frame is slow, and a system call reserves gigabytes of stack. A `plan` may have a
    /// frame, since it runs once, in one thread.
    fn assert_clean(compiled: Result<(Vec<u8>, String)>, context: &str) {
        let (cubin, log) = compiled.unwrap_or_else(|error| panic!("{context}: {error}"));
        let of_plan = |line: &str| line.contains("Local memory used for function 'qgemv_plan'");
        assert!(log.lines().all(of_plan), "{context}: {log}");
        let calls = cubin.windows(7).any(|bytes| bytes == b"syscall");
        assert!(cubin.starts_with(b"\x7fELF") && !calls, "{context}");
    }

    #[test]
    #[ignore = "needs NVRTC 12.8 or a later 12, and takes 13 too"]
    fn nvrtc_compiles_every_kernel_for_every_architecture_with_no_warning_or_stack() {
        let mut sources = ladder();
        let example = include_str!("../../../examples/mine.cu");
        let released = include_str!("../../../tests/release/mine.cu");
        sources.extend([example, released].map(|text| parse(text).unwrap()));
        let compilers = BTreeMap::from(ARCHITECTURES.map(|arch| (arch, compiler(arch))));
        compilers.par_iter().for_each(|(_, (nvrtc, arch))| {
            let context = format!("sm_{}", arch.real);
            assert_clean(compile_support(nvrtc, files::MEMORY, *arch), &context);
            if arch.real >= 90 {
                let late = crate::backend::cuda::late::SOURCE;
                assert_clean(compile_support(nvrtc, late, *arch), &context);
            }
        });
        let each = |source| builds(source).into_iter().map(move |build| (source, build));
        let builds = sources.iter().flat_map(each).par_bridge();
        builds.for_each(|(source, (formats, arch))| {
            let macros = source.macros(&formats).join(" ");
            let context = format!("{} on sm_{arch} with {macros}", source.file);
            let (nvrtc, arch) = &compilers[&arch];
            assert_clean(source.compile(nvrtc, &formats, *arch), &context);
        });
    }
}
