//! The token replay.

use super::{doubt, has_room, titled, versus};
use crate::output::Table;
use crate::output::analysis::{Analysis, TokenReplay, TokenResult, grouped, nested};
use crate::output::document::{Detail, Section};
use crate::output::units::{figure, milliseconds, percent, ratio, some_of, when};
use crate::record::ModelInfo;
use itertools::{Itertools, chain};

/// What a replay leaves out of a real token.
pub fn caveat(analysis: &Analysis) -> String {
    let mut text = String::from(match analysis.conditions.kv {
        None => {
            "The replay runs only the products, without attention or the KV cache, so real decode is slower."
        }
        Some(_) => {
            "The replay runs only the products and each layer's attention or state, so real decode is slower."
        }
    });
    if (analysis.replayed()).any(|own| own.tokens_per_second().is_some() && !own.is_whole()) {
        text += " ~ marks tok/s that is scaled up from the part of the token that was replayed.";
    }
    if let Some(slice) = analysis.run.model.as_ref().and_then(ModelInfo::slice) {
        text += &format!(" This is part of a token, {slice}, and so has no tok/s.");
    }
    text
}

pub fn replay(analysis: &Analysis, detail: Detail) -> Option<Section> {
    let all = nested(&analysis.replays, |own| &own.results);
    let shown = all
        .into_iter()
        .filter(|(replay, TokenResult { kernel, .. })| {
            let leader = replay.fastest(kernel.fuses(), |other| other.origin == kernel.origin);
            has_room(kernel, detail) || leader.is_some_and(|(leader, _)| leader.kernel == *kernel)
        });
    let table = Table::of(shown.map(|(_, result)| result))
        .group("type", |own| own.row.type_name.clone())
        .left("kernel", |own| Some(&own.kernel.name))
        .right("ms", |own| Some(milliseconds(own.total?.us)))
        .right("% roof", |own| Some(percent(own.total?.pct_roof())))
        .right("tok/s", tokens_per_second)
        .across(versus(analysis), |own, n| own.versus[n].map(ratio))
        .right("hot ms", |own| own.hot_us.map(milliseconds))
        .left("", |own| Some(remark(own)));
    let mut section = titled(analysis, "Token replay").with_table(table)?;
    let fuses = analysis.replayed().any(|result| result.kernel.fuses());
    let fused = when(
        fuses,
        " A fused row is compared only with other fused rows.",
    );
    section.text(caveat(analysis) + fused);
    let labelled = |replay: &TokenReplay| {
        let label = format!("{}, ", replay.type_name);
        notes(&replay.results, when(analysis.replays.len() > 1, &label))
    };
    section.with_list(analysis.replays.iter().flat_map(labelled))
}

pub fn tokens_per_second(result: &TokenResult) -> Option<String> {
    Some(when(!result.is_whole(), "~").to_owned() + &figure(result.tokens_per_second()?))
}

fn remark(result: &TokenResult) -> String {
    let fused = result.kernel.fuses().then(|| "fused".into());
    let faulty = result.faulty.then(|| "FAULTY".into());
    chain!(fused, faulty, doubt(result.total)).join(", ")
}

/// A line for each distinct note. The line begins with `label` and names the kernels that have the note.
fn notes(results: &[TokenResult], label: &str) -> Vec<String> {
    let timed = Vec::from_iter(results.iter().filter(|result| result.total.is_some()));
    let groups = grouped(&timed, |result| result.row.outcome.note());
    let noted = groups.into_iter().filter(|(note, _)| !note.is_empty());
    let lines = noted.map(|(note, results)| {
        let names: Vec<_> = results.iter().map(|result| &result.kernel.name).collect();
        match names.len() == timed.len() {
            true => format!("{label}every row: {note}"),
            false => format!("{label}{}: {note}", some_of(&names, 3)),
        }
    });
    lines.collect()
}
