//! `synth`, and the catalogue that it reads.

use super::fixture::{ARRAY, Gguf, STRING, U32, array, string};
use super::hub::Hub;
use super::{TINY, Workspace};

const EXPERTS: &str = "experts = { stored = 8, used = 2 }\n";

/// The type of each GEMV of `file`, in file order.
fn types(folder: &Workspace, file: &str) -> String {
    let (csv, _) = folder.succeeds(&format!("inspect {file} --csv -"));
    let gemvs = csv.lines().filter(|line| line.ends_with("true"));
    gemvs
        .map(|line| line.split(',').nth(1).unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn a_slice_has_true_shapes_and_says_what_it_is() {
    let folder = Workspace::new();
    folder.succeeds("synth SmolLM2-135M --type Q4_0 --layers 1 -o m.gguf");
    let (summary, _) = folder.succeeds("inspect m.gguf");
    for part in [
        "smollm2-135m (1 of 30 layers)",
        "generated",
        "192x576",
        "576x1536",
        "49152x576",
    ] {
        assert!(summary.contains(part), "{summary}");
    }
}

#[test]
fn the_seed_alone_decides_the_weights() {
    let folder = Workspace::new();
    folder.write("c.toml", TINY);
    let file = |seed, threads| {
        let mut command = folder.command(&format!(
            "synth tiny --models c.toml --seed {seed} -o m.gguf"
        ));
        assert!(
            command
                .env("RAYON_NUM_THREADS", threads)
                .output()
                .unwrap()
                .status
                .success()
        );
        folder.read("m.gguf")
    };
    assert!(file(1, "1") == file(1, "3") && file(1, "1") != file(2, "1"));
    let tensors = super::fixture::tensors(&folder.path("m.gguf"));
    assert!(tensors["blk.0.ffn_up.weight"] != tensors["blk.1.ffn_up.weight"]);
}

#[test]
fn types_mix_and_fall_back_as_in_llama_cpp() {
    let folder = Workspace::new();
    for (extra, kind, expected, warning) in [
        (
            "",
            "q5_k",
            "q5_K q5_K q5_K q5_K q5_K q5_K q5_1 q5_K",
            "q5_1 takes the place of q5_K",
        ),
        (
            "",
            "q4_k_m",
            "q4_K q4_K q6_K q4_K q4_K q4_K q8_0 q6_K",
            "q8_0 takes the place of q6_K",
        ),
        (
            "",
            "iq2_s",
            "iq2_s iq2_s iq2_s iq2_s iq2_s iq2_s iq4_nl iq2_s",
            "iq4_nl takes the place of iq2_s",
        ),
        ("", "mxfp4", &["mxfp4"; 8].join(" "), ""),
        (
            EXPERTS,
            "mxfp4",
            "q8_0 q8_0 q8_0 q8_0 f32 mxfp4 mxfp4 mxfp4 q8_0",
            "",
        ),
    ] {
        folder.write("c.toml", [TINY, extra].concat());
        let (_, told) = folder.succeeds(&format!(
            "synth tiny --models c.toml --type {kind} --layers 1 -o m.gguf"
        ));
        assert_eq!(types(&folder, "m.gguf"), expected);
        assert!(
            told.contains(warning) && told.contains("warning") != warning.is_empty(),
            "{told}"
        );
    }
}

#[test]
fn mistakes_are_named_and_write_nothing() {
    let folder = Workspace::new();
    folder.write("c.toml", TINY);
    folder.refuses("synth llama2-7b -o m.gguf", "did you mean \"llama-2-7b\"?");
    folder.refuses(
        "synth llama-2-7b --type q4-0 -o m.gguf",
        "did you mean \"q4_0\"?",
    );
    folder.refuses(
        "synth llama-2-7b --type Q4_k --layers 33 -o m.gguf",
        "from 1 to 32",
    );
    folder.refuses("synth llama-2-7b -o gone/m.gguf", "no folder");
    folder.refuses("synth tiny --models c.toml -o c.toml", "is an input");
    assert!(!folder.path("m.gguf").exists());
}

#[test]
fn a_catalogue_saved_on_windows_replaces_a_model() {
    let folder = Workspace::new();
    folder.write(
        "c.toml",
        format!("\u{feff}{TINY}")
            .replace('\n', "\r\n")
            .replace("tiny", "llama-2-7b"),
    );
    folder.succeeds("synth llama-2-7b --models c.toml -o m.gguf");
    assert!(folder.succeeds("inspect m.gguf").0.contains("40x256"));
}

#[test]
fn a_bad_catalogue_is_named() {
    let folder = Workspace::new();
    for (text, cause) in [
        (
            TINY.replace("version = 1", ""),
            "must start with `version = 1`",
        ),
        (
            TINY.replace("version = 1", "version = 2\nnew = 1"),
            "it has version 2",
        ),
        (TINY.replace("= 96", "96"), "line 7"),
        (TINY.replace("ffn", "fnn"), "unknown field `fnn`"),
        (TINY.replace("= 96", "= 0"), "ffn is 0"),
        (TINY.replace("tiny", "../tiny"), "a name is letters"),
        (
            [TINY, &TINY.replace("version = 1", "")].concat(),
            "listed twice",
        ),
        (
            [TINY, &EXPERTS.replace('2', "9")].concat(),
            "experts.used is 9",
        ),
        (
            [TINY, "architecture = 'qwen3moe'"].concat(),
            "needs `experts`",
        ),
        (
            [TINY, "architecture = 'qwen'"].concat(),
            "unknown variant `qwen`",
        ),
        ([TINY, "architecture = 'gemma4'"].concat(), "needs `window`"),
        ([TINY, "dense_ffn = 64"].concat(), "llama has no dense_ffn"),
        ([TINY, "checkpoint = 'repo'"].concat(), "OWNER/REPO"),
        (
            [TINY, "gguf.q4_0 = 'm.gguf'"].concat(),
            "hf://OWNER/REPO/FILE",
        ),
    ] {
        folder.write("c.toml", text);
        folder.refuses("synth tiny --models c.toml -o m.gguf", cause);
    }
    folder.refuses(
        "synth tiny --models gone.toml -o m.gguf",
        "cannot read gone.toml",
    );
}

#[test]
#[ignore = "needs llama-quantize in QGEMV_LLAMA_QUANTIZE"]
fn mixes_equal_llama_quantize_and_keep_their_mark() {
    let folder = Workspace::new();
    let deep = |layers: &str| TINY.replace("layers = 2", layers);
    for (catalogue, kinds) in [
        (deep("layers = 30\ntied = true"), ["q4_k_m", "q5_k_m"]),
        (deep("layers = 80"), ["q4_k_m", "q8_0"]),
        (deep("layers = 9") + EXPERTS, ["q4_k_m", "mxfp4_moe"]),
        (
            deep("layers = 9") + &EXPERTS.replace('8', "4"),
            ["q4_k_m", "q8_0"],
        ),
    ] {
        folder.write("c.toml", &catalogue);
        folder.succeeds("synth tiny --models c.toml --type f16 -o f16.gguf");
        for kind in kinds {
            folder.llama_quantize("f16.gguf", "theirs.gguf", kind);
            let kind = kind.trim_end_matches("_moe");
            folder.succeeds(&format!(
                "synth tiny --models c.toml --type {kind} -o ours.gguf"
            ));
            let summary = |file| folder.succeeds(&format!("inspect {file}")).0;
            let listed = |file| {
                let (csv, _) = folder.succeeds(&format!("inspect {file} --csv -"));
                csv.lines()
                    .map(String::from)
                    .collect::<std::collections::BTreeSet<_>>()
            };
            assert_eq!(
                listed("ours.gguf"),
                listed("theirs.gguf"),
                "{kind} of {catalogue}"
            );
            assert!(summary("theirs.gguf").contains("generated"));
        }
    }
}

#[test]
fn each_architecture_has_its_own_tensors_and_norms_near_one() {
    let folder = Workspace::new();
    for (extra, own) in [
        ("rope_factors = true\n".to_owned(), "rope_freqs.weight"),
        ("architecture = 'qwen2'\n".into(), "blk.1.attn_k.bias"),
        (
            "architecture = 'qwen3'\n".into(),
            "blk.1.attn_q_norm.weight",
        ),
        (
            format!("architecture = 'gpt-oss'\n{EXPERTS}"),
            "blk.1.ffn_down_exps.bias",
        ),
    ] {
        folder.write("c.toml", [TINY, &extra].concat());
        folder.succeeds("synth tiny --models c.toml -o m.gguf");
        let tensors = super::fixture::tensors(&folder.path("m.gguf"));
        assert!(tensors.contains_key(own), "{own}");
        let norm: Vec<f32> = bytemuck::pod_collect_to_vec(&tensors["output_norm.weight"].1);
        assert!(norm.iter().all(|weight| (0.5..1.5).contains(weight)));
    }
}

#[test]
fn f8_matrices_have_scales_that_are_no_gemvs() {
    let folder = Workspace::new();
    folder.write("c.toml", [TINY, EXPERTS].concat());
    let gemvs = ["f16", "f8_e4m3"].map(|kind| {
        folder.succeeds(&format!(
            "synth tiny --models c.toml --type {kind} -o m.gguf"
        ));
        let (csv, _) = folder.succeeds("inspect m.gguf --csv -");
        let gemv = csv.lines().find(|line| line.starts_with("output.weight"));
        let mark = gemv.unwrap().rsplit(',').next().unwrap();
        csv.lines().filter(|line| line.ends_with(mark)).count()
    });
    assert_eq!(gemvs[0], gemvs[1]);
    let tensors = super::fixture::tensors_with_f8(&folder.path("m.gguf"));
    for (role, count) in [("output", 1), ("blk.1.attn_k", 1), ("blk.0.ffn_up_exps", 8)] {
        let scales: Vec<f32> = bytemuck::pod_collect_to_vec(&tensors[&format!("{role}.scale")].1);
        assert_eq!(scales.len(), count);
        // Weights of about 100 must come to 1 / sqrt(K).
        assert!(
            scales
                .iter()
                .all(|scale| (0.5..1.5).contains(&(scale * 1600.0)))
        );
    }
    assert!(!tensors.contains_key("token_embd.scale"));
    assert_eq!(
        tensors["token_embd.weight"].1.len(),
        2 * tensors["output.weight"].1.len()
    );
}

#[test]
fn a_limit_on_file_sizes_is_an_error_and_leaves_no_file() {
    let folder = Workspace::new();
    folder.write("tiny.toml", TINY);
    let line = "synth tiny --models tiny.toml --type q4_0 -o m.gguf";
    let command = folder.with_limit(line, libc::RLIMIT_FSIZE as _, 4096);
    let (_, error) = crate::support::exits(&mut command.into(), 2);
    assert!(error.contains("File too large"), "{error}");
    assert_eq!(std::fs::read_dir(folder.path("")).unwrap().count(), 1);
}

#[test]
fn a_share_of_a_slice_is_not_called_a_share_of_a_token() {
    let folder = Workspace::new();
    folder.write("tiny.toml", TINY);
    folder.succeeds("synth tiny --models tiny.toml --type q4_0 --layers 1 -o m.gguf");
    let line = "token m.gguf --kernel scalar --tensor *attn_q* --csv rows.csv";
    let (summary, _) = folder.succeeds(line);
    let said = summary + &String::from_utf8(folder.read("rows.csv")).unwrap();
    assert!(
        said.contains("% of the slice's bytes; only 1 of 2 layers"),
        "{said}"
    );
    assert!(!said.contains("% of a token's bytes"), "{said}");
}

/// Four layers, with a key for each layer and a tokenizer that makes the header `padding` longer.
fn original(padding: usize) -> Gguf {
    let counts = |counts: [u32; 4]| array(U32, 4, bytemuck::cast_slice(&counts));
    let header = Gguf::default()
        .key("general.architecture", STRING, &string("llama"))
        .key(
            "tokenizer.huggingface.json",
            STRING,
            &string(" ".repeat(padding)),
        )
        .count("llama.block_count", 4)
        .key(
            "llama.attention.head_count_kv",
            ARRAY,
            &counts([5, 6, 7, 8]),
        )
        .key(
            "llama.rope.dimension_sections",
            ARRAY,
            &counts([1, 2, 3, 0]),
        )
        .matrix("output.weight");
    (0..4).fold(header, |file, layer| {
        file.matrix(&format!("blk.{layer}.ffn_up.weight"))
    })
}

#[test]
fn a_copied_header_is_cut_with_its_keys_for_each_layer() {
    let folder = Workspace::new();
    let whole = original(0).bytes();
    // The header is enough, so the file may end where its tensors begin.
    folder.write("header.gguf", &whole[..whole.len() - 5 * 288]);
    folder.succeeds("synth --like header.gguf --layers 2 -o m.gguf");
    assert_eq!(types(&folder, "m.gguf"), "q4_0 q4_0 q4_0");
    let (summary, _) = folder.succeeds("inspect m.gguf");
    assert!(summary.contains("header (2 of 4 layers)") && summary.contains("generated"));
    let file = gguf_rs::get_gguf_container_array_size(folder.path("m.gguf").to_str().unwrap(), 9);
    let model = file.unwrap().decode().unwrap();
    let key = |key: &str| model.metadata()[&format!("llama.{key}")].to_string();
    assert_eq!(key("block_count"), "2");
    assert_eq!(key("attention.head_count_kv"), "[5,6]");
    assert_eq!(key("rope.dimension_sections"), "[1,2,3,0]");

    folder.succeeds("synth --like header.gguf --type q8_0 -o m.gguf");
    assert_eq!(types(&folder, "m.gguf"), ["q8_0"; 5].join(" "));
    folder.refuses(
        "synth --like header.gguf --layers 5 -o n.gguf",
        "from 1 to 4",
    );
    folder.refuses("synth --like header.gguf -o header.gguf", "is an input");
    folder.write(
        "odd.gguf",
        Gguf::default()
            .tensor("output.weight", 999, &[64, 8])
            .bytes(),
    );
    folder.refuses(
        "synth --like odd.gguf -o n.gguf",
        "its type is unknown (id 999)",
    );
}

#[test]
fn of_a_model_on_the_hub_only_the_header_is_downloaded() {
    const MIB: usize = 1 << 20;
    let (hub, folder) = Hub::start();
    let mut first = original(MIB).shard(0, 2).bytes();
    first.resize(9 * MIB, 0);
    let second = Gguf::default().shard(1, 2).matrix("blk.3.ffn_down.weight");
    let names = [1, 2].map(|number| format!("m-Q4_0-0000{number}-of-00002.gguf"));
    hub.add(&names[0], first);
    hub.add(&names[1], second.bytes());
    folder.succeeds("synth --like o/r:Q4_0 -o m.gguf");
    assert_eq!(types(&folder, "m.gguf"), ["q4_0"; 6].join(" "));
    let [first, second] = names;
    let expected = [(first.clone(), 0), (first, MIB), (second, 0)];
    assert_eq!(hub.state().downloads, expected);
    folder.refuses("synth --like o/r:Q8_0 -o n.gguf", "has no Q8_0");
}
