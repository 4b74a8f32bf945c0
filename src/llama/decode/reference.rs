//! The CPU back end's logits, and the control that shows how far rounding can move them.

use anyhow::Result;
use fastrand::Rng;
use itertools::{chain, iproduct};

use super::confirm_places;
use super::model::Model;
use super::nodes::describe;
use super::protocol::{CHECKED_TOKENS, Vetted};
use super::vet::Vet;
use crate::quant::F8_E4M3;

/// The relative noise that the control adds to each result of each GEMV. Rounding a normally
/// distributed x to int8 blocks moves the results by as much.
const NOISE: f32 = 0.005;

/// The noise for an x in 8-bit floats, to which a GPU rounds a batch for f8_e4m3 weights.
const FP8_NOISE: f32 = 0.027;

/// The answer to [`Request::Reference`](super::protocol::Request::Reference).
pub fn compute(model: &Model, tokens: usize) -> Result<(Vetted, Vec<Vec<f32>>)> {
    let (api, context) = (model.api, model.context(tokens, 1, true)?);
    let graph = describe(&context)?;
    confirm_places(model, &graph, false)?;
    let (mut vet, mut logits) = (Vet::new(model), vec![Vec::new()]);
    context.rewind()?;
    for _ in 0..tokens {
        vet.begin_step();
        context.watch(&mut |node, computed| vet.watch(node, computed))?;
        logits[0].extend(context.logits(1)?);
    }
    let has_f8 = graph.gemvs().any(|gemv| gemv.type_name == F8_E4M3.name);
    // Run with both signs, so that one run flips any near tie between experts that a kernel may flip.
    for (in_f8, sign) in iproduct!(chain([NOISE], has_f8.then_some(FP8_NOISE)), [1.0, -1.0]) {
        let (mut rng, mut noisy) = (Rng::with_seed(0), Vec::new());
        context.rewind()?;
        for _ in 0..CHECKED_TOKENS {
            context.watch(&mut |node, computed| {
                let is_f8 = node.source(0).is_some_and(|own| own.type_id == F8_E4M3.id);
                let noise = sign * if is_f8 { in_f8 } else { NOISE };
                let is_product = computed && model.node(node).gemv().is_some();
                // SAFETY: the product is computed, by the CPU.
                let ys = is_product.then(|| unsafe { api.floats(node) }).flatten();
                for y in ys.into_iter().flatten() {
                    *y *= 1.0 + if rng.bool() { noise } else { -noise };
                }
                // Stop after every node, as above, or a bug in a fusion would widen the control.
                api.computes(node)
            })?;
            noisy.extend(context.logits(1)?);
        }
        logits.push(noisy);
    }
    Ok((vet.conclude(), logits))
}
