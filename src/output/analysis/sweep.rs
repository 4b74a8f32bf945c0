//! The headline of a run at each of its batches, or at each of its thread counts.

use super::{Analysis, Headline, KernelTotal, grouped};
use crate::output::units::owner;

/// One side's fastest kernel on one piece of work, at each batch or thread count.
pub struct Series<'a> {
    /// Such as `q4_0 token`.
    pub work: String,
    /// A build's label, or else whose kernels these are.
    pub owner: &'a str,
    /// In rising order.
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

/// Empty unless there are several steps.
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
