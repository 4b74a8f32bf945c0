//! What llama.cpp's tensor names say: the layer, the role, and the place in a token.

use crate::step::{Link, Place};

pub const HEAD: &str = "output";
pub const EMBEDDING: &str = "token_embd";

/// A layer's projections, with its `attention` and its `state`, in the order that a token runs them.
const ORDER: &str = "\
    ple_key ple_value altup_router altup_predict_coef laurel_l laurel_r \
    hc_attn_fn hc_attn_down_inject hc_attn_down hc_attn_up hc_attn_inject attn_conv_proj \
    attn_qkv_gate attn_qkv attn_q_a attn_q_b attn_q attn_k attn_v attn_v_gate attn_v_exps \
    attn_kv attn_kv_a_mqa attn_kv_b \
    attn_compressor_kv attn_compressor_gate indexer_compressor_kv indexer.attn_q_b indexer.attn_k \
    indexer_compressor_gate indexer.q_proj indexer.k_proj indexer.proj attn_k_b attn_gate attention attn_v_b \
    ssm_in ssm_f_a ssm_f_b ssm_ba ssm_beta_alpha ssm_beta ssm_alpha \
    ssm_x ssm_dt ssm_g ssm_g_a ssm_g_b \
    shortconv.in_proj time_mix_w1 time_mix_w2 time_mix_receptance time_mix_key time_mix_value \
    time_mix_gate time_mix_decay_w1 time_mix_decay_w2 time_mix_v1 time_mix_v2 time_mix_g1 \
    time_mix_g2 time_mix_a1 time_mix_a2 state time_mix_output shortconv.out_proj ssm_out attn_output_a \
    attn_output_b attn_output attn_o cross_attn_q cross_attn_k cross_attn_v cross_attn_o \
    hc_ffn_fn hc_ffn_down_inject hc_ffn_down hc_ffn_up hc_ffn_inject ffn_conv_proj \
    ffn_gate_inp ffn_gate ffn_up ffn_down ffn_routed_down ffn_latent_down ffn_gate_up_exps \
    ffn_gate_exps ffn_up_exps ffn_down_exps ffn_gate_chexps ffn_up_chexps ffn_down_chexps \
    ffn_routed_up ffn_latent_up ffn_gate_inp_shexp ffn_gate_shexp ffn_up_shexp ffn_down_shexp \
    channel_mix_receptance channel_mix_key channel_mix_value altup_correct_coef inp_gate proj \
    cont_output";

/// The projections that come after the last layer, in order. Other tensors outside the layers come first.
const AFTER_LAYERS: &str = "\
    altup_unembd_proj output_hc_fn output_hc_down output_hc_up cls.output output \
    nextn.post_projection \
    markov_w2 conf_proj selector_hidden";

/// The layer and the role: 3 and `ffn_up` for `blk.3.ffn_up.weight`.
pub fn parse(name: &str) -> (Option<u32>, &str) {
    let name = name.strip_suffix(".weight").unwrap_or(name);
    let in_layer = || {
        let rest = name
            .strip_prefix("dec.")
            .unwrap_or(name)
            .strip_prefix("blk.")?;
        let (layer, role) = rest.split_once('.')?;
        Some((Some(layer.parse().ok()?), role))
    };
    in_layer().unwrap_or((None, name))
}

/// Whether `role` is that of one of a layer's known projections.
pub fn is_projection(role: &str) -> bool {
    position(ORDER, role).is_some()
}

/// Whether a router picks among the tensor's matrices.
pub fn is_routed(role: &str) -> bool {
    role.ends_with("exps")
}

/// A key that sorts products in the order that a token runs them. Unknown roles come last in their layer.
pub fn decode_order(pass: usize, layer: Option<u32>, role: &str) -> impl Ord + use<> {
    let in_layer = position(ORDER, role).unwrap_or(usize::MAX);
    (position(AFTER_LAYERS, role), pass, layer, in_layer)
}

/// Whether `role` shares its input with `previous`, which runs just before it in the same layer.
/// Experts do not count as sharing their router's input, since they must wait for the router's output.
pub fn link(previous: &str, role: &str) -> Link {
    match (previous, role) {
        ("attn_q", "attn_k") | ("attn_k", "attn_v") => Link::SharesX,
        ("ffn_gate", "ffn_up")
        | ("ffn_gate_exps", "ffn_up_exps")
        | ("ffn_gate_chexps", "ffn_up_chexps")
        | ("ffn_gate_shexp", "ffn_up_shexp") => Link::Gated,
        _ => Link::Follows,
    }
}

/// Whether the product of `role` follows a norm or feeds the residual, in most architectures.
pub fn place(role: &str) -> Place {
    match role.trim_end_matches("_exps").trim_end_matches("_shexp") {
        "attn_qkv_gate" | "attn_qkv" | "attn_q_a" | "attn_q" | "attn_k" | "attn_v"
        | "attn_kv_a_mqa" | "ffn_gate_inp" | "ffn_gate_up" | "ffn_gate" | "ffn_up" | HEAD => {
            Place::AfterNorm
        }
        "attn_output" | "ffn_down" => Place::BeforeResidual,
        _ => Place::Elsewhere,
    }
}

fn position(list: &str, role: &str) -> Option<usize> {
    list.split(' ').position(|known| known == role)
}
