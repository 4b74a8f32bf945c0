//! Writes a planned file with generated weights.

use std::io::Write;
use std::sync::mpsc;

use anyhow::{Result, ensure};

use super::gguf::{self, Planned, Value};
use super::values::Values;
use super::{GENERATED_MARK, Mix, Plan};
use crate::files::Destination;
use crate::support::{Interrupted, Observer, Unit, substream};

/// Roughly how many bytes are generated before they are written.
const PIECE_BYTES: usize = 8 << 20;

/// Pieces that are being generated or written at one time.
const PIECES_IN_FLIGHT: usize = 3;

/// Writes the file, which is the same for the same seed. Without a `mix`, the plan's types stay.
pub fn synth(
    mut plan: Plan,
    mix: Option<Mix>,
    seed: u64,
    destination: &Destination,
    observer: &dyn Observer,
) -> Result<()> {
    if let Some(mix) = mix {
        plan.retype(|plan, name| mix.format(name, plan), observer);
    }
    let (key, mark) = GENERATED_MARK;
    plan.set(key.into(), Value::text(mark));
    let (plan, tensors) = (&plan, &plan.tensors);

    observer.stage("Generating", gguf::data_bytes(tensors), Unit::Bytes);
    // The next pieces are generated while one is written, in buffers that go back and forth.
    std::thread::scope(|scope| {
        let (send_full, full) = mpsc::channel::<Vec<u8>>();
        let (send_empty, empty) = mpsc::channel::<Vec<u8>>();
        scope.spawn(move || {
            let pieces = tensors.iter().flat_map(|tensor| {
                let values = Values::of(plan, tensor);
                piece_lengths(tensor).map(move |bytes| (tensor, values, bytes))
            });
            let buffers = vec![Vec::new(); PIECES_IN_FLIGHT].into_iter().chain(empty);
            for (index, ((tensor, values, bytes), mut piece)) in (0..).zip(pieces.zip(buffers)) {
                piece.resize(bytes, 0);
                values.fill(tensor, &mut piece, substream(seed, index));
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
        destination.write(|out| gguf::write(out, &plan.keys, tensors, write_tensor))
    })
}

fn piece_lengths(tensor: &Planned) -> impl Iterator<Item = usize> {
    let step = PIECE_BYTES.next_multiple_of(tensor.source.block_bytes);
    let starts = (0..tensor.bytes).step_by(step);
    starts.map(move |start| step.min(tensor.bytes - start))
}
