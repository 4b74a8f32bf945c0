//! What a run did not time, and why.

use super::cell;
use crate::output::analysis::{Analysis, Coverage, distinct, grouped};
use crate::output::document::{Detail, Section};
use crate::output::units::{self, bytes, counted, share, some_of, when, without_sizes};
use crate::record::{ModelInfo, Outcome, Row, Run};

/// A shortened list stops here.
const SHOWN: usize = 3;

pub fn coverage(analysis: &Analysis, detail: Detail) -> Option<Section> {
    let run = analysis.run;
    let mut section = Section::new("Coverage");
    if let Some(coverage) = &analysis.coverage {
        section.text(measured(run, coverage));
    }
    let skipped = run
        .rows
        .iter()
        .filter(|row| matches!(row.outcome, Outcome::Skipped(_)));
    // A rung that skips a tensor is not worth a line, as long as another rung ran it.
    let is_rung = |row: &Row| {
        analysis
            .kernel(row)
            .is_some_and(|kernel| kernel.origin.is_ours())
    };
    let all = detail == Detail::Full || analysis.ladders.is_empty() && analysis.replays.is_empty();
    let skipped = skipped.filter(|row| all || !is_rung(row));
    let mut reasons = grouped(skipped, |row| without_sizes(row.outcome.note()));
    // A tensor that no kernel could take matters more than one that some kernel could not.
    reasons.sort_by_key(|(_, rows)| rows[0].kernel.is_some());
    let lines = reasons.iter().map(|(_, rows)| {
        let kernels = distinct(rows.iter().filter_map(|row| row.kernel.as_ref()));
        let by = when(!kernels.is_empty(), " for ").to_owned() + &some_of(&kernels, 3);
        let reason = rows[0].outcome.note();
        let varies = rows.iter().any(|row| row.outcome.note() != reason);
        let others = when(varies, ", and the like");
        let (tensors, batches) = (tensors(rows), at_batches(rows));
        format!("Skipped {tensors}{by}{batches}: {reason}{others}")
    });
    match detail {
        Detail::Full => section.list(lines),
        _ => section.short_list(lines, SHOWN),
    }
    section.filled()
}

fn at_batches(rows: &[&Row]) -> String {
    match rows[0].conditions.kv {
        Some(_) => units::at(rows[0].conditions.scenario()),
        None => units::at_batches(rows.iter().map(|row| row.conditions.batch)),
    }
}

fn measured(run: &Run, coverage: &Coverage) -> String {
    let mut tensors = counted(coverage.tensors, "tensor");
    if !run.settings.requantized.is_empty() {
        tensors += &format!(" requantized to {}", run.settings.requantized.join(" and "));
    }
    let model = run.model.as_ref();
    let slice = model.and_then(ModelInfo::slice);
    let (unknown, whole) = match model.map_or(0, |model| model.unsized_tensors) {
        0 if slice.is_some() => (String::new(), "the bytes"),
        0 => (String::new(), "a token's bytes"),
        count => {
            let tensors = counted(count, "tensor");
            let unknown = format!("A token also reads {tensors} of unknown size. ");
            (unknown, "the other bytes")
        }
    };
    let slice = cell(slice, |slice| format!(" in {slice}"));
    format!(
        "{unknown}Measured {} of {whole}{slice} ({} of {}, {tensors}).",
        share(coverage.bytes, coverage.token_bytes),
        bytes(coverage.bytes),
        bytes(coverage.token_bytes),
    )
}

pub fn faults(run: &Run) -> Option<Section> {
    let faults = run.rows.iter().filter(|row| row.outcome.is_fault());
    let groups = grouped(faults, |row| (row.kernel_name(), row.outcome.status()));
    let section = Section::new("FAULTY kernels, never counted as best");
    section.with_list(groups.iter().map(|((kernel, status), rows)| {
        let first = rows[0];
        let others = match rows.len() - 1 {
            0 => String::new(),
            more => format!(" and {}", counted(more, "more row")),
        };
        let reason = first.outcome.note().lines().next().unwrap_or_default();
        format!(
            "{kernel}: {status} on {} ({}){others}{}: {reason}",
            first.subject.name(),
            first.type_name,
            at_batches(rows),
        )
    }))
}

pub fn warnings(run: &Run) -> Option<Section> {
    let of_peers = run.peers.iter().flat_map(|peer| {
        let untold = |warning: &&String| !run.warnings.iter().any(|told| told.contains(*warning));
        peer.warnings
            .iter()
            .filter(untold)
            .map(|warning| format!("{}: {warning}", peer.label))
    });
    Section::new("Warnings").with_list(distinct(of_peers.chain(run.warnings.clone())))
}

/// The tensor's name, or the number of tensors if there are several. A token's row does not count.
fn tensors(rows: &[&Row]) -> String {
    let tensors = rows.iter().filter(|row| row.is_tensor());
    match distinct(tensors.map(|row| row.subject.name()))[..] {
        [] => "the token".into(),
        [name] => name.to_owned(),
        ref names => counted(names.len(), "tensor"),
    }
}
