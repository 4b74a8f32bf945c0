//! The files that the diff adds: the kernel with its headers, the code that puts it into ggml's
//! graphs, and a source for each instance of it.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::backend::cuda::files::{FIXED, includable, llama};
use crate::backend::cuda::{KernelFile, mixer_rungs};
use crate::quant::Format;
use crate::record::Origin;
use crate::step::{ADDRESS_WORDS, Kind};
use crate::support::read_text;

/// The pairs of types that llama.cpp's mixes give q, k and v of one layer, the commoner type first.
/// Each pair costs a compilation. Any other pair takes a launch for each type.
pub const MIXES: [[&str; 2]; 11] = [
    ["q2_K", "q3_K"],
    ["q2_K", "q4_K"],
    ["q3_K", "q4_K"],
    ["q3_K", "q5_K"],
    ["q4_K", "q5_K"],
    ["q4_K", "q6_K"],
    ["q4_K", "q8_0"],
    ["q5_K", "q6_K"],
    ["q5_0", "q8_0"],
    ["iq4_nl", "q5_K"],
    ["iq4_xs", "q5_K"],
];

/// The head sizes of keys and values that attention is compiled for. Others are left to llama.cpp.
const HEADS: [[usize; 2]; 5] = [[64, 64], [128, 128], [256, 256], [512, 512], [576, 512]];

/// The rungs for steps other than products, with their sizes. A step goes to the first that accepts it.
const MIXERS: [(&str, &[[usize; 2]]); 5] = [
    ("attend-wide", &HEADS),
    ("attend-packed", HEADS.split_at(4).0),
    ("attend-early", &HEADS),
    ("delta", &[[128, 128]]),
    ("vectors", &[[0, 0]]),
];

/// Types left out because llama.cpp never multiplies them on CUDA. A user's kernel takes all it declares.
const LEFT: [&str; 2] = ["tq1_0", "tq2_0"];

/// The routers' type, which is left out of the batch kernel since a small batch gains nothing in it.
const LEFT_IN_BATCHES: &str = "f32";

/// The text of each file, by its path within the added folder.
type Files = BTreeMap<String, String>;

pub fn files(kernels: &[KernelFile]) -> Result<Files> {
    let (mut files, mut names) = (Files::new(), Vec::new());
    for (name, _) in llama() {
        add_header(&mut files, name, None)?;
    }
    for (kernel, prefix) in kernels.iter().zip(["", "pair_", "parts_", "batch_"]) {
        names.extend(add_kernel(&mut files, kernel, prefix)?);
    }
    let rungs = mixer_rungs();
    for (name, sizes) in MIXERS {
        let rung = rungs.iter().find(|rung| rung.kernel.name == name);
        for &[key, value] in sizes {
            let kernel = rung.expect("it is a rung").sized(key, value);
            let prefix = format!("{}{key}_", name.replace('-', "_"));
            names.extend(add_kernel(&mut files, &kernel, &prefix)?);
        }
    }
    files.insert("llama/config.h".into(), config(kernels, &names));
    Ok(files)
}

/// Adds a kernel file, its headers and a source for each instance. Returns the instances as `X(name)`.
fn add_kernel(files: &mut Files, kernel: &KernelFile, prefix: &str) -> Result<Vec<String>> {
    ensure!(
        !kernel.features.planar,
        "{} wants repacked weights, and llama.cpp keeps its own layout",
        kernel.file
    );
    let (main, path) = match kernel.kernel.origin {
        Origin::User => ("qgemv-kernel.cu", "user/qgemv-kernel.cu"),
        _ => (&kernel.file[..], &kernel.file[..]),
    };
    add_text(files, path.into(), &kernel.text, Some(kernel))?;
    for format in taken(kernel) {
        let header = format!("formats/{}.cuh", format.name);
        add_header(files, &header, Some(kernel))?;
    }

    let mut names = Vec::new();
    for formats in instances(kernel) {
        let name = Vec::from_iter(formats.iter().map(|format| format.name)).join("_");
        let name = format!("{prefix}{name}");
        let types = [formats[0].id, formats[formats.len() - 1].id];
        let mut macros = kernel.macros(&formats);
        macros.extend([
            format!("QGEMV_NAME={name}"),
            format!("QGEMV_TYPES={}, {}", types[0], types[1]),
            format!("QGEMV_KIND={:?}", kernel.takes),
            format!("QGEMV_OWN_NEEDS={}", 10 * kernel.needs),
            format!("QGEMV_KERNEL=\"{main}\""),
        ]);
        let source = defining(&macros) + "#include \"llama/instance.cuh\"\n";
        files.insert(format!("instances/{name}.cu"), source);
        names.push(format!("X({name})"));
    }
    Ok(names)
}

fn taken(kernel: &KernelFile) -> impl Iterator<Item = &'static Format> {
    let is_users = kernel.kernel.origin == Origin::User;
    let in_batches =
        kernel.features.batch && kernel.takes == Kind::Products && !kernel.features.router;
    let is_left = move |name| LEFT.contains(&name) || in_batches && name == LEFT_IN_BATCHES;
    (kernel.formats()).filter(move |format| is_users || !is_left(format.name))
}

/// The formats of each instance, which is one compilation of the kernel.
fn instances(kernel: &KernelFile) -> Vec<Vec<&'static Format>> {
    let mut instances = crate::support::distinct(taken(kernel).map(|format| vec![format]));
    // A batch takes a launch for each type.
    if kernel.features.mixed && !kernel.features.batch {
        let find = |name: &&str| kernel.formats().find(|format| format.name == *name);
        instances.extend(
            MIXES
                .iter()
                .filter_map(|mix| mix.iter().map(find).collect()),
        );
    }
    instances
}

fn config(kernels: &[KernelFile], instances: &[String]) -> String {
    let kernel = &kernels[0];
    let fusions = kernel.fusions().into_iter();
    let fusions = Vec::from_iter(fusions.map(|fusion| format!("{fusion:?}").to_lowercase()));
    let is_odd = |c: char| !c.is_ascii_alphanumeric() && !".-".contains(c);
    let titles = Vec::from_iter(kernels.iter().map(|each| each.file.replace(is_odd, "_")));
    let addresses = Vec::from_iter(ADDRESS_WORDS.iter().map(usize::to_string));
    defining(&[
        format!("QGEMV_TITLE=\"{}\"", titles.join(", ")),
        format!("QGEMV_NEEDS={}", 10 * kernel.needs),
        format!("QGEMV_EXPERTS={}", kernel.features.experts),
        format!("QGEMV_FUSIONS=\"{}\"", fusions.join(",")),
        format!("QGEMV_ADDRESS_WORDS={}", addresses.join(", ")),
        format!("QGEMV_INSTANCES(X)={}", instances.join(" ")),
    ])
}

/// The start of a generated file, with a `#define` for each `NAME` or `NAME=VALUE` in `macros`.
fn defining(macros: &[String]) -> String {
    let define = |each: &String| {
        let (name, value) = each.split_once('=').unwrap_or((each, "1"));
        format!("#define {name} {value}\n")
    };
    let defines: String = macros.iter().map(define).collect();
    format!("// Written by `qgemv patch`.\n{defines}")
}

/// Adds the header `name`, as included by `kernel` or, with `None`, by the host code. A header that
/// is neither qgemv's nor the user's is ggml's or CUDA's, and is skipped.
fn add_header(files: &mut Files, name: &str, kernel: Option<&KernelFile>) -> Result<()> {
    let folder = kernel.and_then(|kernel| kernel.folder.as_ref());
    let own = folder.map(|folder| folder.join(name));
    if let Some(path) = own.filter(|path| path.is_file() && !FIXED.contains(&name)) {
        let parts = Path::new(name).components();
        let plain = PathBuf::from_iter(parts.filter(|part| *part != Component::CurDir));
        let is_below = |part| matches!(part, Component::Normal(_));
        ensure!(
            plain.components().all(is_below) && name.is_ascii(),
            "the diff cannot hold the header {name:?}: give it a plain path below the kernel's folder"
        );
        let text = read_text(&path).with_context(|| format!("cannot read {}", path.display()))?;
        return add_text(files, format!("user/{}", plain.display()), &text, kernel);
    }
    let mut embedded = includable().into_iter().chain(llama());
    match embedded.find(|file| file.0 == name) {
        Some((_, text)) => add_text(files, name.into(), text, kernel),
        None => Ok(()),
    }
}

/// Adds a file, and all that it includes.
fn add_text(
    files: &mut Files,
    path: String,
    text: &str,
    kernel: Option<&KernelFile>,
) -> Result<()> {
    // A compiler takes a carriage return for the end of a line, with or without a line feed.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let lines = text.lines().flat_map(|line| [line, "\n"]).collect();
    if files.insert(path.clone(), lines).is_some() {
        return Ok(());
    }
    let beside = path
        .strip_prefix("user/")
        .and_then(|own| own.rsplit_once('/'));
    for name in text.lines().filter_map(included) {
        add_header(files, name, kernel)?;
        if let Some((folder, _)) = beside {
            add_header(files, &format!("{folder}/{name}"), kernel)?;
        }
    }
    Ok(())
}

/// The name in an `#include` line.
fn included(line: &str) -> Option<&str> {
    let directive = line.trim_start().strip_prefix('#')?.trim_start();
    let quoted = directive.strip_prefix("include")?.trim_start();
    quoted.strip_prefix(['"', '<'])?.split(['"', '>']).next()
}
