//! Two runs set against each other, in words and tables.

use super::Table;
use super::analysis::{distinct, grouped};
use super::document::Section;
use super::summary::builds::change_cells;
use super::summary::{cell, device};
use super::units::{self, counted, some_of};
use crate::compare::{Comparison, Difference, Key, Line};
use crate::record::{Cache, Run, SubjectKind};

/// One side of a comparison: what the user calls it, and the run.
pub type Side<'a> = (&'a str, &'a Run);

pub fn sections(comparison: &Comparison, old: Side, new: Side) -> Vec<Section> {
    let mut overview = Section::new(format!("{} against {}", new.0, old.0));
    overview.list([describe("Old", old.1), describe("New", new.1)]);
    let mut warnings = Section::new("Warnings");
    warnings.list(comparison.warnings.iter().cloned());
    let mut times = Section::new("Time of one GEMV or token");
    times.table(table(&comparison.lines));
    times.text("The interval, in %, includes the drift between separate runs.");
    let mut unpaired = Section::new("In one run only");
    unpaired
        .list(unmatched("old", &comparison.only_old).chain(unmatched("new", &comparison.only_new)));
    let sections = [
        Some(overview),
        warnings.filled(),
        Some(times),
        unpaired.filled(),
        Some(verdict(comparison)),
    ];
    sections.into_iter().flatten().collect()
}

fn describe(side: &str, run: &Run) -> String {
    let commits = run.peers.iter().filter_map(|peer| {
        Some(format!(
            ", {} at {}",
            peer.label,
            peer.commit.as_ref().or(peer.version.as_ref())?
        ))
    });
    format!(
        "{side}: {}{}",
        device::title(run),
        commits.collect::<String>()
    )
}

fn table(lines: &[Line]) -> Table {
    let all_cold = lines
        .iter()
        .all(|line| line.key.conditions.cache == Cache::Cold);
    let sweeps = distinct(lines.iter().map(|line| line.key.conditions.threads)).len() > 1;
    let mut table = Table::default()
        .left(["type"])
        .right(["shape"])
        .left(["kernel", "cache"])
        .right(["threads", "old us", "new us", "change", "interval"])
        .left(["verdict"]);
    for line in lines {
        let key = &line.key;
        let mut cells = vec![
            key.type_name.into(),
            shape(key),
            key.kernel.into(),
            if !all_cold {
                units::cache(key.conditions.cache)
            } else {
                ""
            }
            .into(),
            cell(key.conditions.threads.filter(|_| sweeps), |threads| {
                threads.to_string()
            }),
        ];
        cells.extend(match &line.difference {
            Difference::Timed(change) => change_cells(change),
            _ => ["", "", "", "", line.verdict()].map(String::from),
        });
        table.push(cells);
    }
    table
}

fn verdict(comparison: &Comparison) -> Section {
    let mut counts = grouped(&comparison.lines, |line| line.verdict());
    counts.sort_by_key(|(verdict, lines)| (lines.len(), *verdict));
    let counts: Vec<_> = counts
        .iter()
        .map(|(verdict, lines)| format!("{} {verdict}", lines.len()))
        .collect();
    let mut section = Section::new("Verdict");
    section.text(format!(
        "{}: {}.",
        counted(comparison.lines.len(), "line"),
        counts.join(", ")
    ));
    let faults = comparison.lines.iter().filter_map(|line| {
        let (row, when) = match line.difference {
            Difference::Broken(row) => (row, "was ok and is now"),
            Difference::StillBroken(row) => (row, "is still"),
            Difference::Timed(_) | Difference::Fixed => return None,
        };
        let (status, reason) = (row.outcome.status(), row.outcome.note());
        Some(format!(
            "{} on {} ({}) {when} {status}: {reason}",
            row.kernel_name(),
            row.subject.name(),
            row.type_name
        ))
    });
    section.short_list(distinct(faults), 10);
    section
}

/// What only one run has: a line for each set of kernels that ran the same shapes.
fn unmatched(side: &str, keys: &[Key]) -> impl Iterator<Item = String> {
    let label = |key: &&Key| {
        let size = cell(
            key.bytes
                .filter(|_| matches!(key.kind, SubjectKind::Token | SubjectKind::Decode)),
            |bytes| format!(" of {bytes} bytes"),
        );
        let hot = if key.conditions.cache == Cache::Hot {
            " hot"
        } else {
            ""
        };
        let threads = cell(key.conditions.threads, |threads| {
            format!(" at {}", counted(threads, "thread"))
        });
        let label = format!("{} {}{size}{hot}{threads}", key.type_name, shape(key));
        label.trim_start().to_owned()
    };
    let kernels = grouped(keys, |key| key.kernel).into_iter();
    let shapes = kernels.map(|(kernel, keys)| (kernel, keys.iter().map(label).collect::<Vec<_>>()));
    grouped(shapes, |(_, shapes)| shapes.clone())
        .into_iter()
        .map(move |(shapes, kernels)| {
            let kernels: Vec<_> = kernels.iter().map(|(kernel, _)| kernel).collect();
            format!(
                "Only the {side} run has {} on {}",
                some_of(&kernels, 6),
                some_of(&shapes, 4)
            )
        })
}

/// What a run has to compare, for the message that two have nothing in common.
pub fn inventory(side: &str, keys: &[Key]) -> String {
    unmatched(side, keys)
        .next()
        .unwrap_or(format!("The {side} run has no measured rows"))
}

fn shape(key: &Key) -> String {
    match key.kind {
        SubjectKind::Tensor => cell(key.dimensions, |size| size.to_string()),
        SubjectKind::Token => "token".into(),
        SubjectKind::Decode => "decode".into(),
        SubjectKind::Overhead(overhead) => overhead.name().into(),
    }
}
