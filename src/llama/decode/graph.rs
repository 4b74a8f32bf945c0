//! One token's graph as llama.cpp built it, and what each node reads.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::record::Overhead;

/// An operation that computes something. Views are left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    /// As ggml describes it: `MUL_MAT`, `SILU`.
    pub op: String,
    /// The address of the result on its device.
    pub address: u64,
    pub operands: Vec<Operand>,
    /// For experts in a batch: how many distinct experts the tokens choose, as a mean over the steps.
    pub experts_read: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operand {
    pub address: u64,
    /// ggml's `ne`. For weights, K comes first.
    pub lengths: [u64; 4],
    pub bytes: u64,
    pub kind: Kind,
}

/// What an operand is, or is a view of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// A tensor of the model's file.
    Weights {
        name: String,
        type_name: String,
        place: Place,
    },
    /// Memory that the context keeps from token to token: keys, values or a recurrent state.
    Cache,
    Activations,
}

/// Where libllama has put some weights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Place {
    /// In host memory, in the file's own layout.
    Host,
    /// In one of the CPU back end's own layouts.
    Repacked,
    /// On the GPU that was chosen.
    Device,
    OtherDevice,
}

impl Operand {
    pub fn is_weights(&self) -> bool {
        matches!(self.kind, Kind::Weights { .. })
    }
}

/// A product with weights.
#[derive(Clone, Copy)]
pub struct Gemv<'a> {
    pub name: &'a str,
    pub type_name: &'a str,
    pub place: Place,
    pub weights: &'a Operand,
    pub x: &'a Operand,
    /// The number of matrices that a token multiplies: its chosen experts, or all of them.
    pub matrices: u64,
    /// The number of matrices that the whole batch reads.
    read: f64,
}

impl Gemv<'_> {
    pub fn bytes(&self) -> u64 {
        let [_, _, stored, more] = self.weights.lengths;
        ((self.weights.bytes / (stored * more)) as f64 * self.read).round() as u64
    }
}

impl Node {
    pub fn gemv(&self) -> Option<Gemv<'_>> {
        let (weights, x, matrices) = match (self.op.as_str(), &self.operands[..]) {
            ("MUL_MAT", [weights, x, ..]) => (weights, x, weights.lengths[2] * weights.lengths[3]),
            ("MUL_MAT_ID", [weights, x, chosen, ..]) => (weights, x, chosen.lengths[0]),
            _ => return None,
        };
        let Kind::Weights {
            name,
            type_name,
            place,
        } = &weights.kind
        else {
            return None;
        };
        Some(Gemv {
            name,
            type_name,
            place: *place,
            weights,
            x,
            matrices,
            read: self.experts_read.unwrap_or(matrices as f64),
        })
    }

    /// The operand in which the node reads or writes a recurrent state, if any. Such a state is
    /// f32. Keys and values may be f32 too, but only SET_ROWS with 64-bit indices stores them.
    pub fn state(&self) -> Option<&Operand> {
        let is_32_bits = |own: &Operand| own.bytes == 4 * own.lengths.iter().product::<u64>();
        let moves = matches!(
            &*self.op,
            "GET_ROWS" | "SET_ROWS" | "CPY" | "SCALE" | "SSM_SCAN"
        );
        let state = self.operands.iter().find(|own| own.kind == Kind::Cache);
        state.filter(|_| moves && self.operands.iter().all(is_32_bits))
    }

    /// The kind of overhead that this node counts as, if it is not a GEMV.
    pub fn overhead(&self) -> Overhead {
        let is_norm = |operand: &Operand| matches!(&operand.kind, Kind::Weights { name, .. } if name.contains("norm"));
        let has_cache = self
            .operands
            .iter()
            .any(|operand| operand.kind == Kind::Cache);
        match self.op.as_str() {
            _ if self.state().is_some() => Overhead::State,
            "GATED_DELTA_NET" | "GATED_LINEAR_ATTN" | "SSM_CONV" | "RWKV_WKV6" | "RWKV_WKV7" => {
                Overhead::State
            }
            "RMS_NORM" | "NORM" | "L2_NORM" | "GROUP_NORM" => Overhead::Norm,
            _ if self.operands.iter().any(is_norm) => Overhead::Norm,
            "ROPE" => Overhead::Rope,
            "SET_ROWS" | "CPY" if has_cache => Overhead::CacheWrite,
            "FLASH_ATTN_EXT" | "LIGHTNING_INDEXER" => Overhead::Attention,
            "MUL_MAT" | "CONT" if has_cache => Overhead::Attention,
            // A router's softmax has no mask.
            "SOFT_MAX" if self.operands.len() > 1 => Overhead::Attention,
            _ => Overhead::Other,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Graph {
    /// In the order that the build runs them.
    pub nodes: Vec<Node>,
}

/// [`Node::experts_read`], by the name of the tensor.
pub type ExpertsRead = HashMap<String, f64>;

impl Graph {
    pub fn set_experts_read(&mut self, read: &ExpertsRead) {
        for node in &mut self.nodes {
            node.experts_read = node.gemv().and_then(|gemv| read.get(gemv.name)).copied();
        }
    }

    pub fn gemvs(&self) -> impl Iterator<Item = Gemv<'_>> {
        self.nodes.iter().filter_map(Node::gemv)
    }

    /// The bytes of recurrent state that a step reads: one slot for each index in a node's last operand.
    pub fn state_bytes(&self) -> u64 {
        let read = |node: &Node| {
            let axis = [("GET_ROWS", 1), ("SSM_SCAN", 3)]
                .iter()
                .find(|own| own.0 == node.op)?
                .1;
            let state = node.state()?;
            Some(state.bytes / state.lengths[axis] * node.operands.last()?.lengths[0])
        };
        self.nodes.iter().filter_map(read).sum()
    }

    pub fn weight_bytes(&self) -> u64 {
        self.gemvs().map(|gemv| gemv.bytes()).sum()
    }
}
