//! The cases of `qgemv check` for attention and the gated delta net, each after its products.
//!
//! They have the head sizes and groupings of real models, but few heads in the cache, to be quick.

use std::f32::consts::TAU;

use super::piece::Piece;
use crate::quant::{BF16, F8_E4M3, F16, F32, Format, IQ4_NL, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
use crate::step::{AttentionLayer as A, Cells, DeltaLayer as D, Inputs, Operand, Rope};

/// A rope in which each pair's angle has a divisor, as in Llama 3.1.
fn with_divisors(dims: usize, neox: bool) -> Rope {
    let divisors = Vec::from_iter((0..dims / 2).map(|pair| 1.0 + 14.0 * pair as f32 / dims as f32));
    let (divisors, base) = (Operand::weights(0, &divisors), 5e5);
    Rope {
        divisors,
        base,
        ..Rope::plain(dims, neox)
    }
}

/// gpt-oss's YaRN rope. Its ramp runs from the pair that turns 32 times in the trained context to
/// the pair that turns once. `truncate` rounds both ends to whole pairs.
fn yarn(truncate: bool) -> Rope {
    let (base, stretch, context) = (1.5e5, 32.0_f32, 4096.0);
    let [low, high] = [32.0, 1.0].map(|turns| 32.0 * (context / (TAU * turns)).log(base));
    Rope {
        base,
        scale: stretch.recip(),
        blend: 1.0,
        low: if truncate { low.floor() } else { low },
        high: if truncate { high.ceil() } else { high },
        magnitude: 1.0 + 0.1 * stretch.ln(),
        ..Rope::plain(64, true)
    }
}

/// What each family of models does around attention.
#[rustfmt::skip]
fn families() -> [(&'static str, A); 8] {
    let sections = Rope { interleaved: 1, sections: [11, 11, 10, 0], ..Rope::plain(64, true) };
    let gemma = |heads, kv_heads, size, rope| A { norms: true, norms_v: true, rope, ..A::new(heads, kv_heads, size, 0) };
    let tail = Rope { first: 512, ..Rope::plain(64, false) };
    [
        ("llama", A { rope: with_divisors(128, false), ..A::new(8, 2, 128, 0) }),
        ("qwen3", A { norms: true, rope: Rope::plain(128, true), ..A::new(8, 1, 128, 0) }),
        ("gpt-oss", A { sinks: true, rope: yarn(true), ..A::new(16, 2, 64, 0) }),
        ("qwen3.6", A { norms: true, inputs: Inputs::Gated, rope: sections, ..A::new(6, 1, 256, 0) }),
        ("gemma4-window", A { window: 1024, ..gemma(4, 2, 256, Rope::plain(256, true)) }),
        ("gemma4-global", A { inputs: Inputs::KeysAsValues, ..gemma(8, 1, 512, with_divisors(512, true)) }),
        ("gemma4-shared", A { writes: false, ..gemma(8, 2, 256, Rope::plain(256, true)) }),
        ("mla", A { value_size: 512, shares_rows: true, rope: tail, ..A::new(16, 1, 576, 0) }),
    ]
}

/// Each family with several types of cache and numbers of tokens. The depths rotate, so that every
/// depth meets every family, type and number of tokens.
fn fused() -> Vec<(String, A)> {
    const DEPTHS: [usize; 7] = [0, 77, 255, 700, 2501, 30, 4400];
    let mut all = Vec::new();
    for (row, (family, layer)) in families().into_iter().enumerate() {
        let forms = [
            (&F16, 1),
            (&F16, 3),
            (&F16, 8),
            (&Q8_0, 1),
            (&Q8_0, 8),
            (&Q4_0, 3),
            (&Q4_0, 1),
            (&BF16, 3),
            (&F8_E4M3, 1),
        ];
        for (column, (format, tokens)) in forms.into_iter().enumerate() {
            let depth = DEPTHS[(row + column) % DEPTHS.len()];
            // llama.cpp rotates a quantized cache by default, but not MLA's.
            let rotates = column != 6 && !layer.shares_rows;
            let layer = A {
                formats: [format; 2],
                tokens,
                depth,
                rotates,
                ..layer.clone()
            };
            all.push((format!("{family}-{}-{tokens}", format.name), layer));
        }
    }
    all
}

/// Cases with a cache of about `cells` cells: 32,768, or 131,072 in a check that is not quick.
#[rustfmt::skip]
fn long(name: &str, cells: usize) -> Vec<(String, A)> {
    let [llama, qwen3, gpt_oss, qwen36, _, gemma4, _, mla] = families().map(|(_, layer)| layer);
    let of = |format, layer| A { formats: [format; 2], rotates: true, ..layer };
    let all = [
        ("llama-f16", A { depth: cells - 1, ..llama.clone() }),
        ("llama-q8_0", A { depth: cells + 77, ..of(&Q8_0, llama.clone()) }),
        ("qwen3-q4_0", A { depth: cells - 130, tokens: 3, ..of(&Q4_0, qwen3.clone()) }),
        ("rows", A { depth: cells + 5, cells: Cells::Listed, ..qwen3 }),
        ("gpt-oss-bf16", A { depth: cells + 300, ..of(&BF16, gpt_oss) }),
        ("qwen3.6-f8_e4m3", A { depth: cells - 40, ..of(&F8_E4M3, qwen36.clone()) }),
        ("qwen3.6-q4_0", A { depth: cells - 33, tokens: 2, heads: 3, ..of(&Q4_0, qwen36) }),
        ("rows-q8_0", A { depth: cells + 5, cells: Cells::Listed, heads: 4, ..of(&Q8_0, llama) }),
        ("gemma4-q8_0", A { depth: cells + 1, ..of(&Q8_0, gemma4) }),
        ("mla", A { depth: cells - 200, heads: 4, ..mla }),
    ];
    all.into_iter().map(|(own, layer)| (format!("{name}-{own}"), layer)).collect()
}

/// Cases whose caches are short, but over all sequences and KV heads as large as a long one.
#[rustfmt::skip]
fn crowded() -> Vec<(&'static str, A)> {
    let [llama, _, gpt_oss, qwen36, ..] = families().map(|(_, layer)| A { sequences: 8, tokens: 8, rotates: true, cells: Cells::Split, ..layer });
    vec![
        ("crowded-window", A { formats: [&Q8_0; 2], heads: 8, kv_heads: 4, depth: 1700, window: 1200, padding: 1, ..gpt_oss.clone() }),
        ("crowded-heads", A { formats: [&Q8_0; 2], heads: 8, kv_heads: 8, depth: 2200, ..gpt_oss }),
        ("crowded-rows", A { formats: [&Q4_0; 2], heads: 16, kv_heads: 16, depth: 300, cap: 1.5, cells: Cells::Listed, ..llama.clone() }),
        ("crowded-drafts", A { sequences: 2, heads: 32, kv_heads: 8, depth: 7500, rotates: false, ..llama }),
        ("crowded-gated-drafts", A { sequences: 2, heads: 12, kv_heads: 2, depth: 7500, rotates: false, ..qwen36 }),
    ]
}

/// Cases that vary one thing at a time: the node's parameters, sources, types and strides, and odd sizes.
#[rustfmt::skip]
fn forms() -> Vec<(&'static str, A)> {
    let [llama, qwen3, gpt_oss, .., mla] = families().map(|(_, layer)| A { depth: 150, ..layer });
    let plain = |heads, kv_heads, size| A::new(heads, kv_heads, size, 150);
    let several = |sequences, tokens, cells, layer: &A| A { sequences, tokens, cells, depth: 600, ..layer.clone() };
    let typed = |keys, values| A { formats: [keys, values], tokens: 2, ..llama.clone() };
    let unwritten = |layer| A { writes: false, ..layer };
    let sections = Rope { sections: [16, 24, 24, 0], ..Rope::plain(128, true) };
    vec![
        ("plain", plain(5, 5, 128)),
        ("bare", unwritten(plain(8, 2, 128))),
        ("one-column", A { depth: 0, padding: 1, ..llama.clone() }),
        ("odd-columns", A { depth: 110, tokens: 3, padding: 1, ..qwen3.clone() }),
        ("no-mask", A { masked: false, padding: 1, tokens: 2, ..unwritten(plain(4, 4, 64)) }),
        ("yarn-sinks", A { depth: 3001, ..gpt_oss.clone() }),
        ("yarn-untruncated", A { depth: 3001, rope: yarn(false), ..gpt_oss.clone() }),
        ("partial", A { rope: Rope::plain(64, false), ..qwen3.clone() }),
        ("sections", A { rope: sections, tokens: 2, ..plain(14, 2, 128) }),
        ("joined", A { inputs: Inputs::Joined, tokens: 3, ..llama.clone() }),
        ("joined-no-rope", A { inputs: Inputs::Joined, tokens: 5, ..plain(3, 3, 64) }),
        ("heads-first", A { inputs: Inputs::HeadsFirst, tokens: 4, rope: Rope::default(), ..mla.clone() }),
        ("window", A { depth: 900, window: 128, tokens: 4, ..gpt_oss.clone() }),
        ("window-ring", A { depth: 1400, window: 1200, shift: 700, tokens: 6, ..llama.clone() }),
        // A model's cap is far larger, and so are its scores.
        ("soft-cap", A { cap: 1.5, q_factor: 0.0625, rope: Rope::plain(256, true), ..plain(4, 2, 256) }),
        ("soft-cap-rows", A { cap: 1.5, ..several(2, 6, Cells::Listed, &llama) }),
        ("alibi", A { max_bias: 8.0, ..plain(12, 12, 64) }),
        ("alibi-rows", A { max_bias: 8.0, ..several(2, 4, Cells::Listed, &plain(6, 2, 128)) }),
        ("head-masks", A { head_masks: true, ..several(2, 4, Cells::Split, &llama) }),
        ("sparse", A { depth: 8100, sparsity: 16, promises: true, ..mla.clone() }),
        ("sparse-tokens", A { depth: 8100, sparsity: 32, promises: true, tokens: 3, ..unwritten(plain(8, 1, 256)) }),
        ("interleaved-sequences", A { depth: 1000, sparsity: 4, tokens: 4, ..llama.clone() }),
        ("split", several(3, 3, Cells::Split, &llama)),
        ("split-later", A { first_cell: 512, formats: [&Q8_0; 2], rotates: true, ..several(2, 8, Cells::Split, &qwen3) }),
        ("split-mla", several(2, 2, Cells::Split, &mla)),
        ("rows", several(1, 1, Cells::Listed, &llama)),
        ("rows-shuffled", several(1, 3, Cells::Shuffled, &gpt_oss)),
        ("rows-sequences", several(4, 4, Cells::Listed, &qwen3)),
        ("rows-q8_0", A { formats: [&Q8_0; 2], rotates: true, ..several(2, 6, Cells::Listed, &llama) }),
        ("keys-as-values", A { value_size: 512, shares_rows: true, sinks: true, tokens: 2, ..plain(64, 1, 512) }),
        ("latent", A { inputs: Inputs::Latent, heads: 20, ..mla.clone() }),
        ("latent-3", A { inputs: Inputs::Latent, tokens: 3, ..mla.clone() }),
        ("group-128", A { heads: 128, ..mla.clone() }),
        ("group-20", A { heads: 20, depth: 700, ..mla }),
        ("group-71", plain(71, 1, 64)),
        // More heads than a large GPU has SMs.
        ("heads-168", plain(168, 24, 64)),
        ("size-80", A { tokens: 7, ..plain(6, 2, 80) }),
        ("size-96", plain(4, 4, 96)),
        ("size-112", plain(16, 1, 112)),
        ("size-192-128", A { value_size: 128, ..plain(16, 2, 192) }),
        ("size-320-256", A { value_size: 256, shares_rows: true, ..plain(32, 1, 320) }),
        ("q8_0-q4_0", A { rotates: true, ..typed(&Q8_0, &Q4_0) }),
        ("q8_0-f16", A { rotates: true, ..typed(&Q8_0, &F16) }),
        ("f16-q8_0", A { rotates: true, ..typed(&F16, &Q8_0) }),
        ("q4_1-q5_0", typed(&Q4_1, &Q5_0)),
        ("q5_1-iq4_nl", typed(&Q5_1, &IQ4_NL)),
        ("f32", typed(&F32, &F32)),
    ]
}

#[rustfmt::skip]
fn delta_nets() -> Vec<(&'static str, D)> {
    let layer = D::new(6, 2, 128);
    let bare = |heads, key_heads, size| D { bare: true, taps: 0, rows: vec![], ..D::new(heads, key_heads, size) };
    vec![
        ("token", bare(6, 2, 128)),
        ("decays", D { column_decays: true, ..bare(3, 3, 128) }),
        ("decays-sequences", D { column_decays: true, tokens: 4, sequences: 2, slots: 3, ..bare(2, 2, 32) }),
        ("draft", D { tokens: 4, slots: 3, ..bare(4, 2, 64) }),
        ("size-16", D { tokens: 2, ..bare(4, 4, 16) }),
        ("layer", layer.clone()),
        ("layer-48-heads", D::new(48, 16, 128)),
        ("layer-no-row", D { rows: vec![], ..layer.clone() }),
        ("layer-moved", D { rows: vec![0], ..layer.clone() }),
        ("layer-no-taps", D { taps: 0, tokens: 2, ..layer.clone() }),
        ("layer-3", D { tokens: 3, ..layer.clone() }),
        ("layer-8", D { tokens: 8, ..layer.clone() }),
        ("layer-kept-1", D { slots: 4, ..layer.clone() }),
        // After a rollback of two tokens, the step reads a row that it also writes.
        ("layer-kept-3", D { tokens: 3, slots: 4, rows: vec![5], ..layer.clone() }),
        ("layer-kept-8", D { tokens: 8, slots: 8, ..layer.clone() }),
        ("layer-sequences", D { tokens: 3, sequences: 3, rows: vec![], ..layer.clone() }),
        ("layer-sequences-kept", D { tokens: 6, sequences: 2, slots: 3, rows: vec![], ..layer.clone() }),
        // As a server's sequences change places in the cache, each reads a row that another writes.
        ("layer-swapped", D { tokens: 8, sequences: 8, rows: vec![8, 1, 2, 3, 4, 4, 0, 7], ..D::new(24, 8, 128) }),
        ("layer-swapped-kept", D { tokens: 6, sequences: 3, slots: 3, rows: vec![6, 3, 1], ..layer }),
    ]
}

/// All cases of attention and the gated delta net, after products of this format.
pub fn all(format: &'static Format) -> Vec<(String, Piece)> {
    let forms = forms()
        .into_iter()
        .chain(crowded())
        .map(|(name, layer)| (name.to_owned(), layer));
    let layers = forms
        .chain(fused())
        .chain(long("32k", 1 << 15))
        .chain(long("128k", 1 << 17));
    let attention = layers.map(|(name, layer)| {
        let mut piece = Piece::mixing(format, layer);
        piece.large = name.starts_with("128k") || name.starts_with("crowded");
        (format!("attention-{name}"), piece)
    });
    let delta_net = |(name, layer)| (format!("delta-net-{name}"), Piece::mixing(format, layer));
    attention
        .chain(delta_nets().into_iter().map(delta_net))
        .collect()
}
