//! Turns a Llama-style checkpoint into the tensors that llama.cpp's own tools make of it.

use std::io::Write;

use anyhow::{Context, Result, ensure};

use super::checkpoint::{self, Checkpoint, Stored};
use crate::files::Destination;
use crate::model::catalogue::Entry;
use crate::model::gguf::{self, Planned};
use crate::model::{Plan, role};
use crate::quant::{F16, F32, Format, Q8_0, Types};
use crate::support::{Interrupted, Observer, Unit};

/// Roughly how many weights are converted before they are written.
const PIECE_WEIGHTS: usize = 1 << 23;

/// llama.cpp's roles, and the checkpoint's names for them.
const NAMES: &[(&str, &str)] = &[
    ("token_embd", "model.embed_tokens"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
];

pub fn convert(
    model: &Entry,
    layers: Option<usize>,
    repo: &str,
    format: &'static Format,
    types: &Types,
    destination: &Destination,
    observer: &dyn Observer,
) -> Result<()> {
    // llama-quantize keeps a head in more bits: q8_0 too, or q6_K or q5_K where K allows.
    let head = if format.block_len > 1 { &Q8_0 } else { format };
    let wanted = |_: &Plan, name: &str| match role::parse(name).1 {
        role::HEAD => head,
        role::EMBEDDING if model.tied => head,
        _ => format,
    };
    let mut plan = model.plan().cut(layers)?;
    plan.retype(wanted, observer);
    for tensor in &mut plan.tensors {
        // A fallback format may need a build's quantizer too.
        tensor.source = types.format(tensor.source.name)?;
    }
    let tensors = &plan.tensors;
    let stored = || (tensors.iter()).filter(|tensor| plan.scaled_by(tensor).is_none());
    let names: Vec<_> = stored().map(checkpoint_name).collect();
    let checkpoint = checkpoint::download(repo, &names, observer)?;
    let mismatch = || format!("{repo} does not match the catalogue's {}", model.name);
    for tensor in stored() {
        source(&checkpoint, tensor).with_context(mismatch)?;
    }

    observer.stage("Quantizing", gguf::data_bytes(tensors), Unit::Bytes);
    destination.write(|out| {
        gguf::write(out, &plan.keys, tensors, |tensor, out| {
            if let Some(matrix) = plan.scaled_by(tensor) {
                let scale = scale(matrix, source(&checkpoint, matrix)?)?;
                observer.advance(tensor.bytes as u64);
                return Ok(out.write_all(&scale.unwrap_or(1.0).to_le_bytes())?);
            }
            let stored = source(&checkpoint, tensor)?;
            write_tensor(tensor, stored, model.head_size, out, observer)
        })
    })
}

fn checkpoint_name(tensor: &Planned) -> String {
    let (layer, role) = role::parse(&tensor.name);
    let known = NAMES.iter().find(|names| names.0 == role);
    let name = known.map_or(role, |names| names.1);
    match layer {
        Some(layer) => format!("model.layers.{layer}.{name}.weight"),
        None => format!("{name}.weight"),
    }
}

/// The checkpoint's tensor for `tensor`, if it has the planned shape and a type that can be read.
fn source<'a>(checkpoint: &'a Checkpoint, tensor: &Planned) -> Result<&'a Stored> {
    let name = checkpoint_name(tensor);
    let stored = checkpoint
        .get(&name)
        .with_context(|| format!("it has no tensor {name}"))?;
    let shape: Vec<_> = tensor.dims.iter().rev().copied().collect();
    ensure!(
        stored.shape == shape,
        "{name} is {:?}, not {shape:?}",
        stored.shape
    );
    stored.format().context(name)?;
    Ok(stored)
}

/// The scale that makes a matrix's largest weight fill its type's range. `None` for a type with no scale.
fn scale(tensor: &Planned, stored: &Stored) -> Result<Option<f32>> {
    let (from, Some(range)) = (stored.format()?, tensor.source.scaled_range()) else {
        return Ok(None);
    };
    let (mut row, mut largest) = (vec![0.0; tensor.dims[0]], 0.0);
    for bytes in stored.data.chunks(from.row_bytes(row.len())) {
        from.decode(bytes, &mut row);
        largest = row.iter().fold(largest, |most, w| w.abs().max(most));
    }
    Ok(Some((largest / range).max(f32::MIN_POSITIVE)))
}

fn write_tensor(
    tensor: &Planned,
    stored: &Stored,
    head_size: usize,
    out: &mut dyn Write,
    observer: &dyn Observer,
) -> Result<()> {
    let (from, to, cols) = (stored.format()?, tensor.source, tensor.dims[0]);
    let scale = scale(tensor, stored)?;
    let mut rows: Vec<_> = stored.data.chunks(from.row_bytes(cols)).collect();
    if matches!(role::parse(&tensor.name).1, "attn_q" | "attn_k") {
        rows.chunks_mut(head_size).for_each(pair_rotary_rows);
    }
    for rows in rows.chunks(PIECE_WEIGHTS.div_ceil(cols)) {
        ensure!(!observer.interrupted(), Interrupted);
        let piece = rows.concat();
        // Round to f16 first, as llama-quantize reads an F16 file. That changes the smallest weights.
        let blocks = if to.block_len > 1 {
            to.convert(&F16, &F16.convert(from, &piece, cols)?, cols)?
        } else if let Some(scale) = scale {
            let mut weights = vec![0.0; rows.len() * cols];
            from.decode(&piece, &mut weights);
            weights.iter_mut().for_each(|weight| *weight /= scale);
            to.convert(&F32, bytemuck::cast_slice(&weights), cols)?
        } else {
            to.convert(from, &piece, cols)?
        };
        out.write_all(&blocks)?;
        observer.advance(blocks.len() as u64);
    }
    Ok(())
}

/// Reorders the rows of one head. RoPE pairs row i with row i + half in a checkpoint, but row 2i
/// with row 2i + 1 in llama.cpp.
fn pair_rotary_rows(head: &mut [&[u8]]) {
    let (rows, half) = (head.to_vec(), head.len() / 2);
    for (index, row) in head.iter_mut().enumerate() {
        *row = rows[index / 2 + index % 2 * half];
    }
}
