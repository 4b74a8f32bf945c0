//! `decode` with the real CPU build of llama.cpp in `QGEMV_GGML`, and with faults planted in it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::measured;
use super::stub::Stub;
use crate::outputs::assert_says;
use crate::support::{TINY, Workspace};

const EXPERTS: &str = "experts = { stored = 8, used = 2 }\n";

/// A folder with the build as `stock`, and as `m.gguf` a model whose `ffn_down` is q5_0 and q8_0.
pub fn workspace(extra: &str) -> Workspace {
    let folder = Workspace::new();
    let build = std::env::var("QGEMV_GGML").expect("QGEMV_GGML names a build of llama.cpp");
    symlink(fs::canonicalize(build).unwrap(), folder.path("stock")).unwrap();
    folder.write("c.toml", TINY.replace("layers = 2", "layers = 4") + extra);
    folder.succeeds("synth tiny --models c.toml --type q4_k_m -o m.gguf");
    folder
}

/// Makes the build `name`: `stock`, but with the statement `fault` after each q5_0 dot product.
pub fn plant(folder: &Workspace, name: &str, fault: &str) {
    let places = ["lib", "bin", ""].map(|place| folder.path("stock").join(place));
    let has_cpu = |place: &PathBuf| place.join("libggml-cpu.so.0").exists();
    let (stock, own) = (places.into_iter().find(has_cpu).unwrap(), folder.path(name));
    fs::create_dir(&own).unwrap();
    for file in fs::read_dir(&stock).unwrap().flatten() {
        if !file.file_name().to_string_lossy().contains("ggml-cpu") {
            symlink(file.path(), own.join(file.file_name())).unwrap();
        }
    }
    fs::copy(stock.join("libggml-cpu.so.0"), own.join("real.so")).unwrap();
    symlink("real.so", own.join("libggml-cpu.so.0")).unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/ggml/planted.c");
    let mut cc = Command::new("cc");
    cc.current_dir(own)
        .arg(source)
        .arg(format!("-DFAULT={fault}"));
    cc.args("-shared -fPIC -o libggml-cpu.so -Wl,--no-as-needed,-rpath,$ORIGIN real.so".split(' '));
    assert!(cc.status().unwrap().success());
}

fn decode(folder: &Workspace, flags: &str, code: i32) -> Value {
    let line = format!("decode m.gguf --threads 1 --tokens 12 {flags}");
    measured(&mut folder.command(&line).into(), code)
}

/// A build's row for the whole token.
fn token<'a>(run: &'a Value, build: &str) -> &'a Value {
    let mut rows = run["rows"].as_array().unwrap().iter();
    let is_token = |row: &&Value| row["tensor"] == "decode" && row["kernel"] == build;
    rows.find(is_token).unwrap()
}

#[track_caller]
fn assert_has_no_time(run: &Value, build: &str, status: &str, cause: &str) {
    let token = token(run, build);
    assert!(
        token["status"] == status && token["us"].is_null(),
        "{token}"
    );
    assert_says(token["note"].as_str().unwrap(), &[cause]);
}

/// Replaces a text in the model with another as long.
fn edit_model(folder: &Workspace, from: &str, to: &str) {
    let mut file = folder.read("m.gguf");
    let at = (file.windows(from.len())).position(|bytes| bytes == from.as_bytes());
    file[at.unwrap()..][..to.len()].copy_from_slice(to.as_bytes());
    folder.write("m.gguf", file);
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn every_architecture_decodes_and_its_parts_add_up() {
    for extra in [
        "rope_factors = true\ntied = true".to_owned(),
        "architecture = 'qwen2'".into(),
        "architecture = 'qwen3'".into(),
        format!("{EXPERTS}architecture = 'qwen3moe'"),
        format!("{EXPERTS}architecture = 'gpt-oss'"),
    ] {
        let run = decode(&workspace(&extra), "--ggml stock", 0);
        let rows = run["rows"].as_array().unwrap().iter();
        let parts = rows.filter(|row| row["cache"] == "decode");
        for column in ["us", "bytes"] {
            let sum: f64 = parts.clone().map(|row| row[column].as_f64().unwrap()).sum();
            let whole = token(&run, "ggml")[column].as_f64().unwrap();
            assert!((sum / whole - 1.0).abs() < 1e-6, "{column} of {extra}");
        }
        for part in ["blk.3.attn_v.weight", "norms", "attention", "rope", "host"] {
            assert!(parts.clone().any(|row| row["tensor"] == part), "{part}");
        }
        let profile = &run["decodes"][0]["profile"];
        assert_eq!(profile["tied_bytes"], run["model"]["token_bytes"]);
        assert!(!run["warnings"].to_string().contains("inspect"));
    }
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn a_fault_in_one_type_is_caught_and_the_other_builds_keep_their_rows() {
    let folder = workspace("");
    plant(&folder, "off", "*y *= 1.15f");
    plant(&folder, "crash", "abort()");
    let builds = "--ggml crash=crash --ggml off=off --ggml stock=stock --ggml same=stock";
    let run = decode(&folder, builds, 1);
    assert_has_no_time(&run, "crash", "failed", "SIGABRT");
    assert_has_no_time(&run, "off", "wrong", "its logits differ");
    assert_eq!(token(&run, "stock")["status"], "ok");
    assert_eq!(run["decodes"][2]["logits"]["first_at_end"], 0.0);
    // Alone, it is not taken for its own reference.
    let run = decode(&folder, "--ggml off", 1);
    assert_has_no_time(&run, "ggml", "wrong", "multiplies q5_0");
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn a_filled_cache_is_counted_and_no_tokenizer_is_needed() {
    let folder = workspace("");
    edit_model(&folder, "tokenizer.ggml.model", "tokenizer.ggml.other");
    let run = decode(&folder, "--ggml stock --depth 250", 0);
    let weights = run["model"]["token_bytes"].as_u64().unwrap();
    // Four layers' keys and values of 128 halves, for 251 to 262 tokens.
    let cache = 4 * 2 * 128 * (251 + 262);
    assert_eq!(token(&run, "ggml")["bytes"], weights + cache);
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn a_batch_reads_the_weights_once_and_a_cache_and_experts_for_each_sequence() {
    let bytes = |extra: &str| {
        let run = decode(&workspace(extra), "--ggml stock --batch 1,3 --depth 5", 0);
        let rows = run["rows"].as_array().unwrap().iter();
        let tokens = rows.filter(|row| row["tensor"] == "decode");
        let cache = 4 * 2 * 128 * (6 + 17);
        let weights =
            |row: &Value| row["bytes"].as_u64().unwrap() - row["batch"].as_u64().unwrap() * cache;
        (
            Vec::from_iter(tokens.map(weights)),
            run["model"]["token_bytes"].as_u64().unwrap(),
        )
    };
    let (read, one) = bytes("");
    assert_eq!(read, [one; 2]);
    let (read, one) = bytes(&format!("{EXPERTS}architecture = 'qwen3moe'"));
    assert!(
        read[0] == one && one < read[1] && read[1] < 3 * one,
        "{read:?}"
    );
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn a_model_that_llama_cpp_refuses_has_its_reason() {
    let folder = workspace("");
    edit_model(&folder, "llama", "lemur");
    let run = decode(&folder, "--ggml stock", 1);
    assert_has_no_time(&run, "ggml", "failed", "unknown model architecture");
}

#[test]
fn a_build_without_libllama_says_how_to_make_it() {
    let (folder, stub) = (Workspace::with_model("q8_0"), Stub::new("1"));
    let run = decode(&folder, &format!("--ggml {}", stub.folder()), 1);
    assert_has_no_time(&run, "ggml", "failed", "has no libllama.so; build it");
    let twice = format!("decode m.gguf --ggml {0} --ggml {0}", stub.folder());
    folder.refuses(&twice, "a label of its own");
}
