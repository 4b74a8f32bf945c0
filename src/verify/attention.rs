//! One token's attention in f64, with bounds for kernels that keep q, k, v and their sums in f16.

use half::f16;
use rayon::prelude::*;

use super::interval::{Interval, NMSE_ROUNDED, Wanted};
use crate::step::{self, Attention, Heads, Operand, Rope};

/// What rounding to f16 may lose: a share of the value, or half of the smallest subnormal.
const HALF_ROUNDING: f64 = 1.0 / 2048.0;
const HALF_UNDERFLOW: f64 = 3e-8;

/// Of a fast square root, logarithm or sine, and of the few f32 operations around it.
const FAST_MATH_ERROR: f64 = 2e-6;

/// The result, and the rows that k and v leave in the caches.
pub fn attend(own: &Attention, value: impl Fn(&Operand) -> Wanted) -> [Wanted; 3] {
    let size = own.head_size as usize;
    let prepared = |heads: &Heads| {
        let (mut values, weights) = (value(&heads.values).rows, heads.norm.given());
        for head in values.chunks_mut(size) {
            if heads.norm.is_some() {
                normalize(head, &weights, heads.epsilon);
            }
            if heads.rotated != 0 {
                turn(head, &own.rope);
            }
        }
        values
    };
    let fresh = [prepared(&own.q), prepared(&own.k), value(&own.v).rows];
    let [q, k, v] = fresh.map(|values| Vec::from_iter(values.into_iter().map(in_half)));

    let (keys, values) = (Cache::new(&own.keys, &k), Cache::new(&own.values, &v));
    let (listed, sinks) = (own.cells.given::<i32>(), own.sinks.given::<f32>());
    let cell = |column| listed.get(column).map_or(column, |&cell| cell as usize);
    let visible = own
        .mask
        .halves()
        .enumerate()
        .filter(|(_, mask)| mask.is_finite());
    let seen = Vec::from_iter(visible.map(|(column, mask)| (cell(column), mask.to_f64())));
    let one_head = |(head, query): (usize, &[Interval])| {
        let first = head / (q.len() / k.len()) * size;
        let score = |&(cell, mask): &(usize, f64)| {
            let terms = (first..).zip(query).map(|(i, q)| q.times(keys.at(cell, i)));
            let (dot, scale) = (terms.sum::<Interval>(), f64::from(own.scale));
            Interval::new(scale * dot.value + mask, scale * dot.bound)
        };
        let weights = softmax(
            &Vec::from_iter(seen.iter().map(score)),
            sinks.get(head).copied(),
        );
        let value = |i| {
            let terms = seen.iter().zip(&weights);
            terms
                .map(|(&(cell, _), &weight)| values.at(cell, i).times(weight))
                .sum::<Interval>()
        };
        Vec::from_iter((first..first + size).map(value))
    };
    let result = q
        .par_chunks(size)
        .enumerate()
        .flat_map_iter(one_head)
        .collect();
    [result, k, v].map(|rows| Wanted {
        rows,
        nmse: NMSE_ROUNDED,
    })
}

struct Cache<'a> {
    rows: Vec<f16>,
    /// The new token's cell, and its row.
    own: usize,
    fresh: &'a [Interval],
}

impl<'a> Cache<'a> {
    fn new(cache: &step::Cache, fresh: &'a [Interval]) -> Self {
        let (rows, own) = (cache.rows.halves().collect(), cache.own_cell());
        Self { rows, own, fresh }
    }

    fn at(&self, cell: usize, index: usize) -> Interval {
        match cell == self.own {
            true => self.fresh[index],
            false => Interval::new(self.rows[cell * self.fresh.len() + index].into(), 0.0),
        }
    }
}

fn in_half(x: Interval) -> Interval {
    let rounding = HALF_ROUNDING * (x.value.abs() + x.bound) + HALF_UNDERFLOW;
    Interval::new(x.value, x.bound + rounding)
}

fn normalize(head: &mut [Interval], weights: &[f32], epsilon: f32) {
    let mean_square = |part: fn(&Interval) -> f64| {
        head.iter().map(|x| part(x).powi(2)).sum::<f64>() / head.len() as f64
    };
    let rms = (mean_square(|x| x.value) + f64::from(epsilon)).sqrt();
    let doubt = mean_square(|x| x.bound).sqrt();
    let error = doubt / (rms - doubt) + FAST_MATH_ERROR;
    for (x, &weight) in head.iter_mut().zip(weights) {
        *x = x.times(Interval::within(f64::from(weight) / rms, error));
    }
}

fn turn(head: &mut [Interval], rope: &Rope) {
    let (dims, divisors) = (rope.dims as usize, rope.divisors.given::<f32>());
    let numbers = [
        rope.base,
        rope.scale,
        rope.blend,
        rope.low,
        rope.high,
        rope.magnitude,
    ];
    let [base, scale, blend, low, high, magnitude] = numbers.map(f64::from);
    let position = f64::from(rope.position.given::<i32>()[0]);
    for pair in 0..dims / 2 {
        let (index, divisor) = (
            pair as f64,
            divisors.get(pair).map_or(1.0, |&own| own.into()),
        );
        let undone = blend * (1.0 - ((index - low) / (high - low).max(1e-3)).clamp(0.0, 1.0));
        let plain = position * base.powf(-2.0 * index / dims as f64) / divisor;
        let angle = plain * (scale + (1.0 - scale) * undone);
        // In f32 the angle is a rounded ratio to the power of `pair`, so its error grows with that.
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

/// Each position's weight. Its bound also covers adding the weighted values up in f16, as ggml does
/// on a CPU: the errors of n additions mostly cancel, and grow as the root of n.
fn softmax(scores: &[Interval], sink: Option<f32>) -> Vec<Interval> {
    let sink = sink.map(|score| Interval::new(score.into(), 0.0));
    let all = || scores.iter().chain(&sink);
    let total: f64 = all().map(|score| score.value.exp()).sum();
    let most: f64 = all().map(|score| (score.value + score.bound).exp()).sum();
    let adding = HALF_ROUNDING * (4.0 + (scores.len() as f64).sqrt());
    let weight = |score: &Interval| {
        let error = score.bound.exp() * most / total - 1.0 + adding;
        Interval::within(score.value.exp() / total, error)
    };
    scores.iter().map(weight).collect()
}
