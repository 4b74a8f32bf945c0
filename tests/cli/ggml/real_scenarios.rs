//! `decode` at several depths, cache types and drafts, with the real build in `QGEMV_GGML`.

use serde_json::Value;

use super::real_decode::{EXPERTS, cpu_library, decode, divided, plant_in, workspace};
use crate::outputs::assert_says;
use crate::support::Workspace;

/// Three of its four layers have a gated delta net with two heads of 128.
pub const HYBRID: &str = "architecture = 'qwen35'
delta_net = { key_heads = 1, value_heads = 2, head_size = 128, full_every = 4 }";

/// `None` for a build from before llama.cpp could roll a recurrent state back.
pub fn hybrid() -> Option<Workspace> {
    Some(workspace(HYBRID)).filter(|folder| cpu_library(folder).1 >= 1)
}

pub fn tokens(run: &Value) -> Vec<&Value> {
    let rows = run["rows"].as_array().unwrap().iter();
    rows.filter(|row| row["tensor"] == "decode").collect()
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn each_cache_type_at_each_depth_has_a_row_with_its_bytes() {
    let flags = "--ggml stock --depth 300,0 --cache-type q8_0,F16";
    let run = decode(&workspace(""), flags, 0);
    let weights = run["model"]["token_bytes"].as_u64().unwrap();
    let wanted = [("f16", 256), ("q8_0", 136)].map(|own| [(own, 0), (own, 300)]);
    assert_eq!(tokens(&run).len(), 4);
    for (row, ((name, row_bytes), depth)) in tokens(&run).into_iter().zip(wanted.concat()) {
        assert!(row["cache_type"] == name && row["depth"] == depth, "{row}");
        // Four layers' keys and values, for the cells of the first token to those of the twelfth.
        assert_eq!(row["bytes"], weights + 4 * row_bytes * (2 * depth + 13));
    }
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn drafts_are_checked_after_a_rollback_and_set_against_a_single_token() {
    let windowed = workspace(&format!("{EXPERTS}architecture = 'gpt-oss'"));
    for folder in hybrid().into_iter().chain([windowed]) {
        let run = decode(&folder, "--ggml stock --draft 3 --batch 2 --depth 200", 0);
        assert_eq!(tokens(&run)[1]["draft"], 3);
        let logits = &run["decodes"][1]["logits"];
        assert!(
            logits["rolled_back"].as_f64().unwrap() < 8.0 * logits["control"].as_f64().unwrap()
        );
        assert!(run["decodes"][1]["profile"].is_object());
        folder.write("run.json", run.to_string());
        let (text, _) = folder.succeeds("report run.json");
        assert_says(&text, &["in tokens"]);
    }
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn a_build_that_keeps_only_the_latest_state_is_wrong_only_with_a_draft() {
    let Some(folder) = hybrid() else { return };
    plant_in("gated_delta_net", &folder, "latest", "node.params[0] = 1");
    let run = decode(&folder, "--ggml latest --draft 4", 1);
    let statuses = Vec::from_iter(tokens(&run).iter().map(|row| &row["status"]));
    assert_eq!(statuses, ["ok", "wrong"]);
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn a_recurrent_state_counts_among_the_bytes_and_other_is_broken_down() {
    let Some(folder) = hybrid() else { return };
    let run = divided(&folder, "--ggml stock --batch 2");
    let parts = run["rows"].as_array().unwrap().iter().skip(1);
    let bytes = |row: &Value| row["bytes"].as_u64().unwrap();
    let state = parts.clone().find(|row| row["tensor"] == "state").unwrap();
    // For two sequences and three layers: two square heads, and three inputs of 512 channels.
    assert_eq!(bytes(state), 2 * 3 * 4 * (2 * 128 * 128 + 3 * 512));
    assert_eq!(parts.map(bytes).sum::<u64>(), bytes(tokens(&run)[0]));
    let operations = run["decodes"][0]["profile"]["operations"]
        .as_array()
        .unwrap();
    for (name, part, steps) in [("GATED_DELTA_NET", "state", 3), ("SWIGLU", "other", 4)] {
        let is_it = |own: &&Value| own["name"] == name && own["part"] == part;
        assert!(operations.iter().find(is_it).unwrap()["steps"].as_u64() >= Some(steps));
    }
}

#[test]
fn a_cache_type_that_llama_cpp_lacks_is_refused() {
    let line = "decode m.gguf --ggml build --cache-type q4_K";
    Workspace::new().refuses(line, "possible values: f16, bf16");
}
