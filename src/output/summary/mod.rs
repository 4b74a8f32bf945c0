//! What a run found, in words and tables. Each function gives one section, if the run has
//! anything for it.

pub mod answer;
pub mod builds;
pub mod causes;
pub mod decode;
pub mod depth;
pub mod device;
pub mod gaps;
pub mod kernels;
pub mod probes;
pub mod runs;
pub mod sweeps;
pub mod tensors;
pub mod token;

use super::Table;
use super::analysis::{Analysis, BEST_KERNEL, ShapeResult, Total};
use super::document::{Detail, Section};
use super::units::{self, figure, percent, stored_name, when};
use crate::record::{Kernel, Origin, Row, Run};

pub const LOSSES_SHOWN: usize = 3;

pub fn of(analysis: &Analysis, detail: Detail) -> Vec<Section> {
    let run = analysis.run;
    let mut sections = vec![
        Some(answer::opening(analysis)),
        gaps::faults(run),
        decode::tokens(analysis),
        sweeps::batches(analysis),
        sweeps::threads(analysis),
        device::roofs(analysis),
        probes::findings(run),
    ];
    sections.extend(of_batch(analysis, detail));
    for larger in analysis.larger.iter().filter(|_| detail == Detail::Full) {
        sections.extend(of_batch(larger, detail));
    }
    sections.push(depth::table(analysis, detail));
    if detail != Detail::Full {
        let later = depth::scenarios(analysis).filter(|at| !std::ptr::eq(*at, analysis));
        sections.extend(later.map(|at| builds::pairings(at, detail)));
    }
    sections.extend([
        gaps::coverage(analysis, detail),
        gaps::warnings(run),
        Some(device::setup(analysis, detail)),
    ]);
    sections.into_iter().flatten().collect()
}

/// The sections whose figures are of one batch.
pub fn of_batch(analysis: &Analysis, detail: Detail) -> Vec<Option<Section>> {
    if !analysis.decodes.is_empty() {
        return decode::sections(analysis, detail);
    }
    let full = detail == Detail::Full;
    let (whose, shapes) = analysis.focus();
    let grid = tensors::layer_grid(analysis, whose, &analysis.with_mixers(|at| at.focus().1));
    let has_shapes = full || (grid.is_none() && detail > Detail::Least);
    let others = |shape: &ShapeResult| !shape.kernel.is_in(whose);
    let has_best = full && whose != BEST_KERNEL && analysis.shapes.iter().any(others);
    vec![
        builds::pairings(analysis, detail),
        grid,
        tensors::shapes(analysis, whose, shapes).filter(|_| has_shapes),
        tensors::shapes(analysis, BEST_KERNEL, &analysis.shapes).filter(|_| has_best),
        kernels::ladder(analysis, detail),
        kernels::type_ranking(analysis),
        token::replay(analysis, detail).filter(|_| full || analysis.ladders.is_empty()),
        causes::diagnosis(analysis).filter(|_| full),
        causes::energy(analysis),
    ]
}

/// Whether, at this `detail`, a table shows `kernel` even if it is not the fastest of its origin.
fn has_room(kernel: &Kernel, detail: Detail) -> bool {
    match kernel.origin {
        Origin::Ladder | Origin::Best => detail > Detail::Short,
        Origin::User => detail > Detail::Least,
        _ => true,
    }
}

pub fn every_row(run: &Run) -> Option<Section> {
    Section::new("Every row").with_table(row_table(run))
}

pub fn row_table(run: &Run) -> Table<&Row> {
    let has_batches = run.rows.iter().any(|row| row.conditions.batch > 1);
    let time = |us| units::significant(us, 4);
    Table::of(&run.rows)
        .left("tensor", |row| Some(row.subject.name()))
        .left("type", |row| Some(&row.type_name))
        .left("shape", |row| row.subject.dimensions())
        .left("kernel", |row| row.kernel.as_ref())
        .left("cache", |row| Some(stored_name(row.conditions.cache)))
        .right("threads", |row| row.conditions.threads)
        .right("batch", |row| has_batches.then_some(row.conditions.batch))
        .right("draft", |row| Some(row.conditions.draft).filter(|&n| n > 1))
        .right("depth", |row| Some(row.conditions.kv?.depth))
        .left("status", |row| Some(row.outcome.status()))
        .right("us", |row| Some(time(row.timing()?.us)))
        .right("low", |row| Some(time(row.timing()?.us_low)))
        .right("high", |row| Some(time(row.timing()?.us_high)))
        .right("GB/s", |row| row.gbps().map(figure))
        .right("% roof", |row| row.pct_roof().map(percent))
        .right("read us", |row| row.timing()?.read_us.map(time))
        .right("nmse", |row| Some(format!("{:.1e}", row.timing()?.nmse?)))
        .left("limit", |row| {
            Some(stored_name(row.timing()?.diagnosis.as_ref()?.limit))
        })
        .left("note", |row| Some(row.outcome.note()))
}

/// The text for a value, or no text if there is no value.
pub fn cell<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map(show).unwrap_or_default()
}

/// Follows a figure that was taken on a busy machine.
const BUSY: &str =
    " The machine was busy, so the true speed may be higher: measure again when it is idle.";

/// Why a share of the roof is not to be trusted closely, such as `noise 12%`.
pub fn doubt(total: Option<Total>) -> Option<String> {
    if total?.is_busy() {
        return Some("busy".into());
    }
    total?.noise().map(|noise| match noise {
        100.0.. => "very noisy".to_owned(),
        percent => format!("noise {percent:.0}%"),
    })
}

/// The keys and headings of the columns that set a kernel against each build.
fn versus(analysis: &Analysis) -> impl Iterator<Item = (usize, String)> {
    let headings = analysis.builds.iter().map(|label| format!("vs {label}"));
    headings.enumerate()
}

/// A section's title with the conditions of its figures, since it may be quoted alone.
fn titled(analysis: &Analysis, title: &str) -> Section {
    Section::new(format!("{title} ({})", conditions(analysis)))
}

/// `batch 4, cold, 8 threads, generated weights`.
pub fn conditions(analysis: &Analysis) -> String {
    cell(analysis.named_batch(), |batch| format!("batch {batch}, ")) + &setting(analysis)
}

/// Like `conditions`, but without the batch.
pub fn setting(analysis: &Analysis) -> String {
    let threads = units::threads(", ", analysis.conditions.threads);
    let generated = when(analysis.is_generated(), ", generated weights");
    let cache = match analysis.run.settings.generation {
        Some(generation) => format!("real decode, tg{}", generation.tokens),
        None => stored_name(analysis.conditions.cache).into(),
    };
    let at = units::at_any_batch(analysis.conditions.scenario());
    format!("{cache}{at}{threads}{generated}")
}
