//! One token's attention in f64, with bounds for kernels that keep q, k, v and their sums in f16.

use std::f64::consts::TAU;

use half::f16;
use rayon::prelude::*;

use super::interval::{Interval, NMSE_ROUNDED, Wanted};
use crate::step::{Attention, Rope, Yarn};

/// What rounding to f16 may lose: a share of the value, or half of the smallest subnormal.
const HALF_ROUNDING: f64 = 1.0 / 2048.0;
const HALF_UNDERFLOW: f64 = 3e-8;

/// Of a fast square root, logarithm or sine, and of the few f32 operations around it.
const FAST_MATH_ERROR: f64 = 2e-6;

/// From the products q, k and v: the result, and the rows that k and v leave in the cache.
pub fn attend(attention: &Attention, products: [&[Interval]; 3]) -> [Wanted; 3] {
    let size = attention.head_size;
    let [q, k, v] = [0, 1, 2].map(|which| {
        let weights = attention.norm_weights(which).filter(|_| which < 2);
        let mut heads = products[which].to_vec();
        for head in heads.chunks_mut(size) {
            if let Some(weights) = &weights {
                normalize(head, weights);
            }
            if let Some(rope) = attention.rope.filter(|_| which < 2) {
                turn(head, rope);
            }
        }
        heads.into_iter().map(in_half).collect::<Vec<_>>()
    });

    let cache = |which, fresh| Cache {
        rows: attention.cache(which, k.len()),
        cells: attention.cell_of_each(),
        slot: attention.slot,
        fresh,
    };
    let (keys, values) = (cache(0, &k), cache(1, &v));
    let (mask, sinks) = (attention.mask(), attention.sink_scores(q.len() / size));
    let seen: Vec<usize> = (0..mask.len()).filter(|&i| mask[i].is_finite()).collect();
    let one_head = |(head, query): (usize, &[Interval])| {
        let first = head / (q.len() / k.len()) * size;
        let score = |&position: &usize| {
            let terms = (first..)
                .zip(query)
                .map(|(i, q)| q.times(keys.at(position, i)));
            let dot = terms.fold(Interval::default(), Interval::plus);
            let scale = f64::from(attention.scale());
            Interval::new(
                scale * dot.value + mask[position].to_f64(),
                scale * dot.bound,
            )
        };
        let sink = sinks.as_ref().map(|sinks| sinks[head]);
        let weights = softmax(&Vec::from_iter(seen.iter().map(score)), sink);
        let value = |i| {
            let terms = seen.iter().zip(&weights);
            let terms = terms.map(|(&position, &weight)| values.at(position, i).times(weight));
            terms.fold(Interval::default(), Interval::plus)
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
    /// The row of each position.
    cells: Vec<i32>,
    slot: usize,
    /// The new token's row.
    fresh: &'a [Interval],
}

impl Cache<'_> {
    fn at(&self, position: usize, index: usize) -> Interval {
        let start = self.cells[position] as usize * self.fresh.len();
        match position == self.slot {
            true => self.fresh[index],
            false => Interval::new(self.rows[start + index].into(), 0.0),
        }
    }
}

fn in_half(x: Interval) -> Interval {
    let rounding = HALF_ROUNDING * (x.value.abs() + x.bound) + HALF_UNDERFLOW;
    Interval::new(x.value, x.bound + rounding)
}

fn normalize(head: &mut [Interval], weights: &[f32]) {
    let mean_square = |part: fn(&Interval) -> f64| {
        head.iter().map(|x| part(x).powi(2)).sum::<f64>() / head.len() as f64
    };
    let rms = (mean_square(|x| x.value) + f64::from(Attention::EPSILON)).sqrt();
    let doubt = mean_square(|x| x.bound).sqrt();
    let error = doubt / (rms - doubt) + FAST_MATH_ERROR;
    for (x, &weight) in head.iter_mut().zip(weights) {
        *x = x.times(Interval::within(f64::from(weight) / rms, error));
    }
}

fn turn(head: &mut [Interval], rope: Rope) {
    let (dims, base, divisors) = (rope.dims as f64, f64::from(rope.base), rope.divisors());
    for pair in 0..rope.dims / 2 {
        let index = pair as f64;
        let divisor = divisors.as_ref().map_or(1.0, |all| all[pair].into());
        let mut angle = f64::from(rope.position) * base.powf(-2.0 * index / dims) / divisor;
        let mut magnitude = 1.0;
        if let Some(yarn) = rope.yarn {
            let (context, stretch) = (f64::from(yarn.trained_context), f64::from(yarn.stretch));
            let pair_with = |turns| dims / 2.0 * (context / (TAU * f64::from(turns))).log(base);
            let [mut start, mut end] = Yarn::TURNS.map(pair_with);
            if yarn.truncate {
                (start, end) = (start.floor(), end.ceil());
            }
            let (start, end) = (start.max(0.0), end.min(dims - 1.0));
            let divided = ((index - start) / (end - start)).clamp(0.0, 1.0);
            angle *= 1.0 - divided + divided / stretch;
            magnitude += 0.1 * stretch.ln();
        }
        // In f32 the angle is a rounded ratio to the power of `pair`, so its error grows with that.
        let error = magnitude * (4e-7 * (index + 4.0) * angle + FAST_MATH_ERROR);
        let [cos, sin, minus_sin] = [angle.cos(), angle.sin(), -angle.sin()]
            .map(|value| Interval::new(magnitude * value, error));
        let (i, j) = match rope.neox {
            true => (pair, pair + rope.dims / 2),
            false => (2 * pair, 2 * pair + 1),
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
