//! Plants faults in the cases of attention and the gated delta net, to show that the check finds them.
//! llama.cpp confirms the expected results, by passing these cases in the tests of a real build.

use std::collections::HashMap;

use super::cases::cases;
use super::tests::{compute, task};
use super::{Input, judge};
use crate::quant::{F16, Format, Q4_0, Q8_0};
use crate::step::{Attention, AttentionLayer, Kind, Mixer, Operand, Recurrence, Rope, Step};

/// Minus infinity, in the bits of a mask.
const HIDDEN: u16 = 0xfc00;

/// Changes a step. `None` if the step lacks what the fault is about.
type Fault<T> = (&'static str, fn(&mut T) -> Option<()>);

fn clear<T: Default + PartialEq>(field: &mut T) -> Option<()> {
    (std::mem::take(field) != T::default()).then_some(())
}

fn edit<T: bytemuck::Pod>(operand: &mut Operand, change: impl FnOnce(&mut [T])) -> Option<()> {
    let mut values = operand.is_some().then(|| operand.given())?;
    change(&mut values);
    *operand = Operand::of(&values);
    Some(())
}

/// Returns the step if its tokens see enough cells for the scores to matter.
fn scored(own: &mut Attention) -> Option<&mut Attention> {
    let seen = own
        .mask
        .given::<u16>()
        .into_iter()
        .filter(|&bits| bits != HIDDEN);
    (seen.count() > 20).then_some(own)
}

fn rope(own: &mut Attention) -> Option<&mut Rope> {
    Some(&mut scored(own)?.rope).filter(|rope| rope.dims > 0)
}

#[rustfmt::skip]
const IN_ATTENTION: &[Fault<Attention>] = &[
    ("no weights in the norm of q", |a| clear(&mut scored(a)?.q.norm)),
    ("no norm of v", |a| clear(&mut a.v.normed)),
    ("no sinks", |a| clear(&mut a.sinks)),
    ("no soft cap", |a| clear(&mut a.cap)),
    ("no ALiBi", |a| clear(&mut a.max_bias)),
    ("one mask for all heads", |a| clear(&mut a.head_masks)),
    ("no gate", |a| clear(&mut a.gate.values)),
    ("q taken for the gate", |a| a.gate.values.is_some().then(|| a.gate.values = a.q.values.clone())),
    ("no transform of q", |a| clear(&mut scored(a)?.q.hadamard)),
    ("no transform of the result", |a| clear(&mut a.hadamard)),
    ("no factor of q", |a| (a.q.factor != 1.0).then(|| a.q.factor = 1.0)),
    ("every sequence in the first one's cells", |a| (a.sequences > 1).then(|| clear(&mut a.sequence_cells))?),
    ("every head in the first one's cells", |a| (a.kv_heads > 1).then_some(()).and(clear(&mut a.values.head_bytes))),
    ("the new value one cell late", |a| edit(&mut a.values.cell, |cells: &mut [i64]| cells[0] += 1)),
    ("one masked column seen", |a| {
        let mask: Vec<u16> = scored(a).filter(|a| !a.cells.is_some())?.mask.given();
        let row = &mask[..a.columns as usize];
        let first = row.windows(2).position(|two| two[0] != HIDDEN && two[1] == HIDDEN)?;
        edit(&mut a.mask, |mask: &mut [u16]| mask[first + 1] = 0)
    }),
    ("the first column lost", |a| {
        let first = scored(a)?.mask.given::<u16>().iter().position(|&bits| bits != HIDDEN)?;
        (a.max_bias == 0.0 && a.head_masks == 0).then(|| edit(&mut a.mask, |mask: &mut [u16]| mask[first] = HIDDEN))?
    }),
    ("the list of cells ignored", |a| clear(&mut a.cells)),
    ("the other pairing", |a| rope(a).map(|rope| rope.neox ^= 1)),
    ("one position late", |a| edit(&mut rope(a)?.position, |all: &mut [i32]| all.iter_mut().for_each(|own| *own += 1))),
    ("half as many values turned", |a| rope(a).map(|rope| rope.dims /= 2)),
    ("the start of a head turned", |a| clear(&mut rope(a)?.first)),
    ("no frequency factors", |a| clear(&mut rope(a)?.divisors)),
    ("no sections", |a| clear(&mut rope(a)?.sections)),
    ("sections not interleaved", |a| clear(&mut rope(a)?.interleaved)),
    ("no YaRN", |a| clear(&mut rope(a)?.blend)),
    ("YaRN's other rounding", |a| rope(a).filter(|rope| rope.blend > 0.0).map(|rope| match rope.low.fract() {
        0.0 => (rope.low, rope.high) = (rope.low + 0.5, rope.high - 0.5),
        _ => (rope.low, rope.high) = (rope.low.floor(), rope.high.ceil()),
    })),
];

#[rustfmt::skip]
const IN_RECURRENCE: &[Fault<Recurrence>] = &[
    ("a decay that is 0.1% off", |r| match r.decay_factor.is_some() {
        true => edit(&mut r.decay_factor, |all: &mut [f32]| all.iter_mut().for_each(|own| *own *= 1.001)),
        false => edit(&mut r.decay.values, |all: &mut [f32]| all.iter_mut().for_each(|own| *own += 1e-3)),
    }),
    ("the keys of the first head", |r| clear(&mut r.k.head_stride)),
    ("no sigmoid of beta", |r| clear(&mut r.beta_sigmoid)),
    ("no epsilon in the norm of k", |r| clear(&mut r.k.epsilon)),
    ("no weights in the norm of y", |r| clear(&mut r.gate.norm)),
    ("no output gate", |r| clear(&mut r.gate.values)),
    ("the taps in the other order", |r| edit(&mut r.weights, |all: &mut [f32]| all.chunks_mut(4).for_each(<[f32]>::reverse))),
    ("another row", |r| edit(&mut r.row, |row: &mut [i32]| row[0] ^= 1)),
    ("every sequence from the first one's past", |r| (r.sequences > 1).then(|| clear(&mut r.past.row_stride))?),
    ("only the latest state kept", |r| (r.kept > 1).then(|| r.kept = 1)),
];

fn planted<T>(
    step: &Step,
    faults: &[Fault<T>],
    part: fn(&mut Step) -> &mut T,
) -> Vec<(&'static str, Step)> {
    let plant = |(what, fault): &Fault<T>| {
        let mut step = step.clone();
        fault(part(&mut step)).map(|()| (*what, step))
    };
    faults.iter().filter_map(plant).collect()
}

#[test]
fn the_cases_fail_on_each_fault() {
    let mut tried = HashMap::new();
    let cases = cases(&Q4_0)
        .into_iter()
        .filter(|case| case.is_mixer() && !case.large && !case.is_for_builds());
    for case in cases.filter(|case| !case.name.contains("32k")) {
        let ((job, inputs), name) = (case.trial(1), &case.name);
        let [products, step] = &job.required[..] else {
            panic!("{name} has two steps")
        };
        let faulty = match step.kind {
            Kind::Attention => planted(step, IN_ATTENTION, |step| &mut step.attention),
            _ => planted(step, IN_RECURRENCE, |step| &mut step.recurrence),
        };
        let passes = |step: Step| {
            let output = compute(&job.products, &[products.clone(), step], &inputs[0].x);
            judge(&output, &task(&job.products, &job.required, &inputs[0])).is_ok()
        };
        // A few cases for each fault keep the test quick.
        for (what, faulty) in faulty {
            let count = tried.entry(what).or_insert(0);
            if *count < 4 {
                assert!(
                    *count > 0 || passes(step.clone()),
                    "{name} fails with no fault"
                );
                assert!(!passes(faulty), "{name} passes with {what}");
                *count += 1;
            }
        }
    }
    assert_eq!(
        tried.len(),
        IN_ATTENTION.len() + IN_RECURRENCE.len(),
        "{tried:?}"
    );
}

#[test]
fn any_tile_that_is_lost_in_a_long_cache_shows() {
    let formats: [(&Format, _); 3] = [(&F16, 1 << 17), (&Q8_0, 1 << 15), (&Q4_0, 1 << 15)];
    for (format, cells) in formats {
        let mut layer = AttentionLayer::new(4, 1, 64, cells - 1);
        (layer.formats, layer.rotates) = ([format; 2], true);
        let (right, input) = ([layer.alone(0)], Input::exact(0, 0));
        for first in [32 * 17, cells / 2, cells - 64] {
            let mut faulty = right.clone();
            edit(&mut faulty[0].attention.mask, |mask: &mut [u16]| {
                mask[first..][..32].fill(HIDDEN)
            });
            let verdict = judge(&compute(&[], &faulty, &[]), &task(&[], &right, &input));
            assert!(
                verdict.is_err(),
                "{format:?} passes without the columns from {first}"
            );
        }
    }
}
