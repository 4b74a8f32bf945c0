//! scalar: the reference decoder, then one multiply and add at a time.

use super::Task;
use crate::backend::cpu::activations::Scratch;
use crate::backend::cpu::blocks::STRETCH;

/// Weights decoded at a time: whole blocks of every format.
const PIECE: usize = 256;

pub fn run(task: Task, _: &mut Scratch) {
    let (format, x) = (task.format, task.x);
    let mut decoded = [0.0; PIECE];
    let rows = task.weights.chunks_exact(format.row_bytes(x.len()));
    for (row, y) in rows.zip(task.y) {
        let pieces = row.chunks(format.row_bytes(PIECE)).zip(x.chunks(PIECE));
        let piece = |(blocks, x): (&[u8], &[f32])| -> f32 {
            format.decode(blocks, &mut decoded[..x.len()]);
            // Short sums round less than one long one.
            let stretches = decoded.chunks(STRETCH).zip(x.chunks(STRETCH));
            stretches.map(|(weights, x)| dot(weights, x)).sum()
        };
        *y = pieces.map(piece).sum();
    }
}

fn dot(weights: &[f32], x: &[f32]) -> f32 {
    weights.iter().zip(x).map(|(weight, x)| weight * x).sum()
}
