//! Ties each launch to the graph's nodes by the addresses in its arguments, never by a kernel's name.

use std::collections::{HashMap, HashSet};

use crate::llama::decode::graph::Node;
use crate::llama::decode::protocol::{Launch, Steps, Trace};
use crate::record::Overhead;
use crate::support::distinct;

/// What a step of a token does.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// The products of these nodes, with whatever is fused into them.
    Gemvs(Vec<usize>),
    /// Any other work, with the node that it was tied to, if there is one.
    Overhead(Overhead, Option<usize>),
}

/// The work of each step of `trace`.
pub fn tie(trace: &Trace) -> Vec<Work> {
    let nodes = &trace.graph.nodes;
    let of_node = |index: &Option<usize>| match *index {
        Some(index) if nodes[index].gemv().is_some() => Work::Gemvs(vec![index]),
        Some(index) => Work::Overhead(nodes[index].overhead(), Some(index)),
        None => Work::Overhead(Overhead::Host, None),
    };
    match &trace.steps {
        Steps::Nodes(steps) => steps.iter().map(of_node).collect(),
        Steps::Launches(launches) => tie_launches(nodes, launches),
    }
}

fn tie_launches(nodes: &[Node], launches: &[Launch]) -> Vec<Work> {
    let products = products(nodes, launches);
    let tensors: HashSet<u64> = nodes.iter().flat_map(addresses).collect();
    let states: HashSet<u64> = nodes
        .iter()
        .filter_map(|node| Some(node.state()?.address))
        .collect();
    let mut works = Vec::new();
    // The allocator reuses addresses, so a launch is matched only with the nodes from the GEMVs
    // before it to those after it.
    let (mut start, mut previous) = (0, None);
    for (index, launch) in launches.iter().enumerate() {
        if let Some(&first) = products[index].first() {
            (start, previous) = (first, None);
            works.push(Work::Gemvs(products[index].clone()));
            continue;
        }
        let next = products[index..].iter().find_map(|own| own.last());
        let end = next.map_or(nodes.len(), |&next| next.max(start));
        let holds = |address: &u64| launch.addresses.contains(address);
        let matches = |&node: &usize| addresses(&nodes[node]).into_iter().filter(holds).count();
        // A launch that has only a cache's address is not a write: it converts the cache for attention.
        let may_be =
            |node: &usize| nodes[*node].overhead() != Overhead::CacheWrite || matches(node) > 1;
        let candidates = (start..end).filter(|node| nodes[*node].gemv().is_none() && may_be(node));
        // Among equal scores, prefer the next node to run. A launch that matches a single address
        // is a second pass, so there prefer the node of the previous launch.
        let best = candidates.rev().max_by_key(|node| {
            let follows = match matches(node) {
                1 => Some(*node) == previous,
                _ => Some(*node) > previous,
            };
            // A norm's weights or a bias belong to one node, and so outweigh a reused address.
            let mut operands = nodes[*node].operands.iter();
            let has_own = operands.any(|operand| operand.is_weights() && holds(&operand.address));
            let score = 2 * matches(node) + 3 * usize::from(has_own);
            // Only attention reads keys, values and a mask, whatever is fused into it.
            let attends = match &nodes[*node].operands[..] {
                [_query, read @ ..] if read.len() >= 3 => read.iter().all(|o| holds(&o.address)),
                _ => false,
            };
            let attends = attends && nodes[*node].overhead() == Overhead::Attention;
            (attends, score, follows)
        });
        // x is quantized into memory that belongs to no tensor, for the launch that follows.
        let quantizes = launches.get(index + 1).is_some_and(|next| {
            let mut gemvs = products[index + 1].iter().flat_map(|&n| nodes[n].gemv());
            let is_scratch = |address: &u64| holds(address) && !tensors.contains(address);
            gemvs.any(|gemv| holds(&gemv.x.address)) && next.addresses.iter().any(is_scratch)
        });
        let (overhead, node) = match best.map(|node| (node, matches(&node))) {
            None | Some((_, 0..2)) if quantizes => (Overhead::Quantize, None),
            None | Some((_, 0)) => (Overhead::Untied, None),
            Some((node, _)) => (nodes[node].overhead(), Some(node)),
        };
        previous = node.or(previous);
        // A launch that is given a recurrent state counts as work on it, whatever else is fused in.
        let recurs = launch
            .addresses
            .iter()
            .any(|address| states.contains(address));
        works.push(Work::Overhead(
            if recurs { Overhead::State } else { overhead },
            node,
        ));
    }
    works
}

/// For each launch, the nodes whose weights it is given, in the graph's order.
fn products(nodes: &[Node], launches: &[Launch]) -> Vec<Vec<usize>> {
    // Weights that a token multiplies several times have a node for each time, taken in turn.
    let mut users: HashMap<u64, Vec<usize>> = HashMap::new();
    for (index, node) in nodes.iter().enumerate().rev() {
        if let Some(gemv) = node.gemv() {
            users.entry(gemv.weights.address).or_default().push(index);
        }
    }
    let mut take = |address: &u64| match users.get_mut(address)? {
        left if left.len() > 1 => left.pop(),
        left => left.first().copied(),
    };
    let of_launch = |launch: &Launch| {
        let held = distinct(&launch.addresses).into_iter();
        let mut own: Vec<usize> = held.filter_map(&mut take).collect();
        own.sort_unstable();
        own
    };
    launches.iter().map(of_launch).collect()
}

/// The distinct addresses of a node's result and operands.
fn addresses(node: &Node) -> Vec<u64> {
    let operands = node.operands.iter().map(|operand| operand.address);
    distinct(operands.chain([node.address]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::llama::decode::graph::{Kind, Operand, Place};

    /// A layer as ggml 0.26 lays it out, and then part of a delta net. Each entry has the operation,
    /// then the addresses of its result and operands. Weights are from 100 up, and caches from 200.
    const LAYER: [(&str, &[u64]); 21] = [
        ("RMS_NORM", &[1, 2]),
        ("MUL", &[1, 1, 100]),
        ("MUL_MAT", &[3, 110, 1]),
        ("ROPE", &[4, 3, 9]),
        ("MUL_MAT", &[3, 111, 1]),
        ("MUL_MAT", &[5, 112, 1]),
        ("ROPE", &[1, 5, 9, 102]),
        ("SET_ROWS", &[200, 1, 10, 200]),
        ("SET_ROWS", &[201, 3, 11, 201]),
        ("FLASH_ATTN_EXT", &[1, 4, 200, 201, 12]),
        ("MUL_MAT", &[3, 113, 1]),
        ("ADD", &[3, 3, 2]),
        ("RMS_NORM", &[2, 3]),
        ("MUL", &[2, 2, 101]),
        ("MUL_MAT", &[4, 114, 2]),
        ("MUL_MAT", &[6, 115, 2]),
        ("GLU", &[7, 4, 6]),
        ("GET_ROWS", &[4, 210, 13]),
        ("GATED_DELTA_NET", &[6, 7, 4]),
        ("CPY", &[210, 6, 210]),
        ("MUL", &[2, 6, 103]),
    ];

    /// Memory that belongs to no tensor.
    const POOL: u64 = 50;

    fn operand(&address: &u64) -> Operand {
        let weights = |name: &str| Kind::Weights {
            name: name.into(),
            type_name: "q4_0".into(),
            place: Place::Device,
        };
        let kind = match address {
            0..100 => Kind::Activations,
            102 => weights("rope_freqs"),
            100..110 => weights("norm"),
            110..200 => weights("matrix"),
            _ => Kind::Cache,
        };
        Operand {
            address,
            lengths: [1; 4],
            bytes: if (200..210).contains(&address) { 2 } else { 4 },
            kind,
        }
    }

    /// Asserts that each launch of `LAYER` is tied to an overhead's name, or to a list of nodes.
    #[track_caller]
    fn assert_ties(launches: &[(&[u64], &str)]) {
        let nodes = LAYER.map(|(op, addresses)| Node {
            op: op.into(),
            address: addresses[0],
            operands: addresses[1..].iter().map(operand).collect(),
            experts_read: None,
        });
        let launch = |(addresses, _): &(&[u64], _)| Launch {
            kernel: String::new(),
            addresses: addresses.to_vec(),
        };
        let works = tie_launches(&nodes, &Vec::from_iter(launches.iter().map(launch)));
        let tied = works.iter().map(|work| match work {
            Work::Gemvs(nodes) => format!("{nodes:?}"),
            Work::Overhead(overhead, _) => <&str>::from(overhead).into(),
        });
        let wanted = Vec::from_iter(launches.iter().map(|(_, work)| *work));
        assert_eq!(Vec::from_iter(tied), wanted);
    }

    #[test]
    fn llama_cpp_s_launches_are_tied_although_addresses_are_reused() {
        assert_ties(&[
            (&[2, 1, 100], "norms"),
            (&[1, POOL], "quantize_x"),
            (&[110, POOL, 3], "[2]"),
            (&[3, 4, 9], "rope"),
            (&[1, POOL], "quantize_x"),
            (&[111, POOL, 3], "[4]"),
            (&[1, POOL], "quantize_x"),
            (&[112, POOL, 5], "[5]"),
            (&[5, 200, 9, 102, 10], "rope"),
            (&[3, 11, 201], "cache_write"),
            (&[4, 200, 201, 12, POOL], "attention"),
            (&[POOL, 1], "attention"),
            (&[1, POOL], "quantize_x"),
            (&[113, POOL, 2, 3], "[10]"),
            (&[3, 2, 101], "norms"),
            (&[2, POOL], "quantize_x"),
            (&[115, POOL, 114, 7], "[14, 15]"),
        ]);
    }

    #[test]
    fn fused_launches_and_strangers_are_told_apart() {
        assert_ties(&[
            (&[2, 100, 110, 112, 111, 9, 200, 201, 4], "[2, 4, 5]"),
            (&[4, 200, 201, 12, POOL], "attention"),
            (&[POOL, 1], "attention"),
            (&[1, 113, 2, 3], "[10]"),
            (&[POOL], "untied"),
            (&[3, 101, 114, 115, 7], "[14, 15]"),
        ]);
    }

    #[test]
    fn a_cache_s_conversion_is_attention_and_a_fused_delta_net_is_state() {
        assert_ties(&[
            (&[2, 100, 110, 111, 112, 3, 5], "[2, 4, 5]"),
            (&[3, 11, 201], "cache_write"),
            (&[200, POOL], "attention"),
            (&[201, POOL], "attention"),
            (&[3, 101, 113, 114, 115, 7], "[10, 14, 15]"),
            (&[7, 210, 13, 103, 2], "state"),
        ]);
    }

    #[test]
    fn attention_that_takes_in_rope_and_its_weights_is_attention() {
        assert_ties(&[
            (&[2, 100, 110, 111, 112, 3, 5], "[2, 4, 5]"),
            (&[3, 5, 9, 102, 10, 11, 200, 201, 12, 1], "attention"),
            (&[1, 113, 2, 3], "[10]"),
        ]);
    }
}
