//! `--depth`: each layer's attention and recurrent state in `inspect`, `model` and `token`.

use serde_json::Value;

use crate::outputs::assert_says;
use crate::support::{Workspace, rows};

/// With a slice of each of these narrow models, as `NAME.gguf`.
fn with_models(folder: Workspace, names: &[&str]) -> Workspace {
    folder.write("narrow.toml", include_str!("../archs/narrow.toml"));
    for name in names {
        let layers = if *name == "gemma4" { 6 } else { 4 };
        folder.succeeds(&format!(
            "synth {name} --models narrow.toml --layers {layers} -o {name}.gguf"
        ));
    }
    folder
}

fn of_role<'a>(run: &'a Value, role: &str) -> Vec<&'a Value> {
    Vec::from_iter(rows(run).iter().filter(|row| row["role"] == role))
}

#[test]
fn inspect_gives_the_bytes_of_windows_caches_and_states() {
    let folder = with_models(Workspace::new(), &["qwen35", "gemma4", "deepseek2"]);
    for (line, expected) in [
        // 1,000 cells of 2 heads, each with a key and a value of 64.
        (
            "qwen35.gguf",
            "blk.3.attention at 999,f16,1000,256,1,512000,",
        ),
        (
            "qwen35.gguf --cache-type q8_0",
            "blk.3.attention at 999,q8_0,1000,256,1,272000,",
        ),
        // Two states of 128 by 128, and the last three values of 512 channels.
        ("qwen35.gguf", "blk.0.state at 999,f32,256,128,1,137216,"),
        ("gemma4.gguf", "blk.4.attention at 999,f16,16,256,1,8192,"),
        (
            "gemma4.gguf",
            "blk.5.attention at 999,f16,1000,256,1,512000,",
        ),
        // MLA stores no values.
        (
            "deepseek2.gguf",
            "blk.0.attention at 999,f16,1000,320,1,640000,",
        ),
    ] {
        let (csv, _) = folder.succeeds(&format!("inspect {line} --depth 999 --csv -"));
        assert!(csv.contains(expected), "{csv}");
    }
    let (summary, _) = folder.succeeds("inspect gemma4.gguf --depth 999");
    assert_says(
        &summary,
        &["4/2 heads of 64, window 16", "with the weights"],
    );
    assert!(!folder.succeeds("inspect gemma4.gguf").0.contains("heads"));
    folder.refuses("inspect gemma4.gguf --cache-type q8_0", "needs a --depth");
}

#[test]
fn a_cpu_without_a_build_skips_these_rows_and_says_why() {
    let folder = with_models(Workspace::new(), &["qwen35"]);
    let line = "model qwen35.gguf --device cpu --kernel scalar --tensor attention --tensor ssm_out";
    folder.refuses(line, "no tensor matches \"attention\"");
    let run = folder.measure(&format!("{line} --depth 64"));
    let tokens = of_role(&run, "token");
    assert_eq!(
        (&tokens[0]["status"], &tokens[0]["depth"]),
        (&"ok".into(), &Value::Null)
    );
    for row in [of_role(&run, "attention")[0], tokens[1]] {
        assert_eq!(
            (&row["status"], &row["depth"]),
            (&"skipped".into(), &64.into())
        );
        assert!(row["note"].as_str().unwrap().contains("--ggml"), "{row}");
    }
    assert!(of_role(&run, "state").is_empty());
}

/// Every form, at each cache and batch: all rows of `kernel` are right, and `token` reads the caches too.
fn every_form_is_right(folder: Workspace, flags: &str, [attends, updates, replays]: [&str; 3]) {
    let folder = with_models(folder, &["qwen35", "gemma4", "deepseek2"]);
    let flags = format!("{flags} --tensor attention --depth 1500");
    for (name, more, counts) in [
        (
            "qwen35",
            "--tensor state --batch 1,2 --draft 1,3",
            [4, 12, 4],
        ),
        ("gemma4", "--cache-type f16,q8_0", [12, 0, 2]),
        ("deepseek2", "--hot", [8, 0, 1]),
    ] {
        let run = folder.measure(&format!(
            "model {name}.gguf {flags} {more} --tensor ffn_up*"
        ));
        let right = |(role, kernel): (&str, &str)| {
            let mut own = of_role(&run, role);
            own.retain(|row| row["kernel"] == kernel && row["depth"] == 1500);
            assert!(own.iter().all(|row| row["status"] == "ok"), "{own:?}");
            own
        };
        let all = [
            ("attention", attends),
            ("state", updates),
            ("token", replays),
        ]
        .map(right);
        assert_eq!(all.each_ref().map(Vec::len), counts, "{name}");
        let bytes = |row: &Value| row["bytes"].as_u64().unwrap();
        let first = |row: &&&Value| {
            let keys = ["batch", "draft", "cache_type", "cache"];
            keys.iter().all(|key| row[key] == all[2][0][key])
        };
        let carried: u64 = all[..2]
            .iter()
            .flatten()
            .filter(first)
            .map(|row| bytes(row))
            .sum();
        assert_eq!(bytes(all[2][0]), bytes(of_role(&run, "token")[0]) + carried);
    }
}

/// Gemma's norm and residual get a right row of `kernel` in each layer, but only when they are named.
fn vector_runs_are_right(folder: Workspace, flags: &str, kernel: &str) {
    let folder = with_models(folder, &["gemma4"]);
    let line = format!("model gemma4.gguf {flags} --layers 1-2 --depth 0 --draft 1,3");
    let run = folder.measure(&format!("{line} --tensor vectors"));
    let is_right = |row: &&Value| row["kernel"] == kernel && row["status"] == "ok";
    assert_eq!(
        of_role(&run, "vectors")
            .into_iter()
            .filter(is_right)
            .count(),
        4
    );
    let run = folder.measure(&format!("{line} --tensor blk.1.* --no-token"));
    assert!(of_role(&run, "vectors").is_empty() && !of_role(&run, "attention").is_empty());
}

#[test]
#[ignore = "needs a build of llama.cpp in QGEMV_GGML"]
fn real_llama_cpp_is_right_on_every_form() {
    let build = std::env::var("QGEMV_GGML").unwrap();
    let flags = format!("--device cpu --threads 1 --kernel ggml --ggml {build}");
    every_form_is_right(Workspace::new(), &flags, ["ggml"; 3]);
    vector_runs_are_right(Workspace::new(), &flags, "ggml");
}

mod gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU of sm_90 or later"]
    fn the_rungs_are_right_on_every_form() {
        let flags = "--device cuda --kernel attend-early --kernel delta --kernel mma";
        every_form_is_right(Workspace::on_gpu(), flags, ["attend-early", "delta", "mma"]);
        let flags = "--device cuda --kernel attend-early --kernel vectors";
        vector_runs_are_right(Workspace::on_gpu(), flags, "vectors");
    }
}
