//! Attention in f64, with bounds for kernels that round as llama.cpp's do.
//!
//! A kernel may round q, keys, values and the softmax's weights to 16 bits, add up in f16, and against
//! a quantized cache round q to 8 bits in blocks of 32. If all those errors fell one way they would
//! dwarf the result of a long cache. But generated values have random signs, so the errors add up
//! like noise. The reference carries their variance, and the bound is several standard deviations.

use bytemuck::cast_slice;
use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use super::heads::{HALF_ROUNDING, Values, gather, prepare};
use super::interval::{Interval, NMSE_ROUNDED, Wanted};
use crate::quant::{BF16, F8_E4M3, F16, F32, Format, Q8_0};
use crate::step::{Attention, Cache, Heads, Step, transform};

/// The bound, in standard deviations.
const DEVIATIONS: f64 = 6.0;

/// Half of f16's smallest subnormal.
const HALF_UNDERFLOW: f64 = 3e-8;

/// The additions in f16 that a bound allows for. A longer cache is mostly values too small to matter.
const MOST_ADDITIONS: f64 = 2048.0;

/// Returns attention's expected result, and then the rows that k and v add to the caches. `left`
/// has what the kernel stored. Its cache values replace qgemv's where they are within bounds, so
/// that a tie may round either way.
pub fn attend(step: &Step, value: Values, left: &[Vec<f32>]) -> Vec<Wanted> {
    let (own, tokens) = (&step.attention, step.tokens as usize);
    let [size, value_size, heads, kv_heads, _, sequences] = own.sizes();
    let all = [
        (&own.q, &own.q_tail, size, heads),
        (&own.k, &own.k_tail, size, kv_heads),
        (&own.v, &Heads::default(), value_size, kv_heads),
    ];
    let [q, k, v] = all.map(|(of, tail, size, heads)| {
        let front = if tail.values.is_some() {
            value_size
        } else {
            size
        };
        let mut values = gather(of, value, [front, heads, tokens]);
        if front < size {
            let tails = gather(tail, value, [size - front, heads, tokens]);
            values = values
                .chunks(front)
                .interleave(tails.chunks(size - front))
                .flatten()
                .copied()
                .collect();
        }
        prepare(&mut values, of, (&own.rope, front), [size, heads, tokens]);
        values
    });

    let mut results = vec![Wanted::default()];
    let [keys, values] = [(&own.keys, k), (&own.values, v)].map(|(cache, new)| {
        let mut fresh = Vec::new();
        for (cell, row) in cache
            .own_rows()
            .into_iter()
            .zip(new.chunks((new.len() / tokens).max(1)))
        {
            let (wanted, mut stored) = store(row, cache.format());
            let rows = wanted
                .rows
                .iter()
                .zip(left.get(results.len()).into_iter().flatten());
            for (stored, (row, &left)) in stored.iter_mut().zip(rows) {
                if (f64::from(left) - row.value).abs() <= row.bound {
                    *stored = left;
                }
            }
            results.push(wanted);
            fresh.push((cell, stored));
        }
        Rows { cache, fresh }
    });
    let caches = [&keys, if own.shares_rows() { &keys } else { &values }];

    let (mut y, mask) = (vec![Interval::default(); own.y.len()], own.masks(tokens));
    let (each, group) = (tokens / sequences, heads / kv_heads);
    for (sequence, kv_head) in iproduct!(0..sequences, 0..kv_heads) {
        let members = iproduct!(
            sequence * each..(sequence + 1) * each,
            kv_head * group..(kv_head + 1) * group
        );
        let query = |(token, head)| {
            Query::new(
                own,
                token,
                head,
                &q[(token * heads + head) * size..][..size],
            )
        };
        let queries = Vec::from_iter(members.map(query));
        for (query, sums) in queries
            .iter()
            .zip(add_up(own, &queries, caches, &mask, sequence))
        {
            let first = (query.token * heads + query.head) * value_size;
            y[first..][..value_size].copy_from_slice(&sums.result(own, query.head));
        }
    }
    for (y, gate) in y
        .iter_mut()
        .zip(gather(&own.gate, value, [value_size, heads, tokens]))
    {
        *y = y.times(gate.sigmoid());
    }
    // A coarsely rounded q raises the NMSE, by an amount that the variances predict.
    let energy = |part: fn(&Interval) -> f64| y.iter().map(|y| part(y).powi(2)).sum::<f64>();
    let nmse = NMSE_ROUNDED.max(3.0 * energy(|y| y.bound / DEVIATIONS) / energy(|y| y.value));
    results[0] = Wanted { rows: y, nmse };
    results
}

/// Returns the bounds on a new row once it is stored in a cache, and the row as qgemv quantizes it.
fn store(row: &[Interval], format: &'static Format) -> (Wanted, Vec<f32>) {
    let mut stored = Vec::from_iter(row.iter().map(|x| x.value as f32));
    let blocks = format.convert(&F32, cast_slice(&stored), row.len());
    blocks
        .iter()
        .for_each(|blocks| format.decode(blocks, &mut stored));
    let mut rows = Vec::new();
    for (block, stored) in row
        .chunks(format.block_len)
        .zip(stored.chunks(format.block_len))
    {
        let most = |part: fn(&Interval) -> f64| block.iter().map(part).fold(0.0, f64::max);
        let (largest, doubt) = (most(|x| x.value.abs()), most(|x| x.bound));
        // In q4_0, the sign of the largest value decides which end of the range has one more code.
        let is_open =
            format != &Q8_0 && (most(|x| x.value) - most(|x| -x.value)).abs() <= 2.0 * doubt;
        // A tie may round to its other neighbour, as far away. A block's scale moves with its
        // largest value.
        let slack = match format.block_len {
            1 => 2.0 * doubt + HALF_ROUNDING * largest + HALF_UNDERFLOW,
            _ if is_open || blocks.is_err() => largest / 4.0,
            _ => 4.0 * (doubt + HALF_ROUNDING * largest),
        };
        let bounded = |(x, &stored): (&Interval, &f32)| {
            Interval::new(x.value, (f64::from(stored) - x.value).abs() + slack)
        };
        rows.extend(block.iter().zip(stored).map(bounded));
    }
    let is_coarse = format.block_len > 1 || format == &F8_E4M3;
    let nmse = if is_coarse {
        f64::INFINITY
    } else {
        NMSE_ROUNDED
    };
    (Wanted { rows, nmse }, stored)
}

/// A cache, and the cells that the step writes.
struct Rows<'a> {
    cache: &'a Cache,
    fresh: Vec<(usize, Vec<f32>)>,
}

impl Rows<'_> {
    /// Decodes the first `to.len()` values of a cell's head into `to`. `floats` is scratch space.
    fn read(&self, cell: usize, head: usize, floats: &mut [f32], to: &mut [f64]) {
        let (format, floats) = (self.cache.format(), &mut floats[..to.len()]);
        let first = head * self.cache.head_bytes as usize;
        match self.fresh.iter().find(|(own, _)| *own == cell) {
            Some((_, row)) => floats
                .copy_from_slice(&row[first / format.block_bytes * format.block_len..][..to.len()]),
            None => {
                let bytes =
                    &self.cache.rows.bytes()[cell * self.cache.row_bytes as usize + first..];
                format.decode(&bytes[..format.row_bytes(to.len())], floats);
            }
        }
        to.iter_mut()
            .zip(floats)
            .for_each(|(to, from)| *to = f64::from(*from));
    }
}

/// The variance that rounding to 16 bits adds to a value, as a share of its square.
fn rounding(own: &Attention) -> f64 {
    let is_coarse = [&own.keys, &own.values]
        .iter()
        .any(|cache| cache.format() == &BF16);
    (HALF_ROUNDING * if is_coarse { 8.0 } else { 1.0 }).powi(2) / 3.0
}

/// One head of one token.
struct Query {
    token: usize,
    head: usize,
    /// The query's values, multiplied by attention's scale.
    values: Vec<f64>,
    /// The variance of a score, for a key of length 1.
    variance: f64,
    /// ALiBi's factor for the mask.
    slope: f64,
}

impl Query {
    fn new(own: &Attention, token: usize, head: usize, q: &[Interval]) -> Self {
        let (scale, format) = (f64::from(own.scale), own.keys.format());
        // ggml's integer kernels multiply quants that still have their offset, which doubles the error.
        let steps = match format {
            _ if [&F32, &F16, &BF16, &F8_E4M3].contains(&format) => 0.0,
            _ if format == &Q8_0 => 1.0 / 127.0,
            _ => 2.0 / 127.0,
        };
        let of_block = |block: &[Interval]| {
            let step = steps * block.iter().map(|x| x.value.abs()).fold(0.0, f64::max);
            // q, the key and their product may each be rounded.
            let each = |x: &Interval| {
                step * step / 12.0 + 3.0 * rounding(own) * x.value.powi(2) + x.bound.powi(2) / 4.0
            };
            block.iter().map(each).sum::<f64>()
        };
        let whole = 1 << own.heads.ilog2();
        let power = if head < whole {
            head as f64 + 1.0
        } else {
            (head - whole) as f64 + 0.5
        };
        Self {
            token,
            head,
            values: q.iter().map(|x| scale * x.value).collect(),
            variance: scale * scale * q.chunks(32).map(of_block).sum::<f64>() / q.len() as f64,
            slope: (-f64::from(own.max_bias) * power / whole as f64).exp2(),
        }
    }
}

/// A query's sums over columns. Generated scores are small, so the softmax subtracts no maximum.
#[derive(Clone, Default)]
struct Sums {
    /// The number of columns seen, the sum of their weights, and the sum of the weights' variances.
    totals: [f64; 3],
    /// For each element of v: the sums of weight * v, of variance * v^2 and of weight^2 * v^2.
    values: [Vec<f64>; 3],
}

impl Sums {
    fn result(&self, own: &Attention, head: usize) -> Vec<Interval> {
        let ([seen, weights, variances], [sums, by_variance, by_weight]) =
            (self.totals, &self.values);
        let sink = own
            .sinks
            .given::<f32>()
            .get(head)
            .map_or(0.0, |&sink| f64::from(sink).exp());
        let adding = HALF_ROUNDING.powi(2) / 12.0 * seen.min(MOST_ADDITIONS) + 4.0 * rounding(own);
        let run = own.hadamard.max(1) as usize;
        let value = |index: usize| {
            // A kernel sums before the Hadamard transform, which spreads the sum's error over a run.
            let spread = by_weight[index / run * run..][..run].iter().sum::<f64>() / run as f64;
            let (total, y) = (weights + sink, sums[index] / (weights + sink));
            let variance =
                by_variance[index] + y * y * variances + adding * (spread + sums[index].powi(2));
            Interval::new(
                y,
                DEVIATIONS * variance.sqrt() / total + 16.0 * HALF_UNDERFLOW,
            )
        };
        (0..sums.len()).map(value).collect()
    }
}

/// A dot product with four partial sums, so that it vectorizes. Every head size is a multiple of 4.
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let pairs = a.as_chunks::<4>().0.iter().zip(b.as_chunks::<4>().0);
    let sums = pairs.fold([0.0; 4], |sums, (a, b)| {
        std::array::from_fn(|i| sums[i] + a[i] * b[i])
    });
    sums.iter().sum()
}

/// The sums of the queries that share a sequence and a head of the caches. Each row is decoded once.
fn add_up(
    own: &Attention,
    queries: &[Query],
    [keys, values]: [&Rows; 2],
    mask: &(impl Fn(usize, usize, usize) -> f32 + Sync),
    sequence: usize,
) -> Vec<Sums> {
    const STRETCH: usize = 512;
    let [size, value_size, heads, kv_heads, columns, _] = own.sizes();
    let (kv_head, listed) = (
        queries[0].head / (heads / kv_heads),
        own.cells.given::<i32>(),
    );
    let (cap, rounding) = (f64::from(own.cap), rounding(own));
    let stretch = |first: usize| {
        let empty = Sums {
            totals: [0.0; 3],
            values: [(); 3].map(|()| vec![0.0; value_size]),
        };
        let mut all = vec![empty; queries.len()];
        let (mut k, mut v, mut floats) = (
            vec![0.0; size],
            vec![0.0; value_size],
            vec![0.0; size.max(value_size)],
        );
        for column in first..columns.min(first + STRETCH) {
            let mut length = None;
            for (query, sums) in queries.iter().zip(&mut all) {
                let added = f64::from(mask(query.token, query.head, column));
                if !added.is_finite() {
                    continue;
                }
                let length = *length.get_or_insert_with(|| {
                    let cell = listed
                        .get(sequence * columns + column)
                        .map_or(column, |&cell| cell as usize);
                    let cell = sequence * own.sequence_cells as usize + cell;
                    keys.read(cell, kv_head, &mut floats, &mut k);
                    values.read(cell, kv_head, &mut floats, &mut v);
                    transform(&mut v, own.hadamard as usize);
                    dot(&k, &k)
                });
                let score = dot(&query.values, &k);
                let score = if cap > 0.0 {
                    cap * (score / cap).tanh()
                } else {
                    score
                };
                let weight = (score + query.slope * added).exp();
                let square = weight * weight;
                let variance =
                    square * (query.variance * length + rounding * (1.0 + score * score));
                let [a, b, c] = &mut sums.values;
                for (((a, b), c), &v) in a.iter_mut().zip(b).zip(c).zip(&v) {
                    (*a, *b, *c) = (*a + weight * v, *b + variance * v * v, *c + square * v * v);
                }
                add(&mut sums.totals, &[1.0, weight, variance]);
            }
        }
        all
    };
    let join = |mut all: Vec<Sums>, more: Vec<Sums>| {
        for (sums, more) in all.iter_mut().zip(more) {
            add(&mut sums.totals, &more.totals);
            (sums.values.iter_mut().zip(&more.values)).for_each(|(sums, more)| add(sums, more));
        }
        all
    };
    let stretches = (0..columns).into_par_iter().step_by(STRETCH).map(stretch);
    stretches.reduce_with(join).expect("there is a column")
}

fn add(sums: &mut [f64], more: &[f64]) {
    sums.iter_mut()
        .zip(more)
        .for_each(|(sum, more)| *sum += more);
}
