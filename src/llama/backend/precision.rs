//! Finds how precisely a build's matrix-vector kernels compute, which sets the bound for their check.
//!
//! Which kernel a GPU runs depends on the shape, the batch, the card and the version of ggml. So
//! wherever there is a choice, a probe has the build multiply an x that shows how it rounds.

use std::rc::Rc;

use anyhow::Result;

use super::graph::Graph;
use super::prepared::PreparedJob;
use super::shared::Shared;
use crate::backend::Precision;
use crate::llama::ggml::engine::Engine;
use crate::quant::F8_E4M3;
use crate::step::{Product, Shape};

/// The number of distinct rows in the probe's weights. Only their results are examined.
const ROWS: usize = 61;

/// The probe is repeated with other columns until it has this many results.
const RESULTS: usize = 256;

/// The largest relative error that counts as no rounding, as rounding to 16 bits, and to 8 bits.
const UNROUNDED: f64 = 1e-5;
const IN_16_BITS: f64 = 1.0 / 200.0;
const IN_8_BITS: f64 = 1.0 / 8.0;

/// The number of values of x that share one scale when a GPU rounds x to int8.
const X_BLOCK: usize = 32;

pub fn of(shape: Shape, shared: &Rc<Shared>) -> Result<Precision> {
    let (best, quantized) = (at_best(shape, &shared.engine), shape.format.block_len > 1);
    // Experts and rows of odd length send even one token of floats to the tensor cores.
    let is_plain = shape.experts.is_none() && shape.cols.is_multiple_of(2);
    let has_one_kernel = shape.batch == 1 && (quantized || is_plain && shape.format != &F8_E4M3);
    if best >= Precision::Half || shared.engine.plain.on_host || has_one_kernel {
        return Ok(best);
    }
    // The probe needs two blocks of x. No model has rows of only one block.
    if quantized && shape.cols < 2 * X_BLOCK {
        return Ok(Precision::Half);
    }
    Ok(match probe(shape, shared)? {
        error if error <= UNROUNDED => best,
        error if error <= IN_16_BITS => Precision::Half,
        error if error <= IN_8_BITS && shape.format == &F8_E4M3 => Precision::Fp8,
        // No rounding explains this error, so the bound stays tight. The check will show the fault.
        _ => best,
    })
}

/// The precision of the type's most exact kernel. Wherever there is no choice of kernels, a build
/// is held to this, and a build that does worse is `wrong`.
fn at_best(shape: Shape, engine: &Engine) -> Precision {
    let on_cuda = engine.is_cuda();
    match shape.format.name {
        // Stock ggml has no kernel for such a type, so the kernel is the user's own.
        _ if shape.format.is_foreign() => Precision::Unknown,
        // Of the other back ends, only Vulkan's kernels have been read and checked against these bounds.
        _ if engine.is_other() && engine.libraries.name != "vulkan" => Precision::Unknown,
        "tq1_0" | "tq2_0" if on_cuda => Precision::Unknown,
        "bf16" if on_cuda => Precision::F32,
        // The CPU rounds x to the weights' type; CUDA sums f16 products in f16.
        "f16" | "bf16" => Precision::Half,
        _ if shape.format.block_len == 1 => Precision::F32,
        // CUDA multiplies these types' scales and offsets by those of x in f16.
        "q4_1" | "q5_1" if on_cuda => Precision::Half,
        // CUDA drops the remainder when it divides an integer sum by the sub-scales' 4 or 8.
        "iq2_xxs" | "iq2_xs" | "iq2_s" | "iq3_xxs" if on_cuda => Precision::Half,
        _ => Precision::Int8,
    }
}

/// The build's worst error on exactly this shape, when each vector of x has only two nonzero values.
/// Rounding shows in nearly every such result. A bug either misses them, or is far larger than rounding.
fn probe(shape: Shape, shared: &Rc<Shared>) -> Result<f64> {
    let (format, cols, rows) = (shape.format, shape.cols, shape.rows.min(ROWS));
    let pattern = format.generate(rows * shape.row_bytes(), 0);
    let mut decoded = vec![0.0; rows * cols];
    format.decode(&pattern, &mut decoded);
    let mut matrix = pattern.repeat(shape.rows.div_ceil(rows));
    matrix.truncate(shape.matrix_bytes());
    let mut product = Product::new(shape, matrix.repeat(shape.stored()).into(), 0);
    // A build may choose an expert's kernel by its number of tokens, so all tokens use the same experts.
    product.chosen = Vec::from_iter((0..shape.slots()).map(|slot| (slot % shape.used()) as u32));
    let (prepared, queue) = (PreparedJob::plain(shared, vec![product])?, shared.queue()?);

    // For a quantized type, each value is the largest of its block and so exact in int8, while their
    // sum needs more than 16 bits. For floats, the second value is exact in no type shorter than f32.
    let values = [
        127.0,
        if format.block_len > 1 {
            127.0 / 64.0
        } else {
            76.345
        },
    ];
    let (mut rng, mut worst) = (fastrand::Rng::with_seed(0), 0.0_f64);
    for _ in 0..RESULTS.div_ceil(rows * shape.slots()) {
        let mut x = vec![0.0_f32; shape.x_len()];
        // A kernel that splits K may round only within a part, so every other x has its values close.
        let distances = [cols / 2, (cols / 2).min(2 * X_BLOCK)].into_iter().cycle();
        for (vector, distance) in x.chunks_mut(cols).zip(distances) {
            let first = rng.usize(..cols);
            [vector[first], vector[(first + distance) % cols]] = values;
        }
        let y = Graph::once(&prepared, &queue, &x)?.y.remove(0);
        for (slot, y) in y.chunks(shape.rows).enumerate() {
            let x = x[shape.x_start(slot)..][..cols].iter().copied().enumerate();
            let x = Vec::from_iter(x.filter(|&(_, value)| value != 0.0));
            for (weights, &got) in decoded.chunks(cols).zip(y) {
                worst = worst.max(error(got, weights, &x, format.block_len.max(X_BLOCK)));
            }
        }
    }
    Ok(worst)
}

/// The error of one result, relative to the largest weights in the blocks that `x`'s values multiply.
fn error(got: f32, weights: &[f32], x: &[(usize, f32)], block_len: usize) -> f64 {
    let (mut wanted, mut size) = (0.0, f64::MIN_POSITIVE);
    for &(col, value) in x {
        let block = weights[col - col % block_len..].iter().take(block_len);
        wanted += f64::from(weights[col]) * f64::from(value);
        size += f64::from(value * block.fold(0.0, |peak, weight| weight.abs().max(peak)));
    }
    match got.is_finite() {
        true => (f64::from(got) - wanted).abs() / size,
        false => f64::INFINITY,
    }
}
