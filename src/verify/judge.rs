//! Compares a kernel's output with what its steps must give: each row by itself, then the NMSE.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use bytemuck::cast_slice;

use super::evaluate::Task;
use super::interval::Wanted;
use crate::backend::{Job, Output, POISON, TimedMixer};
use crate::step::{Kind, is_internal};

/// With fewer rows the NMSE is too noisy to be judged.
const NMSE_MIN_ROWS: usize = 64;

/// The first thing wrong with an output.
#[derive(Debug)]
pub struct Fault {
    /// The number of the faulty result. A product's result has the product's number.
    pub product: usize,
    pub what: String,
}

/// Checks an output. Returns the first fault, or else the worst NMSE of any y that is not all zeros.
///
/// A step that reads an earlier y is checked against the y that the kernel itself stored.
pub fn judge(output: &Output, task: &Task) -> Result<Option<f64>, Fault> {
    if let Some(product) = output.overrun {
        let what = "wrote outside y".to_owned();
        return Err(Fault { product, what });
    }
    let (mut known, mut worst) = (Vec::new(), None);
    for step in task.steps {
        let left = output.y.get(known.len()..).unwrap_or_default();
        for (product, wanted) in (known.len()..).zip(task.evaluate(step, &known, left)) {
            let y = output.y.get(product).map_or(&[][..], Vec::as_slice);
            if y.is_empty() && is_internal(task.steps, product) {
                known.push(wanted);
                continue;
            }
            let nmse = compare(y, &wanted).map_err(|what| Fault { product, what })?;
            worst = nmse.into_iter().chain(worst).reduce(f64::max);
            known.push(Wanted::exactly(y));
        }
    }
    Ok(worst)
}

/// The outputs of timed mixers that have passed, with their NMSE.
///
/// The reference for a long cache is slow. But a model's layers have few forms, and a kernel gives the
/// same bits each time, so an output is known by its hash and only judged once.
#[derive(Default)]
pub struct Passed(RefCell<HashMap<u64, Option<f64>>>);

impl Passed {
    /// Like [`judge`], for the job's mixers. In a fault, the mixers are numbered after the products.
    pub fn judge_mixers(
        &self,
        output: &Output,
        job: &Job,
        task: &Task,
    ) -> Result<Option<f64>, Fault> {
        let (mut rest, mut worst) = (output.y.get(job.products.len()..).unwrap_or_default(), None);
        let mut forms = HashSet::new();
        for (product, TimedMixer { step, .. }) in (job.products.len()..).zip(&job.mixers) {
            let count = step.results().len();
            let Some((mut ys, later)) = rest.split_at_checked(count) else {
                let what = "gave no result".to_owned();
                return Err(Fault { product, what });
            };
            rest = later;
            // Of the layers that carry the same state, only the first has its state read back.
            if !forms.insert(step.carried()) && step.kind == Kind::Recurrence {
                ys = &ys[..1];
            }
            let bits = Vec::from_iter(ys.iter().map(|y| cast_slice::<f32, u32>(y)));
            let key = self.0.borrow().hasher().hash_one((step.form(), bits));
            if let Entry::Vacant(new) = self.0.borrow_mut().entry(key) {
                let pairs = ys.iter().zip(task.evaluate(step, &[], ys));
                let each: Result<Vec<_>, _> =
                    pairs.map(|(y, wanted)| compare(y, &wanted)).collect();
                new.insert(each.map_err(|what| Fault { product, what })?[0]);
            }
            worst = self.0.borrow()[&key]
                .into_iter()
                .chain(worst)
                .reduce(f64::max);
        }
        Ok(worst)
    }
}

pub(super) fn compare(y: &[f32], wanted: &Wanted) -> Result<Option<f64>, String> {
    let rows = &wanted.rows;
    if y.len() != rows.len() {
        return Err(format!("gave {} rows of {}", y.len(), rows.len()));
    }
    let error = |row: usize| (f64::from(y[row]) - rows[row].value).abs();
    // Written with `<=`, so that a NaN fails.
    let within = |&row: &usize| error(row) <= rows[row].bound;
    let mut wrong = (0..y.len()).filter(|row| !within(row));
    if let Some(row) = wrong.next() {
        let got = match y[row].to_bits() {
            POISON => "nothing (never written)".to_owned(),
            _ => format!("{:.6e}", y[row]),
        };
        let (value, bound) = (rows[row].value, rows[row].bound);
        let others = match wrong.count() {
            0 => String::new(),
            more => format!(", and {more} more of {} rows", y.len()),
        };
        return Err(format!(
            "row {row}: got {got}, wanted {value:.6e} within {bound:.1e}{others}"
        ));
    }
    let squared_error: f64 = (0..y.len()).map(|row| error(row).powi(2)).sum();
    let squared_norm: f64 = rows.iter().map(|row| (row.value - row.added).powi(2)).sum();
    let nmse =
        (squared_norm > 0.0 && wanted.nmse.is_finite()).then(|| squared_error / squared_norm);
    match nmse {
        Some(nmse) if y.len() >= NMSE_MIN_ROWS && nmse > wanted.nmse => {
            Err(format!("NMSE {nmse:.1e} is above {:.0e}", wanted.nmse))
        }
        _ => Ok(nmse),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Precision;
    use crate::quant::{Q4_0, Q4_1, Q5_1, Q8_0, half_at};
    use crate::step::{Fusion, Link, Product, Shape, fuse};
    use crate::support::normal;
    use crate::verify::input::rounding_errors;
    use crate::verify::{Input, Reference};

    fn rounded(reference: &Reference) -> Vec<f32> {
        reference.y.iter().map(|row| row.value as f32).collect()
    }

    fn verdict(y: Vec<Vec<f32>>, products: &[Product], input: &Input) -> Result<(), String> {
        let of = |product| Reference::of(product, &[&input.x]).remove(0);
        let references: Vec<_> = products.iter().map(of).collect();
        let task = Task {
            products,
            steps: &fuse(products, &[Fusion::Gate], false),
            precisions: &[Precision::Int8; 2],
            input,
            references: references.iter().map(Some).collect(),
        };
        let judged = judge(&Output { y, overrun: None }, &task);
        judged.map(drop).map_err(|fault| fault.what)
    }

    #[test]
    fn the_exact_x_shows_one_wrong_weight_that_nmse_hides() {
        let product = Product::generated(Shape::dense(&Q8_0, 128, 4096), 1);
        let mut bytes = product.weights.to_vec();
        bytes[77 * product.shape.row_bytes() + 9] ^= 0x08;
        let damaged = Product::new(product.shape, bytes.into(), 1);
        let [exact, normal] = Input::pair(4096, 1).map(|input| {
            let y = rounded(&Reference::of(&damaged, &[&input.x])[0]);
            verdict(vec![y], std::slice::from_ref(&product), &input)
        });
        assert!(exact.unwrap_err().starts_with("row 77: got"));
        assert_eq!(normal, Ok(()));
    }

    #[test]
    fn a_small_error_on_every_row_fails_by_nmse() {
        let products = [Product::generated(Shape::dense(&Q4_0, 64, 4096), 2)];
        let input = Input::normal(4096, 2);
        let y = rounded(&Reference::of(&products[0], &[&input.x])[0]);
        let scaled = y.iter().map(|y| y * 1.03).collect();
        let what = verdict(vec![scaled], &products, &input).unwrap_err();
        assert_eq!(what, "NMSE 9.0e-4 is above 5e-4");
    }

    /// y as llama.cpp computes it on CUDA: quants meet the rounded x, and each block's `offset`
    /// meets the sum of x from before rounding.
    fn with_unrounded_sums(product: &Product, x: &[f32], offset: fn(&[u8]) -> f32) -> Vec<f32> {
        let errors: Vec<_> = x.as_chunks().0.iter().map(rounding_errors).collect();
        let in_int8 = x.iter().zip(errors.as_flattened()).map(|(x, e)| x - e);
        let mut y = rounded(&Reference::of(product, &[&Vec::from_iter(in_int8)])[0]);
        for (row, y) in y.iter_mut().enumerate() {
            let blocks = product.row(row).chunks(product.shape.format.block_bytes);
            for (block, errors) in blocks.zip(&errors) {
                *y += offset(block) * errors.iter().sum::<f32>();
            }
        }
        y
    }

    #[test]
    fn unrounded_sums_of_x_pass_on_short_rows_under_any_seed() {
        let products = [Product::generated(Shape::dense(&Q4_0, 64, 64), 1)];
        for seed in 0..500 {
            let input = Input::normal(64, seed);
            let y = with_unrounded_sums(&products[0], &input.x, |block| -8.0 * half_at(block));
            assert_eq!(verdict(vec![y], &products, &input), Ok(()), "seed {seed}");
        }
    }

    #[test]
    fn unrounded_sums_of_x_pass_in_a_chain_where_x_is_not_balanced() {
        for format in [&Q4_1, &Q5_1] {
            let products = [Product::generated(Shape::dense(format, 64, 2048), 1)];
            let mut rng = fastrand::Rng::with_seed(2);
            for _ in 0..200 {
                let x = (0..2048).map(|_| normal(&mut rng)).collect();
                let input = Input { x, exact: false };
                let y = with_unrounded_sums(&products[0], &input.x, |block| half_at(&block[2..]));
                assert_eq!(verdict(vec![y], &products, &input), Ok(()));
            }
        }
    }

    #[test]
    fn a_fused_pair_is_held_to_silu_of_gate_times_up() {
        let shape = Shape::dense(&Q4_0, 64, 256);
        let mut products = [1, 2].map(|seed| Product::generated(shape, seed));
        let input = Input::exact(256, 3);
        let [gate, up] = [0, 1].map(|i| rounded(&Reference::of(&products[i], &[&input.x])[0]));
        let silu = gate.iter().map(|gate| gate / (1.0 + (-gate).exp()));
        let fused: Vec<f32> = silu.zip(&up).map(|(silu, up)| silu * up).collect();

        assert!(verdict(vec![vec![], fused.clone()], &products, &input).is_err());
        products[1].link = Link::Gated;
        assert_eq!(verdict(vec![vec![], fused], &products, &input), Ok(()));
        assert!(verdict(vec![vec![], up], &products, &input).is_err());
    }
}
