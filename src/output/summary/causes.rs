//! Why the best kernels are off the roof, and the energy that they take.

use super::{cell, titled};
use crate::output::Table;
use crate::output::analysis::{Analysis, Total, grouped, pj_per_byte};
use crate::output::document::Section;
use crate::output::units::figure;
use crate::record::{Diagnosis, Limit, Origin, Row};

/// A sweep may have hundreds.
const EXTERNAL_SHOWN: usize = 4;

pub fn diagnosis(analysis: &Analysis) -> Option<Section> {
    let mut section = Section::new("What limits the best kernels");
    let best = analysis.best_rows();
    section.list(limits(&best).into_iter().map(|found| found.describe("")));
    // Whoever brought a kernel wants to hear about it, best or not.
    let external = analysis
        .run
        .kernels
        .iter()
        .filter(|kernel| matches!(kernel.origin, Origin::User | Origin::Ggml));
    let external = external.filter(|kernel| best.iter().all(|row| !row.is_of(kernel)));
    let lines = external.filter_map(|kernel| {
        let rows: Vec<_> = cold_rows(analysis)
            .filter(|row| row.is_of(kernel) && row.is_tensor())
            .collect();
        Some(
            limits(&rows)
                .first()?
                .describe(&format!("For {}, ", kernel.name)),
        )
    });
    section.short_list(lines, EXTERNAL_SHOWN);
    section.filled()
}

/// The rows that one limit holds back, shown by the one among them that loses the most time.
struct Found<'a> {
    /// Of the time of all the rows.
    share: f64,
    row: &'a Row,
    diagnosis: &'a Diagnosis,
}

/// The limit with the largest share first.
fn limits<'a>(rows: &[&'a Row]) -> Vec<Found<'a>> {
    let time = |rows: &[&Row]| Total::of(rows.iter().copied()).map_or(0.0, |total| total.us);
    let lost = |row: &Row| Total::of([row]).map_or(0.0, |total| total.lost_us());
    let diagnosis = |row: &'a Row| row.timing()?.diagnosis.as_ref();
    let groups = grouped(rows.iter().copied(), |row| {
        diagnosis(row).map(|found| found.limit)
    });
    let mut found: Vec<_> = groups
        .iter()
        .filter_map(|(_, held)| {
            let row = *held.iter().max_by(|a, b| lost(a).total_cmp(&lost(b)))?;
            Some(Found {
                share: time(held) / time(rows),
                row,
                diagnosis: diagnosis(row)?,
            })
        })
        .collect();
    found.sort_by(|a, b| b.share.total_cmp(&a.share));
    found
}

impl Found<'_> {
    fn describe(&self, subject: &str) -> String {
        let Self {
            share,
            row,
            diagnosis,
        } = self;
        let cause = match diagnosis.limit {
            Limit::Memory => "is bound by memory",
            Limit::Latency => "is bound by launch and latency",
            Limit::Compute => "is bound by work in the cores",
            Limit::Unclear => "has no clear limit",
        };
        let shape = cell(row.subject.dimensions(), |size| size.to_string());
        let advice = match diagnosis.advice.trim_end_matches('.') {
            "" => String::new(),
            advice => format!(" Next: {advice}."),
        };
        format!(
            "{subject}{:.0}% of the time {cause}. {} on {} {shape}: {}.{advice}",
            100.0 * share,
            row.kernel_name(),
            row.type_name,
            diagnosis.evidence.trim_end_matches('.'),
        )
    }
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
    let tokens = cold_rows(analysis).filter(|row| row.is_token() && is_metered(row));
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
    let mut section = titled(analysis, "Energy");
    section.table(table);
    let mut section = section.filled()?;
    let mut note = "The whole card, idle power included.".to_owned();
    if analysis
        .replays
        .iter()
        .flat_map(|replay| &replay.results)
        .any(|result| !result.is_whole())
    {
        note += " J/token is for the part of the token that was replayed.";
    }
    section.text(note);
    Some(section)
}

fn cold_rows<'a>(analysis: &Analysis<'a>) -> impl Iterator<Item = &'a Row> {
    let rows = analysis.run.rows.iter();
    rows.filter(|row| row.conditions == analysis.conditions)
}
