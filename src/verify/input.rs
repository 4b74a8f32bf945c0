//! The activations that kernels are given.

use std::iter::repeat_with;

use fastrand::Rng;

use crate::support::{normal, substream};

/// An input vector x. For one seed, a shorter x is the start of a longer x.
#[derive(Clone)]
pub struct Input {
    pub x: Vec<f32>,
    /// Whether int8 blocks hold x without rounding, so that an integer kernel must meet the f32 bound.
    pub exact: bool,
}

impl Input {
    /// Unit normal, with every block [`balanced`]: the x that is timed.
    pub fn normal(len: usize, seed: u64) -> Self {
        let mut rng = Rng::with_seed(substream(seed, 0));
        let blocks = repeat_with(|| balanced(std::array::from_fn(|_| normal(&mut rng))));
        let x = blocks.flatten().take(len).collect();
        Self { x, exact: false }
    }

    /// An x that int8 blocks of 32 or of 256 hold exactly: integers times a power of two, with 127
    /// or -127 in every 32 and one scale for each 256. Scales and block sums are exact in f16, as
    /// ggml stores them.
    pub fn exact(len: usize, seed: u64) -> Self {
        let mut rng = Rng::with_seed(substream(seed, 1));
        let mut x = Vec::with_capacity(len + 256);
        while x.len() < len {
            let scale = 0.5_f32.powi(rng.i32(2..5));
            for _ in 0..8 {
                let mut block: [i8; 32] = std::array::from_fn(|_| rng.i8(-61..=61));
                block[rng.usize(..32)] = if rng.bool() { 127 } else { -127 };
                x.extend(block.map(|quant| scale * f32::from(quant)));
            }
        }
        x.truncate(len);
        Self { x, exact: true }
    }

    /// The exact x and the normal x, with which every measured row is checked. The normal x is then
    /// timed.
    pub fn pair(len: usize, seed: u64) -> [Self; 2] {
        [Self::exact(len, seed), Self::normal(len, seed)]
    }
}

/// Shrinks the rounding errors of one sign until they cancel those of the other.
///
/// llama.cpp on CUDA multiplies a block's offset by the sum of x from before rounding. If rounding
/// changes that sum, all rows share the error, and the NMSE passes its limit under some seeds.
fn balanced(block: [f32; 32]) -> [f32; 32] {
    let errors = rounding_errors(&block);
    let excess: f32 = errors.iter().sum();
    let in_excess = |error: f32| if error * excess > 0.0 { error } else { 0.0 };
    let total: f32 = errors.map(in_excess).iter().sum();
    let share = if excess == 0.0 { 0.0 } else { excess / total };
    std::array::from_fn(|i| block[i] - share * in_excess(errors[i]))
}

/// What each value loses when the block is rounded to int8.
pub(super) fn rounding_errors(block: &[f32; 32]) -> [f32; 32] {
    let step = block.iter().fold(0.0, |max, x| x.abs().max(max)) / 127.0;
    block.map(|x| x - (x / step).round() * step)
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn the_exact_x_survives_ggml_s_int8_blocks() {
        let in_half = |value: f32| f16::from_f32(value).to_f32();
        for block in Input::exact(1 << 16, 3).x.chunks(32) {
            let scale = block.iter().fold(0.0, |max, x| x.abs().max(max)) / 127.0;
            let sum = block.iter().sum();
            assert_eq!((in_half(scale), in_half(sum)), (scale, sum));
            assert!(block.iter().all(|x| (x / scale).round() * scale == *x));
        }
    }

    #[test]
    fn rounding_changes_the_normal_x_but_not_its_block_sums() {
        let x = Input::normal(1 << 16, 3).x;
        let errors: Vec<_> = x.as_chunks().0.iter().map(rounding_errors).collect();
        let rms = |v: &[f32]| (v.iter().map(|v| v * v).sum::<f32>() / v.len() as f32).sqrt();
        assert!((rms(&x) - 1.0).abs() < 0.01);
        assert!(rms(errors.as_flattened()) > 4e-3);
        assert!(errors.iter().all(|e| e.iter().sum::<f32>().abs() < 1e-5));
    }

    #[test]
    fn a_shorter_x_is_the_start_of_a_longer_one() {
        for (short, long) in Input::pair(96, 5).iter().zip(Input::pair(4096, 5)) {
            assert_eq!(short.x, long.x[..96]);
        }
    }
}
