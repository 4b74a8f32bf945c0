//! What each step of a job must give, in f64, with the errors of its products carried through.

use super::attention::attend;
use super::interval::{F32_STEP, FAST_EXP_ERROR, Interval, Wanted};
use super::recurrence::recur;
use super::{Input, Reference};
use crate::backend::Precision;
use crate::step::{Experts, Kind, Op, Operand, Product, Softmax, Step, seeded};

/// What a kernel was asked to compute, and from which x.
pub struct Task<'a> {
    pub products: &'a [Product],
    pub steps: &'a [Step],
    /// The arithmetic of each product.
    pub precisions: &'a [Precision],
    pub input: &'a Input,
    /// For each product, its reference under `input`. Only those of direct steps are needed.
    pub references: Vec<Option<&'a Reference>>,
}

/// The results of attention or of the gated delta net, all of whose operands are given.
pub fn evaluate_given(step: &Step) -> Vec<Wanted> {
    let value = |operand: &Operand| Wanted::exactly(&operand.given());
    match step.kind {
        Kind::Attention => attend(step, &value, &[]),
        _ => recur(step, &value),
    }
}

impl Task<'_> {
    /// The expected value of each of the step's results, given the job's `earlier` results. `left`
    /// has what the kernel stored, for results that it may round either way before it uses them.
    pub(super) fn evaluate(
        &self,
        step: &Step,
        earlier: &[Wanted],
        left: &[Vec<f32>],
    ) -> Vec<Wanted> {
        let value = |operand: &Operand| self.value(operand, earlier);
        match step.kind {
            Kind::Products => self.products(step, earlier),
            Kind::Attention => attend(step, &value, left),
            Kind::Recurrence => recur(step, &value),
            Kind::Vectors => super::vectors::act(step, &value),
        }
    }

    /// The floats of an operand.
    fn value(&self, operand: &Operand, earlier: &[Wanted]) -> Wanted {
        Wanted::exactly(&match *operand {
            Operand::Y { index, .. } => return earlier[index].clone(),
            Operand::Part { ref of, first } => {
                let mut whole = self.value(of, earlier);
                whole.rows.drain(..first);
                return whole;
            }
            Operand::X { len } => self.input.x[..len].to_vec(),
            Operand::Unnormed { len, cols } => seeded::before_norm(&self.input.x[..len], cols),
            Operand::Logits { product, tied } => seeded::logits(&self.products[product], tied),
            _ => operand.given(),
        })
    }

    fn products(&self, step: &Step, earlier: &[Wanted]) -> Vec<Wanted> {
        let (chosen, softmax): (Vec<u32>, Vec<Interval>) = match &step.experts.logits {
            Operand::None => (
                self.products[step.own_products().start].chosen.clone(),
                Vec::new(),
            ),
            logits => {
                let logits = self.value(logits, earlier).rows;
                let tokens = logits.chunks(step.experts.stored as usize);
                tokens
                    .flat_map(|logits| route(logits, &step.experts))
                    .unzip()
            }
        };
        let multiply = |index| self.multiply(step, index, &chosen, earlier);
        let mut ys = Vec::from_iter(step.own_products().map(multiply));

        for op in step.after.iter() {
            let (place, operand) = (op.matrix as usize, self.value(&op.operand, earlier));
            let (rows, mut y) = (
                step.matrices[place].rows as usize,
                std::mem::take(&mut ys[place]),
            );
            // A slot that has no expert has no scale and no bias.
            let of_each_row = |len: usize| {
                let (all, none) = (operand.values(), [0.0]);
                let own = |&expert: &u32| all.chunks(len).nth(expert as usize).unwrap_or(&none);
                let slots = chosen.iter().map(own);
                Vec::from_iter(slots.flat_map(|own| own.iter().copied().cycle().take(rows)))
            };
            match op.kind {
                Op::Scale => (y.rows.iter_mut().zip(of_each_row(1))).for_each(|(row, scale)| {
                    *row = row.times(Interval::within(scale.into(), F32_STEP))
                }),
                Op::Bias => y.add(of_each_row(rows)),
                Op::Add => y.add(operand.values()),
                Op::Sigmoid => {
                    let tokens = y
                        .rows
                        .chunks_mut(step.y().len() / step.tokens as usize)
                        .zip(&operand.rows);
                    tokens.for_each(|(rows, gate)| {
                        rows.iter_mut().for_each(|y| *y = y.times(gate.sigmoid()))
                    });
                }
                Op::Silu | Op::Gelu | Op::Clamped if place == 0 => {
                    let pairs = y
                        .rows
                        .chunks(rows)
                        .flat_map(|both| both.iter().zip(&both[rows / 2..]));
                    y.rows = pairs.map(|(gate, &up)| gate.gating(up, op)).collect();
                }
                Op::Sum => {
                    let weights = if op.operand.is_some() {
                        &operand.rows
                    } else {
                        &softmax
                    };
                    let used = step.experts.used as usize;
                    let tokens = y.rows.chunks(used * rows).zip(weights.chunks(used));
                    let sums = tokens.flat_map(|(experts, weights)| {
                        let terms = move |row| experts.iter().skip(row).step_by(rows).zip(weights);
                        (0..rows)
                            .map(move |row| terms(row).map(|(y, &weight)| y.times(weight)).sum())
                    });
                    y.rows = sums.collect();
                }
                Op::Silu | Op::Gelu | Op::Clamped => {
                    let pairs = std::mem::take(&mut ys[place - 1])
                        .rows
                        .into_iter()
                        .zip(y.rows);
                    y.rows = pairs.map(|(gate, up)| gate.gating(up, op)).collect();
                }
                Op::RmsNorm => unreachable!("no step has a norm after its products"),
            }
            ys[place] = y;
        }
        ys
    }

    /// The expected result of the job's product number `index`, with the `chosen` experts.
    fn multiply(&self, step: &Step, index: usize, chosen: &[u32], earlier: &[Wanted]) -> Wanted {
        let (precision, exact) = (self.precisions[index], self.input.exact);
        if let Some(reference) = self.references[index].filter(|_| step.is_direct()) {
            return Wanted::product(&reference.y, precision, exact);
        }
        let product = Product {
            chosen: chosen.to_vec(),
            ..self.products[index].clone()
        };
        let of = |x: &[f32]| Reference::of(&product, &[x]).remove(0).y;
        if step.takes_x() {
            return Wanted::product(&of(&self.input.x), precision, exact);
        }

        let x = self.value(&step.x, earlier);
        let values = (step.before.iter()).fold(x.values(), |values, norm| {
            let weights = norm
                .operand
                .given::<f32>()
                .into_iter()
                .map(|own| own * norm.alpha);
            seeded::norm(&values, &Vec::from_iter(weights), norm.epsilon)
        });
        let mut y = Wanted::product(&of(&values), precision, false);
        // An x that the kernel did not store is known only within its bounds. No such x takes a norm.
        if x.nmse > 0.0 {
            let bounds: Vec<f32> = x.rows.iter().map(|x| x.bound as f32).collect();
            for (row, spread) in y.rows.iter_mut().zip(of(&bounds)) {
                row.bound += f64::from(spread.magnitude);
            }
            y.nmse = y.nmse.max(x.nmse);
        }
        y
    }
}

/// The indices of `values` in descending order of value, with the lower index first on a tie.
pub(super) fn ranking(values: &[f64]) -> Vec<usize> {
    let mut places = Vec::from_iter(0..values.len());
    places.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    places
}

/// The experts that one token chooses, each with its weight.
fn route(logits: &[Interval], routing: &Experts) -> Vec<(u32, Interval)> {
    let total: f64 = logits.iter().map(|logit| logit.value.exp()).sum();
    let scores = Vec::from_iter(logits.iter().map(|logit| match routing.sigmoid {
        0 => logit.value.exp() / total,
        _ => logit.sigmoid().value,
    }));
    let mut keys = scores.clone();
    (keys.iter_mut().zip(routing.bias.given::<f32>()))
        .for_each(|(key, bias)| *key += f64::from(bias));
    if let Some(size) = keys.len().checked_div(routing.groups as usize) {
        let best_two = |group: &[f64]| ranking(group)[..2].iter().map(|&at| group[at]).sum();
        let groups = ranking(&Vec::from_iter(keys.chunks(size).map(best_two)));
        for group in &groups[routing.groups_used as usize..] {
            keys[group * size..][..size].fill(f64::NEG_INFINITY);
        }
    }
    let chosen = &ranking(&keys)[..routing.used as usize];
    let sum = chosen.iter().map(|&expert| scores[expert]).sum::<f64>() + f64::from(routing.epsilon);
    let divisor = match routing.softmax {
        Softmax::OfAll => 1.0,
        Softmax::Normalized | Softmax::OfChosen => sum.max(routing.least_sum.into()),
    };
    let doubt = logits.iter().fold(0.0, |most, logit| logit.bound.max(most));
    let error = (2.0 * doubt).exp_m1() + FAST_EXP_ERROR;
    let weight = |expert: usize| f64::from(routing.scale) * scores[expert] / divisor;
    Vec::from_iter(
        chosen
            .iter()
            .map(|&expert| (expert as u32, Interval::within(weight(expert), error))),
    )
}
