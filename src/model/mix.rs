//! Which type each matrix of a file gets.

use anyhow::Result;

use super::catalogue::Entry;
use super::role;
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

    /// The format of the matrix `name` in a file of `layers` layers of `model`, if its K allows.
    pub(super) fn format(self, name: &str, model: &Entry, layers: usize) -> &'static Format {
        let (layer, role) = match role::parse(name) {
            (_, role::EMBEDDING) if model.tied => (0, role::HEAD),
            (layer, role) => (layer.unwrap_or(0) as usize, role),
        };
        let experts = model.experts.map(|experts| experts.stored);
        let favoured =
            layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        let is_70b = layers == 80 && model.kv_heads < model.heads;
        match (self, role) {
            (_, "ffn_gate_inp") => &F32,
            (Self::Plain(format), _)
                if format == &MXFP4 && experts.is_some() && !role::is_routed(role) =>
            {
                &Q8_0
            }
            (Self::Plain(format), _) => format,
            (Self::Medium(_), role::HEAD) => &Q6_K,
            (Self::Medium(_), "attn_k" | "attn_v") if experts == Some(8) => &Q8_0,
            (Self::Medium(_), "attn_output") if experts == Some(8) => &Q5_K,
            (Self::Medium(_), "attn_v" | "ffn_down" | "ffn_down_exps") if favoured => &Q6_K,
            (Self::Medium(_), "attn_v") if is_70b => &Q5_K,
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
