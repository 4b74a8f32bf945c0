//! The requests that the parent sends to a back end's worker, and how a job is sent to it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::backend::{Assignment, Job};
use crate::files::Bytes;
use crate::record::Resources;
use crate::step::{Node, Operand, Shape};
use crate::system::process::path_for_child;
use crate::worker::{Blobs, Reply};

/// The number by which the parent identifies a workload.
pub type Id = u64;

/// A call to the `Backend` method of the same name. The answer is what that method returns.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Kernels,
    Supports(usize, Shape),
    Fusions(usize),
    Repacks(usize),
    Peer,
    /// Sent with blobs for the data that no file holds. Answered with a [`Prepared`] for each assignment.
    /// The last field is the passes to rehearse, as in `Backend::begin`.
    Prepare(PackedJob, Vec<(Id, Assignment)>, Option<usize>),
    Workload(Id, Action),
    /// Sent with a blob for each of the node's sources. Answered as [`Action::Output`] is.
    Compute(usize, Box<Node>),
    Drop(Id),
}

/// A call to the `Workload` method of the same name. The answer is what that method returns.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Action {
    SetPasses(usize),
    Run,
    RunLate,
    Sustain(Duration),
    /// Sent with x as a blob.
    Load,
    /// Answered with the overrun, and a blob for each y.
    Output,
    IdleStarts,
}

/// A workload's resources, or why there is no such workload.
pub type Prepared = Reply<Option<Resources>>;

/// A [`Job`], which is serialized without its weights and the values that its steps are given.
#[derive(Serialize, Deserialize)]
pub struct PackedJob {
    job: Job,
    /// For each weight tensor and given value, the file range to map, or `None` if it is the next blob.
    files: Vec<Option<(OsString, Range<usize>)>>,
}

impl PackedJob {
    pub fn pack(job: &Job) -> (Self, Vec<Bytes>) {
        let (mut files, mut blobs) = (Vec::new(), Vec::new());
        let mut given = Vec::new();
        let mut seen = HashSet::new();
        for step in (job.required.iter()).chain(job.mixers.iter().map(|mixer| &mixer.step)) {
            step.map(&mut |operand| match operand.whole().0 {
                Operand::Given(own) if seen.insert(own.clone()) => given.push(own.bytes.clone()),
                _ => {}
            });
        }
        let weights = job.products.iter().map(|product| product.weights.clone());
        for bytes in weights.chain(given) {
            let real = |(path, range): (&Path, _)| Some((path_for_child(path)?.into(), range));
            let file = bytes.origin().and_then(real);
            blobs.extend(file.is_none().then_some(bytes));
            files.push(file);
        }
        let job = job.clone();
        (Self { job, files }, blobs)
    }

    pub fn unpack(mut self, blobs: Blobs) -> Result<Job> {
        let (mut blobs, mut mapped) = (blobs.into_iter(), HashMap::new());
        let all = self.files.into_iter().map(|file| match file {
            Some((path, range)) => stretch(&mut mapped, path, range),
            None => Ok(blobs.next().context("weights are missing")?.into()),
        });
        let (mut all, mut known) = (all.collect::<Result<Vec<_>>>()?.into_iter(), HashMap::new());
        let mut next = || all.next().unwrap_or_default();
        (self.job.products.iter_mut()).for_each(|product| product.weights = next());
        let mixers = self.job.mixers.iter_mut().map(|mixer| &mut mixer.step);
        for step in self.job.required.iter_mut().chain(mixers) {
            *step = step.map(&mut |operand| {
                let (mut whole, first) = (operand.whole().0.clone(), operand.whole().1);
                if let Operand::Given(own) = &mut whole {
                    own.bytes = known.entry(own.clone()).or_insert_with(&mut next).clone();
                }
                whole.skip(first)
            });
        }
        Ok(self.job)
    }
}

/// Returns a byte range of a file. Each file is mapped once, however many tensors it holds.
fn stretch(
    files: &mut HashMap<OsString, Bytes>,
    path: OsString,
    range: Range<usize>,
) -> Result<Bytes> {
    let name = path.display().to_string();
    let file = match files.entry(path) {
        Entry::Occupied(mapped) => mapped.into_mut(),
        Entry::Vacant(entry) => {
            let file = Bytes::map(Path::new(entry.key()));
            entry.insert(file.with_context(|| format!("cannot map {name}"))?)
        }
    };
    anyhow::ensure!(range.end <= file.len(), "{name} has changed during the run");
    Ok(file.slice(range))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::backend::Unsupported;
    use crate::quant::Q8_0;
    use crate::record::Clock;
    use crate::step::Product;
    use crate::worker::{WorkerError, wire};

    #[test]
    fn only_weights_without_a_file_are_sent() {
        let generated = Product::generated(Shape::dense(&Q8_0, 2, 32), 1);
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&(0..100).collect::<Vec<u8>>()).unwrap();
        let weights = Bytes::map(file.path()).unwrap().slice(7..75);
        let job = Job::cold(
            vec![Product::new(generated.shape, weights, 1), generated],
            Clock::Host,
        );
        let (packed, blobs) = PackedJob::pack(&job);
        assert!(blobs.len() == 1 && *blobs[0] == *job.products[1].weights);

        let mut stream = Vec::new();
        wire::send(&mut stream, &packed, &blobs).unwrap();
        let (packed, blobs) = wire::receive::<PackedJob>(&stream[..]).unwrap();
        let arrived = packed.unpack(blobs).unwrap();
        assert_eq!(arrived.products.len(), 2);
        for (got, sent) in arrived.products.iter().zip(&job.products) {
            assert_eq!(*got.weights, *sent.weights);
        }
    }

    #[test]
    fn unsupported_survives_the_trip() {
        let error = anyhow::Error::from(Unsupported("no room".into())).context("preparing");
        let error = anyhow::Error::from(WorkerError::from(error));
        assert_eq!(error.downcast_ref::<Unsupported>().unwrap().0, "no room");
    }
}
