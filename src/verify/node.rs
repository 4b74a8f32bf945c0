//! What a lone ggml node must give. Each kind of node uses the same reference as the matching step.

use bytemuck::pod_collect_to_vec;
use itertools::iproduct;

use super::interval::Wanted;
use super::judge::compare;
use super::{Interval, Reference, evaluate_given};
use crate::backend::{Output, Precision};
use crate::quant::{F32, FORMATS, Format};
use crate::step::{
    Attention, Cache, Heads, Kind, Memory, Node, Op, Operand, Operation, Product, Recurrence,
    Shape, Source, Step,
};

/// The first thing wrong with a node's output, if its products have this `precision`.
pub fn judge_node(output: &Output, node: &Node, precision: Precision) -> Result<(), String> {
    if output.overrun.is_some() {
        return Err("wrote outside y".into());
    }
    let mut y = &output.y[0][..];
    node.wanted(precision)?.iter().try_for_each(|part| {
        compare(y.split_off(..part.rows.len()).unwrap_or_default(), part).map(drop)
    })
}

impl Node {
    /// The expected parts of the node's result, in order, if its products have this `precision`.
    pub fn wanted(&self, precision: Precision) -> Result<Vec<Wanted>, String> {
        Ok(match &*self.op {
            "MUL_MAT" | "MUL_MAT_ID" => vec![product(self, precision)],
            "FLASH_ATTN_EXT" => evaluate_given(&attention(self)),
            // y and then the states. States from before the first token are not written.
            "GATED_DELTA_NET" => evaluate_given(&recurrence(self)),
            _ => vec![gate(self)?],
        })
    }
}

/// The type of a node's first source.
pub fn first_format(node: &Node) -> &'static Format {
    let mut known = FORMATS.iter().copied();
    let own = known.find(|own| own.id == node.sources[0].type_id);
    (node.weights.map(|shape| shape.format).or(own)).unwrap_or(&F32)
}

fn product(node: &Node, precision: Precision) -> Wanted {
    let [w, x, ids, ..] = &node.sources;
    let ([cols, rows, w2, w3], [_, vectors, x2, x3]) = (w.lengths, x.lengths);
    let (shape, all) = (Shape::dense(first_format(node), rows, cols), w.rows(false));
    let multiply = |matrix: usize, xs: Vec<[usize; 3]>| {
        let weights = all[matrix * shape.matrix_bytes()..][..shape.matrix_bytes()].to_vec();
        let xs: Vec<Vec<f32>> = xs.iter().map(|&at| pod_collect_to_vec(x.row(at))).collect();
        let xs = Vec::from_iter(xs.iter().map(Vec::as_slice));
        Reference::of(&Product::new(shape, weights.into(), 0), &xs)
    };
    let ys = Vec::from_iter(iproduct!(0..x3, 0..x2).flat_map(|(k, j)| {
        if ids.bytes.is_empty() {
            let matrix = k / (x3 / w3) * w2 + j / (x2 / w2);
            return multiply(matrix, (0..vectors).map(|i| [i, j, k]).collect());
        }
        let chosen = pod_collect_to_vec::<_, u32>(ids.row([j, 0, 0])).into_iter();
        let of_slot = |(slot, id)| multiply(id as usize, vec![[slot % vectors, j, 0]]);
        chosen.enumerate().flat_map(of_slot).collect()
    }));
    let rows = Vec::from_iter(ys.into_iter().flat_map(|reference| reference.y));
    Wanted::product(&rows, precision, true)
}

fn gate(node: &Node) -> Result<Wanted, String> {
    let [first, second]: [Vec<f32>; 2] =
        [0, 1].map(|i| pod_collect_to_vec(&node.sources[i].rows(false)));
    let cols = node.sources[0].lengths[0];
    // With one source, the gate and what it multiplies are the halves of each row.
    let [gate, up] = [0, 1].map(|half| cols / 2 * (half ^ usize::from(node.parameters[1] != 0)));
    let halves =
        (first.chunks(cols)).flat_map(|row| row[gate..][..cols / 2].iter().zip(&row[up..]));
    let pairs = Vec::from_iter(
        halves
            .filter(|_| second.is_empty())
            .chain(first.iter().zip(&second)),
    );
    let kind = match &*node.op {
        "SWIGLU" | "SWIGLU_CLAMP" | "REGLU" => Op::Silu,
        "GEGLU" | "GEGLU_ERF" => Op::Gelu,
        "SWIGLU_OAI" => Op::Clamped,
        other => return Err(format!("qgemv has no reference for {other}")),
    };
    let (alpha, limit) = (node.number(2), node.number(3));
    let op = Operation {
        kind,
        alpha,
        limit,
        ..Operation::default()
    };
    // ggml's GELU has 11 bits, which also covers how far its two forms are apart.
    let (error, nmse) = if kind == Op::Gelu {
        (1e-3, 1e-6)
    } else {
        (1e-6, 1e-10)
    };
    let one = |(&gate, &up): (&f32, &f32)| {
        let (gate, up) = (f64::from(gate), Interval::within(up.into(), 1e-6));
        match &*node.op {
            "REGLU" => up.times(Interval::new(gate.max(0.0), 0.0)),
            _ => Interval::within(gate, error).gating(up, &op),
        }
    };
    Ok(Wanted {
        rows: pairs.into_iter().map(one).collect(),
        nmse,
    })
}

/// A source's floats as each token's heads. The heads are dimension 2 if `exchanged`, and otherwise 1.
fn heads(source: &Source, exchanged: bool) -> Heads {
    let (size, heads) = (
        source.lengths[0],
        source.lengths[1 + usize::from(exchanged)],
    );
    Heads::at(Operand::of(&source.rows(exchanged)), size, size * heads)
}

fn attention(node: &Node) -> Step {
    let [q, k, v, mask, sinks, cells] = &node.sources;
    let ([size, tokens, count, sequences], [_, stored, kv_heads, streams]) = (q.lengths, k.lengths);
    let cache = |of: &Source| Cache {
        rows: Operand::of(&of.rows(true)),
        type_id: of.type_id as i32,
        head_bytes: of.row_bytes as i32,
        row_bytes: (of.row_bytes * kv_heads) as i32,
        ..Cache::default()
    };
    let attention = Attention {
        q: heads(q, true),
        keys: cache(k),
        values: cache(v),
        cells: Operand::of(&cells.bytes),
        mask: Operand::of(&mask.bytes),
        sinks: Operand::of(&sinks.bytes),
        y: Operand::Y {
            index: 0,
            len: v.lengths[0] * count * tokens * sequences,
        },
        head_size: size as i32,
        value_size: v.lengths[0] as i32,
        heads: count as i32,
        kv_heads: kv_heads as i32,
        columns: mask.lengths[0] as i32,
        sequences: sequences as i32,
        sequence_cells: if streams > 1 { stored as i32 } else { 0 },
        scale: node.number(0),
        max_bias: node.number(1),
        cap: node.number(2),
        head_masks: (mask.lengths[2] > 1).into(),
        ..Attention::default()
    };
    Step {
        kind: Kind::Attention,
        tokens: (tokens * sequences) as i32,
        attention,
        ..Step::default()
    }
}

fn recurrence(node: &Node) -> Step {
    let [q, k, v, decay, beta, state] = &node.sources;
    let [size, count, tokens, sequences] = v.lengths.map(|length| length as i32);
    let recurrence = Recurrence {
        q: heads(q, false),
        k: heads(k, false),
        v: heads(v, false),
        decay: heads(decay, false),
        beta: heads(beta, false),
        state: Memory {
            before: Operand::of(&state.bytes),
            row_stride: size * size * count,
            ..Memory::default()
        },
        head_size: size,
        heads: count,
        key_heads: q.lengths[1] as i32,
        decays: decay.lengths[0] as i32,
        sequences,
        kept: node.parameters[0].clamp(1, tokens),
        ..Recurrence::default()
    };
    Step {
        kind: Kind::Recurrence,
        tokens: tokens * sequences,
        recurrence,
        ..Step::default()
    }
}
