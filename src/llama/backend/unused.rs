//! Whether a build knows that an expert id of -1 leaves its slot unused.

use std::rc::Rc;

use anyhow::{Result, ensure};

use super::graph::Graph;
use super::prepared::PreparedJob;
use super::shared::Shared;
use crate::llama::ggml::release::Release;
use crate::step::{NO_EXPERT, Product, Shape};
use crate::support::{LACKING, Unsupported};

/// Refuses a build that would use an expert id of -1 as an index into weights of this shape.
pub fn require_known(shape: Shape, shared: &Rc<Shared>) -> Result<()> {
    let api = shared.engine.api;
    // An older build cannot be probed, since its CPU back end would write outside its memory.
    if Release::V1_0.is_after(api) {
        return Err(Release::V1_0.lacks(api, "an expert id of -1"));
    }
    // ggml 1.0 requires support from every back end but CUDA, whose kernels read before the tensor.
    if shared.engine.is_cuda() {
        let before = Product::generated(shape, 0);
        let mut product = before.clone();
        product.chosen[0] = NO_EXPERT;
        let prepared = PreparedJob::plain(shared, vec![before, product])?;
        let output = Graph::once(&prepared, &shared.queue()?, &vec![1.0; shape.x_len()])?;
        ensure!(
            output.y[1][..shape.rows].iter().all(|&y| y == 0.0),
            Unsupported(format!(
                "{LACKING} an expert id of -1: a lone MUL_MAT_ID gave no zeros for it, as in \
                 stock ggml 1.0 on CUDA"
            ))
        );
    }
    Ok(())
}
