//! Holds an output against its reference: every row by itself, then the whole.

use super::reference::{Expected, Reference};
use crate::backend::{Output, POISON, Precision};
use crate::matrix::{Link, Product};

/// The NMSE allowed when nothing is rounded below f32.
const NMSE_F32: f64 = 1e-10;

/// The NMSE that llama.cpp's own tests allow.
const NMSE_ROUNDED: f64 = 5e-4;

/// With fewer rows the NMSE is too noisy to be judged.
const NMSE_MIN_ROWS: usize = 64;

/// The first thing wrong with an output.
#[derive(Debug)]
pub struct Fault {
    /// Index of the product.
    pub product: usize,
    pub what: String,
}

/// Checks the output of `products`, each computed with its `precision` from an x that is `exact`
/// in int8 or not. Returns the NMSE of the worst product, if any has a y that is not all zeros.
pub fn judge(
    output: &Output,
    products: &[Product],
    references: &[&Reference],
    precisions: &[Precision],
    exact: bool,
) -> Result<Option<f64>, Fault> {
    if let Some(product) = output.overrun {
        let what = "wrote outside y".to_owned();
        return Err(Fault { product, what });
    }
    let y = |index: usize| output.y.get(index).map_or(&[][..], Vec::as_slice);
    let fused_gate = |index: usize| {
        let up = products.get(index + 1);
        y(index).is_empty() && up.is_some_and(|up| up.link == Link::Gated)
    };
    let mut worst = None;
    for index in (0..products.len()).filter(|&index| !fused_gate(index)) {
        let tolerance = Tolerance::new(precisions[index], exact);
        let own = references[index].y.iter().map(|row| tolerance.range(row));
        let wanted: Vec<Range> = match index.checked_sub(1).filter(|&gate| fused_gate(gate)) {
            Some(gate) => {
                let tolerance = Tolerance::new(precisions[gate], exact);
                let gates = references[gate].y.iter().map(|row| tolerance.range(row));
                gates.zip(own).map(|(gate, up)| gated(gate, up)).collect()
            }
            None => own.collect(),
        };
        let nmse = compare(y(index), &wanted, tolerance.nmse).map_err(|what| Fault {
            product: index,
            what,
        })?;
        worst = nmse.into_iter().chain(worst).reduce(f64::max);
    }
    Ok(worst)
}

/// A row may be off by these shares of its magnitude and its envelope, added up.
struct Tolerance {
    of_magnitude: f64,
    of_envelope: f64,
    nmse: f64,
}

impl Tolerance {
    fn new(precision: Precision, exact: bool) -> Self {
        // Half a step of an int8 block, on every weight at once.
        const ROUNDED_X: f64 = 1.0 / 254.0;
        let (of_magnitude, of_envelope, nmse) = match (precision, exact) {
            (Precision::F32, _) | (Precision::Int8, true) => (2e-6, 2e-7, NMSE_F32),
            (Precision::Int8, false) => (2e-6, ROUNDED_X, NMSE_ROUNDED),
            (Precision::Half, true) => (2e-3, 2e-4, NMSE_ROUNDED),
            (Precision::Half, false) => (2e-3, ROUNDED_X, NMSE_ROUNDED),
        };
        Self {
            of_magnitude,
            of_envelope,
            nmse,
        }
    }

    fn range(&self, row: &Expected) -> Range {
        Range {
            value: row.value,
            bound: self.of_magnitude * f64::from(row.magnitude)
                + self.of_envelope * f64::from(row.envelope),
        }
    }
}

#[derive(Clone, Copy)]
struct Range {
    value: f64,
    bound: f64,
}

/// `silu(gate) * up`, with the errors of both carried through.
fn gated(gate: Range, up: Range) -> Range {
    const STEEPEST_SILU: f64 = 1.1;
    const FAST_EXP_ERROR: f64 = 1e-5;
    let silu = gate.value / (1.0 + (-gate.value).exp());
    let silu_bound = STEEPEST_SILU * gate.bound + FAST_EXP_ERROR * silu.abs();
    Range {
        value: silu * up.value,
        bound: silu_bound * (up.value.abs() + up.bound) + silu.abs() * up.bound,
    }
}

fn compare(y: &[f32], wanted: &[Range], nmse_limit: f64) -> Result<Option<f64>, String> {
    if y.len() != wanted.len() {
        return Err(format!("gave {} rows of {}", y.len(), wanted.len()));
    }
    let (mut squared_error, mut squared_norm) = (0.0, 0.0);
    for (row, (&got, &Range { value, bound })) in y.iter().zip(wanted).enumerate() {
        let error = (f64::from(got) - value).abs();
        // In this form a NaN fails.
        let within = error <= bound;
        if !within {
            let got = match got.to_bits() {
                POISON => "nothing (never written)".to_owned(),
                _ => format!("{got:.6e}"),
            };
            return Err(format!(
                "row {row}: got {got}, wanted {value:.6e} within {bound:.1e}"
            ));
        }
        squared_error += error * error;
        squared_norm += value * value;
    }
    let nmse = (squared_norm > 0.0).then(|| squared_error / squared_norm);
    match nmse {
        Some(nmse) if y.len() >= NMSE_MIN_ROWS && nmse > nmse_limit => {
            Err(format!("NMSE {nmse:.1e} is above {nmse_limit:.0e}"))
        }
        _ => Ok(nmse),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matrix::Shape;
    use crate::quant::{Q4_0, Q4_1, Q5_1, Q8_0, half_at};
    use crate::random::normal;
    use crate::verify::Input;
    use crate::verify::input::rounding_errors;

    fn rounded(reference: &Reference) -> Vec<f32> {
        reference.y.iter().map(|row| row.value as f32).collect()
    }

    fn verdict(y: Vec<Vec<f32>>, products: &[Product], input: &Input) -> Result<(), String> {
        let of = |product| Reference::of(product, &[&input.x]).remove(0);
        let references: Vec<_> = products.iter().map(of).collect();
        let references: Vec<_> = references.iter().collect();
        let output = Output { y, overrun: None };
        let precisions = [Precision::Int8; 2];
        let judged = judge(&output, products, &references, &precisions, input.exact);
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
