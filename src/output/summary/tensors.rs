//! Kernels layer by layer and shape by shape.

use super::{doubt, titled, versus};
use crate::output::Table;
use crate::output::analysis::{Analysis, ShapeResult, Total, distinct, grouped};
use crate::output::document::Section;
use crate::output::units::{figure, percent, ratio, when};
use crate::record::Row;

/// The most columns that the grid has. With more layers than this, neighbouring layers share a column.
const BANDS: usize = 16;

/// The % of roof of `rows` by layer and role. `whose` names their kernel in the title.
pub fn layer_grid(analysis: &Analysis, whose: &str, rows: &[&Row]) -> Option<Section> {
    let (rows, outside): (Vec<_>, Vec<_>) =
        (rows.iter().copied()).partition(|row| row.subject.layer().is_some());
    let mut layers = distinct(rows.iter().filter_map(|row| row.subject.layer()));
    layers.sort_unstable();
    let pct = |row: &Row| row.pct_roof().unwrap_or_default();
    layers.first()?;
    let per_band = layers.len().div_ceil(BANDS);
    let bands = layers.chunks(per_band);
    let roles = grouped(rows, |row| analysis.role(row));
    let table = Table::of(&roles).left("layer", |(role, _)| Some(role));
    let table = table.across(bands.map(|band| (band, band[0])), |(_, rows), band| {
        let within = |row: &&Row| row.subject.layer().is_some_and(|own| band.contains(&own));
        let total = Total::of(rows.iter().copied().filter(within))?;
        Some(format!("{:.0}", total.pct_roof()))
    });
    let mut section = titled(analysis, &format!("% of roof, {whose}")).with_table(table)?;
    let outside =
        (outside.iter()).map(|row| format!("{} is at {:.0}%.", analysis.role(row), pct(row)));
    let bands = (per_band > 1).then(|| format!("Each column is the median of {per_band} layers."));
    let remarks = Vec::from_iter(outside.chain(bands));
    if !remarks.is_empty() {
        section.text(remarks.join(" "));
    }
    Some(section)
}

pub fn shapes(analysis: &Analysis, whose: &str, shapes: &[ShapeResult]) -> Option<Section> {
    let each = |shape: &ShapeResult, us: f64| Some(figure(us / shape.total.count as f64));
    let table = Table::of(shapes)
        .left("type", |shape| Some(shape.type_name))
        .right("shape", |shape| Some(&shape.name))
        .right("n", |shape| Some(shape.total.count))
        .left("kernel", |shape| Some(&shape.kernel.name))
        .right("us", |shape| each(shape, shape.total.us))
        .right("at roof", |shape| each(shape, shape.total.roof_us))
        .right("read", |shape| each(shape, shape.total.read_us?))
        .right("% roof", |shape| Some(percent(shape.total.pct_roof())))
        .across(versus(analysis), |shape, n| shape.versus[n].map(ratio))
        .left("", |shape| doubt(Some(shape.total)));
    let mut section = titled(analysis, &format!("Shapes, {whose}")).with_table(table)?;
    let has_read = shapes.iter().any(|shape| shape.total.read_us.is_some());
    section.text(format!(
        "The times are in us, for the median of the n tensors.{}",
        when(
            has_read,
            " \"Read\" is the time of a kernel that only reads the weights."
        )
    ));
    Some(section)
}
