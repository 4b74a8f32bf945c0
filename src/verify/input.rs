//! The activations that kernels are given.

use fastrand::Rng;

use crate::random::{normal, substream};

/// An x. For one seed, a shorter one is the start of a longer one.
#[derive(Clone)]
pub struct Input {
    pub x: Vec<f32>,
    /// Whether int8 blocks hold it without rounding, so that an integer kernel has no excuse.
    pub exact: bool,
}

impl Input {
    /// Unit normal: the x that is timed.
    pub fn normal(len: usize, seed: u64) -> Self {
        let mut rng = Rng::with_seed(substream(seed, 0));
        let x = (0..len).map(|_| normal(&mut rng)).collect();
        Self { x, exact: false }
    }

    /// Integers times a power of two, with 127 or -127 in every 32 and one scale for each 256:
    /// exact in blocks of either length. Scales and block sums are exact in f16, as ggml stores them.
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

    /// What every measured row is checked with. The last is then timed.
    pub fn pair(len: usize, seed: u64) -> [Self; 2] {
        [Self::exact(len, seed), Self::normal(len, seed)]
    }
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
    fn a_shorter_x_is_the_start_of_a_longer_one() {
        for (short, long) in Input::pair(96, 5).iter().zip(Input::pair(4096, 5)) {
            assert_eq!(short.x, long.x[..96]);
        }
    }
}
