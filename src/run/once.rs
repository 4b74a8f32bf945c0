//! One cold launch of each kernel and nothing else, for a profiler to watch.

use anyhow::{Result, anyhow};

use super::candidate::{Candidate, prepare};
use super::{Harness, Plan};
use crate::backend::Job;
use crate::record::Outcome;
use crate::step::Shape;
use crate::verify::Input;

/// Returns the shape and kernel of each launch, in order. Kernels that skip a shape have none.
pub fn launch_each<'a>(harness: &'a Harness, plan: &Plan) -> Result<Vec<(Shape, &'a str)>> {
    let mut launches = Vec::new();
    let (tensors, seed) = (plan.models[0].gemvs(), plan.seed);
    let with_batches = |tensor| plan.batches.iter().map(move |batch| (tensor, batch));
    for (tensor, batch) in tensors.into_iter().flat_map(with_batches) {
        let product = (harness.product(tensor, batch, seed))
            .map_err(|why| anyhow!("{}: {why}", tensor.name))?;
        let shape = product.shape;
        let job = Job::cold(vec![product], harness.clock);
        harness.expect([vec![shape.format]].into_iter(), false);
        let x = Input::normal(shape.x_len(), seed).x;
        for entry in harness.competing().filter(|entry| !entry.kernel.fuses()) {
            let candidate = Candidate::uniform(harness, entry, &job);
            // Prepare one kernel at a time, because a profiler saves and restores all memory in use.
            let prepared = prepare(harness, &job, vec![candidate], None).remove(0);
            let launched = prepared.and_then(|(_, mut workload)| {
                workload.load(&x)?;
                workload.set_passes(1)?;
                Ok(workload.run()?)
            });
            match launched {
                Ok(_) => launches.push((shape, entry.kernel.name.as_str())),
                Err(Outcome::Skipped(_)) => {}
                Err(fault) => return Err(anyhow!("{}: {}", entry.kernel.name, fault.note())),
            }
        }
    }
    Ok(launches)
}
