//! Which tensors llama.cpp's decode graphs multiply, how, and how often.
//!
//! The table follows llama.cpp's `src/models` and `LLM_TENSOR_INFOS` as of ggml 0.26. It holds only
//! the exceptions: any other matrix is multiplied once, so that a new architecture's bytes are not
//! left out.

use self::Layers::*;
use self::Usage::*;

/// What decoding a token does with a tensor.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    /// It is not multiplied.
    Never,
    /// `MUL_MAT`. The matrices of a 3-D tensor are all read, each with its own input.
    Once,
    Twice,
    /// It is the head where the model has no `output.weight`, and otherwise not multiplied.
    TiedHead,
    /// `MUL_MAT` on as many groups of its rows as this key says, each with its own input.
    Grouped(&'static str),
    /// `MUL_MAT_ID` on `expert_used_count` of its matrices.
    Experts,
    /// The same, or on all of them if it has fewer.
    ExpertsOrAll,
    /// `MUL_MAT_ID` on one of its matrices.
    OneOfMany,
    /// It is one expert, whose number ends its name. The first `expert_used_count` are counted.
    NumberedExpert,
}

/// The layers to which a rule applies. Keys are those of the file's architecture.
#[derive(Clone, Copy)]
pub enum Layers {
    /// Every layer, and the tensors that are in none.
    All,
    First,
    From(u64),
    /// As many at the end as this key says.
    Last(&'static str),
    /// Those for which this key's array holds 0.
    ZeroIn(&'static str),
    /// Those that also have a tensor of this role.
    With(&'static str),
    /// Where a GLM-5.2 file does not list them: all but layers 0, 1, 2, 6, 10 and so on.
    GlmSharedIndexer,
}

/// Architectures, globs for a tensor's role or name, layers, and usage. Lists are separated by
/// spaces. The first rule that matches decides.
pub type Rule = (&'static str, &'static str, Layers, Usage);

pub const ANY: &str = "*";

const ENCODERS: &str = "bert modern-bert neo-bert eurobert nomic-bert nomic-bert-moe jina-bert-v2 \
                        jina-bert-v3 gemma-embedding llama-embed t5encoder clef";

#[rustfmt::skip]
pub const RULES: &[Rule] = &[
    // The head. Encoders have none, and an EAGLE draft borrows that of its target.
    (ENCODERS,           "output token_embd",                                      All, Never),
    ("eagle3",           "token_embd",                                             All, Never),
    (ANY,                "token_embd",                                             All, TiedHead),

    // Layers that draft later tokens, which plain decoding skips, unless they are the whole model.
    ("gemma4-assistant", "nextn.pre_projection nextn.post_projection",             All, Once),
    (ANY,                "nextn.* mtp.*",                                          All, Never),
    (ANY,                "*",                             Last("nextn_predict_layers"), Never),

    // Networks that run on a prompt, an image, a sound or a pooled output, and not on each token.
    (ANY,                "enc.* v.* a.* s.* mm.* resampler.* vis_*",               All, Never),
    (ANY,                "cls cls.* dense_2 dense_3 decision.*",                   All, Never),
    ("clef",             "dec.*",                                                  All, Never),
    ("eagle3 dflash",    "fc",                                                     All, Never),

    // Granite Switch holds its adapters side by side, and a token picks one.
    ("graniteswitch",    "*.lora_a *.lora_b",                                      All, OneOfMany),
    (ANY,                "*.bias *.scale *.input_scale *.lora_a *.lora_b",         All, Never),

    // Tables, filters and element-wise factors, which can have two dimensions or more.
    (ANY,                "*token_embd* position_embd *pos_embd* token_types",      All, Never),
    (ANY,                "masked_embd* *rope_* *_rel_b *_ape *tid2eid d2t",        All, Never),
    (ANY,                "markov_w1 selector_predecessor selector_successor",      All, Never),
    (ANY,                "*conv1d* shortconv.conv *_base ssm_a ssm_d",             All, Never),
    (ANY,                "*norm* *_scale *_score attn_sinks exp_probs_b* ffn.act", All, Never),
    (ANY,                "*_lerp* time_mix_first time_mix_decay time_mix_ln",      All, Never),
    (ANY,                "time_mix_?0 time_mix_?_? hrm.z_l_init",                  All, Never),

    // Layers that take another's keys and values, selection of tokens, or value residual.
    ("gemma3n",          "attn_k attn_v",                                     From(20), Never),
    ("gemma4",           "attn_k attn_v",           Last("attention.shared_kv_layers"), Never),
    (ANY,                "indexer*",                 ZeroIn("attention.indexer.types"), Never),
    ("glm-dsa",          "indexer*",                                  GlmSharedIndexer, Never),
    ("qwen4exp",         "indexer*",               ZeroIn("attention.compress_ratios"), Never),
    ("rwkv7 arwkv7",     "time_mix_v1 time_mix_v2",                              First, Never),
    // Some MLA files hold this matrix both whole and split by head.
    (ANY,                "attn_kv_b",                                 With("attn_k_b"), Never),

    ("gemma3n",          "altup_router",                                           All, Twice),
    (ANY,                "attn_output_a",       All, Grouped("attention.output_group_count")),
    (ANY,                "*_chexps",                                               All, ExpertsOrAll),
    (ANY,                "*_exps",                                                 All, Experts),
    (ANY,                "ffn_gate.[0-9]* ffn_up.[0-9]* ffn_down.[0-9]*",          All, NumberedExpert),
];

/// Architectures whose layers run more than once for a token.
pub const LOOPS: &[(&str, Looping)] = &[
    ("nanbeige", Looping::Whole("num_loops")),
    (
        "hrm_text",
        Looping::TwoStacks {
            layers: "hrm.layers_per_stack",
            inner: "hrm.l_cycles",
            outer: "hrm.h_cycles",
        },
    ),
];

/// Each field is the key that gives the number.
#[derive(Clone, Copy)]
pub enum Looping {
    /// All the layers, this many times.
    Whole(&'static str),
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
