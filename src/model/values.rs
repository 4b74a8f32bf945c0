//! Chooses the magnitude of each generated tensor's values, so that llama.cpp's decode is stable.
//!
//! Two correct builds must give nearly the same logits, or the logits could not reveal a fault. So
//! no part of a layer may amplify rounding errors, and yet each part must affect the logits.

use fastrand::Rng;

use super::gguf::Planned;
use super::plan::{Plan, SCALE};
use super::role;
use crate::llama::architectures::{SCALED_EMBEDDING, UNSCALED_SCORES, lists};
use crate::quant::F32;

/// How a tensor's values are drawn.
#[derive(Clone, Copy)]
pub enum Values {
    /// Around zero, with this standard deviation.
    Spread(f32),
    /// Uniform between two bounds. Factors must differ, to expose a kernel that leaves them out or
    /// takes those of another matrix or expert.
    Between(f32, f32),
    /// Negative rates of decay, with which a state lasts from a few tokens to hundreds.
    Decays,
    /// Llama 3.1's RoPE factors: 1 for the short wavelengths, rising to 8 for the long wavelengths.
    RopeFactors,
    /// Integers that count up to this limit, over and over.
    Indices(usize),
}

impl Values {
    pub fn of(plan: &Plan, tensor: &Planned) -> Self {
        let (layer, role) = role::parse(&tensor.name);
        let in_layer = |name: &str| {
            layer.is_some_and(|layer| plan.tensor(&format!("blk.{layer}.{name}")).is_some())
        };
        let cols = tensor.dims.first().map_or(1.0, |&cols| cols as f32);
        let norm = |size: f32| Self::Between(0.5 * size, 1.5 * size);
        let scale = |size: f32| Self::Between(0.7 * size, 1.3 * size);
        match role {
            _ if tensor.type_id != tensor.source.id => {
                Self::Indices(plan.count("expert_count").unwrap_or(1).max(1))
            }
            // Gemma 4's factors on the router's input. llama.cpp divides that input by sqrt(cols).
            "ffn_gate_inp.scale" if cols > 1.0 => scale(cols.sqrt()),
            _ if role.ends_with(SCALE) => match plan.scaled_by(tensor) {
                Some(matrix) if matrix.source.scaled_range().is_some() => {
                    scale(spread(plan, matrix) / matrix.source.spread())
                }
                _ => scale(1.0),
            },
            // This scale multiplies the residual, so the factors of all layers compound.
            "layer_output_scale" => Self::Between(0.95, 1.05),
            // This bias is added to probabilities. With a larger one, all tokens would take the
            // same experts.
            "exp_probs_b.bias" => Self::Spread(0.02),
            _ if role.ends_with(".bias") => Self::Spread(0.25),
            "attn_q_norm" | "attn_k_norm" if lists(UNSCALED_SCORES, &plan.architecture) => {
                norm(cols.powf(-0.25))
            }
            // A hybrid model has few attention layers. They affect the logits only if each attends to a few
            // positions, and if its output is large enough to make up for the gate, which halves it.
            "attn_q_norm" if is_hybrid(plan) => norm(2.0),
            // A norm after a block sets what the block adds to the residual.
            "post_attention_norm" if in_layer("post_ffw_norm.weight") => norm(0.4),
            "post_ffw_norm" | "post_ffw_norm_2" => norm(0.4),
            _ if role.contains("norm") => norm(1.0),
            _ if role.ends_with("_scale") => scale(1.0),
            _ if role.starts_with("rope_f") => Self::RopeFactors,
            "ssm_a" => Self::Decays,
            "attn_sinks" => Self::Spread(1.0),
            _ if tensor.source.scaled_range().is_some() && has_scale(plan, tensor) => {
                Self::Spread(tensor.source.spread())
            }
            _ => Self::Spread(spread(plan, tensor)),
        }
    }

    /// Fills a piece of `tensor`, the same for the same seed.
    pub fn fill(self, tensor: &Planned, piece: &mut [u8], seed: u64) {
        let (format, mut rng) = (tensor.source, Rng::with_seed(seed));
        let count = piece.len() / format.block_bytes * format.block_len;
        let floats: Vec<f32> = match self {
            Self::Spread(spread) => return format.fill(piece, spread, seed),
            Self::Indices(limit) => {
                let width = tensor.bytes / tensor.dims.iter().product::<usize>();
                for (index, slot) in piece.chunks_mut(width).enumerate() {
                    slot.copy_from_slice(&((index % limit) as u64).to_le_bytes()[..width]);
                }
                return;
            }
            Self::Between(low, high) => {
                (0..count).map(|_| low + (high - low) * rng.f32()).collect()
            }
            Self::Decays => (0..count).map(|_| -0.3 * 0.01f32.powf(rng.f32())).collect(),
            Self::RopeFactors => {
                let factor = |index| (80.0 * index as f32 / count as f32 - 35.0).clamp(1.0, 8.0);
                (0..count).map(factor).collect()
            }
        };
        match format.convert(&F32, bytemuck::cast_slice(&floats), count) {
            Ok(bytes) => piece.copy_from_slice(&bytes),
            // Factors are floats in every published file. In any other type, only match their magnitude.
            Err(_) => format.fill(piece, floats[0].abs(), seed),
        }
    }
}

fn is_hybrid(plan: &Plan) -> bool {
    plan.count("ssm.state_size").is_some_and(|size| size > 0)
}

fn has_scale(plan: &Plan, matrix: &Planned) -> bool {
    plan.tensor(&matrix.name.replace(".weight", SCALE))
        .is_some()
}

/// The standard deviation of a matrix's weights, after any scale.
fn spread(plan: &Plan, matrix: &Planned) -> f32 {
    let (layer, role) = role::parse(&matrix.name);
    let keeps_size = (*matrix.dims.first().unwrap_or(&1) as f32).sqrt().recip();
    // A router with a bias gives the experts that it picks about equal weights.
    let bias = layer.map(|layer| format!("blk.{layer}.exp_probs_b.bias"));
    let is_level = || bias.is_some_and(|name| plan.tensor(&name).is_some());
    // Each layer adds up to 1 to the variance of the residual. The embedding gives the residual a first
    // variance of a quarter of that sum. With less, the first layers would amplify rounding until it hid a
    // fault, and attention would make all tokens alike, so that a router chose the same experts for each.
    let embedding = (plan.layers.max(1) as f32).sqrt() / 2.0;
    match role {
        role::EMBEDDING if lists(SCALED_EMBEDDING, &plan.architecture) => embedding * keeps_size,
        role::EMBEDDING => embedding,
        "attn_output" if is_hybrid(plan) => 2.0 * keeps_size,
        // Rounding decides near ties for the last expert's place, so that expert must count for
        // little. Widely spread router logits ensure that. If the router has a bias, make all
        // experts small instead.
        "ffn_gate_inp" | "ffn_down_exps" => match (role, is_level()) {
            ("ffn_gate_inp", false) => 2.5 * keeps_size,
            ("ffn_down_exps", true) => 0.25 * keeps_size,
            _ => keeps_size,
        },
        // With large outputs here, SiLU leaves q and k almost without negative values, which keeps
        // their product away from zero. Near zero, rounding would decide the product's sign, and
        // the output's norm would scale that error up to full size.
        "ssm_conv1d" => 3.0 * keeps_size,
        _ => keeps_size,
    }
}
