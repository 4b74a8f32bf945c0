//! The tensors of one type and shape, which take the same time whatever their values.

use super::distinct;
use super::timings::{ByKernel, KernelTimings, Total, shape_of};
use crate::record::{Diagnosis, Kernel, Row, Run};

pub struct ShapeResult<'a> {
    pub type_name: &'a str,
    /// `4096x11008`.
    pub name: String,
    /// The kernel that was picked for the shape, its rows, and their sum.
    pub kernel: &'a Kernel,
    pub rows: Vec<&'a Row>,
    pub total: Total,
    /// The row of median speed, whose diagnosis stands for the shape.
    pub typical: &'a Row,
    pub versus: Vec<Option<f64>>,
    /// Every kernel's rows for the shape.
    pub by_kernel: ByKernel<'a>,
}

impl<'a> ShapeResult<'a> {
    /// A result for each shape, with the kernel that `pick` chooses. Sorted by type, then by size.
    pub(super) fn all(
        run: &'a Run,
        cold: &ByKernel<'a>,
        builds: &[&str],
        pick: impl for<'k> Fn(&'k ByKernel<'a>) -> Option<&'k KernelTimings<'a>>,
    ) -> Vec<Self> {
        let rows = run.rows.iter().filter(|row| row.is_tensor());
        let (shapes, mut parts) = (distinct(rows.map(shape_of)), cold.split(shape_of));
        let result = |shape| {
            let by_kernel = parts.remove(&shape)?;
            Self::of(&pick(&by_kernel)?.clone(), by_kernel, builds)
        };
        let mut results: Vec<_> = shapes.into_iter().filter_map(result).collect();
        results.sort_by_key(|result| (result.type_name, result.rows[0].bytes));
        results
    }

    pub fn diagnosis(&self) -> Option<&'a Diagnosis> {
        self.typical.timing()?.diagnosis.as_ref()
    }

    fn of(best: &KernelTimings<'a>, by_kernel: ByKernel<'a>, builds: &[&str]) -> Option<Self> {
        let mut rows: Vec<_> = best.timings.rows().collect();
        let gbps = |row: &Row| row.gbps().unwrap_or_default();
        rows.sort_by(|a, b| gbps(a).total_cmp(&gbps(b)));
        let typical = *rows.get(rows.len().checked_sub(1)? / 2)?;
        let (type_name, dimensions) = shape_of(typical);
        Some(Self {
            type_name,
            name: dimensions?.to_string(),
            kernel: best.kernel,
            total: best.timings.total()?,
            versus: by_kernel.versus(best, builds),
            typical,
            rows,
            by_kernel,
        })
    }
}
