//! Writes a catalogue model's true shapes with generated weights.

use std::io::Write;
use std::sync::mpsc;

use anyhow::{Result, ensure};
use fastrand::Rng;

use super::gguf::{self, Planned, Value};
use super::layout::{BIAS, scaled_by};
use super::{GENERATED_MARK, Layout, Mix, role};
use crate::files::Destination;
use crate::support::{Interrupted, Observer, Unit, substream};

/// About as much as is generated before it is written.
const PIECE_BYTES: usize = 8 << 20;

/// Pieces that are being generated or written at one time.
const PIECES_IN_FLIGHT: usize = 3;

/// Writes the file, which is the same for the same seed.
pub fn synth(
    layout: Layout,
    mix: Mix,
    seed: u64,
    destination: &Destination,
    observer: &dyn Observer,
) -> Result<()> {
    let format = |name: &str| mix.format(name, layout.model, layout.layers);
    let tensors = &layout.tensors(format, observer);
    let mut metadata = layout.metadata();
    let (key, mark) = GENERATED_MARK;
    metadata.push((key.into(), Value::Text(mark.into())));

    observer.stage("Generating", gguf::data_bytes(tensors), Unit::Bytes);
    // The next pieces are generated while one is written, in buffers that go back and forth.
    std::thread::scope(|scope| {
        let (send_full, full) = mpsc::channel::<Vec<u8>>();
        let (send_empty, empty) = mpsc::channel::<Vec<u8>>();
        scope.spawn(move || {
            let pieces = (tensors.iter())
                .flat_map(|tensor| piece_lengths(tensor).map(move |bytes| (tensor, bytes)));
            let buffers = vec![Vec::new(); PIECES_IN_FLIGHT].into_iter().chain(empty);
            for (index, ((tensor, bytes), mut piece)) in (0..).zip(pieces.zip(buffers)) {
                piece.resize(bytes, 0);
                generate(layout, tensors, tensor, &mut piece, substream(seed, index));
                _ = send_full.send(piece);
            }
        });
        let write_tensor = move |tensor: &Planned, out: &mut dyn Write| {
            for bytes in piece_lengths(tensor) {
                ensure!(!observer.interrupted(), Interrupted);
                let piece = full.recv()?;
                out.write_all(&piece)?;
                _ = send_empty.send(piece);
                observer.advance(bytes as u64);
            }
            Ok(())
        };
        destination.write(|out| gguf::write(out, &metadata, tensors, write_tensor))
    })
}

fn piece_lengths(tensor: &Planned) -> impl Iterator<Item = usize> {
    let step = PIECE_BYTES.next_multiple_of(tensor.source.block_bytes);
    let starts = (0..tensor.bytes).step_by(step);
    starts.map(move |start| step.min(tensor.bytes - start))
}

/// Fills a piece of a tensor with weights of a size at which the model decodes soundly.
///
/// Each layer adds up to one to the variance of the residual. The embedding starts it at a quarter
/// of their sum. With less, the first layers would amplify rounding until it hid a fault, and
/// attention would make all tokens alike, so that a router chose the same experts for each.
fn generate(layout: Layout, all: &[Planned], tensor: &Planned, piece: &mut [u8], seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let mut floats = |value: &mut dyn FnMut(f32) -> f32| {
        let slots = piece.as_chunks_mut().0;
        let count = slots.len() as f32;
        for (index, slot) in slots.iter_mut().enumerate() {
            *slot = value(index as f32 / count).to_le_bytes();
        }
    };
    let scaled = scaled_by(tensor, all);
    let keeps_size = (scaled.unwrap_or(tensor).dims[0] as f32).sqrt().recip();
    if let Some(matrix) = scaled {
        // Unequal, so that a kernel which takes another matrix's or expert's is seen.
        return floats(&mut |_| keeps_size / matrix.source.spread() * (0.7 + 0.6 * rng.f32()));
    }
    let spread = match role::parse(&tensor.name).1 {
        // Unequal, so that a kernel which leaves them out is seen.
        role if role.ends_with("norm") => return floats(&mut |_| 0.5 + rng.f32()),
        // Llama 3.1's: one for the short waves, rising to eight for the long ones.
        "rope_freqs" => return floats(&mut |place| (80.0 * place - 35.0).clamp(1.0, 8.0)),
        role if role.ends_with(BIAS) => 0.25,
        "attn_sinks" => 1.0,
        role::EMBEDDING => (layout.layers as f32).sqrt() / 2.0,
        // The last expert chosen then counts for little, and so does a near tie for its place.
        "ffn_gate_inp" => 2.5 * keeps_size,
        _ if tensor.source.scaled_range().is_some() => tensor.source.spread(),
        _ => keeps_size,
    };
    tensor.source.fill(piece, spread, seed);
}
