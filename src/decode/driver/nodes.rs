//! Reading the nodes that the eval callback is shown.

use std::ffi::CStr;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::api::{Api, Tensor};
use super::llama::Context;
use crate::backend::ggml::{TYPE_F32, USAGE_WEIGHTS, text};
use crate::decode::graph::{ExpertsRead, Graph, Kind, Node, Operand};
use crate::group::distinct;

/// Decodes the token at `position`, and returns its graph. No node is waited for, so the back end
/// fuses and captures as it does without a callback.
pub fn describe(context: &Context, position: usize) -> Result<Graph> {
    let api = context.model.api;
    let (mut nodes, mut known) = (Vec::new(), true);
    context.watch(position, &mut |tensor, _| {
        // SAFETY: the tensor is live.
        known &= unsafe { (api.ggml_get_name)(tensor) } == tensor.name.as_ptr();
        if known && api.computes(tensor) {
            nodes.push(api.node(tensor));
        }
        false
    })?;
    ensure!(
        known && !nodes.is_empty(),
        "this ggml's tensors have a layout that qgemv does not know"
    );
    Ok(Graph {
        nodes,
        window: context.model.window(),
    })
}

/// Decodes `positions`, and counts the experts that the routers really choose.
pub fn count_experts(context: &Context, positions: Range<usize>) -> Result<ExpertsRead> {
    let (api, steps) = (context.model.api, positions.len() as f64);
    let mut read = ExpertsRead::new();
    for position in positions {
        context.watch(position, &mut |tensor, computed| {
            let chosen = tensor
                .sources()
                .nth(2)
                .filter(|_| api.op(tensor) == b"MUL_MAT_ID");
            if let Some(chosen) = chosen.filter(|_| computed)
                && let Some(gemv) = api.node(tensor).gemv()
            {
                let used = chosen.ne[0] as usize;
                let mut experts = vec![0i32; used * chosen.ne[1] as usize];
                for (token, own) in experts.chunks_mut(used).enumerate() {
                    let (to, offset) = (own.as_mut_ptr().cast(), token * chosen.nb[1]);
                    // SAFETY: this is a row of i32, which the node has just read.
                    unsafe { (api.ggml_backend_tensor_get)(chosen, to, offset, size_of_val(own)) };
                }
                *read.entry(gemv.name.into()).or_default() +=
                    distinct(experts).len() as f64 / steps;
            }
            chosen.is_some()
        })?;
    }
    Ok(read)
}

impl Tensor {
    pub fn sources(&self) -> impl Iterator<Item = &Self> {
        // SAFETY: a node's sources live as long as it does.
        self.src.iter().filter_map(|src| unsafe { src.as_ref() })
    }

    /// The tensor that this is a view of, or else itself.
    fn base(&self) -> &Self {
        // SAFETY: a view's base lives as long as it does.
        unsafe { self.view_src.as_ref() }.unwrap_or(self)
    }
}

impl Api {
    pub fn op(&self, tensor: &Tensor) -> &'static [u8] {
        // SAFETY: the names of operations are static.
        unsafe { CStr::from_ptr((self.ggml_op_name)(tensor.op)) }.to_bytes()
    }

    /// Whether a node is more than a view or an empty tensor.
    pub fn computes(&self, tensor: &Tensor) -> bool {
        let is_view = matches!(
            self.op(tensor),
            b"NONE" | b"VIEW" | b"RESHAPE" | b"PERMUTE" | b"TRANSPOSE"
        );
        !is_view && !tensor.ne.contains(&0)
    }

    pub fn node(&self, tensor: &Tensor) -> Node {
        Node {
            op: String::from_utf8_lossy(self.op(tensor)).into(),
            address: tensor.data as u64,
            operands: tensor.sources().map(|src| self.operand(src)).collect(),
            experts_read: None,
        }
    }

    fn operand(&self, tensor: &Tensor) -> Operand {
        let base = tensor.base();
        // SAFETY: the tensors and their buffers are live, and both names are C strings.
        unsafe {
            let bytes = |tensor: &Tensor| {
                (self.ggml_row_size)(tensor.type_id, (self.ggml_nelements)(tensor)) as u64
            };
            let name = text(base.name.as_ptr()).unwrap_or_default();
            let is_weights = !base.buffer.is_null()
                && (self.ggml_backend_buffer_get_usage)(base.buffer) == USAGE_WEIGHTS;
            let kind = if is_weights {
                let type_name = text((self.ggml_type_name)(base.type_id)).unwrap_or_default();
                Kind::Weights { name, type_name }
            } else if name.starts_with("cache_k") || name.starts_with("cache_v") {
                Kind::Cache {
                    start: base.data as u64,
                    cells: base.ne[1].max(1) as u64,
                    bytes: bytes(base),
                }
            } else {
                Kind::Activations
            };
            Operand {
                address: tensor.data as u64,
                lengths: tensor.ne.map(|length| length as u64),
                bytes: bytes(tensor),
                kind,
            }
        }
    }

    /// A tensor's values, if they are f32 and lie together.
    ///
    /// # Safety
    /// The tensor must be computed and in the host's memory, with the graph waiting for the caller.
    pub unsafe fn floats<'a>(&self, tensor: &Tensor) -> Option<&'a mut [f32]> {
        // SAFETY: the caller answers for the memory.
        unsafe {
            let length = (self.ggml_nelements)(tensor) as usize;
            (tensor.type_id == TYPE_F32 && (self.ggml_is_contiguous)(tensor))
                .then(|| std::slice::from_raw_parts_mut(tensor.data.cast(), length))
        }
    }
}
