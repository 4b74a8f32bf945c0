//! The arithmetic of ggml's matrix-vector kernels.

use crate::backend::Precision;
use crate::matrix::Shape;

pub fn of(shape: Shape, on_cuda: bool) -> Precision {
    // CUDA's vector kernel for floats keeps x in f32. Experts, odd rows and batches go to the
    // tensor cores instead, which round x to 16 bits or to TF32.
    let most = if shape.format.name == "f32" { 3 } else { 1 };
    let tensor_cores = shape.experts.is_some() || shape.cols % 2 == 1 || shape.batch > most;
    // Its matrix kernel holds scales in f16. On some cards experts go there from 5 tokens up.
    let matrix_kernel = shape.batch > if shape.is_routed() { 4 } else { 8 };
    match shape.format.name {
        // Stock ggml has no such kernel, so this one is the user's own.
        _ if shape.format.is_foreign() => Precision::Unknown,
        "tq1_0" | "tq2_0" if on_cuda => Precision::Unknown,
        // On some cards these go to the matrix kernel from 2 tokens up, and it rounds their scales.
        "q2_K" | "q4_K" | "q5_K" | "iq1_s" if on_cuda && shape.batch > 1 => Precision::Half,
        "f32" | "bf16" if on_cuda && tensor_cores => Precision::Half,
        "f32" => Precision::F32,
        "bf16" if on_cuda => Precision::F32,
        _ if on_cuda && matrix_kernel => Precision::Half,
        // The CPU rounds x to the weights' type; CUDA sums f16 products in f16.
        "f16" | "bf16" => Precision::Half,
        // CUDA multiplies their scales and offsets by those of x in f16.
        "q4_1" | "q5_1" if on_cuda => Precision::Half,
        // CUDA drops the remainder when it divides an integer sum by the sub-scales' 4 or 8.
        "iq2_xxs" | "iq2_xs" | "iq2_s" | "iq3_xxs" if on_cuda => Precision::Half,
        _ => Precision::Int8,
    }
}
