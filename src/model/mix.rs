//! Which type each matrix of a file gets.

use anyhow::Result;

use super::{Plan, role};
use crate::quant::{
    F16, F32, Format, IQ4_NL, MXFP4, Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, Types,
};

/// A file's type, as `--type` names it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mix {
    /// One format throughout.
    Plain(&'static Format),
    /// llama.cpp's Q4_K_M and Q5_K_M: this format, with a wider one for the sensitive matrices.
    Medium(&'static Format),
}

impl Mix {
    pub fn named(name: &str, types: &Types) -> Result<Self> {
        Ok(match name.to_ascii_lowercase().as_str() {
            "q4_k_m" => Self::Medium(&Q4_K),
            "q5_k_m" => Self::Medium(&Q5_K),
            _ => {
                let format = types.format(name)?;
                format.check_generator()?;
                Self::Plain(format)
            }
        })
    }

    /// The format for the matrix `name` of `plan`. `fitted` may still replace it if K does not suit it.
    pub(super) fn format(self, name: &str, plan: &Plan) -> &'static Format {
        let (layer, role) = match role::parse(name) {
            (_, role::EMBEDDING) if plan.tensor("output.weight").is_none() => (0, role::HEAD),
            (layer, role) => (layer.unwrap_or(0) as usize, role),
        };
        let experts = plan.count("expert_count").filter(|&count| count > 0);
        let favoured =
            |at: usize, all: usize| at < all / 8 || at >= 7 * all / 8 || (at - all / 8) % 3 == 2;
        // llama-quantize picks the favoured V matrices by their index among V matrices, not by layer.
        let makes_values =
            |role| matches!(role, "attn_v" | "attn_qkv" | "attn_qkv_gate" | "attn_kv_b");
        let has_favoured_values = || {
            let all = plan.tensors.iter().map(|tensor| role::parse(&tensor.name));
            let layers = Vec::from_iter(all.filter(|t| makes_values(t.1)).filter_map(|t| t.0));
            let before = layers.iter().filter(|&&other| (other as usize) < layer);
            favoured(before.count(), layers.len())
        };
        let heads = ["attention.head_count_kv", "attention.head_count"].map(|key| plan.count(key));
        let is_70b = plan.layers == 80 && heads[0] < heads[1];
        match (self, role) {
            (_, "ffn_gate_inp") => &F32,
            (Self::Plain(format), _)
                if format == &MXFP4 && experts.is_some() && !role::is_routed(role) =>
            {
                &Q8_0
            }
            (Self::Plain(format), _) => format,
            (Self::Medium(_), role::HEAD) => &Q6_K,
            (Self::Medium(_), _)
                if experts == Some(8) && (role == "attn_k" || makes_values(role)) =>
            {
                &Q8_0
            }
            (Self::Medium(_), "attn_output") if experts == Some(8) => &Q5_K,
            (Self::Medium(_), _) if makes_values(role) && has_favoured_values() => &Q6_K,
            (Self::Medium(_), _) if makes_values(role) && is_70b => &Q5_K,
            (Self::Medium(_), _)
                if role.starts_with("ffn_down") && favoured(layer, plan.layers) =>
            {
                &Q6_K
            }
            (Self::Medium(format), _) => format,
        }
    }
}

/// `format`, or what llama.cpp takes instead when rows of `cols` are not whole blocks of it.
pub fn fitted(format: &'static Format, cols: usize) -> &'static Format {
    let fallback = match format.name {
        "q2_0" | "q2_K" | "q3_K" | "tq1_0" | "tq2_0" => Some(&Q4_0),
        "q4_K" => Some(&Q5_0),
        "q5_K" => Some(&Q5_1),
        "q6_K" => Some(&Q8_0),
        name => name.starts_with("iq").then_some(&IQ4_NL),
    };
    let mut choices = [format].into_iter().chain(fallback);
    choices
        .find(|format| cols.is_multiple_of(format.block_len))
        .unwrap_or(&F16)
}
