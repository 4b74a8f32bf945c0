//! What `ab` times without a model, or for a part that the model does not have.

use anyhow::{Context, Result};
use itertools::iproduct;

use crate::model::{Catalogue, Form, Model, Tensor};
use crate::quant::Format;
use crate::run::StandIns;
use crate::step::{ExpertUse, Shape};
use crate::support::distinct;

/// The catalogue model that gives the dense shapes and attention.
const DEFAULT_MODEL: &str = "llama-3.1-8b";

/// The catalogue model that gives the experts and the gated delta net.
const DEFAULT_HYBRID: &str = "qwen3.6-35b-a3b";

/// Fewer experts than the hybrid model has, because every start of a worker makes cold copies of
/// all stored experts, though a token reads only those that it uses.
const STORED_EXPERTS: usize = 16;

/// Makes the experts and mixers to time if `model` has none. The experts are an up and a down
/// product with generated weights, in each type that `model` has.
pub(super) fn stand_ins(model: &Model) -> Result<StandIns> {
    let catalogue = Catalogue::load(&[])?;
    let (dense, hybrid) = (
        catalogue.find(DEFAULT_MODEL)?,
        catalogue.find(DEFAULT_HYBRID)?,
    );
    let parts = hybrid.experts.as_ref().zip(hybrid.delta_net.as_ref());
    let (experts, net) = parts.context("the catalogue lacks its hybrid model")?;
    let shapes = model.gemvs().into_iter().flat_map(Tensor::shape);
    let formats = distinct(shapes.map(|shape| shape.format));
    let sizes = [
        (hybrid.ffn, hybrid.width, false),
        (hybrid.width, hybrid.ffn, true),
    ];
    let shape = |(format, (rows, cols, own_x))| Shape {
        experts: Some(ExpertUse {
            stored: STORED_EXPERTS,
            used: experts.used,
            own_x,
            routed: true,
        }),
        ..Shape::dense(format, rows, cols)
    };
    let form = |heads, kv_heads, head_size, taps| Form {
        heads,
        kv_heads,
        head_size,
        value_size: head_size,
        taps,
        rope_dims: if taps == 0 { head_size } else { 0 },
        ..Form::default()
    };
    Ok(StandIns {
        // A build may have a type that it can decode but not generate. Such a type is left out.
        experts: iproduct!(formats, sizes)
            .map(shape)
            .flat_map(Tensor::generated)
            .collect(),
        mixers: [
            form(dense.heads, dense.kv_heads, dense.head_size, 0),
            form(net.value_heads, net.key_heads, net.head_size, 4),
        ],
    })
}

/// Generated weights in the shapes of a layer of the default model.
pub(super) fn layer_shapes(formats: &[&'static Format]) -> Result<Model> {
    let catalogue = Catalogue::load(&[])?;
    let entry = catalogue.find(DEFAULT_MODEL)?;
    let (width, ffn) = (entry.width, entry.ffn);
    let [q, kv] = [entry.heads, entry.kv_heads].map(|heads| heads * entry.head_size);
    let shapes = [
        (q, width),
        (kv, width),
        (width, q),
        (ffn, width),
        (width, ffn),
    ];
    Ok(Model {
        name: format!("a layer of {DEFAULT_MODEL}"),
        ..Model::generated(&shapes, formats)?
    })
}
