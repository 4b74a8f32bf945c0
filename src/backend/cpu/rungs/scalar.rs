//! scalar: the reference decoder, then one multiply and add at a time.

use crate::backend::cpu::activations::Scratch;
use crate::backend::cpu::ladder::Task;

/// Weights decoded at a time: whole blocks of every format.
const PIECE: usize = 256;

pub fn run(task: Task, _: &mut Scratch) {
    let Task {
        format,
        weights,
        x,
        y,
    } = task;
    let mut decoded = [0.0; PIECE];
    for (row, y) in weights.chunks_exact(format.row_bytes(x.len())).zip(y) {
        let pieces = row.chunks(format.row_bytes(PIECE)).zip(x.chunks(PIECE));
        let dot = |(blocks, x): (&[u8], &[f32])| -> f32 {
            format.decode(blocks, &mut decoded[..x.len()]);
            decoded.iter().zip(x).map(|(weight, x)| weight * x).sum()
        };
        *y = pieces.map(dot).sum();
    }
}
