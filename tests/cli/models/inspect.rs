//! Reading files, and refusing them.

use std::fs::File;

use super::Workspace;
use super::fixture::{ARRAY, Gguf, Q4_0, STRING, U32, array, string};
use crate::support::exits;

fn small() -> Gguf {
    Gguf::default()
        .matrix("token_embd.weight")
        .matrix("blk.0.attn_q.weight")
}

fn refused(file: &[u8], cause: &str) {
    let folder = Workspace::new();
    folder.write("m.gguf", file);
    folder.refuses("inspect m.gguf", cause);
}

#[test]
fn lists_every_tensor_whatever_its_type() {
    let folder = Workspace::new();
    let file = small()
        .tensor("blk.0.attn_norm.weight", 0, &[64])
        .tensor("blk.0.attn_k.weight", 139, &[64, 8])
        .tensor("output.weight", 9, &[32, 8]);
    folder.write("m.gguf", file.bytes());
    let expected = "\
tensor,type,rows,cols,experts,bytes,gemv
token_embd.weight,q4_0,8,64,1,288,false
blk.0.attn_q.weight,q4_0,8,64,1,288,true
blk.0.attn_norm.weight,f32,1,64,1,256,false
blk.0.attn_k.weight,unknown,8,64,1,,true
output.weight,q8_1,8,32,1,288,true
";
    assert_eq!(folder.succeeds("inspect m.gguf --csv -").0, expected);
    let (summary, _) = folder.succeeds("inspect m.gguf --csv m.csv");
    assert_eq!(folder.read("m.csv"), expected.as_bytes());
    for part in [
        "864 B in 3 GEMVs",
        "cannot decode q8_1",
        "unknown type id 139",
    ] {
        assert!(summary.contains(part), "{summary}");
    }
    folder.refuses("inspect m.gguf --csv m.gguf", "is an input");
}

#[test]
fn odd_metadata_is_read() {
    let folder = Workspace::new();
    let nested = array(ARRAY, 1, &array(U32, 2, &[0; 8]));
    let by_layer = array(U32, 2, &[1, 0, 0, 0, 3, 0, 0, 0]);
    let file = Gguf::default()
        .key("nested", ARRAY, &nested)
        .key(
            "tokenizer.ggml.tokens",
            ARRAY,
            &array(STRING, 1, &string(b"\xff\xfe")),
        )
        .key("general.architecture", STRING, &string("moe"))
        .key("moe.expert_used_count", ARRAY, &by_layer)
        .tensor("blk.1.ffn_up_exps.weight", Q4_0, &[64, 2, 4]);
    folder.write("m.gguf", file.bytes());
    assert!(folder.succeeds("inspect m.gguf").0.contains("3 of 4"));
}

#[test]
fn names_stay_text_and_lines_stay_short() {
    let folder = Workspace::new();
    let name = format!("=1+1\x1b[31m\n{}", "n".repeat(200));
    let file = Gguf::default().key("general.name", STRING, &string(&name));
    folder.write("m.gguf", file.clone().matrix(&name).bytes());
    let (summary, _) = folder.succeeds("inspect m.gguf");
    assert!(
        summary
            .lines()
            .all(|line| line.len() <= 80 && !line.contains('\x1b')),
        "{summary}"
    );
    let (csv, _) = folder.succeeds("inspect m.gguf --csv -");
    assert!(
        csv.lines()
            .nth(1)
            .unwrap()
            .starts_with(r"'=1+1\u{1b}[31m\n"),
        "{csv}"
    );
    refused(
        &file.matrix(&name).matrix(&name).bytes(),
        r"duplicate tensor name =1+1\u{1b}",
    );
}

#[test]
fn other_kinds_of_file_are_named() {
    for (file, cause) in [
        (&b""[..], "empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\n",
            "Git LFS pointer",
        ),
        (b"\xef\xbb\xbf\n<!DOCTYPE html>", "HTML page"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"\x1f\x8b\x08", "gzip"),
        (b"PK\x03\x04", "zip archive"),
        (b"tjgg\x03\0\0\0", "legacy ggml"),
        (&[0; 100], "starts with zeros"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF\x04\0\0\0", "version 4"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"hello", "not a GGUF file"),
    ] {
        refused(file, cause);
    }
    let folder = Workspace::new();
    folder.refuses("inspect .", "it is a folder");
    folder.refuses("inspect gone.gguf", "gone.gguf: no such file");
    folder.refuses("inspect /dev/null", "a pipe or a device");
}

#[test]
fn a_gguf_that_is_no_model_is_refused_as_what_it_is() {
    let with = |key, value| small().key(key, STRING, &string(value));
    let architecture = |name| with("general.architecture", name);
    let drafts = Gguf::default()
        .key("general.architecture", STRING, &string("qwen35"))
        .count("qwen35.block_count", 9)
        .count("qwen35.nextn_predict_layers", 1);
    for (file, cause) in [
        (with("general.type", "imatrix"), "an importance matrix"),
        (with("general.type", "adapter"), "a LoRA adapter"),
        (
            architecture("clip"),
            "projector (mmproj), not a language model",
        ),
        (architecture("controlvector"), "a control vector"),
        (architecture("flux"), "diffusion network"),
        (
            drafts.matrix("blk.8.attn_q.weight"),
            "only the layers that draft",
        ),
        (
            architecture("nanbeige").count("nanbeige.num_loops", u32::MAX),
            "must be from 1 to 512",
        ),
    ] {
        refused(&file.bytes(), cause);
    }
}

#[test]
fn a_model_larger_than_the_address_space_is_inspected() {
    let folder = Workspace::new();
    let file = Gguf::default().tensor("output.weight", 0, &[1 << 16, 1 << 16]);
    folder.write("m.gguf", file.bytes());
    let sparse = File::options().append(true).open(folder.path("m.gguf"));
    sparse.unwrap().set_len(17 << 30).unwrap();
    let mut command = folder.limited("inspect m.gguf", 1 << 30).into();
    assert!(exits(&mut command, 0).0.contains("in 1 GEMV"));
}

#[test]
fn a_looped_layer_is_measured_once_and_replayed_for_each_pass() {
    let folder = Workspace::new();
    let looped = small().key("general.architecture", STRING, &string("nanbeige"));
    folder.write("m.gguf", looped.count("nanbeige.num_loops", 3).bytes());
    let (summary, _) = folder.succeeds("model m.gguf --kernel scalar --json run.json");
    assert!(
        summary.contains("Measured 100% of a token's bytes"),
        "{summary}"
    );
    let run: serde_json::Value = serde_json::from_slice(&folder.read("run.json")).unwrap();
    let rows = run["rows"].as_array().unwrap().iter();
    assert_eq!(
        Vec::from_iter(rows.map(|row| &row["bytes"])),
        [288, 288, 4 * 288]
    );
}

#[test]
fn the_tensors_of_an_unconfirmed_architecture_are_called_a_guess() {
    let folder = Workspace::new();
    for (architecture, is_guess) in [("llama", false), ("tomorrow", true)] {
        let file = small().key("general.architecture", STRING, &string(architecture));
        folder.write("m.gguf", file.bytes());
        let measure = |command| format!("{command} m.gguf --kernel scalar --json run.json");
        for line in ["inspect m.gguf".into(), measure("model"), measure("token")] {
            let (summary, _) = folder.succeeds(&line);
            assert_eq!(summary.contains("guess"), is_guess, "{summary}");
        }
        let saved = String::from_utf8(folder.read("run.json")).unwrap();
        assert_eq!(saved.contains("is a guess"), is_guess);
    }
}

#[test]
fn damage_is_named() {
    const ABSURD: u64 = 1 << 40;
    let deep = (0..20).fold(array(U32, 0, &[]), |inner, _| array(ARRAY, 1, &inner));
    for (file, cause) in [
        (small().count("general.alignment", 0), "alignment is zero"),
        (small().count("general.alignment", 24), "not a power of two"),
        (
            small().count("k", 1).count("k", 2),
            "duplicate metadata key k",
        ),
        (small().key("k", 99, &[]), "unknown value type 99"),
        (
            small().key("k", STRING, &ABSURD.to_le_bytes()),
            "absurd string length",
        ),
        (
            small().key("k", ARRAY, &array(U32, ABSURD, &[])),
            "absurd array count",
        ),
        (small().key("k", ARRAY, &deep), "nested more than 8 deep"),
        (
            small().key("split.count", STRING, &string("two")),
            "not a count",
        ),
        (
            small().tensor("t", Q4_0, &[48, 8]),
            "K = 48 is not a multiple",
        ),
        (small().tensor("t", Q4_0, &[64, 0]), "a dimension is zero"),
        (small().tensor("t", Q4_0, &[ABSURD, ABSURD]), "overflows"),
        (small().tensor("t", Q4_0, &[32, 1, 1, 1, 1]), "5 dimensions"),
        (
            small().tensor_at("t", Q4_0, &[32], u64::MAX),
            "past the end",
        ),
        (
            small().tensor_at("t", Q4_0, &[32], 577),
            "not a multiple of the alignment",
        ),
        (
            small().tensor_at("t", Q4_0, &[32], 32),
            "overlap: the file is damaged, or comes from a fork",
        ),
    ] {
        refused(&file.bytes(), cause);
    }
    let whole = small().bytes();
    refused(&whole[..40], "header is cut short");
    refused(&whole[..whole.len() - 1], "data is cut short");
    refused(&whole[..whole.len() - 400], "data is cut short");
    for (position, cause) in [
        (8, "absurd tensor count"),
        (16, "absurd metadata key count"),
    ] {
        let mut file = whole.clone();
        file[position..][..8].copy_from_slice(&ABSURD.to_le_bytes());
        refused(&file, cause);
    }
}

#[test]
fn any_shard_opens_the_whole_model() {
    let folder = Workspace::new();
    let [first, second] = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    let inspect = |name| format!("inspect {name} --csv -");
    folder.write(
        first,
        small().shard(0, 2).count("split.tensors.count", 3).bytes(),
    );
    folder.refuses(
        &inspect(first),
        &format!("shard 2 of 2 is missing: {second}"),
    );

    folder.write(
        second,
        Gguf::default().shard(1, 2).matrix("output.weight").bytes(),
    );
    let (csv, _) = folder.succeeds(&inspect(second));
    assert_eq!(csv, folder.succeeds(&inspect(first)).0);
    assert!(
        csv.contains("token_embd.weight,q4_0,8,64,1,288,false") && csv.contains("output.weight")
    );
    folder.refuses(&format!("inspect {first} --csv {second}"), "is an input");

    folder.write("renamed.gguf", folder.read(first));
    folder.refuses(&inspect("renamed.gguf"), "one of 2 shards");
    folder.write(second, Gguf::default().shard(1, 2).bytes());
    folder.refuses(&inspect(first), "hold 2 tensors, not the 3");
    folder.write(second, folder.read(first));
    folder.refuses(&inspect(first), "does not hold shard 2 of 2");
}
