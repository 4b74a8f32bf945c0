//! Why kernels are off the roof, and the energy that they take.

use super::titled;
use crate::output::Table;
use crate::output::analysis::{Analysis, ShapeResult, TokenResult, grouped, pj_per_byte};
use crate::output::document::Section;
use crate::output::units::{figure, stored_name, when};
use crate::record::Row;

/// Lists each limit's share of the time, with the evidence from the shape that loses most time to it.
pub fn diagnosis(analysis: &Analysis) -> Option<Section> {
    let (whose, shapes) = analysis.focus();
    let diagnosed = (shapes.iter()).filter_map(|shape| Some((shape, shape.diagnosis()?)));
    let mut limits = grouped(diagnosed, |(_, found)| found.limit);
    let whole: f64 = shapes.iter().map(|shape| shape.total.us).sum();
    let share =
        |held: &[(&ShapeResult, _)]| held.iter().map(|(s, _)| s.total.us / whole).sum::<f64>();
    limits.sort_by(|(_, a), (_, b)| share(b).total_cmp(&share(a)));
    let section = titled(analysis, &format!("What limits {whose}"));
    section.with_list(limits.iter().filter_map(|(limit, held)| {
        let lost = |shape: &ShapeResult| shape.total.lost_us();
        let (shape, found) = held.iter().max_by(|a, b| lost(a.0).total_cmp(&lost(b.0)))?;
        let advice = match found.advice.trim_end_matches('.') {
            "" => String::new(),
            advice => format!(" Try this: {advice}."),
        };
        Some(format!(
            "For {:.0}% of the time the limit is {}. For example, {} on {} {} takes {}.{advice}",
            100.0 * share(held),
            stored_name(*limit),
            shape.kernel.name,
            shape.type_name,
            shape.name,
            found.evidence.trim_end_matches('.'),
        ))
    }))
}

/// The table of energy: each shape under its best kernel and under every kernel that is not
/// qgemv's, and then every token replay.
pub fn energy(analysis: &Analysis) -> Option<Section> {
    let is_metered = |row: &&Row| pj_per_byte(row).is_some();
    let of_shapes = analysis.shapes.iter().flat_map(|shape| {
        let kernels = shape.by_kernel.0.iter();
        let kernels =
            kernels.filter(|own| own.kernel == shape.kernel || !own.kernel.origin.is_ours());
        kernels.filter_map(move |own| own.timings.rows().find(is_metered))
    });
    let tokens = analysis.replayed().map(|own| own.row).filter(is_metered);
    let energy = |row: &Row| row.timing()?.energy;
    let table = Table::of(of_shapes.chain(tokens))
        .left("type", |row| Some(&row.type_name))
        .right("shape", |row| {
            Some(
                row.subject
                    .dimensions()
                    .map_or("token".into(), |own| own.to_string()),
            )
        })
        .left("kernel", |row| row.kernel.as_ref())
        .right("W", |row| Some(figure(energy(row)?.watts)))
        .right("idle W", |row| Some(figure(energy(row)?.idle_watts)))
        .right("mJ/GEMV", |row| {
            row.is_tensor().then_some(figure(energy(row)?.millijoules))
        })
        .right("J/token", |row| {
            row.is_token()
                .then_some(figure(energy(row)?.millijoules / 1e3))
        })
        .right("pJ/byte", |row| pj_per_byte(row).map(figure));
    let mut section = titled(analysis, "Energy").with_table(table)?;
    let is_part = !analysis.replayed().all(TokenResult::is_whole);
    let part = when(
        is_part,
        " J/token is for the part of the token that was replayed.",
    );
    section.text(format!(
        "These are for the whole card, with its idle power.{part}"
    ));
    Some(section)
}
