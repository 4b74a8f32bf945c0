//! What is done to q, k and v before attention or the gated delta net, in f64.

use itertools::iproduct;

use super::interval::{F32_STEP, Interval, Wanted};
use crate::step::{Heads, Operand, Rope, transform};

/// Looks up the expected floats of an operand.
pub type Values<'a> = &'a dyn Fn(&Operand) -> Wanted;

/// What rounding to f16 may lose, as a share of the value.
pub const HALF_ROUNDING: f64 = 1.0 / 2048.0;

/// The relative error of a fast square root, logarithm or sine, with the few f32 operations around it.
pub const FAST_MATH_ERROR: f64 = 2e-6;

/// Collects each token's heads from a product's result, one after another. Empty if `own` has no values.
pub fn gather(own: &Heads, value: Values, [size, heads, tokens]: [usize; 3]) -> Vec<Interval> {
    let (all, [head_stride, token_stride]) =
        (value(&own.values).rows, [own.head_stride, own.token_stride]);
    let first = |(token, head)| token * token_stride as usize + head * head_stride as usize;
    let firsts = iproduct!(0..tokens, 0..heads)
        .map(first)
        .filter(|_| own.values.is_some());
    firsts
        .flat_map(|first| &all[first..][..size])
        .copied()
        .collect()
}

/// Applies the norm, rope, factor and Hadamard transform that `own` asks for. The norm covers only
/// the first `normed` values of each head.
pub fn prepare(
    values: &mut [Interval],
    own: &Heads,
    (rope, normed): (&Rope, usize),
    [size, heads, tokens]: [usize; 3],
) {
    let weights = own.norm.given();
    for (index, head) in values.chunks_mut(size).enumerate() {
        if own.normed != 0 {
            normalize(&mut head[..normed], &weights, own.epsilon);
        }
        if own.rotated != 0 {
            turn(
                &mut head[rope.first as usize..],
                rope,
                index / heads,
                tokens,
            );
        }
        let factor = Interval::within(own.factor.into(), F32_STEP);
        head.iter_mut().for_each(|x| *x = x.times(factor));
        for run in head
            .chunks_mut(own.hadamard.max(1) as usize)
            .filter(|run| run.len() > 1)
        {
            let mut turned = Vec::from_iter(run.iter().map(|x| x.value));
            transform(&mut turned, run.len());
            // The errors add up with random signs. A product with the matrix may round to f16.
            let bound = 4.0 * (rms(run, |x| x.bound) + HALF_ROUNDING * rms(run, |x| x.value));
            (run.iter_mut().zip(turned)).for_each(|(x, value)| *x = Interval::new(value, bound));
        }
    }
}

fn rms(values: &[Interval], part: fn(&Interval) -> f64) -> f64 {
    (values.iter().map(|x| part(x).powi(2)).sum::<f64>() / values.len() as f64).sqrt()
}

/// An RMS norm, with these weights if there are any.
pub fn normalize(head: &mut [Interval], weights: &[f32], epsilon: f32) {
    let divisor = rms(head, |x| x.value).hypot(f64::from(epsilon).sqrt());
    let doubt = rms(head, |x| x.bound);
    let error = doubt / (divisor - doubt) + FAST_MATH_ERROR;
    for (x, &weight) in head
        .iter_mut()
        .zip(weights.iter().chain(std::iter::repeat(&1.0)))
    {
        *x = x.times(Interval::within(f64::from(weight) / divisor, error));
    }
}

/// Which of rope's four lists of positions a pair takes its position from.
fn section(rope: &Rope, pair: usize) -> usize {
    let sections = rope.sections.map(|len| len as usize);
    match pair.checked_rem(sections.iter().sum()) {
        None => 0,
        Some(at) if rope.interleaved == 0 => {
            (1..4).filter(|&n| at >= sections[..n].iter().sum()).count()
        }
        Some(at) if at < 3 * sections[at % 3] => at % 3,
        Some(_) => 3,
    }
}

fn turn(head: &mut [Interval], rope: &Rope, token: usize, tokens: usize) {
    let (dims, divisors) = (rope.dims as usize, rope.divisors.given::<f32>());
    let [base, scale, magnitude] = [rope.base, rope.scale, rope.magnitude].map(f64::from);
    let [blend, low, high] = [rope.blend, rope.low, rope.high].map(f64::from);
    let positions = rope.position.given::<i32>();
    for pair in 0..dims / 2 {
        let (index, divisor) = (
            pair as f64,
            divisors.get(pair).map_or(1.0, |&own| own.into()),
        );
        let position = f64::from(positions[section(rope, pair) * tokens + token]);
        let undone = blend * (1.0 - ((index - low) / (high - low).max(1e-3)).clamp(0.0, 1.0));
        let plain = position * base.powf(-2.0 * index / dims as f64) / divisor;
        let angle = plain * (scale + (1.0 - scale) * undone);
        // In f32 the angle is a rounded ratio to the power of `pair`, so its error grows with `pair`.
        let error = magnitude * (4e-7 * (index + 4.0) * angle + FAST_MATH_ERROR);
        let [cos, sin, minus_sin] = [angle.cos(), angle.sin(), -angle.sin()]
            .map(|value| Interval::new(magnitude * value, error));
        let (i, j) = match rope.neox {
            0 => (2 * pair, 2 * pair + 1),
            _ => (pair, pair + dims / 2),
        };
        let (a, b) = (head[i], head[j]);
        head[i] = a.times(cos).plus(b.times(minus_sin));
        head[j] = a.times(sin).plus(b.times(cos));
    }
}
