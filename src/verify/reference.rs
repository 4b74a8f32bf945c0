//! The product in f64, from the same bytes that the kernels read.

use rayon::prelude::*;

use crate::step::Product;

/// Weights in the stretches over which [`Expected::envelope`] takes its maxima.
const STRETCH: usize = 32;

/// Independent partial sums, for vector instructions.
const LANES: usize = 8;

/// One element of y, and the sizes that its error is held against.
#[derive(Clone, Copy, Debug, Default)]
pub struct Expected {
    pub value: f64,
    /// The sum of |w * x|.
    pub magnitude: f32,
    /// The magnitude with each w and x replaced by the largest in its block. The error of rounding
    /// x to int8, or of taking a block's offset out of its sum, is proportional to this.
    pub envelope: f32,
}

/// What one product must give for one x.
#[derive(Clone)]
pub struct Reference {
    pub y: Vec<Expected>,
}

impl Reference {
    /// One reference for each x, decoding the weights once.
    pub fn of(product: &Product, xs: &[&[f32]]) -> Vec<Self> {
        let shape = product.shape;
        let least = if shape.format.is_foreign() {
            256
        } else {
            STRETCH
        };
        let span = shape.format.block_len.next_multiple_of(least);
        let y = vec![Expected::default(); shape.y_len()];
        let mut references = vec![Self { y }; xs.len()];
        for (matrix, slots) in product.matrices() {
            let uses = slots
                .iter()
                .flat_map(|&slot| (0..xs.len()).map(move |i| (slot, i)));
            let operand = |(slot, input): (usize, usize)| {
                Operand::new(&xs[input][shape.x_start(slot)..][..shape.cols], span)
            };
            let operands = Vec::from_iter(uses.clone().map(operand));

            let mut rows = vec![Expected::default(); shape.rows * operands.len()];
            let buffer = || vec![0.0; shape.cols.next_multiple_of(STRETCH)];
            let each_row = rows.par_chunks_mut(operands.len()).with_min_len(16);
            (each_row.enumerate()).for_each_init(buffer, |weights, (row, results)| {
                let blocks = product.row_of(matrix, row);
                shape.format.decode(blocks, &mut weights[..shape.cols]);
                let peaks = Vec::from_iter(weights.as_chunks().0.iter().map(peak));
                for (result, x) in results.iter_mut().zip(&operands) {
                    *result = x.multiply(weights, &peaks);
                }
            });
            for (column, (slot, input)) in uses.enumerate() {
                let y = &mut references[input].y[slot * shape.rows..];
                let results = rows[column..].iter().step_by(operands.len());
                y.iter_mut().zip(results).for_each(|(y, row)| *y = *row);
            }
        }
        references
    }

    /// Fails if a row of y is not finite. With a finite x, that means that a weight is not finite.
    pub fn require_finite(&self) -> Result<(), String> {
        match self.y.iter().position(|row| !row.value.is_finite()) {
            Some(row) => Err(format!("non-finite weights, first in row {row}")),
            None => Ok(()),
        }
    }
}

struct Operand {
    /// Padded with zeros to whole stretches.
    x: Vec<f32>,
    /// For each stretch, the largest |x| in the block that a kernel may quantize it with.
    peaks: Vec<f32>,
}

impl Operand {
    fn new(x: &[f32], span: usize) -> Self {
        let mut x = x.to_vec();
        x.resize(x.len().next_multiple_of(STRETCH), 0.0);
        let peaks = Vec::from_iter(x.chunks(span).flat_map(|block| {
            let peak = block.iter().fold(0.0, |peak, x| x.abs().max(peak));
            std::iter::repeat_n(peak, block.len().div_ceil(STRETCH))
        }));
        Self { x, peaks }
    }

    /// `peaks` has the largest |w| in each stretch of `weights`.
    fn multiply(&self, weights: &[f32], peaks: &[f32]) -> Expected {
        let (value, magnitude) = match () {
            // SAFETY: the processor has it.
            #[cfg(target_arch = "x86_64")]
            () if is_x86_feature_detected!("avx") => unsafe { self.sums_with_avx(weights) },
            () => self.sums(weights),
        };
        let envelopes = peaks.iter().zip(&self.peaks).map(|(w, x)| w * x);
        Expected {
            value: value.iter().sum(),
            magnitude: magnitude.iter().sum(),
            envelope: envelopes.sum::<f32>() * STRETCH as f32,
        }
    }

    /// The sums of w * x and of |w * x|, by lane.
    fn sums(&self, weights: &[f32]) -> ([f64; LANES], [f32; LANES]) {
        let (mut value, mut magnitude) = ([0.0; LANES], [0.0; LANES]);
        for (w, x) in (weights.as_chunks::<LANES>().0.iter()).zip(self.x.as_chunks::<LANES>().0) {
            for lane in 0..LANES {
                value[lane] += f64::from(w[lane]) * f64::from(x[lane]);
                magnitude[lane] += (w[lane] * x[lane]).abs();
            }
        }
        (value, magnitude)
    }

    /// `sums` with AVX, bit for bit. The compiler does not reliably vectorize `sums`, which is most
    /// of a check.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx")]
    fn sums_with_avx(&self, weights: &[f32]) -> ([f64; LANES], [f32; LANES]) {
        use std::arch::x86_64::*;

        let load = |v: &[f32]| _mm256_setr_ps(v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]);
        let wide = |v: &[f32]| _mm256_cvtps_pd(_mm_setr_ps(v[0], v[1], v[2], v[3]));
        let ([mut low, mut high], mut magnitude) = ([_mm256_setzero_pd(); 2], _mm256_setzero_ps());
        for (w, x) in (weights.as_chunks::<LANES>().0.iter()).zip(self.x.as_chunks::<LANES>().0) {
            low = _mm256_add_pd(low, _mm256_mul_pd(wide(w), wide(x)));
            high = _mm256_add_pd(high, _mm256_mul_pd(wide(&w[4..]), wide(&x[4..])));
            let sizes = _mm256_andnot_ps(_mm256_set1_ps(-0.0), _mm256_mul_ps(load(w), load(x)));
            magnitude = _mm256_add_ps(magnitude, sizes);
        }
        (bytemuck::cast([low, high]), bytemuck::cast(magnitude))
    }
}

fn peak(weights: &[f32; STRETCH]) -> f32 {
    let mut peaks = [0.0; 4];
    for four in weights.as_chunks::<4>().0 {
        for lane in 0..4 {
            peaks[lane] = larger(peaks[lane], four[lane].abs());
        }
    }
    larger(larger(peaks[0], peaks[2]), larger(peaks[1], peaks[3]))
}

/// The larger value, in one instruction, unlike `f32::max`. A NaN shows in the row's value anyway.
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::Q8_0;
    use crate::step::{ExpertUse, Shape};

    /// A q8_0 block of scale 0.5 whose quants are all `quant`.
    fn block(quant: i8) -> Vec<u8> {
        [[0x00, 0x38].as_slice(), &[quant as u8; 32]].concat()
    }

    #[test]
    fn sums_are_those_worked_out_on_paper() {
        let weights = [block(2), block(-6)].concat();
        let product = Product::new(Shape::dense(&Q8_0, 1, 64), weights.into(), 0);
        let mut x = [0.0; 64];
        (x[3], x[4], x[40]) = (5.0, -1.0, 2.0);
        let row = Reference::of(&product, &[&x])[0].y[0];
        assert_eq!(row.value, 5.0 - 1.0 - 6.0);
        assert_eq!(row.magnitude, 12.0);
        assert_eq!(row.envelope, 32.0 * (5.0 + 6.0));
    }

    #[test]
    fn the_vector_sums_have_the_plain_ones_bits() {
        let mut rng = fastrand::Rng::with_seed(1);
        let [weights, x] = [(); 2].map(|()| Vec::from_iter((0..96).map(|_| rng.f32() - 0.5)));
        let operand = Operand::new(&x, STRETCH);
        let (value, magnitude) = operand.sums(&weights);
        let found = operand.multiply(&weights, &[]);
        assert_eq!(found.value, value.iter().sum::<f64>());
        assert_eq!(found.magnitude, magnitude.iter().sum::<f32>());
    }

    #[test]
    fn each_chosen_expert_meets_its_own_x() {
        let experts = Some(ExpertUse {
            stored: 3,
            used: 2,
            own_x: true,
            routed: true,
        });
        let shape = Shape {
            experts,
            ..Shape::dense(&Q8_0, 1, 32)
        };
        let mut product = Product::new(shape, [2, 4, 6].map(block).concat().into(), 0);
        product.chosen = vec![2, 0];
        let x = [[1.0; 32], [10.0; 32]].concat();
        let y = &Reference::of(&product, &[&x])[0].y;
        assert_eq!((y[0].value, y[1].value), (96.0, 320.0));
    }
}
