//! What a run found, in words and tables. Each function gives one section, if the run has
//! anything for it.

pub mod builds;
pub mod causes;
pub mod decode;
pub mod device;
pub mod gaps;
pub mod kernels;
pub mod probes;
pub mod runs;
pub mod tensors;
pub mod token;

use super::Table;
use super::analysis::{Analysis, Total};
use super::document::Section;
use super::units::{self, figure, percent};
use crate::record::{Generation, Run};

pub fn of(analysis: &Analysis) -> Vec<Section> {
    if !analysis.decodes.is_empty() {
        return decode::sections(analysis);
    }
    let sections = [
        Some(device::overview(analysis)),
        device::roofs(analysis),
        kernels::ladder(analysis),
        kernels::sweep(analysis),
        kernels::type_ranking(analysis),
        tensors::layers(analysis),
        tensors::shapes(analysis),
        builds::build_changes(analysis),
        token::replay(analysis),
        causes::diagnosis(analysis),
        causes::energy(analysis),
        probes::findings(analysis.run),
        gaps::coverage(analysis),
        gaps::faults(analysis.run),
        gaps::warnings(analysis.run),
    ];
    sections.into_iter().flatten().collect()
}

pub fn every_row(run: &Run) -> Option<Section> {
    let mut section = Section::new("Every row");
    section.table(row_table(run));
    section.filled()
}

pub fn row_table(run: &Run) -> Table {
    let mut table = Table::default()
        .left(["tensor", "type", "shape", "kernel", "cache"])
        .right(["threads"])
        .left(["status"])
        .right(["us", "low", "high", "GB/s", "% roof", "read us", "nmse"])
        .left(["limit", "note"]);
    for row in &run.rows {
        let timing = row.timing();
        let time = |us| units::significant(us, 4);
        let shape = cell(row.subject.dimensions(), |size| size.to_string());
        let diagnosis = timing.and_then(|timing| timing.diagnosis.as_ref());
        table.push([
            row.subject.name().to_owned(),
            row.type_name.clone(),
            shape,
            row.kernel_name().to_owned(),
            units::cache(row.conditions.cache).into(),
            cell(row.conditions.threads, |threads| threads.to_string()),
            row.outcome.status().into(),
            cell(timing, |timing| time(timing.us)),
            cell(timing, |timing| time(timing.us_low)),
            cell(timing, |timing| time(timing.us_high)),
            cell(row.gbps(), figure),
            cell(row.pct_roof(), percent),
            cell(timing.and_then(|timing| timing.read_us), time),
            cell(timing.and_then(|timing| timing.nmse), |nmse| {
                format!("{nmse:.1e}")
            }),
            cell(diagnosis, |diagnosis| units::limit(diagnosis.limit).into()),
            row.outcome.note().into(),
        ]);
    }
    table
}

/// A cell that is empty when there is no value.
pub fn cell<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map(show).unwrap_or_default()
}

/// `noise 12%`, for a time that is not to be trusted closely.
pub fn noise(total: Option<Total>) -> Option<String> {
    Some(match total?.noise()? {
        100.0.. => "very noisy".to_owned(),
        percent => format!("noise {percent:.0}%"),
    })
}

fn versus_headings(analysis: &Analysis) -> Vec<String> {
    analysis
        .builds
        .iter()
        .map(|label| format!("vs {label}"))
        .collect()
}

fn versus_cells(ratios: &[Option<f64>]) -> impl Iterator<Item = String> {
    ratios.iter().map(|&ratio| cell(ratio, units::ratio))
}

/// A section's title with the conditions of its figures, since it may be quoted alone.
fn titled(analysis: &Analysis, title: &str) -> Section {
    Section::new(format!("{title} ({})", conditions(analysis)))
}

/// `cold, 8 threads, generated weights`.
pub fn conditions(analysis: &Analysis) -> String {
    let threads = cell(analysis.conditions.threads, |threads| {
        format!(", {}", units::counted(threads, "thread"))
    });
    let generated = if analysis.is_generated() {
        ", generated weights"
    } else {
        ""
    };
    let cache = match analysis.run.settings.generation {
        Some(Generation { tokens, depth: 0 }) => format!("real decode, tg{tokens}"),
        Some(Generation { tokens, depth }) => format!("real decode, tg{tokens} at depth {depth}"),
        None => units::cache(analysis.conditions.cache).into(),
    };
    format!("{cache}{threads}{generated}")
}
