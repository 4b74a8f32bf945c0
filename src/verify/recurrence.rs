//! The gated delta net in f64, with bounds for kernels that compute it in f32.

use super::interval::{F32_STEP, FAST_EXP_ERROR, Interval, Wanted};
use crate::step::{Operand, Recurrence, Step};

/// For results in which nothing is rounded below f32, but whose exponentials may be the fast ones.
const NMSE: f64 = 1e-9;

/// y for each token, and the states that are kept.
pub fn recur(step: &Step, value: impl Fn(&Operand) -> Wanted) -> [Wanted; 2] {
    let own: &Recurrence = &step.recurrence;
    let operands = [&own.q, &own.k, &own.v, &own.decay, &own.beta, &own.state];
    let [q, k, v, decay, beta, mut state] = operands.map(|operand| value(operand).rows);
    let [size, heads, key_heads, decays, tokens] = step.recurrence_sizes();
    let scale = Interval::within((size as f64).sqrt().recip(), 4.0 * F32_STEP);

    let (mut y, mut states) = (Vec::new(), Vec::new());
    for token in 0..tokens {
        for (head, state) in state.chunks_mut(size * size).enumerate() {
            let (at, key_at) = (token * heads + head, token * key_heads + head % key_heads);
            let [q, k] = [&q, &k].map(|all| &all[key_at * size..][..size]);
            let kept = |decay: &Interval| Interval::within(decay.value.exp(), FAST_EXP_ERROR);
            let kept = Vec::from_iter(decay[at * decays..][..decays].iter().map(kept));
            for (row, &v) in state.chunks_mut(size).zip(&v[at * size..]) {
                for (each, &kept) in row.iter_mut().zip(kept.iter().cycle()) {
                    *each = each.times(kept);
                }
                let known = Interval::dot(row, k).times(Interval::new(-1.0, 0.0));
                let delta = v.plus(known).times(beta[at]);
                for (each, k) in row.iter_mut().zip(k) {
                    *each = each.plus(k.times(delta));
                }
                y.push(Interval::dot(row, q).times(scale));
            }
        }
        if tokens - token <= own.kept as usize {
            states.splice(..0, state.iter().copied());
        }
    }
    let nmse = value(&own.v).nmse.max(NMSE);
    [y, states].map(|rows| Wanted { rows, nmse })
}
