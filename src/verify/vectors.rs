//! A run of cheap operations on vectors in f64.

use super::heads::{HALF_ROUNDING, Values, normalize};
use super::interval::{F32_STEP, Interval, Wanted};
use crate::step::{Action, Op, Operation, Step, Verb};

/// The NMSE allowed, which is loose because ggml's CPU back end looks GELU up in a table of f16.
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
