//! Compares qgemv's list of a token's GEMVs, which `inspect` shows, with llama.cpp's graph.

use std::collections::BTreeMap;

use crate::llama::decode::graph::Graph;
use crate::model::Model;

const SHOWN: usize = 4;

/// A warning, if the graph multiplies other tensors than the list says, or other amounts of them.
pub fn difference(model: &Model, graph: &Graph) -> Option<String> {
    // The bytes of each tensor that a token reads: by the list, and in the graph.
    let mut bytes: BTreeMap<&str, (u64, u64)> = BTreeMap::new();
    for tensor in model.gemvs() {
        bytes.entry(&tensor.name).or_default().0 += tensor.token_bytes().unwrap_or(0);
    }
    for gemv in graph.gemvs() {
        bytes.entry(gemv.name).or_default().1 += gemv.bytes();
    }
    bytes.retain(|_, (listed, read)| listed != read);
    let described = bytes.iter().map(|(name, bytes)| match bytes {
        (0, _) => format!("it also multiplies {name}"),
        (_, 0) => format!("it does not multiply {name}"),
        (listed, read) => format!("it reads {read} bytes of {name}, not {listed}"),
    });
    let mut differences: Vec<String> = described.take(SHOWN).collect();
    if bytes.len() > SHOWN {
        differences.push(format!("and {} more", bytes.len() - SHOWN));
    }
    (!differences.is_empty()).then(|| {
        format!(
            "llama.cpp's token is not the one that `qgemv inspect` lists and `qgemv token` \
             replays: {}",
            differences.join("; ")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::llama::decode::graph::{Kind, Node, Operand, Place};
    use crate::quant::F32;

    fn graph(weights: &[(&str, u64)]) -> Graph {
        let node = |&(name, bytes): &(&str, u64)| {
            let (name, type_name) = (name.into(), "f32".into());
            let weights = Operand {
                address: 0,
                lengths: [1; 4],
                bytes,
                kind: Kind::Weights {
                    name,
                    type_name,
                    place: Place::Host,
                },
            };
            Node {
                op: "MUL_MAT".into(),
                address: 0,
                operands: vec![weights; 2],
                experts_read: None,
            }
        };
        Graph {
            nodes: weights.iter().map(node).collect(),
        }
    }

    #[test]
    fn each_kind_of_difference_is_named() {
        let model = Model::generated(&[(1, 2), (1, 3)], &[&F32]).unwrap();
        assert_eq!(difference(&model, &graph(&[("1x2", 8), ("1x3", 12)])), None);
        let warning = difference(&model, &graph(&[("1x2", 8), ("1x2", 8), ("new", 4)])).unwrap();
        let wanted =
            "it reads 16 bytes of 1x2, not 8; it does not multiply 1x3; it also multiplies new";
        assert!(warning.ends_with(wanted), "{warning}");
    }
}
