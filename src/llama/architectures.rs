//! Which tensors llama.cpp's decode graphs multiply, how, and how often.
//!
//! The table follows llama.cpp's `src/models` and `LLM_TENSOR_INFOS` as of ggml 1.0. It holds only
//! the exceptions: any other matrix is multiplied once, so that a new architecture's bytes are not
//! left out.

use self::Layers::*;
use self::Steps::*;
use self::Usage::*;

/// What decoding a token does with a tensor.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    /// It is not multiplied.
    Never,
    /// `MUL_MAT`. The matrices of a 3-D tensor are all read, each with its own input.
    Once,
    Twice,
    /// Once in each pass of a looped model through its layer, except the first pass.
    InLaterPasses,
    /// Once in total, since each pass of a looped model multiplies a different part of the tensor.
    SplitAmongPasses,
    /// Once at each of a token's `Steps`, less the given number of times.
    At(Steps, usize),
    /// The output head if the model has no `output.weight`, and otherwise not multiplied.
    TiedHead,
    /// `MUL_MAT` on as many groups of its rows as this key says, each with its own input.
    Grouped(&'static str),
    /// `MUL_MAT_ID` on as many of its matrices as this key says.
    Experts(&'static str),
    /// `MUL_MAT_ID` on `expert_used_count` of its matrices, or on all of them if it has fewer.
    ExpertsOrAll,
    /// `MUL_MAT_ID` on one of its matrices.
    OneOfMany,
    /// A single expert, whose number ends the tensor's name. The first `expert_used_count` are counted.
    NumberedExpert,
}

/// The points in a token at which a looped model uses a tensor that all its layers share. The end
/// of each pass through the layers always counts as such a point.
#[derive(Clone, Copy, PartialEq)]
pub enum Steps {
    PassEnds,
    EveryLayer,
    AttentionLayers,
    /// Every layer that runs after the token's first attention layer.
    AfterAttention,
}

/// The layers to which a rule applies. Keys are those of the file's architecture.
#[derive(Clone, Copy)]
pub enum Layers {
    /// Every layer, and the tensors that are in none.
    All,
    First,
    From(u64),
    /// The last N layers, where N is the value of this key.
    Last(&'static str),
    /// The layers that draft later tokens, which are the last `nextn_predict_layers`.
    Drafts,
    /// The layers for which this key's array holds 0.
    ZeroIn(&'static str),
    /// The layers that also have a tensor of this role.
    With(&'static str),
    /// For a GLM-5.2 file with no `attention.indexer.types`: all but layers 0, 1, 2, 6, 10 and so on.
    GlmSharedIndexer,
}

/// Architectures, globs for a tensor's role or name, layers, and usage. Lists are separated by
/// spaces. The first rule that matches decides.
pub type Rule = (&'static str, &'static str, Layers, Usage);

pub const ANY: &str = "*";

pub const EXPERTS_USED: &str = "expert_used_count";

/// The architectures for which the table has been checked against what libllama multiplies. For any
/// other it is a guess. The test in `tests/libllama.rs` fails unless it runs exactly these.
pub const CONFIRMED: &str = "\
    afmoe arcee arctic baichuan bailingmoe bailingmoe2 bailingmoe3 beam bloom chatglm clover_moe \
    codeshell cogvlm cohere2 cohere2moe command-r dbrx deci deepseek deepseek2 deepseek32 \
    deepseek4 deepseek41 domynedge dots1 dots3note dream ernie4_5 ernie4_5-moe exaone exaone-moe \
    exaone4 falcon falcon-h1 flint gemma gemma2 gemma3 gemma4 glm-dsa glm4 glm4moe glm5-next \
    gpt-oss gpt2 gptneox granite granite_swa granitehybrid granitemoe grok grovemoe hrm_text \
    hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 hy_v4 inkling2 internlm2 jais jais2 jamba \
    k2-horizon kimi-k3 kimi-k31 kimi-linear kolibri1 laguna lfm2 lfm2moe lfm3 limite llada \
    llada-moe llama llama4 maincoder maion-coder mamba mamba2 maple mellum metis16 mimo2 minicpm \
    minicpm3 minimax-01 minimax-m2 minimax-m3 mistral-large4 mistral3 mistral4 moshi mpt \
    muse-glimmer muse-spark nanbeige nemotron nemotron_h nemotron_h_moe olmo olmo2 olmoe openelm \
    orion paddleocr pangu-embedded phi2 phi3 phimoe plamo plamo2 plamo3 pockettts qwen qwen2 \
    qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3tts qwen3vl qwen3vlmoe \
    qwen4exp refact ricursive rnd1 seed_oss smallthinker smollm3 spark2_5 stablelm starcoder \
    starcoder2 talkie xing4_0 xverse zaya1 zonos3";

/// Architectures whose files may announce draft layers and lack them. Their last layers are then
/// ordinary ones, which llama.cpp tells by the absence of `nextn.eh_proj`.
pub const DRAFTS_MAY_BE_ABSENT: &str = "deepseek4 deepseek41";

/// Keys that count layers from the end, so that a slice of the first layers has fewer of them.
pub const COUNTED_FROM_THE_END: [&str; 2] = ["nextn_predict_layers", "attention.shared_kv_layers"];

/// Tensors in no layer that hold a part for each layer, and the axis along which those parts lie.
pub const SIDE_BY_SIDE: [(&str, usize); 2] = [
    ("per_layer_token_embd.weight", 0),
    ("per_layer_model_proj.weight", 1),
];

/// Architectures that multiply the embedding by the square root of its width.
pub const SCALED_EMBEDDING: &str = "gemma gemma2 gemma3 gemma3n gemma4";

/// Architectures that do not divide attention's scores by the square root of the head size.
pub const UNSCALED_SCORES: &str = "gemma3n gemma4";

/// Whether `name` is in a list that is separated by spaces.
pub fn lists(list: &str, name: &str) -> bool {
    list.split(' ').any(|listed| listed == name)
}

const ENCODERS: &str = "bert modern-bert neo-bert eurobert nomic-bert nomic-bert-moe jina-bert-v2 \
                        jina-bert-v3 gemma-embedding gemma-embedding2 llama-embed t5encoder clef \
                        vllm-decision2";

#[rustfmt::skip]
pub const RULES: &[Rule] = &[
    // The head. Encoders have none, and an EAGLE draft borrows that of its target.
    (ENCODERS,           "output token_embd",                                      All, Never),
    ("eagle3",           "token_embd",                                             All, Never),
    (ANY,                "token_embd",                                             All, TiedHead),

    // Layers that draft later tokens, which plain decoding skips, unless they are the whole model.
    ("gemma4-assistant", "nextn.pre_projection nextn.post_projection",             All, Once),
    (ANY,                "nextn.* mtp.*",                                          All, Never),
    (ANY,                "*",                                                   Drafts, Never),

    // Networks that run on a prompt, an image, a sound or a pooled output, and not on each token.
    (ANY,                "enc.* v.* a.* s.* mm.* resampler.* vis_*",               All, Never),
    ("qwen35",           "cls.output",                                             All, Once),
    (ANY,                "cls cls.* dense_2 dense_3 decision.*",                   All, Never),
    ("clef",             "dec.*",                                                  All, Never),
    ("eagle3 dflash",    "fc",                                                     All, Never),

    // Granite Switch holds its adapters side by side, and a token picks one.
    ("graniteswitch",    "*.lora_a *.lora_b",                                      All, OneOfMany),
    (ANY,                "*.bias *.scale *.input_scale *.lora_a *.lora_b",         All, Never),

    // Tables, filters and element-wise factors, which can have two dimensions or more.
    ("kokoro",           "token_embd_proj",                                        All, Once),
    (ANY,                "*token_embd* *pos_embd* *_embd *_embedding token_types", All, Never),
    (ANY,                "masked_embd* *rope_* *_rel_b *_ape *tid2eid d2t",        All, Never),
    (ANY,                "markov_w1 selector_predecessor selector_successor",      All, Never),
    (ANY,                "*conv1d* shortconv.conv *_base ssm_a ssm_d",             All, Never),
    (ANY,                "*_conv *_clip *_bias *_res_query loop_msg_query",        All, Never),
    (ANY,                "engram_gate depth_mem_stream_gate",                      All, Never),
    (ANY,                "*norm* *_scale *_score attn_sinks exp_probs_b* ffn.act", All, Never),
    (ANY,                "*_lerp* time_mix_first time_mix_decay time_mix_ln",      All, Never),
    (ANY,                "time_mix_?0 time_mix_?_? hrm.z_l_init",                  All, Never),

    // Layers that reuse another layer's keys and values, selection of tokens, or value residual.
    ("gemma3n",          "attn_k attn_v",                                     From(20), Never),
    ("gemma4",           "attn_k attn_v",           Last("attention.shared_kv_layers"), Never),
    ("deepseek32",       "indexer*",                                               All, Once),
    (ANY,                "indexer*",                 ZeroIn("attention.indexer.types"), Never),
    ("glm-dsa",          "indexer*",                                  GlmSharedIndexer, Never),
    ("qwen4exp",         "indexer*",               ZeroIn("attention.compress_ratios"), Never),
    ("rwkv7 arwkv7",     "time_mix_v1 time_mix_v2",                              First, Never),

    // Tensors that llama.cpp loads and does not use, most of them in favour of another form.
    (ANY,                "attn_kv_b",                                 With("attn_k_b"), Never),
    ("qwen3next",         "ssm_in",                                   With("attn_qkv"), Never),
    ("hy_v3 mimo2",       "ffn_gate ffn_up ffn_down",             With("ffn_gate_inp"), Never),
    ("refact",           "ffn_gate_inp *_exps *_shexp",                            All, Never),

    // Tensors that join the passes of a looped model. Nothing uses the results of Metis's last
    // step, so its graph leaves them out, and its first step has no history.
    ("inkling2_loop",    "loop_*",                                                 All, InLaterPasses),
    ("metis16",          "hc_*",                                                   All, SplitAmongPasses),
    ("metis16",           "cont_* depth_mem_route_diff",                           All, At(PassEnds, 1)),
    ("metis16",           "depth_mem_*_write depth_mem_key depth_mem_value",       All, At(AttentionLayers, 1)),
    ("metis16",           "depth_mem_query depth_mem_out",                         All, At(AfterAttention, 0)),
    ("metis16",           "depth_mem_route_retr",                                  All, At(AfterAttention, 1)),
    ("metis16",           "depth_mem_route_state",                                 All, At(EveryLayer, 1)),
    ("metis16",           "depth_mem_route_hist",                                  All, At(EveryLayer, 2)),

    ("gemma3n",          "altup_router",                                           All, Twice),
    (ANY,                "attn_output_a",       All, Grouped("attention.output_group_count")),
    (ANY,                "*_chexps",                                               All, ExpertsOrAll),
    (ANY,                "attn_v_exps",    All, Experts("attention.value_expert_used_count")),
    (ANY,                "*_exps",                                                 All, Experts(EXPERTS_USED)),
    (ANY,                "ffn_gate.[0-9]* ffn_up.[0-9]* ffn_down.[0-9]*",          All, NumberedExpert),
];

/// Architectures whose layers run more than once for a token.
pub const LOOPS: &[(&str, Looping)] = &[
    ("nanbeige", Looping::Whole("num_loops")),
    ("metis16", Looping::Whole("metis.pass_count")),
    ("kokoro", Looping::Whole("block_count")),
    (
        "inkling2_loop",
        Looping::Core {
            start: "loop.start",
            end: "loop.end",
            times: "loop.count",
        },
    ),
    (
        "hrm_text",
        Looping::TwoStacks {
            layers: "hrm.layers_per_stack",
            inner: "hrm.l_cycles",
            outer: "hrm.h_cycles",
        },
    ),
];

/// How a model repeats its layers. Each field is the GGUF key that holds the number.
#[derive(Clone, Copy)]
pub enum Looping {
    /// All the layers, this many times.
    Whole(&'static str),
    /// The layers from `start` up to `end` this many times, and those around them once.
    Core {
        start: &'static str,
        end: &'static str,
        times: &'static str,
    },
    /// `outer` times: the first `layers` layers `inner` times, and then the others once.
    TwoStacks {
        layers: &'static str,
        inner: &'static str,
        outer: &'static str,
    },
}

/// GGUF files that hold no language model: values of `general.type` or `general.architecture`, and
/// what such a file is.
#[rustfmt::skip]
pub const NOT_MODELS: &[(&str, &str)] = &[
    ("imatrix",          "an importance matrix: statistics for llama-quantize"),
    ("adapter",          "a LoRA adapter"),
    ("controlvector",    "a control vector"),
    ("mmproj clip",      "a vision or audio projector (mmproj)"),
    ("wavtokenizer-dec", "a vocoder"),
    ("flux sd1 sdxl sd3 aura hidream cosmos ltxv hyvid wan lumina2 qwen_image",
                         "an image or video diffusion network"),
];
