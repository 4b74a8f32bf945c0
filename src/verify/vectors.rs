//! A run of cheap operations on vectors in f64, and the cases of `qgemv check` for such runs.

use super::heads::{HALF_ROUNDING, Values, normalize};
use super::interval::{F32_STEP, Interval, Wanted};
use super::piece::{Named, Piece};
use crate::quant::Format;
use crate::step::{Action, Op, Operation, Step, VectorRun, Verb, With};

/// ggml's CPU back end looks GELU up in a table of f16.
const NMSE: f64 = 1e-6;

/// What each of the step's stores must hold.
pub fn act(step: &Step, value: Values) -> Vec<Wanted> {
    let cols = step.vectors.cols as usize;
    let mut rows = vec![Interval::default(); cols * step.tokens as usize];
    let (mut history, mut stored) = (Vec::<Vec<Interval>>::new(), Vec::new());
    for action in step.vectors.actions.iter() {
        let is_read = action.values.is_some() && action.verb != Verb::Store;
        let given = is_read.then(|| value(&action.values).rows);
        for (token, row) in rows.chunks_mut(cols).enumerate() {
            let picked = (action.is_picked != 0).then(|| step.vectors.picks.given::<i32>()[token]);
            let first = picked.map_or(token, |row| row as usize) * action.stride as usize;
            let operand = |col: usize| match &given {
                Some(all) => all[first + col * usize::from(action.is_scalar == 0)],
                None => history[action.earlier as usize][token * cols + col],
            };
            apply(action, row, operand);
        }
        history.push(rows.clone());
        if action.verb == Verb::Store {
            let (rows, nmse) = (rows.clone(), NMSE);
            stored.push(Wanted { rows, nmse });
        }
    }
    stored
}

fn apply(action: &Action, row: &mut [Interval], operand: impl Fn(usize) -> Interval) {
    let number = |value: f32| Interval::within(value.into(), F32_STEP);
    let activated = |v: Interval, kind| {
        let op = Operation {
            kind,
            ..Operation::default()
        };
        v.gating(number(1.0), &op)
    };
    let mean = (row.iter().copied().sum::<Interval>()).times(number((row.len() as f32).recip()));
    if action.verb == Verb::RmsNorm {
        return normalize(row, &[], action.a);
    }
    for (col, v) in row.iter_mut().enumerate() {
        *v = match action.verb {
            Verb::Load => operand(col),
            Verb::Add => v.plus(operand(col)),
            Verb::Multiply => v.times(operand(col)).times(number(1.0)),
            Verb::Scale => v.times(number(action.a)).plus(number(action.b)),
            Verb::Clamp => Interval::new(v.value.clamp(action.a.into(), action.b.into()), v.bound),
            Verb::Center => v.plus(mean.times(number(-1.0))),
            Verb::Sigmoid => v.sigmoid(),
            Verb::Silu => activated(*v, Op::Silu),
            Verb::Gelu => activated(
                v.times(Interval::within(1.0, 2.0 * HALF_ROUNDING)),
                Op::Gelu,
            ),
            Verb::Tanh => (v.times(number(2.0)).sigmoid().times(number(2.0))).plus(number(-1.0)),
            Verb::RmsNorm | Verb::Store => *v,
        };
    }
}

/// What models do between two products, each for one token and for several.
#[rustfmt::skip]
pub fn cases(format: &'static Format) -> Named {
    use {Verb::*, With::*};
    let only = |verb| (verb, Numbers(0.0, 0.0));
    let (load, store) = ((Load, Input), only(Store));
    let norm = |cols| [(RmsNorm, Numbers(0.125, 0.0)), (Multiply, Weights(cols))];
    let after_block = |cols| [&norm(cols)[..], &[(Add, Input), (Multiply, Weights(1)), store]].concat();
    let gemma = |cols| [&[load][..], &after_block(cols)].concat();
    let two_blocks = [&[load][..], &norm(2816), &[load], &norm(2816), &[(Add, Earlier(2))], &after_block(2816)].concat();
    let layer_norm = [&[load, (Add, Input), store, only(Center)][..], &norm(1600), &[(Add, Weights(1600)), store]].concat();
    let soft_cap = vec![load, (Scale, Numbers(0.5, 0.0)), only(Tanh), (Scale, Numbers(30.0, 0.0)), store];
    let gates = vec![load, only(Silu), (Multiply, Input), store, load, only(Sigmoid), (Multiply, Gate), (Add, Earlier(2)), store];
    let squares = vec![load, only(Gelu), store, (Scale, Numbers(2.0, 0.25)), (Clamp, Numbers(0.2, 3.0)), (Multiply, Earlier(4)), store];
    let run = |cols, tokens, actions| Piece::mixing(format, VectorRun { cols, tokens, actions });
    vec![
        ("gemma", run(5376, 1, gemma(5376))),
        ("gemma-8", run(132, 8, gemma(132))),
        ("two-blocks", run(2816, 3, two_blocks)),
        ("layer-norm", run(1600, 2, layer_norm)),
        ("soft-cap", run(150_004, 1, soft_cap)),
        ("picked", run(2048, 2, vec![(Load, Picked), (Add, Picked), store])),
        ("gates", run(1100, 5, gates)),
        ("squares", run(8192, 1, squares)),
    ]
}
