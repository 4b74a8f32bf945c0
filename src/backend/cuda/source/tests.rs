use rayon::prelude::*;

use super::*;
use crate::llama::patch::MIXES;
use crate::quant::{F8_E4M3, F16, IQ2_XS, Q3_K, Q4_0, Q4_K, Q6_K, Q8_0};

const HEAD: &str = "// qgemv-interface: 1\n// qgemv-types: Q4_0, q8_0\n";

fn parse(text: &str) -> Result<KernelFile, String> {
    KernelFile::parse("mine", "mine.cu", text, Origin::User, &Types::default())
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
            "// qgemv-interface: 4",
            "mine.cu:1: written for interface 4",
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
            "// qgemv-step: rope",
            "expected products, attention, state or vectors",
        ),
        (&format!("{HEAD}// qgemv-step: state"), "has interface 3"),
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
fn a_file_for_attention_has_its_role_and_is_compiled_for_a_size() {
    let source = parse(&(HEAD.replace('1', "3") + "// qgemv-step: attention")).unwrap();
    assert_eq!(source.kernel.role.as_deref(), Some("attention"));
    let macros = source.sized(576, 512).macros(&[&Q8_0]);
    assert!(macros.ends_with(&["HEAD_SIZE=576".into(), "VALUE_SIZE=512".into()]));
    let in_its_folder = |rung: &KernelFile| rung.file.starts_with(rung.takes.role());
    assert!(mixer_rungs().iter().all(in_its_folder));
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
    let nvrtc = match arch {
        ..75 => Nvrtc::find(arch, 12).ok(),
        _ => Nvrtc::newest(),
    };
    (nvrtc.unwrap(), Architecture { real, paths })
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

/// The formats that share a launch in llama.cpp's mixes. A pair may spill where neither format does
/// alone.
fn mixes() -> impl Iterator<Item = Vec<&'static Format>> {
    let find = |name| Types::default().format(name).unwrap();
    MIXES.into_iter().map(move |mix| mix.map(find).to_vec())
}

/// The formats and architectures to compile a file for. Each appears at least once, but not in every
/// pair, since no format's header depends on the architecture. A file that only extends another rung
/// varies only in how x is held, so one format for each way of holding x is enough. The rung with every
/// fusion also gets each mix, on sm_120. The slow test compiles the mixes for every architecture.
fn builds(source: &KernelFile) -> Vec<(Vec<&'static Format>, u32)> {
    let adds_to_a_rung = source.interface > 1 || source.text.contains(".cu\"");
    let formats: Vec<_> = match source.features {
        Features { router: true, .. } => {
            vec![
                vec![&Q4_0],
                vec![&F16],
                vec![&Q3_K],
                vec![&IQ2_XS, &Q4_K],
                vec![&F8_E4M3],
            ]
        }
        Features { mixed: true, .. } => vec![vec![&Q4_K, &Q6_K]],
        Features { batch: true, .. } if source.takes == Kind::Products => {
            vec![
                vec![&Q4_0],
                vec![&Q4_K],
                vec![&IQ2_XS],
                vec![&F16],
                vec![&F8_E4M3],
            ]
        }
        _ if adds_to_a_rung && source.takes == Kind::Products => vec![vec![&Q4_0]],
        _ => source.formats().map(|format| vec![format]).collect(),
    };
    let takes = |formats: &Vec<&Format>| source.formats().any(|own| own == formats[0]);
    let formats = Vec::from_iter(formats.into_iter().filter(takes));
    let archs = Vec::from_iter(ARCHITECTURES.into_iter().filter(|&a| a >= source.needs));
    let count = formats.len().max(archs.len());
    let pairs = formats.into_iter().cycle().zip(archs.into_iter().cycle());
    let mixes = mixes().filter(|_| source.features.general && source.features.router);
    (pairs.take(count).chain(mixes.map(|mix| (mix, 120)))).collect()
}

#[test]
fn no_format_s_header_asks_for_the_architecture() {
    for (name, text) in files::matching("formats/*") {
        assert!(!text.contains("ARCH"), "{name}");
    }
}

/// Compiles each format's `slice` directly, as the rung that uses it is too slow to compile for
/// every type.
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

/// Asserts that a kernel compiled with no warning, stack frame or system call. A frame is slow, and a
/// system call reserves gigabytes of stack. `plan` may have a frame, since it runs once, in one thread.
fn assert_clean(compiled: Result<(Vec<u8>, String)>, context: &str) {
    let (cubin, log) = compiled.unwrap_or_else(|error| panic!("{context}: {error}"));
    let is_clean = (log.lines()).all(|line| line.contains("'qgemv_plan', size of stack frame"));
    assert!(is_clean, "{context}: {log}");
    let calls = cubin.windows(7).any(|bytes| bytes == b"syscall");
    assert!(cubin.starts_with(b"\x7fELF") && !calls, "{context}");
}

#[test]
#[ignore = "needs NVRTC 13, and 12 for sm_60"]
fn nvrtc_compiles_every_kernel_for_every_architecture_with_no_warning_or_stack() {
    let mut sources = ladder();
    let example = include_str!("../../../../examples/mine.cu");
    let released = include_str!("../../../../tests/release/mine.cu");
    for rung in mixer_rungs() {
        let is_latent = |sizes: &(usize, usize)| sizes.0 != sizes.1;
        let sizes = [(128, 128), (576, 512)].into_iter();
        let sizes = sizes.filter(|sizes| rung.takes == Kind::Attention || !is_latent(sizes));
        sources.extend(sizes.map(|(head, value)| rung.sized(head, value)));
    }
    sources.extend([example, released].map(|text| parse(text).unwrap()));
    let compilers = BTreeMap::from(ARCHITECTURES.map(|arch| (arch, compiler(arch))));
    compilers.par_iter().for_each(|(_, (nvrtc, arch))| {
        let context = format!("sm_{}", arch.real);
        assert_clean(
            compile_support(nvrtc, files::named("support/memory.cu"), *arch),
            &context,
        );
        if arch.real >= 90 {
            let late = files::named("support/late.cu");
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

#[test]
#[ignore = "needs NVRTC 12.8 or a later 12"]
fn nvrtc_12_compiles_the_top_rungs_for_consumer_cards() {
    for (name, real) in [("teams", 86), ("relay", 120), ("parts", 120)] {
        let (nvrtc, paths) = (Nvrtc::find(real, 12).unwrap(), real);
        let source = ladder().into_iter().find(|rung| rung.kernel.name == name);
        let arch = Architecture { real, paths };
        assert_clean(source.unwrap().compile(&nvrtc, &[&Q4_0], arch), name);
    }
}

#[test]
#[ignore = "needs NVRTC 12 and 13, and 20 minutes on two cores"]
fn every_rung_compiles_in_every_type_for_every_architecture_with_no_stack() {
    let sources = ladder();
    for arch in ARCHITECTURES {
        let (nvrtc, architecture) = compiler(arch);
        for source in sources.iter().filter(|source| source.needs <= arch) {
            let alone = source.formats().map(|format| vec![format]);
            let builds = Vec::from_iter(alone.chain(mixes().filter(|_| source.features.mixed)));
            builds.par_iter().for_each(|formats| {
                let macros = source.macros(formats).join(" ");
                let context = format!("{} on sm_{arch} with {macros}", source.file);
                let mut compiled = source.compile(&nvrtc, formats, architecture);
                // In a few types the rungs on the tensor cores spill up to four words between chunks.
                if let Ok((_, log)) = &mut compiled
                    && source.kernel.name.starts_with("mma")
                {
                    let is_small = |line: &&str| {
                        [": 8 bytes", ": 16 bytes"]
                            .iter()
                            .any(|end| line.ends_with(end))
                    };
                    *log = Vec::from_iter(log.lines().filter(|line| !is_small(line))).join("\n");
                }
                assert_clean(compiled, &context);
            });
        }
    }
}
