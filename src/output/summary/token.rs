//! The token replay.

use super::{cell, doubt, has_room, titled, versus_cells, versus_headings};
use crate::output::Table;
use crate::output::analysis::{Analysis, TokenReplay, TokenResult, grouped};
use crate::output::document::{Detail, Section};
use crate::output::units::{figure, percent, significant, some_of};
use crate::record::ModelInfo;
use itertools::Itertools;

pub const CAVEAT: &str = "A chain of bare products, without attention or the KV cache: tok/s is \
    what the weights alone allow.";

pub fn replay(analysis: &Analysis, detail: Detail) -> Option<Section> {
    let mut table = Table::default()
        .left(["type", "kernel"])
        .right(["ms", "% roof", "tok/s"])
        .right(versus_headings(analysis))
        .right(["hot ms"])
        .left([""]);
    for replay in &analysis.replays {
        let shown = replay
            .results
            .iter()
            .filter(|&&TokenResult { kernel, .. }| {
                let leader = replay.fastest(kernel.fuses(), |other| other.origin == kernel.origin);
                has_room(kernel, detail)
                    || leader.is_some_and(|(leader, _)| leader.kernel == kernel)
            });
        for (index, result) in shown.enumerate() {
            let mut cells = vec![
                if index == 0 { replay.type_name } else { "" }.into(),
                result.kernel.name.clone(),
                cell(result.total, |total| milliseconds(total.us)),
                cell(result.total, |total| percent(total.pct_roof())),
                tokens_per_second(result),
            ];
            cells.extend(versus_cells(&result.versus));
            cells.extend([cell(result.hot_us, milliseconds), remark(result)]);
            table.push(cells);
        }
    }
    let mut section = titled(analysis, "Token replay");
    section.table(table);
    let mut section = section.filled()?;
    let results: Vec<_> = analysis
        .replays
        .iter()
        .flat_map(|replay| &replay.results)
        .collect();
    let mut caveat = CAVEAT.to_owned();
    if results
        .iter()
        .any(|result| result.tokens_per_second().is_some() && !result.is_whole())
    {
        caveat += " ~ is scaled from the part replayed to a whole token's bytes.";
    }
    if let Some(slice) = analysis.run.model.as_ref().and_then(ModelInfo::slice) {
        caveat += &format!(" This is part of a token, {slice}, and so has no tok/s.");
    }
    if results.iter().any(|result| result.kernel.fuses()) {
        caveat += " Fused rows are set against fused rows only.";
    }
    section.text(caveat);
    let labelled = |replay: &TokenReplay| {
        let label = match analysis.replays.len() {
            1 => String::new(),
            _ => format!("{}, ", replay.type_name),
        };
        notes(&replay.results)
            .into_iter()
            .map(move |note| format!("{label}{note}"))
    };
    section.list(analysis.replays.iter().flat_map(labelled));
    Some(section)
}

pub fn milliseconds(us: f64) -> String {
    significant(us / 1e3, 4)
}

pub fn tokens_per_second(result: &TokenResult) -> String {
    let mark = if result.is_whole() { "" } else { "~" };
    cell(result.tokens_per_second(), |rate| {
        format!("{mark}{}", figure(rate))
    })
}

fn remark(result: &TokenResult) -> String {
    let remarks = [
        result.kernel.fuses().then(|| "fused".into()),
        result.faulty.then(|| "FAULTY".into()),
        doubt(result.total),
    ];
    remarks.into_iter().flatten().join(", ")
}

/// Each note once, with the kernels that bear it unless all do.
fn notes(results: &[TokenResult]) -> Vec<String> {
    let timed: Vec<_> = results
        .iter()
        .filter(|result| result.total.is_some())
        .collect();
    let groups = grouped(&timed, |result| result.row.outcome.note());
    let noted = groups.into_iter().filter(|(note, _)| !note.is_empty());
    noted
        .map(|(note, results)| {
            let names: Vec<_> = results.iter().map(|result| &result.kernel.name).collect();
            if names.len() == timed.len() {
                note.to_owned()
            } else {
                format!("{}: {note}", some_of(&names, 3))
            }
        })
        .collect()
}
