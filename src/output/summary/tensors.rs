//! Kernels layer by layer and shape by shape.

use super::{cell, doubt, titled, versus_cells, versus_headings};
use crate::output::Table;
use crate::output::analysis::{Analysis, ShapeResult, Total, distinct, grouped};
use crate::output::document::Section;
use crate::output::units::{figure, percent};
use crate::record::Row;

/// The grid has at most this many columns; beyond that, neighbouring layers share one.
const BANDS: usize = 16;

/// The % of roof of `rows`, which are `whose`, by layer and role.
pub fn layer_grid(analysis: &Analysis, whose: &str, rows: &[&Row]) -> Option<Section> {
    let (rows, outside): (Vec<_>, Vec<_>) =
        (rows.iter().copied()).partition(|row| row.subject.layer().is_some());
    let mut layers = distinct(rows.iter().filter_map(|row| row.subject.layer()));
    layers.sort_unstable();
    let pct = |row: &Row| row.pct_roof().unwrap_or_default();
    layers.first()?;
    let per_band = layers.len().div_ceil(BANDS);
    let bands = layers.chunks(per_band);
    let mut table = Table::default()
        .left(["layer"])
        .right(bands.clone().map(|band| band[0].to_string()));
    for (role, rows) in grouped(rows.iter().copied(), |row| analysis.role(row)) {
        let cells = bands.clone().map(|band| {
            let within = |row: &&Row| {
                row.subject
                    .layer()
                    .is_some_and(|layer| band.contains(&layer))
            };
            cell(Total::of(rows.iter().copied().filter(within)), |total| {
                format!("{:.0}", total.pct_roof())
            })
        });
        table.push([role].into_iter().chain(cells));
    }
    let mut section = titled(analysis, &format!("% of roof, {whose}"));
    section.table(table);
    let outside = outside.iter();
    let mut remarks =
        Vec::from_iter(outside.map(|row| format!("{}: {:.0}%.", analysis.role(row), pct(row))));
    if per_band > 1 {
        remarks.push(format!("{per_band} layers a column."));
    }
    if !remarks.is_empty() {
        section.text(remarks.join(" "));
    }
    Some(section)
}

pub fn shapes(analysis: &Analysis, whose: &str, shapes: &[ShapeResult]) -> Option<Section> {
    let mut table = Table::default()
        .left(["type"])
        .right(["shape", "n"])
        .left(["kernel"])
        .right(["us", "at roof", "read", "% roof"])
        .right(versus_headings(analysis))
        .left([""]);
    for shape in shapes {
        let total = shape.total;
        let each = |us: f64| figure(us / total.count as f64);
        let cells = [
            shape.type_name.into(),
            shape.name.clone(),
            total.count.to_string(),
            shape.kernel.name.clone(),
            each(total.us),
            each(total.roof_us),
            cell(total.read_us, each),
            percent(total.pct_roof()),
        ];
        let cells = cells.into_iter().chain(versus_cells(&shape.versus));
        table.push(cells.chain([doubt(Some(total)).unwrap_or_default()]));
    }
    let mut section = titled(analysis, &format!("Shapes, {whose}")).with_table(table)?;
    section.text("us for the median GEMV: as measured, at the roof, and when only read.");
    Some(section)
}
