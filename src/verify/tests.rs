//! Plants faults in the fused cases, to show that the check finds them. llama.cpp confirms the
//! expected results, by passing these cases in the tests of a real build.

use std::collections::HashSet;

use itertools::Itertools;

use super::cases::cases;
use super::evaluate::ranking;
use super::interval::Wanted;
use super::{Input, Task, Trial, is_extreme, judge};
use crate::backend::{Output, Precision};
use crate::quant::{F8_E4M3, MXFP4, Q4_0, Q4_K};
use crate::step::{NO_EXPERT, Op, Operand, Product, Softmax, Step, is_internal, seeded};

pub(super) fn task<'a>(products: &'a [Product], steps: &'a [Step], input: &'a Input) -> Task<'a> {
    Task {
        products,
        steps,
        precisions: &[Precision::Int8; 8],
        input,
        references: vec![None; products.len()],
    }
}

/// The output of a kernel whose only error is the last rounding, and which stores no internal result.
pub fn compute(products: &[Product], steps: &[Step], x: &[f32]) -> Output {
    let (x, exact) = (x.to_vec(), false);
    let (input, mut known) = (Input { x, exact }, Vec::new());
    for step in steps {
        let ys = task(products, steps, &input).evaluate(step, &known, &[]);
        known.extend(ys.iter().map(|y| Wanted::exactly(&y.values())));
    }
    let shown = |(product, y): (usize, &Wanted)| match is_internal(steps, product) {
        true => Vec::new(),
        false => y.values(),
    };
    let y = known.iter().enumerate().map(shown).collect();
    Output { y, overrun: None }
}

/// Plants a fault in a case's step, products or x. `None` if the step lacks what the fault is about.
type Fault = fn(&mut Step, &mut [Product], &mut Vec<f32>) -> Option<()>;

fn without(step: &mut Step, kind: Op) -> Option<()> {
    let mut after = step.after.to_vec();
    after.remove(after.iter().rposition(|op| op.kind == kind)?);
    step.after = after.into();
    Some(())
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
    ("no norm", |step, _, _| (!std::mem::take(&mut step.before).is_empty()).then_some(())),
    ("a sum of squares that lacks one value in 1000", |step, _, x| {
        // The sum of squares is 15% of the value under the root, and epsilon is the rest.
        let shows = !step.before.is_empty() && step.is_direct();
        shows.then(|| x.iter_mut().for_each(|x| *x *= 1.0 + 0.15 / 2000.0))
    }),
    ("no bias", |step, _, _| without(step, Op::Bias)),
    ("no scale of a matrix", |step, _, _| without(step, Op::Scale)),
    ("no residual", |step, _, _| without(step, Op::Add)),
    ("a stale x", |step, _, x| step.x.result().map(|_| {
        x.resize(x.len().max(step.x.len()), 0.0);
        step.x = Operand::X { len: step.x.len() };
    })),
    ("gate and up swapped", |step, products, _| {
        (!step.matrices.first()?.y.is_some()).then(|| products.swap(0, 1))
    }),
    ("another activation", |step, _, _| {
        let gate = step.after.iter_mut().find(|op| (Op::Silu..=Op::Clamped).contains(&op.kind))?;
        match gate.kind {
            Op::Silu => gate.kind = Op::Gelu,
            _ => (gate.kind, gate.alpha, gate.limit) = (Op::Clamped, 1.702, 8.0),
        }
        Some(())
    }),
    ("experts in another order", |step, products, _| {
        let listed = step.experts.used > 1 && step.router().is_none();
        listed.then(|| products.iter_mut().for_each(|product| product.chosen.rotate_left(1)))
    }),
    ("another softmax", |step, _, _| {
        step.find(Op::Sum).filter(|_| step.experts.logits.is_some())?;
        let of_all = step.experts.softmax == Softmax::OfAll;
        step.experts.softmax = if of_all { Softmax::OfChosen } else { Softmax::OfAll };
        Some(())
    }),
    ("no scale", |step, _, _| (step.experts.scale > 1.0).then(|| step.experts.scale = 1.0)),
    ("an id of -1 taken for an expert", |_, products, _| {
        let slot = products[0].chosen.iter().position(|&id| id == NO_EXPERT)?;
        products.iter_mut().for_each(|product| product.chosen[slot] = 0);
        Some(())
    }),
];

/// Whether the check passes a kernel with this fault, if the case has a place for it.
fn passes((job, inputs): &Trial, fault: Fault) -> Option<bool> {
    for input in inputs {
        let (mut products, mut steps) = (job.products.clone(), job.required.clone());
        let mut x = input.x.clone();
        fault(steps.last_mut()?, &mut products, &mut x)?;
        let output = compute(&products, &steps, &x);
        if judge(&output, &task(&job.products, &job.required, input)).is_err() {
            return Some(false);
        }
    }
    Some(true)
}

#[test]
fn every_fused_case_fails_on_each_fault_that_it_has_a_place_for() {
    let mut unplanted: HashSet<&str> = FAULTS.iter().map(|fault| fault.0).collect();
    for case in cases(&Q4_K)
        .iter()
        .filter(|case| case.is_fused() && !case.is_mixer() && !case.is_for_builds())
    {
        let (trial, name, none): (_, _, Fault) = (case.trial(1), &case.name, |_, _, _| Some(()));
        assert_eq!(passes(&trial, none), Some(true), "{name}");
        for (what, fault) in FAULTS {
            if let Some(passes) = passes(&trial, *fault) {
                assert!(!passes, "{name} passes with {what}");
                unplanted.remove(what);
            }
        }
    }
    assert_eq!(unplanted, HashSet::new());
}

#[test]
fn seeded_logits_choose_the_seeded_experts_and_a_tie_can_go_wrong() {
    for (name, tied) in [("fused-logits-softmax", false), ("fused-logits-tied", true)] {
        let case = cases(&Q4_0).into_iter().find(|case| case.name == name);
        let product = case.unwrap().trial(1).0.products.remove(0);
        let logits = seeded::logits(&product, tied);
        let ranking = ranking(&Vec::from_iter(logits.iter().map(|&logit| logit.into())));
        let (chosen, others) = ranking.split_at(product.shape.used());
        assert!(
            chosen
                .iter()
                .map(|&e| e as u32)
                .eq(product.chosen.iter().copied())
        );
        let [last, next] = [chosen[chosen.len() - 1], others[0]].map(|e| logits[e]);
        assert_eq!(last == next, tied);
    }
}

#[test]
fn a_case_is_extreme_only_in_the_types_and_batches_of_its_back_end() {
    let is = |format, name: &str, batch, device: &str| {
        let (backend, arch) = device.split_once(':').unwrap_or((device, ""));
        let case = cases(format).into_iter().find(|case| case.name == name);
        is_extreme(&case.unwrap().in_batch(batch).unwrap(), backend, arch)
    };
    assert!(is(&Q4_0, "x-2100", 1, "cpu-x86_64") && !is(&Q4_K, "x-2100", 1, "cpu-x86_64"));
    assert!(is(&F8_E4M3, "first", 9, "cuda") && !is(&F8_E4M3, "first", 8, "cuda"));
    assert!(is(&MXFP4, "first", 9, "cuda:sm_120") && !is(&MXFP4, "first", 9, "cuda:sm_90"));
    assert!(is(&Q4_K, "x-2100", 1, "unlisted") && !is(&Q4_K, "first", 1, "unlisted"));
    // The command that repeats a failure names its case, so no two may share a name.
    assert!(cases(&Q4_0).iter().map(|case| &case.name).all_unique());
}
