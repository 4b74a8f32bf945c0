//! What llama.cpp's tensor names say: the layer, the role, and whether decode multiplies it.

use crate::matrix::Link;

pub const HEAD: &str = "output";
pub const EMBEDDING: &str = "token_embd";

/// A layer's projections, in the order that a token runs them.
const ORDER: &str = "\
    attn_qkv attn_q_a attn_q_b attn_q attn_k attn_v attn_kv attn_kv_a_mqa attn_kv_b attn_k_b \
    attn_v_b attn_gate ssm_in ssm_ba ssm_beta ssm_alpha ssm_x ssm_dt shortconv.in_proj \
    time_mix_w1 time_mix_w2 time_mix_receptance time_mix_key time_mix_value time_mix_gate \
    time_mix_decay_w1 time_mix_decay_w2 time_mix_v1 time_mix_v2 time_mix_g1 time_mix_g2 \
    time_mix_a1 time_mix_a2 time_mix_output shortconv.out_proj ssm_out attn_output_a \
    attn_output_b attn_output attn_o cross_attn_q cross_attn_o \
    ffn_gate_inp ffn_gate ffn_up ffn_down ffn_gate_up_exps ffn_gate_exps ffn_up_exps \
    ffn_down_exps ffn_gate_inp_shexp ffn_gate_shexp ffn_up_shexp ffn_down_shexp \
    channel_mix_receptance channel_mix_key channel_mix_value";

/// Networks that share the file and do not run for each token: encoders and draft heads.
const OTHER_NETWORKS: &[&str] = &["v.", "a.", "mm.", "resampler.", "enc.", "nextn."];

/// Parts of the names of tables, filters and element-wise factors, which can have two dimensions.
const NOT_MULTIPLIED: &[&str] = &[
    "norm",
    "token_embd",
    "position_embd",
    "pos_embd",
    "token_types",
    "masked_embd",
    "rope_",
    "conv1d",
    "shortconv.conv",
    "_conv_base",
    "_lerp",
    "_rel_b",
    "_ape",
    "tid2eid",
];

/// The same by whole role, and the projections that are applied to an encoder's output.
const NOT_MULTIPLIED_ROLES: &[&str] = &[
    "ssm_a",
    "ssm_d",
    "time_mix_first",
    "time_mix_decay",
    "time_mix_w0",
    "time_mix_a0",
    "time_mix_v0",
    "time_mix_k_k",
    "time_mix_k_a",
    "time_mix_r_k",
    "cross_attn_k",
    "cross_attn_v",
];

/// What accompanies a weight under its name.
const COMPANIONS: &[&str] = &[".bias", ".scale", ".input_scale", ".lora_a", ".lora_b"];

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

/// Whether a token multiplies a tensor of `rank` dimensions. A matrix of an unknown role is taken
/// for a projection, so that a new architecture's bytes are not left out.
pub fn is_gemv(role: &str, rank: usize) -> bool {
    // A matrix of one row is often stored as a vector.
    let is_matrix = rank >= 2 || position(role).is_some();
    is_matrix
        && !OTHER_NETWORKS.iter().any(|prefix| role.starts_with(prefix))
        && !NOT_MULTIPLIED.iter().any(|part| role.contains(part))
        && !NOT_MULTIPLIED_ROLES.contains(&role)
        && !COMPANIONS.iter().any(|suffix| role.ends_with(suffix))
}

/// Whether a router picks among the tensor's matrices.
pub fn is_routed(role: &str) -> bool {
    role.ends_with("exps")
}

/// Whether each matrix of a 3-D tensor has its own input. Those that go by head all do.
pub fn has_own_x(role: &str) -> bool {
    !is_routed(role) || role.starts_with("ffn_down")
}

/// Sorts products as a token runs them. Unknown roles close their layer.
pub fn decode_order(layer: Option<u32>, role: &str) -> impl Ord + use<> {
    (role == HEAD, layer, position(role).unwrap_or(usize::MAX))
}

/// How `role` stands to `previous`, just before it in the same layer. Experts follow their router
/// although they share its input, since its output picks them.
pub fn link(previous: &str, role: &str) -> Link {
    match (previous, role) {
        ("attn_q", "attn_k") | ("attn_k", "attn_v") => Link::SharesX,
        ("ffn_gate", "ffn_up")
        | ("ffn_gate_exps", "ffn_up_exps")
        | ("ffn_gate_shexp", "ffn_up_shexp") => Link::Gated,
        _ => Link::Follows,
    }
}

fn position(role: &str) -> Option<usize> {
    ORDER.split(' ').position(|known| known == role)
}
