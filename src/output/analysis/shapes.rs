//! The tensors of one type and shape, which take the same time whatever their values.

use super::distinct;
use super::timings::{ByKernel, Total};

use crate::record::{Dimensions, Kernel, Row, Run};

pub struct ShapeResult<'a> {
    pub type_name: &'a str,
    /// `4096x11008`.
    pub name: String,
    /// The best kernel for the shape, its rows, and their sum.
    pub kernel: &'a Kernel,
    pub rows: Vec<&'a Row>,
    pub total: Total,
    pub versus: Vec<Option<f64>>,
    /// Each build's sum.
    pub builds: Vec<Option<Total>>,
    /// Every kernel's rows for the shape.
    pub by_kernel: ByKernel<'a>,
}

impl<'a> ShapeResult<'a> {
    /// By type, and within it by size.
    pub(super) fn all(run: &'a Run, cold: &ByKernel<'a>, builds: &[&str]) -> Vec<Self> {
        let rows = run.rows.iter().filter(|row| row.is_tensor());
        let (shapes, mut parts) = (distinct(rows.map(key)), cold.split(key));
        let mut results: Vec<_> = shapes
            .into_iter()
            .filter_map(|shape| Self::of(parts.remove(&shape)?, builds))
            .collect();
        results.sort_by_key(|result| (result.type_name, result.rows[0].bytes));
        results
    }

    fn of(by_kernel: ByKernel<'a>, builds: &[&str]) -> Option<Self> {
        let best = by_kernel.best()?;
        let rows: Vec<_> = best.timings.rows().collect();
        let (type_name, dimensions) = key(rows.first()?);
        Some(Self {
            type_name,
            name: dimensions?.to_string(),
            kernel: best.kernel,
            total: best.timings.total()?,
            versus: by_kernel.versus(best, builds),
            builds: builds
                .iter()
                .map(|label| by_kernel.build(label).total())
                .collect(),
            rows,
            by_kernel,
        })
    }
}

fn key(row: &Row) -> (&str, Option<Dimensions>) {
    (&row.type_name, row.subject.dimensions())
}
