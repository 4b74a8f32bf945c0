//! A graph of one [`Node`], in exactly the form that it has in llama.cpp's decode.

use anyhow::Result;

use super::{Nodes, require};
use crate::backend::guards::is_written;
use crate::backend::{Output, POISON};
use crate::llama::backend::Shared;
use crate::llama::ggml::api::{Api, PREC_F32, Tensor};
use crate::llama::ggml::release::Release;
use crate::llama::ggml::tensor::{Buffer, Context, Storage};
use crate::step::Node;
use crate::support::{UNBUILT, Unsupported};

/// Guard words on each side of the result, and after each source, which a GPU may read a few rows past.
const GUARD: usize = 4096;

/// Makes nodes that have no memory yet.
pub struct Maker<'a> {
    api: &'static Api,
    context: &'a Context,
}

/// Has the build compute `node` alone. If its first source is weights, `weights` is their buffer type.
pub fn compute(shared: &Shared, node: &Node, weights: Option<Storage>) -> Result<Output> {
    let (api, plain) = (shared.engine.api, shared.engine.plain);
    let context = &Context::new(api, 16, 16)?;
    let lone = Maker { api, context };
    let (mut buffers, mut sources, mut whole) = (Vec::new(), [Tensor::NONE; 6], Tensor::NONE);
    for (slot, source) in node
        .sources
        .iter()
        .enumerate()
        .filter(|(_, own)| own.row_bytes > 0)
    {
        if let Some(lengths) = source.whole {
            whole = lone.context.tensor(source.type_id, lengths);
            let bytes = |storage: Storage| storage.bytes_of(api, whole) + 4 * GUARD;
            let buffer = match weights.filter(|_| slot == 0) {
                Some(storage) => Buffer::for_weights(api, storage, bytes(storage))?,
                None => Buffer::new(api, plain, bytes(plain))?,
            };
            buffer.upload(buffer.place(whole, 0), &source.bytes);
            buffers.push(buffer);
        }
        sources[slot] = whole;
        if source
            .whole
            .is_none_or(|[a, b, c]| [a, b, c, 1] != source.lengths)
        {
            let ([a, b, c, d], [_, row, matrix, all]) =
                (source.lengths.map(|n| n as i64), source.strides);
            sources[slot] = node!(lone, view_4d(whole, a, b, c, d, row, matrix, all, 0));
            call!(lone, backend_view_init(sources[slot]));
        }
    }
    let y = lone.operation(node, sources)?;
    require(&shared.engine, y)?;

    let len = call!(lone, nelements(y)) as usize;
    let words = vec![POISON; plain.bytes_of(api, y) / 4 + 2 * GUARD];
    let buffer = Buffer::new(api, plain, size_of_val(&words[..]))?;
    buffer.write(&words)?;
    let graph = lone.context.graph(16, &[buffer.place(y, 4 * GUARD)]);
    let queue = shared.queue()?;
    queue.compute(graph)?;
    queue.finish();
    shared.rest();
    let words = buffer.read()?;
    let is_overrun = is_written(&words[..GUARD]) || is_written(&words[words.len() - GUARD..]);
    let y = vec![bytemuck::cast_slice(&words[GUARD..][..len]).to_vec()];
    Ok(Output {
        y,
        overrun: is_overrun.then_some(0),
    })
}

impl<'a> Maker<'a> {
    pub fn of(&Nodes { api, context, .. }: &Nodes<'a>) -> Self {
        Self { api, context }
    }

    /// FLASH_ATTN_EXT with its sources in ggml's order, and with sums in f32 as llama.cpp asks.
    pub fn attention(
        &self,
        sources: [Tensor; 6],
        numbers: [f32; 3],
        most_seen: i32,
    ) -> Result<Tensor> {
        let ([q, k, v, mask, sinks, cells], [scale, bias, cap]) = (sources, numbers);
        let context = self.context.raw;
        let y = if cells.0.is_null() {
            node!(self, flash_attn_ext(q, k, v, mask, scale, bias, cap))
        } else {
            call!(self, since V1_0, flash_attn_ext_rows(context, q, k, v, mask, cells, scale, bias, cap))
        };
        call!(self, flash_attn_ext_add_sinks(y, sinks));
        if most_seen > 0 {
            call!(self, flash_attn_ext_set_n_kv_max(y, most_seen));
        }
        if Release::V0_26.is_after(self.api) {
            call!(self, flash_attn_ext_set_prec(y, PREC_F32));
        } else {
            require_set(call!(self, prec_set_acc(y, PREC_F32)))?;
        }
        Ok(y)
    }

    /// Refuses a build from before 0.26, whose `ggml_gated_delta_net` takes other arguments.
    pub fn require_kept_states(&self) -> Result<()> {
        match Release::V0_26.is_after(self.api) {
            true => Err(Release::V0_26.lacks(self.api, "a gated delta net that keeps states")),
            false => Ok(()),
        }
    }

    fn operation(&self, node: &Node, sources: [Tensor; 6]) -> Result<Tensor> {
        let ([a, b, c, d, e, f], [p0, p1, _, p3, p4]) = (sources, node.parameters);
        let [scale, bias, third, fourth] = [0, 1, 2, 3].map(|index| node.number(index));
        let y = match &*node.op {
            "MUL_MAT" => self.context.product(a, b, None),
            "MUL_MAT_ID" => self.context.product(a, b, Some(c)),
            "FLASH_ATTN_EXT" => return self.attention(sources, [scale, bias, third], p4),
            "GATED_DELTA_NET" => {
                self.require_kept_states()?;
                return Ok(node!(self, gated_delta_net(a, b, c, d, e, f, p0.into())));
            }
            "SWIGLU_OAI" => return Ok(node!(self, swiglu_oai(a, b, third, fourth))),
            "SWIGLU_CLAMP" => return Ok(node!(self, swiglu_clamp(a, b, fourth))),
            _ if b.0.is_null() => return Ok(node!(self, glu(a, p0, p1 != 0))),
            _ => return Ok(node!(self, glu_split(a, b, p0))),
        };
        if p1 != 0 {
            call!(self, mul_mat_set_hint(y, p1));
        }
        require_set(p0 == 0 || call!(self, prec_set_acc(y, p0)))?;
        require_set(p3 == 0 || call!(self, prec_set_src(y, p3, 1))).map(|()| y)
    }
}

fn require_set(is_set: bool) -> Result<()> {
    let refusal = || Unsupported(format!("{UNBUILT}: ggml refuses to set a node's precision"));
    Ok(is_set.then_some(()).ok_or_else(refusal)?)
}
