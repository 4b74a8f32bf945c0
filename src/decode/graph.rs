//! One token's graph as llama.cpp built it, and what each node reads.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::record::{Generation, Overhead};

/// An operation that computes something. Views are left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    /// As ggml names it: `MUL_MAT`.
    pub op: String,
    /// Of the result, on its device.
    pub address: u64,
    pub operands: Vec<Operand>,
    /// For experts in a batch: how many distinct ones its tokens choose, as a mean over the steps.
    pub experts_read: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operand {
    pub address: u64,
    /// K first.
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
    },
    /// A layer's keys or values, with room for `cells` tokens.
    Cache {
        start: u64,
        cells: u64,
        bytes: u64,
    },
    Activations,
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
    pub weights: &'a Operand,
    pub x: &'a Operand,
    /// The matrices that a token multiplies: its chosen experts, or all.
    pub matrices: u64,
    /// Those that the batch reads.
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
        let Kind::Weights { name, type_name } = &weights.kind else {
            return None;
        };
        Some(Gemv {
            name,
            type_name,
            weights,
            x,
            matrices,
            read: self.experts_read.unwrap_or(matrices as f64),
        })
    }

    /// The work that a node counts as if it is no GEMV.
    pub fn overhead(&self) -> Overhead {
        let is_norm = |operand: &Operand| matches!(&operand.kind, Kind::Weights { name, .. } if name.contains("norm"));
        match self.op.as_str() {
            "RMS_NORM" | "NORM" | "L2_NORM" | "GROUP_NORM" => Overhead::Norm,
            _ if self.operands.iter().any(is_norm) => Overhead::Norm,
            "ROPE" => Overhead::Rope,
            "SET_ROWS" | "CPY" if self.caches().next().is_some() => Overhead::CacheWrite,
            _ if self.caches().next().is_some() => Overhead::Attention,
            // A router's softmax has no mask.
            "SOFT_MAX" if self.operands.len() > 1 => Overhead::Attention,
            _ => Overhead::Other,
        }
    }

    /// The start, cells and bytes of each cache among its operands.
    fn caches(&self) -> impl Iterator<Item = (u64, u64, u64)> {
        self.operands
            .iter()
            .filter_map(|operand| match operand.kind {
                Kind::Cache {
                    start,
                    cells,
                    bytes,
                } => Some((start, cells, bytes)),
                _ => None,
            })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Graph {
    /// In the order that the build runs them.
    pub nodes: Vec<Node>,
    /// The tokens that a layer with a sliding window attends to; 0 if there is none.
    pub window: u64,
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

    pub fn weight_bytes(&self) -> u64 {
        self.gemvs().map(|gemv| gemv.bytes()).sum()
    }

    /// The keys and values that attention needs, as a mean over the generated tokens. Kernels also
    /// read empty cells, up to a multiple of 256, and that counts as a loss.
    pub fn cache_bytes(&self, Generation { tokens, depth }: Generation) -> u64 {
        let filled = depth as u64 + 1..=(depth + tokens) as u64;
        let read = |(_, cells, bytes): (u64, u64, u64)| {
            let slides = self.window > 0 && cells < *filled.end();
            let most = if slides { self.window } else { cells };
            let attended: u64 = filled.clone().map(|filled| filled.min(most)).sum();
            bytes / cells * attended / tokens as u64
        };
        let attention = (self.nodes.iter()).filter(|node| node.overhead() == Overhead::Attention);
        // With latent attention the values are a view of the keys.
        let caches = attention.flat_map(|node| crate::group::distinct(node.caches()));
        caches.map(read).sum()
    }
}
