//! What llama.cpp knows of an architecture's attention and a GGUF file does not say.
//!
//! This follows `src/models` and `llama_model_rope_type` as of ggml 1.0. Lists are separated by spaces.

/// The cache of a sliding-window layer has room for the window and this many tokens more.
pub const MICRO_BATCH: usize = 512;

/// The number of cells that attention reads is padded to a multiple of this.
pub const PADDING: usize = 256;

/// Sliding-window patterns, for files that do not list their windowed layers. A row has the
/// architectures, the period in which one layer sees the whole context, and whether that layer
/// comes first in its period rather than last. With a period of 0, every layer has the window.
#[rustfmt::skip]
pub const WINDOWS: &[(&str, usize, bool)] = &[
    ("lfm2 moshi",                                                        0, false),
    ("gemma2 gpt-oss",                                                    2, false),
    ("afmoe cohere2 exaone-moe exaone4 limite mellum muse-glimmer olmo2", 4, false),
    ("cohere2moe laguna smallthinker",                                    4, true),
    ("gemma3n ricursive",                                                 5, false),
    ("gemma3",                                                            6, false),
    ("plamo3",                                                            8, false),
];

/// Architectures whose attention cannot be described by a `Step`, each with the reason.
#[rustfmt::skip]
pub const UNMODELLED: &[(&str, &str)] = &[
    ("dream llada llada-moe rnd1", "a diffusion model keeps no cache"),
    ("grok",                       "llama.cpp has no flash attention for it"),
    ("inkling2 inkling2_loop t5",  "its graph computes a bias for each score"),
    ("llama4",                     "it attends within chunks"),
];

/// Architectures that put a soft cap on attention's scores.
pub const CAPPED: &str = "gemma2";

/// Architectures that use ALiBi, whatever their GGUF keys say.
pub const ALIBI: &str = "bloom refact";

/// Architectures that apply an RMS norm to each head of v.
pub const NORMED_VALUES: &str = "gemma3n gemma4";

pub const NO_ROPE: &str = "\
    gpt2 gptj jais jamba kimi-k3 kimi-linear metis16 mpt nemotron_h nemotron_h_moe starcoder";

/// Architectures whose rope pairs neighbouring values. All others pair them as NeoX does.
pub const ROPE_OF_NEIGHBOURS: &str = "\
    arcee arctic baichuan bailingmoe bailingmoe3 chameleon chatglm cohere2 cohere2moe command-r deci \
    deepseek deepseek2 ernie4_5 ernie4_5-moe glm4 granite granite_swa granitehybrid granitemoe \
    internlm2 limite llama maincoder minicpm mistral3 mistral4 moshi muse-glimmer muse-spark \
    nanbeige olmo plm pockettts smollm3 xing4_0 xverse zonos3";
