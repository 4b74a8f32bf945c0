//! The nodes of a run of cheap operations on vectors.

use anyhow::Result;

use super::Nodes;
use super::heads::packed;
use crate::llama::ggml::api::{TYPE_F32, TYPE_I32, Tensor};
use crate::step::{Vectors, Verb};

impl Nodes<'_> {
    pub(super) fn act(&mut self, all: &Vectors, tokens: usize) -> Result<()> {
        let (mut history, mut row) = (Vec::new(), Tensor::NONE);
        for (number, action) in all.actions.iter().enumerate() {
            let (values, a, b) = (&action.values, action.a, action.b);
            let lengths = [values.len() / tokens, tokens, 1, 1];
            let operand = match values.is_some() {
                _ if action.verb > Verb::Multiply => Tensor::NONE,
                true if action.is_weights != 0 => {
                    self.tensor(values, TYPE_F32, [values.len(), 1, 1])
                }
                true if action.is_picked != 0 => {
                    let cols = all.cols as usize;
                    let lengths = [cols, values.len() / cols, 1, 1];
                    let rows = self.floats(values, lengths, packed(lengths))?;
                    let picks = self.tensor(&all.picks, TYPE_I32, [tokens, 1, 1]);
                    kept!(self, get_rows(rows, picks))
                }
                true => self.floats(values, lengths, packed(lengths))?,
                false => history[action.earlier as usize],
            };
            let before = row;
            row = match action.verb {
                Verb::Load => operand,
                Verb::Add => node!(self, add(row, operand)),
                Verb::Multiply => node!(self, mul(row, operand)),
                Verb::Scale => node!(self, scale_bias(row, a, b)),
                Verb::Clamp => node!(self, clamp(row, a, b)),
                // ggml's NORM is both `Center` and `RmsNorm`.
                Verb::RmsNorm if all.actions[number - 1].verb == Verb::Center => {
                    node!(self, norm(row, a))
                }
                Verb::RmsNorm => node!(self, rms_norm(row, a)),
                Verb::Sigmoid => node!(self, sigmoid(row)),
                Verb::Silu => node!(self, silu(row)),
                Verb::Gelu => node!(self, gelu(row)),
                Verb::Tanh => node!(self, tanh(row)),
                Verb::Center | Verb::Store => row,
            };
            match all.actions.get(number + 1) {
                Some(next) if next.verb == Verb::Store => {
                    call!(self, set_output(row));
                    self.finish(&next.values, row)?;
                }
                _ if action.verb == Verb::Load || row.0 == before.0 => {}
                _ => self.keep(row).map(|row| self.order.push(row))?,
            }
            history.push(row);
        }
        Ok(())
    }
}
