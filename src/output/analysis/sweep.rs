//! The headline of a run at each of its batches, or at each of its thread counts.

use super::{Analysis, Headline, KernelTotal, grouped};
use crate::output::units::owner;

/// The fastest kernel of one owner on one piece of work, at each batch or thread count.
pub struct Series<'a> {
    /// Such as `q4_0 token`.
    pub work: String,
    /// A build's label, or else the name of the kernels' origin, such as `qgemv`.
    pub owner: &'a str,
    /// Each batch or thread count with its result, in rising order.
    pub points: Vec<(usize, KernelTotal<'a>)>,
}

impl<'a> Analysis<'a> {
    pub fn by_batch(&self) -> Vec<Series<'a>> {
        series(self.each_batch().map(|at| (at.conditions.batch, at)))
    }

    pub fn by_threads(&self) -> Vec<Series<'a>> {
        let all = self.fewer_threads.iter().chain([self]);
        series(all.filter_map(|at| Some((at.conditions.threads?, at))))
    }
}

/// Collects the headlines at `steps` (batches or thread counts) into series. Empty for a single step.
fn series<'a: 'b, 'b>(
    steps: impl Iterator<Item = (usize, &'b Analysis<'a>)> + Clone,
) -> Vec<Series<'a>> {
    let mut points = Vec::new();
    for (step, at) in steps.clone().filter(|_| steps.clone().count() > 1) {
        for headline in Headline::all(at) {
            let point =
                |&own: &KernelTotal<'a>| ((headline.subject(at), owner(own.kernel)), (step, own));
            points.extend(headline.entries.iter().map(point));
        }
    }
    points.sort_by(|(a, _), (b, _)| a.0.cmp(&b.0));
    let groups = grouped(points, |own| own.0.clone()).into_iter();
    let of = |((work, owner), all): (_, Vec<(_, _)>)| {
        let points = all.into_iter().map(|own| own.1).collect();
        Series {
            work,
            owner,
            points,
        }
    };
    groups.map(of).collect()
}
