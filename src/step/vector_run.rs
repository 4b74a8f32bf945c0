//! A run of cheap operations on vectors, with generated operands.

use super::seeded::Stream;
use super::{Action, Kind, Mixer, Operand, Step, Vectors, Verb};

/// What an action works with, besides the row.
#[derive(Clone, Copy)]
pub enum With {
    Numbers(f32, f32),
    /// A product's result, with a row for each token.
    Input,
    /// Like `Input` with two more rows. A list picks one row for each token.
    Picked,
    /// A product's result, with one value for each token.
    Gate,
    /// This many weights that all tokens share: a whole row, or a single value.
    Weights(usize),
    /// The row as it was after the action with this number.
    Earlier(usize),
}

pub struct VectorRun {
    pub cols: usize,
    pub tokens: usize,
    pub actions: Vec<(Verb, With)>,
}

impl VectorRun {
    /// The RMS norm of a block's result and its sum with the residual, as Gemma has after each block.
    pub fn after_block(cols: usize, tokens: usize) -> Self {
        let actions = vec![
            (Verb::Load, With::Input),
            (Verb::RmsNorm, With::Numbers(0.125, 0.0)),
            (Verb::Multiply, With::Weights(cols)),
            (Verb::Add, With::Input),
            (Verb::Store, With::Input),
        ];
        Self {
            cols,
            tokens,
            actions,
        }
    }
}

impl Vectors {
    pub(super) fn weights(&self) -> impl Iterator<Item = &Operand> {
        let weighted = self.actions.iter().filter(|own| own.is_weights != 0);
        weighted.map(|own| &own.values)
    }
}

impl Mixer for VectorRun {
    fn kind(&self) -> Kind {
        Kind::Vectors
    }

    fn inputs(&self) -> Vec<usize> {
        let len = |&(_, with): &(Verb, With)| match with {
            With::Input => Some(self.cols * self.tokens),
            With::Picked => Some(self.cols * (self.tokens + 2)),
            With::Gate => Some(self.tokens),
            _ => None,
        };
        self.actions.iter().filter_map(len).collect()
    }

    fn step(&self, inputs: &[Operand]) -> Step {
        let (mut results, mut inputs) = (inputs.len().., inputs.iter().cloned());
        let (mut actions, mut picks, cols) = (Vec::new(), Operand::None, self.cols);
        for (number, &(verb, with)) in self.actions.iter().enumerate() {
            let mut own = Action {
                verb,
                ..Action::default()
            };
            match with {
                _ if verb == Verb::Store => {
                    let (index, len) = (results.next().unwrap_or(0), cols * self.tokens);
                    (own.values, own.stride) = (Operand::Y { index, len }, cols as i32);
                }
                With::Numbers(a, b) => (own.a, own.b) = (a, b),
                With::Input | With::Gate => {
                    own.values = inputs.next().unwrap_or_default();
                    own.stride = (own.values.len() / self.tokens) as i32;
                    own.is_scalar = (own.stride == 1).into();
                }
                With::Picked => {
                    own.values = inputs.next().unwrap_or_default();
                    (own.stride, own.is_picked) = (cols as i32, 1);
                    picks = Operand::of(&Vec::from_iter((2..self.tokens as i32 + 2).rev()));
                }
                With::Weights(len) => {
                    let values = Stream::HeadNorm.draw(number, len, |rng| 0.5 + rng.f32());
                    own.values = Operand::weights(0, &values);
                    (own.is_weights, own.is_scalar) = (1, (len == 1).into());
                }
                With::Earlier(action) => own.earlier = action as i32,
            }
            actions.push(own);
        }
        let (actions, cols) = (actions.into(), cols as i32);
        Step {
            kind: Kind::Vectors,
            tokens: self.tokens as i32,
            vectors: Vectors {
                actions,
                picks,
                cols,
                unused: 0,
            },
            ..Step::default()
        }
    }
}
