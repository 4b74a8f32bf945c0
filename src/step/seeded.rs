//! The values that a step needs besides weights and x. They are the same wherever they are made.

use std::iter::repeat_with;

use fastrand::Rng;

use super::product::Product;
use crate::support::{normal, substream};

/// The epsilon of every norm before a product. It is far larger than a model's, so leaving it out shows.
pub const EPSILON: f32 = 4.0;

/// Streams of random numbers, each with several members.
#[derive(Clone, Copy)]
pub enum Stream {
    Norm,
    Bias,
    Residual,
    Experts,
    HeadNorm,
    Sinks,
    Scale,
    Recurrence,
    Input,
}

impl Stream {
    pub fn draw(self, member: usize, len: usize, each: fn(&mut Rng) -> f32) -> Vec<f32> {
        let mut rng = Rng::with_seed(substream(self as u64, member as u64));
        repeat_with(|| each(&mut rng)).take(len).collect()
    }
}

/// A norm's weights. They have either sign, and exceed a usual x's values, as [`before_norm`] needs.
pub fn norm_weights(len: usize) -> Vec<f32> {
    let weight = |rng: &mut Rng| (12.0 + 12.0 * rng.f32()).copysign(f32::from(rng.i8(..)));
    Stream::Norm.draw(0, len, weight)
}

fn mean_square(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64
}

/// `x / sqrt(mean(x^2) + epsilon)`, times `weights`, for each stretch of x as long as `weights`.
pub fn norm(x: &[f32], weights: &[f32], epsilon: f32) -> Vec<f32> {
    let one = |x: &[f32]| {
        let x: Vec<f64> = x.iter().map(|&value| value.into()).collect();
        let rms = (mean_square(&x) + f64::from(epsilon)).sqrt();
        x.into_iter()
            .zip(weights)
            .map(move |(x, &weight)| (x / rms * f64::from(weight)) as f32)
    };
    x.chunks(weights.len()).flat_map(one).collect()
}

/// The vectors of `cols` values whose seeded [`norm`] is `x`, to the last bit or two.
///
/// The products after a norm therefore get the same x, and the same reference, as any others. An x that
/// is exact in int8 stays exact, whether a kernel quantizes it before or after dividing by the RMS.
pub fn before_norm(x: &[f32], cols: usize) -> Vec<f32> {
    let weights = norm_weights(cols);
    let one = |x: &[f32]| {
        let pairs = x.iter().zip(&weights);
        let unweighted: Vec<f64> = pairs.map(|(&x, &w)| f64::from(x) / f64::from(w)).collect();
        let rms = (f64::from(EPSILON) / (1.0 - mean_square(&unweighted))).sqrt();
        unweighted.into_iter().map(move |x| (x * rms) as f32)
    };
    x.chunks(cols).flat_map(one).collect()
}

/// A scale for each stored expert of the job's product number `index`. No scale is near 1, and the
/// products of a step use different ranges, so that a scale in the wrong place shows.
pub fn scales(index: usize, stored: usize) -> Vec<f32> {
    let size = [0.5, 1.25, 2.0][index % 3];
    let draws = Stream::Scale.draw(index, stored, |rng| 1.0 + rng.f32() / 2.0);
    draws.iter().map(|draw| size * draw).collect()
}

/// A bias for each row of each stored expert of the job's product number `index`.
pub fn bias(index: usize, len: usize) -> Vec<f32> {
    Stream::Bias.draw(index, len, |rng| normal(rng) / 2.0)
}

pub fn residual(len: usize) -> Vec<f32> {
    Stream::Residual.draw(0, len, normal)
}

/// The weights in the sum of experts, when the experts come from a list and not from a router.
pub fn expert_weights(slots: i32) -> Vec<f32> {
    Stream::Experts.draw(0, slots as usize, |rng| 0.25 + rng.f32())
}

/// Logits of both signs, whose largest are those of the product's chosen experts, in their order.
///
/// With `tied`, an expert gets the same logit as the expert chosen before it wherever its higher
/// number is enough to rank it behind.
pub fn logits(product: &Product, tied: bool) -> Vec<f32> {
    let tokens = product.chosen.chunks(product.shape.used());
    tokens
        .flat_map(|chosen| token_logits(chosen, product.shape.stored(), tied))
        .collect()
}

fn token_logits(chosen: &[u32], stored: usize, tied: bool) -> Vec<f32> {
    const GAP: f32 = 0.25;
    let mut logits = vec![f32::NAN; stored];
    let (mut level, mut last) = (0.625, usize::MAX);
    for expert in chosen.iter().map(|&expert| expert as usize) {
        if !(tied && expert > last) {
            level -= GAP;
        }
        (logits[expert], last) = (level, expert);
    }
    let drops = Stream::Experts.draw(1, logits.len(), |rng| GAP + 2.0 * rng.f32());
    for (expert, (logit, drop)) in logits.iter_mut().zip(drops).enumerate() {
        if logit.is_nan() {
            *logit = level - if tied && expert > last { 0.0 } else { drop };
        }
    }
    logits
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verify::Input;

    #[test]
    fn the_norm_gives_back_x_far_within_the_tightest_bound() {
        for (len, seed) in [32, 64, 576, 8192].into_iter().zip(0..) {
            for Input { x, .. } in Input::pair(len, seed) {
                let again = norm(&before_norm(&x, len), &norm_weights(len), EPSILON);
                let mut pairs = again.into_iter().zip(x);
                assert!(pairs.all(|(again, x)| (again - x).abs() <= 1.3e-7 * x.abs()));
            }
        }
    }
}
