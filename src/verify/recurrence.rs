//! The gated delta net in f64, with bounds for kernels that compute it in f32.

use rayon::prelude::*;

use super::heads::{FAST_MATH_ERROR, Values, gather, normalize, prepare};
use super::interval::{F32_STEP, FAST_EXP_ERROR, Interval, Wanted};
use crate::step::{Recurrence, Rope, Step};

/// The NMSE allowed where nothing is rounded below f32, but the exponentials may be the fast ones.
const NMSE: f64 = 1e-9;

/// Rows of state or of past inputs, ordered by how many tokens back they are and then by sequence.
type Kept = Vec<Vec<Interval>>;

/// The expected results: y for all tokens, the kept states, and the convolution's past for each state.
pub fn recur(step: &Step, value: Values) -> Vec<Wanted> {
    let (own, tokens) = (&step.recurrence, step.tokens as usize);
    let [size, heads, key_heads, decays, taps, sequences] = own.sizes();
    let [states, pasts] = own.memories().map(|(memory, len)| {
        let (all, rows) = (memory.before.bytes(), own.row.given::<i32>());
        let first = |sequence: usize| {
            rows.get(sequence).map_or(sequence, |&row| row as usize) * memory.row_stride as usize
        };
        let floats = |first: usize| bytemuck::pod_collect_to_vec(&all[4 * first..][..4 * len]);
        Vec::from_iter(
            (0..sequences).map(|sequence| Wanted::exactly(&floats(first(sequence))).rows),
        )
    });

    let parts = [(&own.q, key_heads), (&own.k, key_heads), (&own.v, heads)];
    let mut inputs = parts.map(|(of, heads)| gather(of, value, [size, heads, tokens]));
    let pasts = if taps > 0 {
        convolve(own, &mut inputs, pasts, tokens)
    } else {
        Vec::new()
    };
    for (values, (of, heads)) in inputs.iter_mut().zip(parts) {
        prepare(values, of, (&Rope::default(), size), [size, heads, tokens]);
    }
    let [q, k, v] = inputs;
    let mut beta = gather(&own.beta, value, [1, heads, tokens]);
    if own.beta_sigmoid != 0 {
        beta.iter_mut().for_each(|beta| *beta = beta.sigmoid());
    }
    let shares = retained(own, gather(&own.decay, value, [decays, heads, tokens]));

    let scale = Interval::within((size as f64).sqrt().recip(), 4.0 * F32_STEP);
    let mut y = Vec::new();
    let states = carry(own, states, tokens, |token, state| {
        let update = |(index, row): (usize, &mut [Interval])| {
            let head = index / size;
            let (at, key_at) = (token * heads + head, token * key_heads + head % key_heads);
            let [q, k] = [&q, &k].map(|all| &all[key_at * size..][..size]);
            for (each, &share) in row
                .iter_mut()
                .zip(shares[at * decays..][..decays].iter().cycle())
            {
                *each = each.times(share);
            }
            let known = Interval::dot(row, k).times(Interval::new(-1.0, 0.0));
            let delta = v[at * size + index % size].plus(known).times(beta[at]);
            (row.iter_mut().zip(k)).for_each(|(each, k)| *each = each.plus(k.times(delta)));
            Interval::dot(row, q).times(scale)
        };
        y.par_extend(state.par_chunks_mut(size).enumerate().map(update));
    });

    let (gates, weights) = (
        gather(&own.gate, value, [size, heads, tokens]),
        own.gate.norm.given(),
    );
    for (head, gates) in y.chunks_mut(size).zip(gates.chunks(size)) {
        normalize(head, &weights, own.gate.epsilon);
        (head.iter_mut().zip(gates)).for_each(|(y, gate)| *y = y.times(gate.times(gate.sigmoid())));
    }
    let nmse = value(&own.v.values).nmse.max(NMSE);
    [y].into_iter()
        .chain(states)
        .chain(pasts)
        .map(|rows| Wanted { rows, nmse })
        .collect()
}

/// Advances each sequence's row by each of its tokens, and returns the rows that are kept.
fn carry(
    own: &Recurrence,
    rows: Kept,
    tokens: usize,
    mut advance: impl FnMut(usize, &mut [Interval]),
) -> Kept {
    let (sequences, each) = (rows.len(), tokens / rows.len());
    let mut kept = vec![Vec::new(); own.kept as usize * sequences];
    for (sequence, mut row) in rows.into_iter().enumerate() {
        for token in 0..each {
            advance(sequence * each + token, &mut row);
            if let Some(kept) = kept.get_mut((each - 1 - token) * sequences + sequence) {
                kept.clone_from(&row);
            }
        }
    }
    kept
}

/// Replaces q, k and v by the SiLU of their convolution, and returns the pasts that are kept.
fn convolve(own: &Recurrence, inputs: &mut [Vec<Interval>; 3], pasts: Kept, tokens: usize) -> Kept {
    let (taps, weights) = (
        own.taps as usize,
        Wanted::exactly(&own.weights.given()).rows,
    );
    carry(own, pasts, tokens, |token, past| {
        let channels = inputs.iter_mut().flat_map(|all| {
            let width = all.len() / tokens;
            &mut all[token * width..][..width]
        });
        for ((x, past), weights) in channels
            .zip(past.chunks_mut(taps - 1))
            .zip(weights.chunks(taps))
        {
            let sum = Interval::dot(past, weights).plus(x.times(weights[taps - 1]));
            past.rotate_left(1);
            past[taps - 2] = std::mem::replace(x, sum.times(sum.sigmoid()));
        }
    })
}

/// The share of the state that each decay leaves.
fn retained(own: &Recurrence, decays: Vec<Interval>) -> Vec<Interval> {
    let [biases, factors] =
        [&own.decay_bias, &own.decay_factor].map(|of| Wanted::exactly(&of.given()).rows);
    let share = |(index, mut decay): (usize, Interval)| {
        let head = index / own.decays as usize % own.heads as usize;
        if let Some(&bias) = biases.get(head) {
            let sum = decay.plus(bias);
            let softplus = sum.value.exp().ln_1p();
            decay = Interval::new(softplus, sum.bound + FAST_MATH_ERROR * (1.0 + softplus))
                .times(factors[head]);
        }
        Interval::within(decay.value.exp(), decay.bound.exp_m1() + FAST_EXP_ERROR)
    };
    decays.into_iter().enumerate().map(share).collect()
}
