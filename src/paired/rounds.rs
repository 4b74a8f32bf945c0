//! The samples of one start: rounds in which each side runs once, in random order.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;

use super::estimate::centre;
use crate::measure::Calibrated;

const FEWEST_ROUNDS: usize = 6;
const MOST_ROUNDS: usize = 200;

pub struct Sampler {
    pub rng: Rng,
    /// The rounds end at this standard error, as a share.
    pub enough: f64,
    /// The rounds end anyway when the samples add up to this.
    pub patience: Duration,
    /// What the last call's samples added up to.
    pub spent: Duration,
}

impl Sampler {
    /// Returns for each side the microseconds of a pass in every round, or the error that took it
    /// out. The first is the base, without which the rounds end.
    pub fn rounds(&mut self, sides: &mut [Calibrated]) -> Vec<Result<Vec<f64>>> {
        let mut samples: Vec<Result<Vec<f64>>> = sides.iter().map(|_| Ok(Vec::new())).collect();
        let mut order = Vec::from_iter(0..sides.len());
        self.spent = Duration::ZERO;
        for round in 0..MOST_ROUNDS {
            let [Ok(base), others @ ..] = &samples[..] else {
                break;
            };
            let is_loose = |new: &Vec<f64>| {
                let error = || centre(base.iter().zip(new).map(|(&a, &b)| [a, b])).1;
                round < FEWEST_ROUNDS || self.spent < self.patience && error() > self.enough
            };
            if !others.iter().flatten().any(is_loose) {
                break;
            }
            self.rng.shuffle(&mut order);
            for &index in &order {
                let (side, Ok(times)) = (&mut sides[index], &mut samples[index]) else {
                    continue;
                };
                match side.timed.run() {
                    Ok(time) => {
                        self.spent += time;
                        times.push(time.as_secs_f64().max(1e-9) * 1e6 / side.passes as f64);
                    }
                    Err(error) => samples[index] = Err(error),
                }
            }
        }
        samples
    }
}
