//! Checks qgemv's rules against the products that libllama computes for a token, on the small model
//! of each architecture that llama.cpp's `test-llama-archs -o` writes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::files::Destination;
use crate::llama::architectures::CONFIRMED;
use crate::model::gguf::Header;
use crate::model::{Catalogue, Mix, MixerLayer, Model, Plan, synth};
use crate::quant::{Q4_K, Types};
use crate::record::{KvCache, Scenario};
use crate::step::Kind;
use crate::support::Silent;

/// Forms that real files have and the test models lack: a model, and the edits that
/// `tests/archs/products.cpp` makes to it. Every model with experts also runs with just one expert used.
#[rustfmt::skip]
const VARIANTS: &[(&str, &str)] = &[
    ("k2-horizon-moe",  "attention.value_expert_used_count=1"),
    ("llama-dense",     "-output.*"),
    ("gemma4-dense",    "-output.*"),
    ("qwen35-dense",    "-cls.*"),
    // A draft layer that is announced and absent, whether or not `block_count` includes it.
    ("deepseek4-moe",   "nextn_predict_layers=1"),
    ("glm4moe-moe",     "nextn_predict_layers=1 block_count=3"),
    // These test models hold the tensors of two forms of layer. Remove one form to reach the other.
    ("hy_v3-moe",       "-blk.0.ffn_gate_inp.* -blk.0.*_exps.* -blk.0.*_shexp.*"),
    ("mimo2-moe",       "-blk.0.ffn_gate_inp.* -blk.0.*_exps.*"),
    ("qwen3next-moe",   "-blk.0.attn_qkv.* -blk.0.attn_gate.*"),
];

/// How many times a token goes through a tensor, and the bytes that it reads in all.
type Reads = BTreeMap<String, (usize, u64)>;

fn folder(variable: &str) -> PathBuf {
    let folder = env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set"));
    fs::canonicalize(folder).unwrap()
}

fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8_lossy(&output.stderr).into()),
    }
}

/// Builds the program in `tests/archs` that has the name of `program`.
fn compile(program: &Path) {
    let name = program.file_name().unwrap().display();
    let build = folder("QGEMV_GGML").display().to_string();
    let mut command = Command::new("c++");
    command
        .arg(format!(
            "{}/tests/archs/{name}.cpp",
            env!("CARGO_MANIFEST_DIR")
        ))
        .args(["-std=c++17", "-lllama", "-lggml", "-lggml-base"])
        .args([format!("-I{build}/include"), format!("-L{build}")])
        .arg(format!("-Wl,-rpath,{build}"));
    output(command.arg("-o").arg(program)).unwrap();
}

/// Parses the listing of products. Products on different parts of a tensor count as one use together.
fn reads_of_libllama(listing: &str) -> Reads {
    let (mut reads, mut parts) = (Reads::new(), BTreeMap::new());
    for line in listing.lines() {
        let [name, offset, bytes] = Vec::from_iter(line.split(' '))[..] else {
            panic!("not a product: {line}");
        };
        let of_part = parts.entry((name, offset)).or_insert(0);
        *of_part += 1;
        let (times, total) = reads.entry(name.into()).or_default();
        *times = (*of_part).max(*times);
        *total += bytes.parse::<u64>().unwrap();
    }
    reads
}

fn differences(path: &Path, listing: &str) -> Vec<String> {
    let (model, truth) = (
        Model::open(path, &Types::default()).unwrap(),
        reads_of_libllama(listing),
    );
    assert!(!truth.is_empty(), "no product in {}", path.display());
    let differs = |tensor: &crate::model::Tensor| {
        let ours = (tensor.uses() > 0).then(|| (tensor.uses(), tensor.token_bytes().unwrap_or(0)));
        let (name, theirs) = (&tensor.name, truth.get(&tensor.name).copied());
        (ours != theirs).then(|| format!("{name} has {ours:?}, and in libllama {theirs:?}"))
    };
    model.tensors.iter().filter_map(differs).collect()
}

#[test]
#[ignore = "needs a build of llama.cpp with include/ in QGEMV_GGML, and its test models in QGEMV_ARCHS"]
fn libllama_multiplies_the_same_tensors_as_often_and_reads_the_same_bytes() {
    let (scratch, models) = (tempfile::tempdir().unwrap(), folder("QGEMV_ARCHS"));
    let [program, copy] = ["products", "copy.gguf"].map(|name| scratch.path().join(name));
    compile(&program);

    let (mut cases, mut architectures) = (Vec::new(), BTreeSet::new());
    for path in fs::read_dir(&models)
        .unwrap()
        .map(|file| file.unwrap().path())
    {
        if path.extension().is_some_and(|ending| ending == "gguf") {
            let metadata = Header::read(&path, &Types::default()).unwrap().metadata;
            let architecture = metadata.text("general.architecture").unwrap().unwrap();
            let used = metadata.counts(&format!("{architecture}.expert_used_count"));
            if used.unwrap().iter().any(|&used| used > 1) {
                cases.push((path.clone(), "expert_used_count=1"));
            }
            cases.push((path, ""));
            architectures.insert(architecture);
        }
    }
    let variant = |&(name, edits)| (models.join(format!("{name}.gguf")), edits);
    cases.extend(VARIANTS.iter().map(variant));

    let mut faults = Vec::new();
    for (path, edits) in &cases {
        let (mut command, mut decoded) = (Command::new(&program), path);
        command.arg(path);
        if !edits.is_empty() {
            command.arg(&copy).args(edits.split(' '));
            decoded = &copy;
        }
        let found = match output(&mut command) {
            Ok(listing) => differences(decoded, &listing),
            Err(log) => vec![format!("libllama cannot run it: {log}")],
        };
        let name = path.file_name().unwrap().display();
        faults.extend(found.iter().map(|fault| format!("{name} {edits}: {fault}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));

    let listed = BTreeSet::from_iter(CONFIRMED.split(' ').map(String::from));
    let stale = Vec::from_iter(listed.symmetric_difference(&architectures));
    assert!(
        stale.is_empty(),
        "only CONFIRMED or only the models have {stale:?}"
    );
}

/// What `tests/archs/mixers.cpp` prints for a layer, or `None` if qgemv skips it.
fn node_of(layer: &MixerLayer, at: Scenario) -> Option<String> {
    let (form, bytes) = layer.sized(at).ok()?;
    assert_eq!(form.step(at).read_bytes() as u64, bytes, "{form:?}");
    let (size, heads) = (form.head_size, form.heads);
    let [sinks, cap, alibi] = [form.sinks, form.capped, form.alibi].map(u8::from);
    Some(match layer.kind {
        Kind::Recurrence => format!("state {size} {heads} {}", 4 * heads * size * size),
        _ => {
            let sizes = format!("{size} {} {heads} {}", form.value_size, form.kv_heads);
            format!("attention {sizes} {sinks} {cap} {alibi} {bytes}")
        }
    })
}

#[test]
#[ignore = "needs a build of llama.cpp with include/ in QGEMV_GGML, and its test models in QGEMV_ARCHS"]
fn libllama_has_the_same_attention_and_states_and_reads_the_same_bytes() {
    const DEPTH: usize = 100;
    let scratch = tempfile::tempdir().unwrap();
    let program = scratch.path().join("mixers");
    compile(&program);
    let at = Scenario::at_depth(KvCache {
        depth: DEPTH,
        ..KvCache::default()
    });
    let (mut faults, mut whole) = (Vec::new(), 0);
    for path in glob::glob(&format!("{}/*.gguf", folder("QGEMV_ARCHS").display()))
        .unwrap()
        .flatten()
    {
        let model = Model::open(&path, &Types::default()).unwrap();
        let listing = output(Command::new(&program).arg(&path).arg(DEPTH.to_string())).unwrap();
        let mut theirs = Vec::from_iter(listing.lines());
        let mut is_whole = true;
        for layer in model.mixers.iter().flat_map(|own| vec![own; own.uses()]) {
            let Some(ours) = node_of(layer, at) else {
                is_whole = false;
                continue;
            };
            match theirs.iter().position(|line| *line == ours) {
                Some(place) => _ = theirs.remove(place),
                None => faults.push(format!(
                    "{}: {ours} is not among {theirs:?}",
                    path.display()
                )),
            }
        }
        // What is left over must belong to a layer that qgemv says it skips.
        let skips = |line: &&str| {
            (model.mixers.iter()).any(|own| line.starts_with(own.kind.role()) && own.form.is_err())
        };
        theirs.retain(|line| !skips(line));
        faults.extend(
            theirs
                .iter()
                .map(|line| format!("{}: no layer has {line}", path.display())),
        );
        whole += usize::from(is_whole);
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(whole >= 115, "only {whole} models have no skipped layer");
}

#[test]
#[ignore = "needs a build of llama.cpp with include/ in QGEMV_GGML"]
fn generated_models_remember_their_context_and_do_not_amplify_rounding() {
    let scratch = tempfile::tempdir().unwrap();
    let [program, whole, slice] = ["sound", "whole", "slice"].map(|n| scratch.path().join(n));
    compile(&program);
    let narrow = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/archs/narrow.toml");
    let catalogue = Catalogue::load(&[narrow.into()]).unwrap();
    let write = |plan: Plan, mix, path: &Path| {
        let destination = Destination::check(path, &[]).unwrap();
        synth(plan, mix, 0, &destination, &Silent).unwrap();
    };
    let check = |what: String, path: &Path| {
        let line = output(Command::new(&program).arg(path)).unwrap();
        let errors = Vec::from_iter(line.split_whitespace().map(|n| n.parse::<f64>().unwrap()));
        assert!(errors[0] < 3e-3 && errors[1] > 2e-2, "{what}: {errors:?}");
    };
    for name in ["qwen35", "qwen35moe", "gemma4", "gemma4-moe", "deepseek2"] {
        let plan = catalogue.find(name).unwrap().plan();
        write(plan, Some(Mix::Medium(&Q4_K)), &whole);
        check(name.into(), &whole);
        let (plan, _) = Plan::like(&whole, Some(4), &Types::default()).unwrap();
        write(plan, None, &slice);
        check(format!("a slice of {name}"), &slice);

        // Each of a hybrid's two kinds of memory must matter by itself.
        let tensors = Header::read(&whole, &Types::default()).unwrap().tensors;
        for silenced in ["attn_output", "ssm_out"]
            .iter()
            .filter(|_| name.starts_with("qwen"))
        {
            let mut file = fs::read(&whole).unwrap();
            for tensor in tensors.iter().filter(|t| t.name.contains(silenced)) {
                file[tensor.extent.clone()].fill(0);
            }
            fs::write(&slice, file).unwrap();
            check(format!("{name} without {silenced}"), &slice);
        }
    }
}
