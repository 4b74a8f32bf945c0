//! Writes a catalogue model's true shapes with generated weights.

use anyhow::{Result, ensure};

use super::gguf::{self, Value};
use super::{GENERATED_MARK, Layout, Mix};
use crate::destination::Destination;
use crate::observer::{Interrupted, Observer, Unit};
use crate::random::substream;

/// About as much as is generated before it is written.
const PIECE_BYTES: usize = 16 << 20;

/// Writes the file, which is the same for the same seed.
pub fn synth(
    layout: Layout,
    mix: Mix,
    seed: u64,
    destination: &Destination,
    observer: &dyn Observer,
) -> Result<()> {
    let tensors = layout.tensors(
        |name| mix.format(name, layout.model, layout.layers),
        observer,
    );
    let mut metadata = layout.metadata();
    let (key, mark) = GENERATED_MARK;
    metadata.push((key, Value::Text(mark.into())));

    observer.stage("Generating", gguf::data_bytes(&tensors), Unit::Bytes);
    let mut pieces = 0;
    destination.write(|out| {
        gguf::write(out, &metadata, &tensors, |tensor, out| {
            let format = tensor.source;
            let step = PIECE_BYTES.next_multiple_of(format.block_bytes);
            for start in (0..tensor.bytes).step_by(step) {
                ensure!(!observer.interrupted(), Interrupted);
                let bytes = step.min(tensor.bytes - start);
                out.write_all(&format.generate(bytes, substream(seed, pieces)))?;
                pieces += 1;
                observer.advance(bytes as u64);
            }
            Ok(())
        })
    })
}
