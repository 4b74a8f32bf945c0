//! Says what each launch does, from the addresses in its arguments. Kernels' names have no say.

use std::collections::{HashMap, HashSet};

use super::graph::{Graph, Node};
use super::protocol::{Launch, Steps, Trace};
use crate::group::distinct;
use crate::record::Overhead;

/// What a step of a token does.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// The products of these nodes, with whatever is fused into them.
    Gemvs(Vec<usize>),
    Overhead(Overhead),
}

/// The work of each step of `trace`.
pub fn tie(trace: &Trace) -> Vec<Work> {
    let nodes = &trace.graph.nodes;
    let of_node = |index: &Option<usize>| match *index {
        Some(index) if nodes[index].gemv().is_some() => Work::Gemvs(vec![index]),
        Some(index) => Work::Overhead(nodes[index].overhead()),
        None => Work::Overhead(Overhead::Host),
    };
    match &trace.steps {
        Steps::Nodes(steps) => steps.iter().map(of_node).collect(),
        Steps::Launches(launches) => tie_launches(&trace.graph, launches),
    }
}

fn tie_launches(graph: &Graph, launches: &[Launch]) -> Vec<Work> {
    let nodes = &graph.nodes;
    let products = products(nodes, launches);
    let tensors: HashSet<u64> = nodes.iter().flat_map(addresses).collect();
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
        let candidates = (start..end).filter(|&node| nodes[node].gemv().is_none());
        // Among equals: the next node to run, or where the launch has a single address and so is
        // a second pass, the node of the launch before.
        let best = candidates.rev().max_by_key(|node| {
            let follows = match matches(node) {
                1 => Some(*node) == previous,
                _ => Some(*node) > previous,
            };
            (matches(node), follows)
        });
        // x is quantized into memory that belongs to no tensor, for the launch that follows.
        let quantizes = launches.get(index + 1).is_some_and(|next| {
            let mut gemvs = products[index + 1].iter().flat_map(|&n| nodes[n].gemv());
            let is_scratch = |address: &u64| holds(address) && !tensors.contains(address);
            gemvs.any(|gemv| holds(&gemv.x.address)) && next.addresses.iter().any(is_scratch)
        });
        let overhead = match best.map(|node| (node, matches(&node))) {
            None | Some((_, 0..2)) if quantizes => Overhead::Quantize,
            None | Some((_, 0)) => Overhead::Untied,
            Some((node, _)) => {
                previous = Some(node);
                nodes[node].overhead()
            }
        };
        works.push(Work::Overhead(overhead));
    }
    works
}

/// For each launch, the nodes whose weights it is given, in the graph's order.
fn products(nodes: &[Node], launches: &[Launch]) -> Vec<Vec<usize>> {
    // Weights that a token multiplies several times have as many nodes, to be taken in turn.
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

/// Of a node's result and operands.
fn addresses(node: &Node) -> Vec<u64> {
    let operands = node.operands.iter().map(|operand| operand.address);
    distinct(operands.chain([node.address]))
}
