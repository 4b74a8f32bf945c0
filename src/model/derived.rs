//! Models that no file holds: generated shapes, and another model's weights in a new type.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::{Model, Tensor};
use crate::quant::Format;
use crate::record::Weights;
use crate::step::{Product, Shape};
use crate::support::distinct;

/// Kernels take rows and K as 32-bit integers.
const MAX_SIDE: usize = i32::MAX as usize;
const MAX_GENERATED_BYTES: usize = 64 << 30;

impl Model {
    /// One tensor of generated weights for each `(rows, cols)` and format, named `ROWSxCOLS`.
    pub fn generated(shapes: &[(usize, usize)], formats: &[&'static Format]) -> Result<Self> {
        let mut tensors = Vec::new();
        for (rows, cols) in distinct(shapes.iter().copied()) {
            for format in distinct(formats.iter().copied()) {
                tensors.push(Tensor::generated(Shape::dense(format, rows, cols))?);
            }
        }
        Ok(Self {
            name: "shapes".into(),
            weights: Weights::Generated,
            files: Vec::new(),
            bare_vocabulary: None,
            guess: None,
            mixers: Vec::new(),
            vector_runs: Vec::new(),
            tensors,
        })
    }

    /// This model with each GEMV weight decoded and quantized to `format` when it is used.
    pub fn requantized(&self, format: &'static Format) -> Result<Self> {
        format.check_quantizer()?;
        let mut model = self.clone();
        for tensor in model.tensors.iter_mut().filter(|t| t.uses() > 0) {
            let weights = tensor.experts * tensor.rows * tensor.cols;
            tensor.type_name = format.name.into();
            tensor.requantized = Some((format, Arc::default()));
            tensor.bytes = tensor.bytes.map(|_| format.row_bytes(weights) as u64);
        }
        Ok(model)
    }
}

impl Tensor {
    /// A tensor of generated weights, dense or of experts.
    pub fn generated(shape: Shape) -> Result<Self> {
        let (rows, cols, name) = (shape.rows, shape.cols, shape.format.name);
        check(&shape).with_context(|| format!("cannot generate {rows}x{cols} {name}"))?;
        let name = format!("{rows}x{cols}");
        Ok(Self {
            role: name.clone(),
            name,
            layer: None,
            type_name: shape.format.name.into(),
            rows,
            cols,
            experts: shape.stored(),
            experts_used: shape.used(),
            bytes: Some(shape.stored_bytes() as u64),
            passes: vec![0],
            shape: Ok(shape),
            data: None,
            requantized: None,
        })
    }
}

impl Product {
    /// This product with its weights quantized to `format`. Unchanged if they have that format already.
    pub fn converted(&self, format: &'static Format) -> Result<Self> {
        let mut product = self.clone();
        if format != self.shape.format {
            product.shape = retyped(self.shape, format)?;
            let blocks = format.convert(self.shape.format, &self.weights, self.shape.cols)?;
            product.weights = blocks.into();
        }
        Ok(product)
    }
}

/// `shape` in `format`. Fails unless K is a multiple of that format's block size.
pub(super) fn retyped(shape: Shape, format: &'static Format) -> Result<Shape> {
    ensure!(
        shape.cols.is_multiple_of(format.block_len),
        "K = {} is not a multiple of {}'s block size, {}",
        shape.cols,
        format.name,
        format.block_len
    );
    Ok(Shape { format, ..shape })
}

fn check(shape: &Shape) -> Result<()> {
    let in_range = |side| (1..=MAX_SIDE).contains(&side);
    ensure!(
        in_range(shape.rows) && in_range(shape.cols),
        "rows and K must be from 1 to {MAX_SIDE}"
    );
    shape.format.check_generator()?;
    let bytes = retyped(*shape, shape.format)?.stored_bytes();
    let gib = bytes.div_ceil(1 << 30);
    ensure!(
        bytes <= MAX_GENERATED_BYTES,
        "it takes {gib} GiB, and the limit is {}",
        MAX_GENERATED_BYTES >> 30
    );
    Ok(())
}
