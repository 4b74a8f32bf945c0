//! Seeded random values.

use std::f32::consts::TAU;

use fastrand::Rng;

/// A draw from the unit normal distribution.
pub fn normal(rng: &mut Rng) -> f32 {
    let radius = (-2.0 * (1.0 - rng.f32()).ln()).sqrt();
    radius * (TAU * rng.f32()).cos()
}

/// The seed of stream number `index` under `seed`, unrelated to its neighbours.
pub fn substream(seed: u64, index: u64) -> u64 {
    let mixed = Rng::with_seed(seed).u64(..);
    Rng::with_seed(mixed.wrapping_add(index)).u64(..)
}
