//! What each step of a job must give, in f64, with the errors of its products carried through.

use super::attention::attend;
use super::interval::{F32_STEP, FAST_EXP_ERROR, Interval, Wanted};
use super::{Input, Reference};
use crate::backend::Precision;
use crate::matrix::Product;
use crate::step::{Routing, Softmax, Step, Vector, seeded};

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

impl Task<'_> {
    /// The y of each of the step's products, given the `earlier` ys of the job.
    pub(super) fn evaluate(&self, step: &Step, earlier: &[Wanted]) -> Vec<Wanted> {
        let first = &self.products[step.products.start];
        let (chosen, weights) = match step.routing {
            Some(routing) => {
                let logits = match routing.logits {
                    Vector::Y(router) => &earlier[router],
                    _ => &Wanted::exactly(&seeded::logits(first, routing.tied)),
                };
                route(&logits.rows, first.shape.used(), routing)
            }
            None => {
                let weights = seeded::expert_weights(first.shape.used());
                (first.chosen.clone(), Wanted::exactly(&weights).rows)
            }
        };

        let biased = |(place, index): (usize, usize)| {
            let (mut y, shape) = (
                self.multiply(step, index, &chosen, earlier),
                self.products[index].shape,
            );
            if step.scales[place] {
                let scales = seeded::scales(index, shape);
                for (rows, &expert) in y.rows.chunks_mut(shape.rows).zip(&chosen) {
                    let scale = Interval::within(scales[expert as usize].into(), F32_STEP);
                    rows.iter_mut().for_each(|row| *row = row.times(scale));
                }
            }
            if step.biases[place] {
                let bias = seeded::bias(index, shape);
                let (biases, none) = (bias.chunks(shape.rows), vec![0.0; shape.rows]);
                let of_expert =
                    |&expert: &u32| biases.clone().nth(expert as usize).unwrap_or(&none);
                y.add(chosen.iter().flat_map(of_expert).copied());
            }
            y
        };
        let mut ys: Vec<Wanted> = step.products.clone().enumerate().map(biased).collect();
        if let Some(attention) = &step.attention {
            return attend(attention, [0, 1, 2].map(|i| &ys[i].rows[..])).into();
        }

        let mut y = ys.pop().expect("a step has a product");
        if let Some(kind) = step.gate {
            let gates = std::mem::take(&mut ys[0]);
            let pairs = gates.rows.iter().zip(y.rows);
            y.rows = pairs.map(|(gate, up)| gate.gating(up, kind)).collect();
        }
        if step.sum {
            let rows = first.shape.rows;
            let total = |row: usize| {
                let terms = y.rows[row..].iter().step_by(rows).zip(&weights);
                let terms = terms.map(|(term, &weight)| term.times(weight));
                terms.fold(Interval::default(), Interval::plus)
            };
            y.rows = (0..rows).map(total).collect();
        }
        if let Some(residual) = step.residual {
            y.add(match residual {
                Vector::X => self.given_x(),
                Vector::Y(product) => earlier[product].values(),
                Vector::Seeded => seeded::residual(y.rows.len()),
            });
        }
        ys.push(y);
        ys
    }

    /// The job's x, as its first step is given it.
    fn given_x(&self) -> Vec<f32> {
        let x = &self.input.x[..self.products[0].shape.x_len()];
        match self.steps[0].norm {
            true => seeded::before_norm(x),
            false => x.to_vec(),
        }
    }

    /// One of the step's products, of the `chosen` experts.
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
        let Vector::Y(source) = step.input else {
            return Wanted::product(&of(&self.input.x), precision, exact);
        };

        let x = &earlier[source];
        let values = match step.norm {
            true => seeded::norm(&x.values()),
            false => x.values(),
        };
        let mut y = Wanted::product(&of(&values), precision, false);
        // An x that the kernel kept to itself is known only within its bounds. None has a norm.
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

/// The experts in the order of their logits: the largest first, and the lower number on a tie.
pub(super) fn ranking(logits: &[Interval]) -> Vec<u32> {
    let mut experts: Vec<u32> = (0..logits.len() as u32).collect();
    experts.sort_by(|&a, &b| (logits[b as usize].value).total_cmp(&logits[a as usize].value));
    experts
}

/// The `used` experts that are chosen, and their weights.
fn route(logits: &[Interval], used: usize, routing: Routing) -> (Vec<u32>, Vec<Interval>) {
    let ranking = ranking(logits);
    let largest = logits[ranking[0] as usize].value;
    let share = |&expert: &u32| (logits[expert as usize].value - largest).exp();
    let among = match routing.softmax {
        Softmax::OfAll => ranking.len(),
        Softmax::Normalized | Softmax::OfChosen => used,
    };
    let factor = f64::from(routing.scale) / ranking[..among].iter().map(share).sum::<f64>();
    let doubt = logits.iter().fold(0.0, |most, logit| logit.bound.max(most));
    let error = (2.0 * doubt).exp_m1() + FAST_EXP_ERROR;
    let weight = |expert| Interval::within(factor * share(expert), error);
    let weights = ranking[..used].iter().map(weight).collect();
    (ranking[..used].to_vec(), weights)
}
