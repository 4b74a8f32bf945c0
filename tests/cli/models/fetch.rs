//! Ready files, and checkpoints that are quantized on the way.

use std::collections::BTreeMap;
use std::fs;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::fixture::{Gguf, tensors};
use super::hub::{Hub, commit};
use super::{TINY, Workspace};

type Weights = BTreeMap<String, (Vec<usize>, Vec<u8>)>;

fn ready() -> Gguf {
    Gguf::default()
        .matrix("blk.0.attn_q.weight")
        .matrix("blk.1.attn_q.weight")
}

/// The bf16 tensors of [`TINY`]. Rows shrink in turn to where f16 loses bits, and then to zero.
fn weights() -> Weights {
    let mut shapes = vec![
        ("model.embed_tokens".into(), vec![40, 256]),
        ("model.norm".into(), vec![256]),
        ("lm_head".into(), vec![40, 256]),
    ];
    for layer in 0..2 {
        let in_layer = [
            ("input_layernorm", vec![256]),
            ("self_attn.q_proj", vec![256, 256]),
            ("self_attn.k_proj", vec![128, 256]),
            ("self_attn.v_proj", vec![128, 256]),
            ("self_attn.o_proj", vec![256, 256]),
            ("post_attention_layernorm", vec![256]),
            ("mlp.gate_proj", vec![96, 256]),
            ("mlp.up_proj", vec![96, 256]),
            ("mlp.down_proj", vec![256, 96]),
        ];
        shapes
            .extend(in_layer.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let fill = |(name, shape): (String, Vec<usize>)| {
        let weight =
            |index: usize| (rng.f32() - 0.5) * [1.0, 1e-2, 1e-5, 1e-7, 0.0][index / 256 % 5];
        let weights = (0..shape.iter().product()).map(weight);
        let bytes = weights
            .flat_map(|weight| bf16::from_f32(weight).to_le_bytes())
            .collect();
        (name + ".weight", (shape, bytes))
    };
    shapes.into_iter().map(fill).collect()
}

fn safetensors(weights: &Weights) -> Vec<u8> {
    let views = weights.iter().map(|(name, (shape, bytes))| {
        (
            name,
            TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap(),
        )
    });
    safetensors::serialize(views, None).unwrap()
}

fn with_checkpoint() -> (Hub, Workspace) {
    let (hub, folder) = Hub::start();
    hub.add("model.safetensors", safetensors(&weights()));
    folder.write("c.toml", [TINY, "checkpoint = 'o/r'"].concat());
    (hub, folder)
}

#[test]
fn an_address_or_a_name_is_downloaded_once() {
    let (hub, folder) = Hub::start();
    hub.add("m.gguf", ready().bytes());
    folder.write("c.toml", [TINY, "gguf.IQ2_XS = 'hf://o/r/m.gguf'"].concat());
    assert!(
        folder
            .succeeds("inspect hf://o/r/m.gguf")
            .0
            .contains("2 GEMVs")
    );
    let (path, _) = folder.succeeds("fetch tiny --models c.toml --type iq2_xs");
    assert_eq!(
        path.trim_end(),
        folder
            .path(format!(
                "hf/hub/models--o--r/snapshots/{}/m.gguf",
                commit(0)
            ))
            .to_str()
            .unwrap()
    );
    folder.succeeds("fetch hf://o/r/m.gguf -o copy.gguf");
    assert_eq!(folder.read("copy.gguf"), ready().bytes());
    assert_eq!(hub.state().downloads.len(), 1);
    folder.refuses(
        &format!("fetch hf://o/r/m.gguf -o {}", path.trim_end()),
        "is an input",
    );
}

#[test]
fn shards_all_come_and_can_be_merged_or_sliced() {
    let (hub, folder) = Hub::start();
    hub.add("q/m-00001-of-00002.gguf", ready().shard(0, 2).bytes());
    hub.add(
        "q/m-00002-of-00002.gguf",
        Gguf::default().shard(1, 2).matrix("output.weight").bytes(),
    );
    let address = "hf://o/r/q/m-00002-of-00002.gguf";
    assert!(
        folder
            .succeeds(&format!("inspect {address}"))
            .0
            .contains("3 GEMVs")
    );

    folder.succeeds(&format!("fetch {address} -o whole.gguf"));
    let mut whole = tensors(&folder.path("whole.gguf"));
    let (slice, _) = folder.succeeds(&format!("fetch {address} --layers 1"));
    assert!(
        folder
            .succeeds(&format!("inspect {}", slice.trim_end()))
            .0
            .contains("(1 of 2 layers)")
    );
    assert!(
        ready()
            .bytes()
            .ends_with(&whole.remove("blk.1.attn_q.weight").unwrap().1)
    );
    assert_eq!(tensors(slice.trim_end().as_ref()), whole);
    folder.refuses(&format!("fetch {address} --layers 3"), "from 1 to 2");
}

#[test]
fn what_cannot_be_had_is_explained() {
    let (hub, folder) = Hub::start();
    hub.add("page.gguf", "<html>");
    folder.write("m.gguf", ready().bytes());
    for (line, cause) in [
        (
            "inspect hf://o/r/gone.gguf",
            "no such file or revision (404)",
        ),
        ("fetch hf://o/r/page.gguf", "HTML page"),
        ("fetch hf://o/r/config.json", "does not name a .gguf file"),
        ("inspect hf://o", "hf://OWNER/REPO/FILE"),
        ("inspect hf://o/r/../m.gguf", "hf://OWNER/REPO/FILE"),
        (
            &format!("inspect {}/m.gguf", folder.endpoint),
            "downloads only from hf://",
        ),
        ("inspect llama-2-7b", "qgemv synth llama-2-7b"),
        ("inspect smollm-135m", "did you mean \"smollm2-135m\"?"),
        ("inspect smollm2-135m --type q6_k", "only as q4_0, q8_0"),
        (
            "inspect m.gguf --type q8_0",
            "--type is for catalogue names",
        ),
    ] {
        folder.refuses(line, cause);
    }
}

#[test]
fn a_checkpoint_gets_llama_cpps_names_and_row_order() {
    let (_hub, folder) = with_checkpoint();
    folder.succeeds("fetch tiny --models c.toml --type f16 -o m.gguf");
    let (ours, theirs) = (tensors(&folder.path("m.gguf")), weights());
    assert_eq!(ours.len(), theirs.len());
    for (role, name, row, from) in [
        ("attn_q", "q_proj", 1, 32),
        ("attn_q", "q_proj", 2, 1),
        ("attn_k", "k_proj", 64 + 3, 64 + 33),
        ("attn_v", "v_proj", 1, 1),
    ] {
        let source =
            &theirs[&format!("model.layers.1.self_attn.{name}.weight")].1[512 * from..][..512];
        let as_f16 = |&bytes| f16::from_f32(bf16::from_le_bytes(bytes).to_f32()).to_le_bytes();
        let expected: Vec<_> = source.as_chunks().0.iter().flat_map(as_f16).collect();
        assert_eq!(
            ours[&format!("blk.1.{role}.weight")].1[512 * row..][..512],
            expected
        );
    }
}

#[test]
fn f8_weights_fill_their_range_and_their_scale_gives_the_checkpoint_back() {
    let (_hub, folder) = with_checkpoint();
    folder.succeeds("fetch tiny --models c.toml --type f8_e4m3 -o m.gguf");
    let (ours, theirs) = (
        super::fixture::tensors_with_f8(&folder.path("m.gguf")),
        weights(),
    );
    let codes = &ours["blk.1.attn_v.weight"].1;
    let scale: f32 = bytemuck::pod_read_unaligned(&ours["blk.1.attn_v.scale"].1);
    assert_eq!(codes.iter().map(|code| code & 0x7f).max(), Some(0x7e));
    let source = &theirs["model.layers.1.self_attn.v_proj.weight"].1;
    for (&code, &bytes) in codes.iter().zip(source.as_chunks().0) {
        let moved = f16::from_bits(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7);
        let wanted = bf16::from_le_bytes(bytes).to_f32();
        let error = (256.0 * moved.to_f32() * scale - wanted).abs();
        assert!(error <= wanted.abs() / 16.0 + scale / 1024.0, "{wanted}");
    }
}

#[test]
fn a_converted_checkpoint_is_cached_for_its_catalogue_entry() {
    let (hub, folder) = with_checkpoint();
    let (summary, _) = folder.succeeds("inspect tiny --models c.toml");
    assert!(
        summary.contains("the file's") && summary.contains("q4_0"),
        "{summary}"
    );
    hub.state().commits = Default::default();
    fs::remove_dir_all(folder.path("hf")).unwrap();
    assert_eq!(folder.succeeds("inspect tiny --models c.toml").0, summary);

    hub.add("model.safetensors", safetensors(&weights()));
    folder.write(
        "c.toml",
        [&TINY.replace("96", "128"), "checkpoint = 'o/r'"].concat(),
    );
    folder.refuses(
        "inspect tiny --models c.toml",
        "gate_proj.weight is [96, 256], not [128, 256]",
    );
    assert_eq!(fs::read_dir(folder.path("cache")).unwrap().count(), 1);
}

#[test]
fn a_sharded_checkpoint_gives_the_same_slice_from_fewer_files() {
    let line = "fetch tiny --models c.toml --layers 1 -o m.gguf";
    let (_hub, single) = with_checkpoint();
    single.succeeds(line);

    let (hub, folder) = with_checkpoint();
    hub.state().commits = Default::default();
    let file = |name: &str| {
        if name.contains("layers.1.") {
            "b"
        } else if name.contains("mlp") {
            "c"
        } else {
            "a"
        }
    };
    for shard in ["a", "b", "c"] {
        hub.add(
            shard,
            safetensors(
                &weights()
                    .into_iter()
                    .filter(|(name, _)| file(name) == shard)
                    .collect(),
            ),
        );
    }
    let weight_map: BTreeMap<_, _> = weights()
        .keys()
        .map(|name| (name.clone(), file(name)))
        .collect();
    hub.add(
        "model.safetensors.index.json",
        serde_json::json!({ "weight_map": weight_map }).to_string(),
    );
    folder.succeeds(line);
    assert!(folder.read("m.gguf") == single.read("m.gguf"));
    assert!(hub.state().downloads.iter().all(|(name, _)| name != "b"));
    assert!(
        folder
            .succeeds("inspect m.gguf")
            .0
            .contains("tiny (1 of 2 layers)")
    );
}

#[test]
#[ignore = "needs llama-quantize in QGEMV_LLAMA_QUANTIZE, and its build in QGEMV_GGML"]
fn blocks_equal_llama_quantize() {
    let (_hub, folder) = with_checkpoint();
    folder.succeeds("fetch tiny --models c.toml --type f16 -o f16.gguf");
    let build = format!(" --ggml {}", std::env::var("QGEMV_GGML").unwrap());
    for (kind, build) in [("q4_0", ""), ("q8_0", ""), ("q6_K", &build)] {
        folder.succeeds(&format!(
            "fetch tiny --models c.toml --type {kind} -o ours.gguf{build}"
        ));
        folder.llama_quantize("f16.gguf", "theirs.gguf", kind);
        let theirs = tensors(&folder.path("theirs.gguf"));
        for (name, ours) in tensors(&folder.path("ours.gguf")) {
            let is_q6_k_head = kind != "q8_0" && name == "output.weight";
            assert!(is_q6_k_head || ours == theirs[&name], "{name} in {kind}");
        }
    }
}
