//! Why kernels are off the roof, and the energy that they take.

use super::{cell, titled};
use crate::output::Table;
use crate::output::analysis::{Analysis, ShapeResult, TokenResult, grouped, pj_per_byte};
use crate::output::document::Section;
use crate::output::units::{cause, figure};
use crate::record::Row;

/// Each limit's share of the time, with the evidence of the shape that it costs the most.
pub fn diagnosis(analysis: &Analysis) -> Option<Section> {
    let (whose, shapes) = analysis.focus();
    let diagnosed = (shapes.iter())
        .filter_map(|shape| Some((shape, shape.typical.timing()?.diagnosis.as_ref()?)));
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
            advice => format!(" Next: {advice}."),
        };
        Some(format!(
            "{:.0}% of the time is {}. {} on {} {}: {}.{advice}",
            100.0 * share(held),
            cause(*limit),
            shape.kernel.name,
            shape.type_name,
            shape.name,
            found.evidence.trim_end_matches('.'),
        ))
    }))
}

/// The rows whose energy is shown, under the name of their shape: for each shape its best kernel
/// and those that are not ours, then every token replay.
pub fn metered<'a>(analysis: &'a Analysis) -> Vec<(&'a str, &'a Row)> {
    let is_metered = |row: &&Row| pj_per_byte(row).is_some();
    let mut shown = Vec::new();
    for shape in &analysis.shapes {
        let kernels = shape.by_kernel.0.iter();
        let kernels =
            kernels.filter(|entry| entry.kernel == shape.kernel || !entry.kernel.origin.is_ours());
        let rows = kernels.filter_map(|entry| entry.timings.rows().find(is_metered));
        shown.extend(rows.map(|row| (&*shape.name, row)));
    }
    let cold = analysis
        .run
        .rows
        .iter()
        .filter(|row| row.conditions == analysis.conditions);
    let tokens = cold.filter(|row| row.is_token() && is_metered(row));
    shown.extend(tokens.map(|row| ("token", row)));
    shown
}

pub fn energy(analysis: &Analysis) -> Option<Section> {
    let mut table = Table::default()
        .left(["type"])
        .right(["shape"])
        .left(["kernel"])
        .right(["W", "idle W", "mJ/GEMV", "J/token", "pJ/byte"]);
    for (shape, row) in metered(analysis) {
        let energy = row.timing()?.energy?;
        table.push([
            row.type_name.clone(),
            shape.into(),
            row.kernel_name().to_owned(),
            figure(energy.watts),
            figure(energy.idle_watts),
            cell((row.is_tensor()).then_some(energy.millijoules), figure),
            cell(row.is_token().then_some(energy.millijoules / 1e3), figure),
            cell(pj_per_byte(row), figure),
        ]);
    }
    let mut section = titled(analysis, "Energy").with_table(table)?;
    let mut note = "The whole card, idle power included.".to_owned();
    if !analysis.replayed().all(TokenResult::is_whole) {
        note += " J/token is for the part of the token that was replayed.";
    }
    section.text(note);
    Some(section)
}
