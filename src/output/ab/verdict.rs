//! The headline of `ab`'s report: the answer, the findings, and which parts the answer covers.

use itertools::{Itertools, chain};
use strum::VariantArray;

use super::{is_bypassed, name, verdict_of};
use crate::output::units::{self, counted, some_of};
use crate::record::{Answer, DISPUTED, Exclusion, Pairing, Pairings, Part, Verdict};
use crate::support::{UNBUILT, distinct};

pub(super) fn first_line(pairings: &Pairings) -> String {
    let limit = pairings.thresholds.fail_slower_pct;
    let answer = match pairings.answer() {
        Some(Answer::Regression) => "Regression".into(),
        Some(Answer::NoRegression) if limit > 0.0 => format!("No regression beyond {limit}%"),
        Some(Answer::NoRegression) => "No regression".into(),
        Some(Answer::CannotTell) => "Could not tell".into(),
        None => return "Nothing could be compared".into(),
    };
    let compared = Vec::from_iter(pairings.lines.iter().filter(|line| !line.is_skipped()));
    let (bypassed, taken): (Vec<_>, Vec<_>) = compared
        .iter()
        .partition(|line| is_bypassed(line, pairings));
    let is_open = |line: &&&Pairing| line.answer(pairings.thresholds) == Answer::CannotTell;
    let (mut found, aside) = (findings(&taken, pairings), findings(&bypassed, pairings));
    if found.is_empty() && !aside.is_empty() && !taken.iter().any(|line| is_open(&line)) {
        found.push("no change in what llama.cpp runs on this machine".into());
    }
    found.extend(aside);
    let (open, all) = (
        compared.iter().filter(is_open).count(),
        counted(compared.len(), "comparison"),
    );
    found.extend((open > 0).then(|| format!("no verdict on {open} of {all}")));
    if found.is_empty() {
        let right = units::when(pairings.both_fail.is_empty(), "right, and ");
        found.push(format!("{right}no change in {all}"));
    }
    let shared = distinct(pairings.both_fail.iter().map(|(case, _)| case));
    found.extend(
        shared
            .first()
            .map(|_| format!("both builds fail {}", counted(shared.len(), "case"))),
    );
    found.extend(
        pairings
            .identical
            .then(|| "the two builds are the same bytes".into()),
    );
    format!("{answer}: {}.{}", found.join("; "), coverage(&compared))
}

fn findings(lines: &[&Pairing], pairings: &Pairings) -> Vec<String> {
    let those = |is: &dyn Fn(&Pairing) -> bool| {
        Vec::from_iter(lines.iter().copied().filter(|line| is(line)))
    };
    let names =
        |lines: &[&Pairing]| some_of(&distinct(lines.iter().map(|line| name(line, pairings))), 3);
    let moved = |verdict: Verdict| {
        let lines = those(&|line| verdict_of(line) == Some(verdict));
        let changes = lines.iter().filter_map(|line| Some(line.change?.pct));
        let most = changes.max_by(|a, b| a.abs().total_cmp(&b.abs()))?;
        let bound = if lines.len() > 1 { "up to " } else { "" };
        let (word, names) = (units::stored_name(verdict), names(&lines));
        Some(format!("{word} in {names} ({bound}{most:+.1}% time)"))
    };
    let how = |own: &Exclusion| match own.is_new {
        _ if own.lacks_memory() => "too little memory for",
        _ if own.note.starts_with(DISPUTED) => {
            "the builds disagree, and neither is shown wrong, in"
        }
        false => "the base cannot be timed in",
        true if own.is_fault() => "wrong in",
        true if own.note.contains(UNBUILT) => "qgemv could not check",
        true => "only the base runs",
    };
    let ways = lines.iter().flat_map(|line| &line.exclusion);
    let ways = ways.sorted_by_key(|own| !(own.blames_new())).map(how);
    let excluded = |way: &str| {
        let lines = those(&|line| line.exclusion.as_ref().map(how) == Some(way));
        format!("{way} {}", names(&lines))
    };
    let moves = [Verdict::Slower, Verdict::Faster]
        .into_iter()
        .filter_map(moved);
    chain(ways.unique().map(excluded), moves).collect()
}

/// Which parts of a build were checked and timed, and which were not.
fn coverage(compared: &[&Pairing]) -> String {
    let is_known = |line: &&&Pairing| {
        line.change.is_some() || line.exclusion.as_ref().is_some_and(|own| own.blames_new())
    };
    let (mut covered, mut others) = (Vec::new(), Vec::new());
    for &part in Part::VARIANTS {
        let lines = compared
            .iter()
            .filter(is_known)
            .filter(|line| line.part() == part);
        let types = distinct(lines.map(|line| &line.type_name));
        match &types[..] {
            [] => others.push(part.title().to_owned()),
            _ if !part.is_product() => covered.push(part.title().to_owned()),
            [only] => covered.push(format!("{} in {only}", part.title())),
            _ => covered.push(format!("{} in {} types", part.title(), types.len())),
        }
    }
    let lists = [("Covered", covered), ("Not covered", others)];
    let lists = lists.iter().filter(|(_, parts)| !parts.is_empty());
    lists
        .map(|(what, parts)| format!(" {what}: {}.", parts.join(", ")))
        .join("")
}
