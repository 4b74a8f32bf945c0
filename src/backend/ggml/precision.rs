//! The arithmetic of ggml's matrix-vector kernels.

use super::engine::Engine;
use crate::backend::Precision;
use crate::matrix::Shape;

pub fn of(shape: Shape, engine: &Engine) -> Precision {
    let (on_cuda, on_gpu) = (engine.is_cuda(), !engine.plain.on_host);
    // CUDA's vector kernel for floats keeps x in f32. Experts, odd rows and batches go to the
    // tensor cores instead, which round x to 16 bits or to TF32.
    let most = if shape.format.name == "f32" { 3 } else { 1 };
    let tensor_cores = shape.experts.is_some() || shape.cols % 2 == 1 || shape.batch > most;
    // A GPU's matrix kernel holds scales in f16. On some CUDA cards experts go there from 5 tokens
    // up, and Vulkan sends it every batch of a product by head.
    let matrix_kernel = shape.batch
        > match (on_cuda, shape.is_routed()) {
            (true, true) => 4,
            (false, false) if shape.experts.is_some() => 1,
            _ => 8,
        };
    match shape.format.name {
        // Stock ggml has no such kernel, so this one is the user's own.
        _ if shape.format.is_foreign() => Precision::Unknown,
        // Only Vulkan's have been read, and checked against these bounds.
        _ if engine.is_other() && engine.libraries.name != "vulkan" => Precision::Unknown,
        "tq1_0" | "tq2_0" if on_cuda => Precision::Unknown,
        // On some cards these go to the matrix kernel from 2 tokens up, and it rounds their scales.
        "q2_K" | "q4_K" | "q5_K" | "iq1_s" if on_cuda && shape.batch > 1 => Precision::Half,
        "f32" | "bf16" if on_cuda && tensor_cores => Precision::Half,
        // For this type the vector kernel takes experts and batches too.
        "f8_e4m3" if on_cuda && shape.cols.is_multiple_of(2) && shape.batch <= 8 => Precision::F32,
        _ if on_gpu && matrix_kernel => Precision::Half,
        "f8_e4m3" if on_gpu => Precision::Half,
        "f32" | "f8_e4m3" => Precision::F32,
        "bf16" if on_cuda => Precision::F32,
        // The CPU rounds x to the weights' type; CUDA sums f16 products in f16.
        "f16" | "bf16" => Precision::Half,
        // CUDA multiplies their scales and offsets by those of x in f16.
        "q4_1" | "q5_1" if on_cuda => Precision::Half,
        // CUDA drops the remainder when it divides an integer sum by the sub-scales' 4 or 8.
        "iq2_xxs" | "iq2_xs" | "iq2_s" | "iq3_xxs" if on_cuda => Precision::Half,
        _ => Precision::Int8,
    }
}
