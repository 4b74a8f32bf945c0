//! Reading the nodes that the eval callback is shown.

use std::ffi::{CStr, c_int};

use anyhow::{Result, ensure};

use super::api::{Api, Tensor};
use super::context::Context;
use super::model::Model;
use super::unconfirmed;
use crate::llama::decode::graph::{Graph, Kind, Node, Operand, Place};
use crate::llama::ggml::api::TYPE_I32;
use crate::llama::ggml::{TYPE_F32, USAGE_WEIGHTS, text};
use crate::quant::{F32, FORMATS, Format};
use crate::step::Source;

/// The `ggml_backend_buffer_usage` of a buffer that holds neither weights nor a graph's results.
const USAGE_ANY: c_int = 0;

/// Decodes a step, and returns its graph. No node is waited for, so the back end
/// fuses and captures as it does without a callback.
pub fn describe(context: &Context) -> Result<Graph> {
    let (model, api) = (context.model, context.model.api);
    let (mut nodes, mut known) = (Vec::new(), true);
    context.watch(&mut |tensor, _| {
        // SAFETY: the tensor is live.
        known &= unsafe { (api.ggml_get_name)(tensor) } == tensor.name.as_ptr();
        if known && api.computes(tensor) {
            nodes.push(model.node(tensor));
        }
        false
    })?;
    ensure!(known, unconfirmed("the layout of ggml_tensor"));
    ensure!(
        !nodes.is_empty(),
        unconfirmed("that setting `cb_eval` has its effect: the callback was shown no node")
    );
    let graph = Graph { nodes };
    ensure!(
        graph.gemvs().next().is_some(),
        unconfirmed("which operands are weights: the graph multiplies no tensor of the file")
    );
    Ok(graph)
}

impl Tensor {
    pub fn source(&self, index: usize) -> Option<&Self> {
        // SAFETY: a node's sources live as long as it does.
        unsafe { self.src[index].as_ref() }
    }

    pub fn sources(&self) -> impl Iterator<Item = &Self> {
        (0..self.src.len()).filter_map(|index| self.source(index))
    }

    pub fn name(&self) -> String {
        // SAFETY: ggml ends every name with a zero.
        unsafe { text(self.name.as_ptr()) }.unwrap_or_default()
    }

    pub fn lengths(&self) -> [usize; 4] {
        self.ne.map(|length| length as usize)
    }

    /// The indices along axes 1 to 3 of the row with this number.
    pub fn place(&self, row: usize) -> [usize; 3] {
        let [_, first, second, _] = self.lengths();
        [row % first, row / first % second, row / first / second]
    }

    pub fn places(&self) -> Vec<[usize; 3]> {
        (0..self.lengths()[1..].iter().product())
            .map(|row| self.place(row))
            .collect()
    }

    /// The tensor that this is a view of, or else itself.
    pub fn base(&self) -> &Self {
        // SAFETY: a view's base lives as long as it does.
        unsafe { self.view_src.as_ref() }.unwrap_or(self)
    }
}

impl Api {
    pub fn op(&self, tensor: &Tensor) -> &'static [u8] {
        // SAFETY: the names of operations are static.
        unsafe { CStr::from_ptr((self.ggml_op_name)(tensor.op)) }.to_bytes()
    }

    /// The name of the operation as ggml describes it, such as `SILU` for `UNARY` and `SWIGLU` for `GLU`.
    pub fn op_name(&self, tensor: &Tensor) -> String {
        // SAFETY: the tensor is live, and the names are static.
        unsafe { text((self.ggml_op_desc)(tensor)) }.unwrap_or_default()
    }

    /// A node's operation, with the type of its weights or keys: `q4_0 MUL_MAT`.
    pub fn describe(&self, node: &Tensor) -> String {
        let stored = node.source(usize::from(self.op(node) == b"FLASH_ATTN_EXT"));
        let format = stored.and_then(|stored| self.format(stored));
        format!(
            "{} {}",
            format.map_or("", |format| format.name),
            self.op_name(node)
        )
    }

    /// The tensor's format, if qgemv can decode its type and its rows have no gaps.
    pub fn format(&self, tensor: &Tensor) -> Option<&'static Format> {
        let is_own = |own: &&Format| (own.id, own.block_bytes) == (tensor.type_id, tensor.nb[0]);
        FORMATS.iter().copied().find(is_own)
    }

    /// Whether a node is more than a view or an empty tensor.
    pub fn computes(&self, tensor: &Tensor) -> bool {
        let is_view = matches!(
            self.op(tensor),
            b"NONE" | b"VIEW" | b"RESHAPE" | b"PERMUTE" | b"TRANSPOSE"
        );
        !is_view && !tensor.ne.contains(&0)
    }

    /// The bytes of the tensor's elements, not counting the gaps in a view.
    pub fn bytes(&self, tensor: &Tensor) -> u64 {
        // SAFETY: the tensor is live.
        unsafe { (self.ggml_row_size)(tensor.type_id, (self.ggml_nelements)(tensor)) as u64 }
    }

    /// Copies the rows at `places` of a computed tensor, from any device, into a source of `a` by
    /// `b` by `c` rows. As in ggml, a shorter axis is repeated. Returns `None` if a row has gaps.
    pub fn gathered(
        &self,
        tensor: &Tensor,
        places: &[[usize; 3]],
        [a, b, c]: [usize; 3],
    ) -> Option<Source> {
        let is_i32 = (tensor.type_id, tensor.nb[0]) == (TYPE_I32, 4);
        let [width, lengths @ ..] = tensor.lengths();
        let row_bytes = self
            .format(tensor)
            .or(is_i32.then_some(&F32))?
            .row_bytes(width);
        // SAFETY: the tensor is live, and ggml checks that the bytes lie within it.
        let span = unsafe {
            let mut bytes = vec![0u8; (self.ggml_nbytes)(tensor)];
            (self.ggml_backend_tensor_get)(tensor, bytes.as_mut_ptr().cast(), 0, bytes.len());
            bytes
        };
        let row = |place: &[usize; 3]| {
            let offsets = (0..3).map(|i| place[i] % lengths[i] * tensor.nb[i + 1]);
            &span[offsets.sum()..][..row_bytes]
        };
        Some(Source {
            type_id: tensor.type_id,
            lengths: [width, a, b, c],
            strides: [tensor.nb[0], row_bytes, row_bytes * a, row_bytes * a * b],
            row_bytes,
            whole: None,
            bytes: Vec::from_iter(places.iter().map(row)).concat(),
        })
    }

    /// Copies the rows at `places` as values of `T`. Returns `None` if the elements have another size.
    pub fn rows<T: bytemuck::Pod>(&self, tensor: &Tensor, places: &[[usize; 3]]) -> Option<Vec<T>> {
        let rows = self.gathered(tensor, places, [places.len(), 1, 1])?;
        (tensor.nb[0] == size_of::<T>()).then(|| bytemuck::pod_collect_to_vec(&rows.bytes))
    }

    pub fn floats_at(&self, tensor: &Tensor, places: &[[usize; 3]]) -> Option<Vec<f32>> {
        self.rows(tensor, places)
            .filter(|_| tensor.type_id == TYPE_F32)
    }

    /// A tensor's values, if they are f32 and contiguous.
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

impl Model {
    pub fn node(&self, tensor: &Tensor) -> Node {
        let operand = |source: &Tensor| Operand {
            address: source.data as u64,
            lengths: source.ne.map(|length| length as u64),
            bytes: self.api.bytes(source),
            kind: self.kind(source.base()),
        };
        Node {
            op: self.api.op_name(tensor),
            address: tensor.data as u64,
            operands: tensor.sources().map(operand).collect(),
            experts_read: None,
        }
    }

    /// Whether `tensor` is weights, a cache or activations. It must not be a view.
    pub fn kind(&self, tensor: &Tensor) -> Kind {
        let api = self.api;
        // SAFETY: the tensor and its buffer are live, and both names are C strings.
        unsafe {
            let usage = (!tensor.buffer.is_null() && api.op(tensor) == b"NONE")
                .then(|| (api.ggml_backend_buffer_get_usage)(tensor.buffer));
            let name = tensor.name();
            match usage {
                // libllama marks constants of its own as weights too, such as rotations of the keys.
                Some(USAGE_WEIGHTS) if self.tensors.contains_key(&name) => Kind::Weights {
                    name,
                    type_name: text((api.ggml_type_name)(tensor.type_id)).unwrap_or_default(),
                    place: self.place(tensor),
                },
                Some(USAGE_ANY) => Kind::Cache,
                _ => Kind::Activations,
            }
        }
    }

    fn place(&self, weights: &Tensor) -> Place {
        let api = self.api;
        // SAFETY: the tensor's buffer is live.
        let (is_host, device) = unsafe {
            let storage = (api.ggml_backend_buffer_get_type)(weights.buffer);
            let is_host = (api.ggml_backend_buffer_is_host)(weights.buffer);
            (is_host, (api.ggml_backend_buft_get_device)(storage))
        };
        match device {
            _ if is_host => Place::Host,
            _ if device == self.cpu => Place::Repacked,
            _ if device == self.engine.device => Place::Device,
            _ => Place::OtherDevice,
        }
    }
}
