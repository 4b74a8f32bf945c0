//! What the parent asks of a worker, and how a job and an error cross between them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::backend::{Assignment, Job};
use crate::files::Bytes;
use crate::linux::process::path_for_child;
use crate::record::{Cache, Clock, Resources};
use crate::step::{Link, Place, Product, Shape, Step};
use crate::worker::{Blobs, Reply};

/// The parent's name for a workload.
pub type Id = u64;

/// Each is answered with what the like-named method of a back end returns.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Kernels,
    Supports(usize, Shape),
    Fusions(usize),
    Repacks(usize),
    Peer,
    /// With the weights that no file holds. Answered with a [`Prepared`] for each assignment.
    Prepare(PackedJob, Vec<(Id, Assignment)>),
    Workload(Id, Action),
    Drop(Id),
}

/// The same for the methods of a workload.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Action {
    SetPasses(usize),
    Run,
    RunLate,
    Sustain(Duration),
    /// With x.
    Load,
    /// Answered with the overrun, and a blob for each y.
    Output,
    IdleStarts,
}

/// A workload's resources, or why there is no such workload.
pub type Prepared = Reply<Option<Resources>>;

/// A [`Job`] without its weights.
#[derive(Serialize, Deserialize)]
pub struct PackedJob {
    products: Vec<PackedProduct>,
    cache: Cache,
    clock: Clock,
    chained: bool,
    required: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
struct PackedProduct {
    shape: Shape,
    /// Where the child can map the weights; without it, they are the next blob.
    file: Option<(OsString, Range<usize>)>,
    chosen: Vec<u32>,
    link: Link,
    place: Place,
}

impl PackedJob {
    pub fn pack(job: &Job) -> (Self, Vec<&[u8]>) {
        let mut blobs = Vec::new();
        let mut products = Vec::new();
        for product in &job.products {
            let real = |(path, range): (&Path, _)| Some((path_for_child(path)?.into(), range));
            let file = product.weights.origin().and_then(real);
            if file.is_none() {
                blobs.push(&*product.weights);
            }
            products.push(PackedProduct {
                shape: product.shape,
                file,
                chosen: product.chosen.clone(),
                link: product.link,
                place: product.place,
            });
        }
        let packed = Self {
            products,
            cache: job.cache,
            clock: job.clock,
            chained: job.chained,
            required: job.required.clone(),
        };
        (packed, blobs)
    }

    pub fn unpack(self, blobs: Blobs) -> Result<Job> {
        let mut blobs = blobs.into_iter();
        let mut files = HashMap::new();
        let mut products = Vec::new();
        for product in self.products {
            let weights = match product.file {
                Some((path, range)) => stretch(&mut files, path, range)?,
                None => blobs.next().context("weights are missing")?.into(),
            };
            products.push(Product {
                shape: product.shape,
                weights,
                chosen: product.chosen,
                link: product.link,
                place: product.place,
            });
        }
        Ok(Job {
            products,
            cache: self.cache,
            clock: self.clock,
            chained: self.chained,
            required: self.required,
        })
    }
}

/// Part of a file, which is mapped once however many tensors it holds.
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
        assert_eq!(blobs, [&*job.products[1].weights]);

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
        let error = anyhow::Error::from(Unsupported("no room".into())).context("staging");
        let error = anyhow::Error::from(WorkerError::from(error));
        assert_eq!(error.downcast_ref::<Unsupported>().unwrap().0, "no room");
    }
}
