//! Faults planted in the fused cases. That their right answers are right is shown by llama.cpp,
//! which passes them in the tests of a real build.

use std::collections::HashSet;

use super::cases::cases;
use super::evaluate::ranking;
use super::interval::Wanted;
use super::{Input, Task, Trial, judge};
use crate::backend::{Output, Precision};
use crate::matrix::{NO_EXPERT, Product};
use crate::quant::{Q4_0, Q4_K};
use crate::step::{Attention, Gate, Rope, Softmax, Step, Vector, is_internal, seeded};

fn task<'a>(products: &'a [Product], steps: &'a [Step], input: &'a Input) -> Task<'a> {
    Task {
        products,
        steps,
        precisions: &[Precision::Int8; 8],
        input,
        references: vec![None; products.len()],
    }
}

/// The output of a kernel that makes no error but the last rounding, and shows no more than it must.
pub fn compute(products: &[Product], steps: &[Step], x: &[f32]) -> Output {
    let (x, exact) = (x.to_vec(), false);
    let (input, mut known) = (Input { x, exact }, Vec::new());
    for step in steps {
        let ys = task(products, steps, &input).evaluate(step, &known);
        known.extend(ys.iter().map(|y| Wanted::exactly(&y.values())));
    }
    let shown = |(product, y): (usize, &Wanted)| match is_internal(steps, product) {
        true => Vec::new(),
        false => y.values(),
    };
    let y = known.iter().enumerate().map(shown).collect();
    Output { y, overrun: None }
}

/// Changes the last step of a case, or its products or x. `None` if the case lacks what it is about.
type Fault = fn(&mut Step, &mut [Product], &mut Vec<f32>) -> Option<()>;

fn clear(flag: &mut bool) -> Option<()> {
    std::mem::take(flag).then_some(())
}

fn attention(step: &mut Step) -> Option<&mut Attention> {
    step.attention.as_mut()
}

fn rope(step: &mut Step) -> Option<&mut Rope> {
    attention(step)?.rope.as_mut()
}

#[rustfmt::skip]
const FAULTS: &[(&str, Fault)] = &[
    ("rows of the last matrix shifted", |_, products, _| {
        let last = products.last_mut()?;
        let mut bytes = last.weights.to_vec();
        bytes.rotate_left(last.shape.row_bytes());
        last.weights = bytes.into();
        Some(())
    }),
    ("no norm", |step, products, x| {
        clear(&mut step.norm)?;
        *x = seeded::before_norm(&x[..products[0].shape.cols]);
        Some(())
    }),
    ("a sum of squares that lacks one value in 1000", |step, _, x| {
        // That is 15% of what the root is taken of. Attention's f16 hides it.
        let shows = step.norm && step.is_direct() && step.attention.is_none();
        shows.then(|| x.iter_mut().for_each(|x| *x *= 1.0 + 0.15 / 2000.0))
    }),
    ("no bias", |step, _, _| step.biases.iter_mut().rev().find_map(clear)),
    ("no scale of a matrix", |step, _, _| step.scales.iter_mut().rev().find_map(clear)),
    ("no residual", |step, _, _| step.residual.take().map(drop)),
    ("a stale x", |step, _, _| (step.input != Vector::X).then(|| step.input = Vector::X)),
    ("gate and up swapped", |step, products, _| step.gate.map(|_| products.swap(0, 1))),
    ("another activation", |step, _, _| {
        step.gate = Some(match step.gate? {
            Gate::Silu => Gate::Gelu,
            Gate::Gelu => Gate::Clamped { alpha: 1.702, limit: 7.0 },
            Gate::Clamped { alpha, .. } => Gate::Clamped { alpha, limit: 8.0 },
        });
        Some(())
    }),
    ("experts in another order", |step, products, _| {
        let listed = products[0].chosen.len() > 1 && step.router().is_none();
        listed.then(|| products.iter_mut().for_each(|product| product.chosen.rotate_left(1)))
    }),
    ("another softmax", |step, _, _| {
        let routing = step.routing.as_mut().filter(|_| step.sum)?;
        let of_all = routing.softmax == Softmax::OfAll;
        routing.softmax = if of_all { Softmax::OfChosen } else { Softmax::OfAll };
        Some(())
    }),
    ("no scale", |step, _, _| step.routing.as_mut().filter(|r| r.scale != 1.0).map(|r| r.scale = 1.0)),
    ("no norms of heads", |step, _, _| clear(&mut attention(step)?.head_norms)),
    ("no sinks", |step, _, _| clear(&mut attention(step)?.sinks)),
    // In a long cache only its row shows that, and `compute` always returns the right one.
    ("the new token one slot late", |step, _, _| attention(step).filter(|a| a.positions <= 256).map(|a| a.slot += 1)),
    ("a masked stretch seen", |step, _, _| {
        // The padding of a list has no cells to see.
        let Attention { masked, list, .. } = attention(step)?;
        masked.remove(if list.is_some() { 0 } else { masked.len() - 1 });
        Some(())
    }),
    ("sixteen positions lost", |step, _, _| attention(step).map(|a| a.masked.push(a.slot + 1..a.slot + 17))),
    ("the other pairing", |step, _, _| rope(step).map(|rope| rope.neox ^= true)),
    ("one position late", |step, _, _| rope(step).map(|rope| rope.position += 1)),
    ("half as many values turned", |step, _, _| rope(step).map(|rope| rope.dims /= 2)),
    ("no frequency factors", |step, _, _| clear(&mut rope(step)?.factors)),
    ("YaRN's other rounding", |step, _, _| rope(step)?.yarn.as_mut().map(|yarn| yarn.truncate ^= true)),
    ("the list of cells ignored", |step, _, _| attention(step)?.list.take().map(drop)),
    ("the list of cells in another order", |step, _, _| attention(step)?.list.as_mut().map(|list| list.shuffled ^= true)),
    ("an id of -1 taken for an expert", |_, products, _| {
        let slot = products[0].chosen.iter().position(|&id| id == NO_EXPERT)?;
        products.iter_mut().for_each(|product| product.chosen[slot] = 0);
        Some(())
    }),
    ("no YaRN", |step, _, _| rope(step)?.yarn.take().map(drop)),
];

/// Whether the check passes a kernel with this fault, if the case has a place for it.
fn passes(trial: &Trial, fault: Fault, spoil: fn(&mut Output)) -> Option<bool> {
    for input in &trial.inputs {
        let (mut products, mut steps) = (trial.products.clone(), trial.required.clone());
        let mut x = input.x.clone();
        fault(steps.last_mut()?, &mut products, &mut x)?;
        let mut output = compute(&products, &steps, &x);
        spoil(&mut output);
        if judge(&output, &task(&trial.products, &trial.required, input)).is_err() {
            return Some(false);
        }
    }
    Some(true)
}

#[test]
fn every_fused_case_fails_on_each_fault_that_it_has_a_place_for() {
    let mut unplanted: HashSet<&str> = FAULTS.iter().map(|fault| fault.0).collect();
    for case in cases(&Q4_K).iter().filter(|case| case.is_fused()) {
        let (trial, name, none): (_, _, Fault) = (case.trial(1), &case.name, |_, _, _| Some(()));
        assert_eq!(passes(&trial, none, |_| ()), Some(true), "{name}");
        for (what, fault) in FAULTS {
            if let Some(passes) = passes(&trial, *fault, |_| ()) {
                assert!(!passes, "{name} passes with {what}");
                unplanted.remove(what);
            }
        }
        if trial.required[0].attention.is_some() {
            let heads_shifted = |output: &mut Output| output.y[0].rotate_left(128);
            assert_eq!(passes(&trial, none, heads_shifted), Some(false), "{name}");
        }
    }
    assert_eq!(unplanted, HashSet::new());
}

#[test]
fn seeded_logits_choose_the_seeded_experts_and_a_tie_can_go_wrong() {
    for (name, tied) in [("fused-logits-softmax", false), ("fused-logits-tied", true)] {
        let case = cases(&Q4_0).into_iter().find(|case| case.name == name);
        let product = case.unwrap().trial(1).products.remove(0);
        let logits = seeded::logits(&product, tied);
        let ranking = ranking(&Wanted::exactly(&logits).rows);
        let (chosen, others) = ranking.split_at(product.shape.used());
        assert_eq!(chosen, product.chosen);
        let [last, next] = [chosen[chosen.len() - 1], others[0]].map(|e| logits[e as usize]);
        assert_eq!(last == next, tied);
    }
}
