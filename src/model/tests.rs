mod libllama;

use super::gguf::{self, Planned, Value};
use super::*;
use crate::quant::{F16, Q4_0, Q4_K, Q8_0, Types};

/// Metadata keys, without the architecture's prefix, and their values.
type Keys<'a> = &'a [(&'a str, &'a [u32])];

/// Opens a file of generated q8_0 tensors.
fn model(architecture: &str, keys: Keys, tensors: &[(&str, &[usize])]) -> Model {
    let mut metadata = vec![("general.architecture", Value::text(architecture))];
    let names = Vec::from_iter(keys.iter().map(|(key, _)| format!("{architecture}.{key}")));
    metadata.extend(names.iter().zip(keys).map(|(name, (_, values))| {
        // An array of u32, whose length takes two words.
        let words = [&[9, 4, values.len() as u32, 0], *values].concat();
        (name.as_str(), Value(bytemuck::cast_slice(&words).into()))
    }));
    let plan = |&(name, dims): &(&str, &[usize])| Planned::new(name.into(), dims.into(), &Q8_0);
    let tensors = tensors.iter().map(plan).collect_vec();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    gguf::write(&mut file, &metadata, &tensors, |tensor, out| {
        Ok(out.write_all(&Q8_0.generate(tensor.bytes, 0))?)
    })
    .unwrap();
    let model = Model::open(file.path(), &Types::default()).unwrap();
    // The map outlives the file.
    model.check_files().unwrap();
    model
}

/// A model of matrices with these names, less `.weight`, in alphabetical order.
fn sorted_model(architecture: &str, keys: Keys, names: &str) -> Model {
    let names = names
        .split_whitespace()
        .map(|name| format!("{name}.weight"));
    let names = names.sorted().dedup().collect_vec();
    let tensors = Vec::from_iter(names.iter().map(|name| (&**name, &[32, 2][..])));
    model(architecture, keys, &tensors)
}

fn gemv_names(model: &Model) -> String {
    let tensors = in_token_order(&model.gemvs());
    (tensors.iter().map(|t| t.name.replace(".weight", ""))).join(" ")
}

fn weights(product: &Product) -> Vec<f32> {
    let format = product.shape.format;
    let mut weights = vec![0.0; product.weights.len() / format.block_bytes * format.block_len];
    format.decode(&product.weights, &mut weights);
    weights
}

#[test]
fn gemvs_come_in_decode_order_with_their_links() {
    let order = "blk.2.attn_q blk.2.attn_k blk.2.attn_v blk.2.attn_output blk.2.ffn_gate \
                 blk.2.ffn_up blk.2.ffn_down blk.10.ffn_gate_inp blk.10.ffn_gate_exps \
                 blk.10.ffn_up_exps blk.10.ffn_down_exps blk.10.ffn_gate_shexp \
                 blk.10.ffn_up_shexp blk.10.ffn_down_shexp blk.11.ffn_gate blk.12.ffn_up output";
    let model = sorted_model("llama", &[], &format!("{order} token_embd"));
    assert_eq!(gemv_names(&model), order);
    let mark = |pair: &[&Tensor]| match pair[1].link(pair[0]) {
        Link::Follows => '.',
        Link::SharesX => 'x',
        Link::Gated => 'g',
    };
    assert_eq!(
        model.gemvs().windows(2).map(mark).collect::<String>(),
        "xx..g...g..g...."
    );
}

#[test]
fn the_embedding_is_the_head_when_there_is_no_other() {
    let model = sorted_model("llama", &[], "token_embd blk.0.attn_q");
    assert_eq!(gemv_names(&model), "blk.0.attn_q token_embd");
    assert_eq!(model.gemvs()[1].role, "output");
}

/// Asserts that a model with the tensors of `token` and `unused` multiplies exactly `token`, in order.
#[track_caller]
fn runs(architecture: &str, keys: Keys, token: &str, unused: &str) {
    let model = sorted_model(architecture, keys, &format!("{token} {unused}"));
    assert_eq!(gemv_names(&model), token);
    assert_eq!(model.token_bytes(), 68 * token.split(' ').count() as u64);
}

#[test]
fn tables_other_networks_and_draft_layers_are_not_multiplied() {
    runs(
        "new",
        &[("block_count", &[2]), ("nextn_predict_layers", &[1])],
        "blk.0.ssm_in blk.0.ssm_dt blk.0.time_mix_decay_w1 blk.0.brand_new",
        "position_embd token_types per_layer_token_embd blk.0.ssm_conv1d blk.0.ssm_a \
         blk.0.shortconv.conv blk.0.attn_q_norm blk.0.time_mix_first blk.0.time_mix_r_k \
         enc.blk.0.attn_q blk.0.nextn.eh_proj v.blk.0.attn_k mm.0 blk.1.attn_q mtp.fc \
         mtp.layers.0.attn_q blk.0.vis_up cls.output dense_2",
    );
    let decoder = "dec.blk.0.cross_attn_q dec.blk.0.cross_attn_k token_embd";
    runs("t5", &[], decoder, "enc.blk.0.attn_q dec.blk.0.attn_rel_b");
}

#[test]
fn draft_layers_that_are_announced_and_absent_take_no_other_layer_s_place() {
    let keys: Keys = &[("block_count", &[2]), ("nextn_predict_layers", &[1])];
    runs("deepseek4", keys, "blk.0.attn_q blk.1.attn_q", "");
    runs(
        "deepseek4",
        keys,
        "blk.0.attn_q",
        "blk.1.attn_q blk.1.nextn.eh_proj",
    );
}

#[test]
fn encoders_and_drafts_have_heads_of_their_own_kind() {
    runs("bert", &[], "blk.0.attn_q", "token_embd cls");
    runs("llama-embed", &[], "blk.0.attn_q", "token_embd output");
    runs("clef", &[], "blk.0.attn_q", "output dec.blk.0.attn_q");
    runs("eagle3", &[], "blk.0.attn_q", "token_embd fc");
    runs(
        "dflash",
        &[],
        "blk.0.attn_q token_embd markov_w2",
        "markov_w1",
    );
    runs(
        "gemma4-assistant",
        &[("block_count", &[1]), ("nextn_predict_layers", &[1])],
        "nextn.pre_projection blk.0.attn_q token_embd nextn.post_projection",
        "masked_embd_centroids",
    );
}

#[test]
fn a_layer_that_shares_anothers_result_does_not_compute_it() {
    let shared: Keys = &[("block_count", &[2]), ("attention.shared_kv_layers", &[1])];
    runs(
        "gemma4",
        shared,
        "blk.0.attn_k blk.1.attn_q",
        "blk.1.attn_k blk.1.attn_v",
    );
    runs(
        "gemma3n",
        &[],
        "blk.19.attn_v blk.20.attn_q",
        "blk.20.attn_v",
    );
    runs("rwkv7", &[], "blk.1.time_mix_v1", "blk.0.time_mix_v1");
    runs(
        "deepseek2",
        &[],
        "blk.0.attn_k_b blk.1.attn_kv_b",
        "blk.0.attn_kv_b",
    );

    let (second, third) = ("blk.2.indexer.proj", "blk.3.indexer.proj");
    let (long, listed) = (("context_length", &[1 << 20][..]), &[1, 1, 0, 1][..]);
    runs("glm-dsa", &[], &format!("{second} {third}"), "");
    runs("glm-dsa", &[long], second, third);
    runs(
        "glm-dsa",
        &[long, ("attention.indexer.types", listed)],
        third,
        second,
    );
    runs(
        "qwen4exp",
        &[("attention.compress_ratios", listed)],
        third,
        second,
    );
}

#[test]
fn a_tensor_counts_as_often_as_it_is_multiplied() {
    let (low, high) = ("blk.0.attn_q blk.0.ffn_up", "blk.1.attn_q");
    let twice = format!("{low} {high} {low} {high} output");
    runs("nanbeige", &[("num_loops", &[2])], &twice, "");
    let cycles: Keys = &[
        ("hrm.layers_per_stack", &[1]),
        ("hrm.l_cycles", &[2]),
        ("hrm.h_cycles", &[2]),
    ];
    runs(
        "hrm_text",
        cycles,
        &format!("{low} {low} {high} {low} {low} {high} output"),
        "",
    );
    let core: Keys = &[
        ("loop.start", &[1]),
        ("loop.end", &[2]),
        ("loop.count", &[3]),
    ];
    let again = "blk.1.attn_q blk.1.loop_q_ctrl_down";
    let looped = format!("blk.0.attn_q blk.1.attn_q {again} {again} blk.2.attn_q output");
    runs("inkling2_loop", core, &looped, "blk.1.loop_msg_query");
    let routed = "altup_proj blk.0.altup_router blk.0.altup_router altup_unembd_proj output";
    runs("gemma3n", &[], routed, "");
}

#[test]
fn experts_in_tensors_of_their_own_count_as_many_as_are_used() {
    let (used, unused) = (
        "blk.0.ffn_up.0 blk.0.ffn_up.1",
        "blk.0.ffn_up.2 blk.0.ffn_up.10",
    );
    runs("llama", &[("expert_used_count", &[2])], used, unused);
    let unsaid = sorted_model("llama", &[], used);
    assert!(unsaid.gemvs().iter().all(|t| t.read_bytes().is_none()));
}

#[test]
fn groups_chunks_and_adapters_read_their_own_number_of_matrices() {
    let keys: Keys = &[
        ("expert_used_count", &[8]),
        ("attention.output_group_count", &[4]),
    ];
    // The rows of a matrix, the matrices that a token reads, and those that are stored.
    let read = |architecture, name: &str, dims: &[usize]| {
        let model = model(architecture, keys, &[(&format!("blk.0.{name}"), dims)]);
        let shape = model.gemvs()[0].product(0).unwrap().shape;
        [shape.rows, shape.used(), shape.stored()]
    };
    let (grouped, chunked) = ("attn_output_a.weight", "ffn_up_chexps.weight");
    assert_eq!(read("deepseek4", grouped, &[32, 24]), [6, 4, 4]);
    assert_eq!(read("grovemoe", chunked, &[32, 2, 4]), [2, 4, 4]);
    assert_eq!(read("grovemoe", chunked, &[32, 2, 16]), [2, 8, 16]);
    let adapter = "attn_q.lora_a";
    assert_eq!(read("graniteswitch", adapter, &[32, 2, 5]), [2, 1, 5]);
}

#[test]
fn experts_are_routed_and_heads_all_read() {
    let stack = &[32, 4, 8][..];
    let tensors = [
        ("blk.0.attn_k_b.weight", stack),
        ("blk.0.ffn_up_exps.weight", stack),
        ("blk.0.ffn_down_exps.weight", stack),
        ("blk.0.ffn_down_exps.bias", &[32, 8]),
    ];
    let routed = model("llama", &[("expert_used_count", &[2])], &tensors);
    let products = Vec::from_iter(routed.gemvs().iter().map(|t| t.product(7).unwrap()));
    let experts = products.iter().flat_map(|product| product.shape.experts);
    itertools::assert_equal(
        experts.map(|e| (e.stored, e.used, e.own_x, e.routed)),
        [(8, 8, true, false), (8, 2, false, true), (8, 2, true, true)],
    );
    assert_eq!(products[1].chosen, products[2].chosen);
    assert_eq!(routed.token_bytes(), (8 + 2 + 2) * 4 * 34);

    let unsaid = &model("llama", &[], &tensors).tensors[1];
    assert!(unsaid.shape().unwrap_err().contains("expert_used_count"));
    assert_eq!(unsaid.read_bytes(), None);
}

#[test]
fn requantized_weights_stay_near_the_originals() {
    let original = model("llama", &[], &[("blk.0.attn_q.weight", &[96, 100])]);
    let before = weights(&original.tensors[0].product(0).unwrap());
    for (format, bound) in [(&Q8_0, 0.0), (&F16, 1e-4), (&Q4_0, 1e-2)] {
        let model = original.requantized(format).unwrap();
        let product = model.tensors[0].product(0).unwrap();
        assert_eq!(Ok(product.shape), model.tensors[0].shape());
        assert_eq!(model.token_bytes(), format.row_bytes(9600) as u64);
        assert_eq!(product.shape.format, format);
        let mut pairs = weights(&product).into_iter().zip(&before);
        assert!(pairs.all(|(new, old)| (new - old).abs() <= bound));
    }
    let error = original.requantized(&Q4_K).err().unwrap().to_string();
    assert!(error.contains("only to q4_0, q8_0, f16"), "{error}");
}

#[test]
fn a_row_that_is_not_whole_blocks_is_skipped_when_requantized() {
    let model = Model::generated(&[(4, 48)], &[&F16])
        .unwrap()
        .requantized(&Q4_0)
        .unwrap();
    assert!(model.tensors[0].shape().unwrap_err().contains("K = 48"));
    assert!(model.tensors[0].product(0).is_err());
}

#[test]
fn generated_models_are_labelled_seeded_and_bounded() {
    let model = Model::generated(&[(3, 256), (3, 256)], &[&Q4_0, &Q4_K]).unwrap();
    assert_eq!(
        (model.weights, gemv_names(&model)),
        (Weights::Generated, "3x256 3x256".into())
    );
    let bytes = |seed| model.tensors[1].product(seed).unwrap().weights.to_vec();
    assert_eq!(bytes(1), bytes(1));
    assert_ne!(bytes(1), bytes(2));
    for (shape, cause) in [
        ((8, 576), "not a multiple of q4_K's block size, 256"),
        ((0, 256), "must be from 1"),
        ((usize::MAX, 256), "must be from 1"),
        ((1 << 30, 1 << 30), "the limit is 64"),
    ] {
        let error = format!("{:#}", Model::generated(&[shape], &[&Q4_K]).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_mixer_comes_between_its_inputs_and_its_output_projection() {
    let narrow = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/archs/narrow.toml");
    let catalogue = super::Catalogue::load(&[narrow.into()]).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let destination = crate::files::Destination::check(file.path(), &[]).unwrap();
    for (name, layer, expected) in [
        (
            "qwen35",
            2,
            ["blk.2.ssm_alpha.weight", "blk.2.ssm_out.weight"],
        ),
        (
            "qwen35",
            3,
            ["blk.3.attn_v.weight", "blk.3.attn_output.weight"],
        ),
        (
            "deepseek2",
            1,
            ["blk.1.attn_k_b.weight", "blk.1.attn_v_b.weight"],
        ),
    ] {
        let plan = catalogue.find(name).unwrap().plan().cut(Some(4)).unwrap();
        super::synth(plan, None, 0, &destination, &crate::support::Silent).unwrap();
        let model = super::Model::open(file.path(), &Default::default()).unwrap();
        let tensors = super::in_token_order(&model.gemvs());
        let place = model.mixers[layer].places(&tensors)[0];
        assert_eq!([&tensors[place - 1].name, &tensors[place].name], expected);
    }
}
