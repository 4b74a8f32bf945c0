//! Two runs set against each other, in words and tables.

use itertools::{Itertools, chain};

use super::Table;
use super::analysis::{Analysis, Headline, distinct, grouped};
use super::document::{Detail, Section};
use super::summary::builds::with_change;
use super::summary::{LOSSES_SHOWN, cell, device};
use super::terminal::fitted;
use super::units::{self, counted, duration, percent, some_of, stored_name, when};
use crate::compare::{Comparison, Difference, Key, Line};
use crate::record::{Cache, Run, SubjectKind};

/// One side of a comparison: what the user calls it, and the run.
pub type Side<'a> = (&'a str, &'a Run);

/// A shortened table has at most this many lines.
const LINES_SHOWN: usize = 15;

pub fn sections(comparison: &Comparison, old: Side, new: Side, verbose: bool) -> Vec<Section> {
    let ranked = ranked(comparison, new.1);
    let mut opening = verdict(comparison, &format!("{} against {}", new.0, old.0));
    opening.list([describe("Old", old.1), describe("New", new.1)]);
    let slower = ranked.iter().filter(|line| line.verdict() == "slower");
    let losses = Vec::from_iter(slower.filter_map(|line| loss(line)).take(LOSSES_SHOWN));
    if !losses.is_empty() {
        opening.text("Where the new run loses the most time:");
        opening.list(losses);
    }
    let warnings = Section::new("Warnings").with_list(comparison.warnings.clone());
    let unpaired =
        unmatched("old", &comparison.only_old).chain(unmatched("new", &comparison.only_new));
    let unpaired = Section::new("In one run only").with_list(unpaired);
    let changed = ranked.into_iter().filter(|line| line.verdict() != "same");
    fitted(verbose, |detail| {
        let table = match detail > Detail::Short {
            true => table(comparison, &comparison.lines),
            false => table(comparison, changed.clone().take(LINES_SHOWN)),
        };
        let mut times = Section::new("Median time of one GEMV or token").with_table(table);
        if let Some(times) = &mut times {
            times.text("The interval is that of the change, in %. It allows for the drift between separate runs.");
        }
        chain!([opening.clone()], warnings.clone(), times, unpaired.clone()).collect()
    })
}

/// Sorts the lines that matter most first: by verdict, then other kernels before qgemv's, then
/// shapes before tokens, and last by the time gained or lost.
fn ranked<'a>(comparison: &'a Comparison<'a>, run: &Run) -> Vec<&'a Line<'a>> {
    let rank = |line: &Line| {
        let kernel = run.kernel(line.key.kernel);
        let is_ours = kernel.is_some_and(|kernel| kernel.origin.is_ours());
        let verdict = line.change().map(|change| change.verdict);
        (verdict, is_ours, line.key.kind)
    };
    let moved = |line: &Line| {
        line.change()
            .map_or(0.0, |c| (c.new_us - c.base_us).abs() * line.count as f64)
    };
    let mut lines = Vec::from_iter(&comparison.lines);
    lines.sort_by(|a, b| rank(a).cmp(&rank(b)).then(moved(b).total_cmp(&moved(a))));
    lines
}

fn loss(line: &Line) -> Option<String> {
    let change = line.change()?;
    let lost = duration((change.new_us - change.base_us) * line.count as f64);
    let (kernel, what, pct) = (line.key.kernel, label(&line.key), change.pct);
    Some(format!(
        "{kernel} on {what}: {pct:+.1}%, {lost} more in all"
    ))
}

fn describe(side: &str, run: &Run) -> String {
    let mut commits = run.peers.iter().filter_map(|peer| {
        let version = peer.commit.as_ref().or(peer.version.as_ref())?;
        Some(format!(", {} at {version}", peer.label))
    });
    let analysis = Analysis::of(run, String::new());
    let roof = cell(Headline::all(&analysis).first(), |headline| {
        let leader = headline.leader();
        format!(
            ". {} is at {}% of the roof on the {}{}.",
            leader.kernel.name,
            percent(leader.total.pct_roof()),
            headline.subject(&analysis),
            units::at(analysis.conditions.scenario()),
        )
    });
    format!("{side}: {}{}{roof}", device::title(run), commits.join(""))
}

fn table<'a>(
    comparison: &Comparison,
    shown: impl IntoIterator<Item = &'a Line<'a>>,
) -> Table<&'a Line<'a>> {
    let conditions = || comparison.lines.iter().map(|line| line.key.conditions);
    let batched = conditions().any(|at| at.batch > 1);
    let all_cold = conditions().all(|at| at.cache == Cache::Cold);
    let caches = !conditions().map(|at| (at.kv, at.draft)).all_equal();
    let sweeps = !conditions().map(|at| at.threads).all_equal();
    let at = |key: Key| {
        cell(
            caches.then_some(key.conditions.scenario()),
            units::at_any_batch,
        )
    };
    let table = Table::of(shown)
        .left("type", |line| Some(line.key.type_name))
        .right("shape", |line| Some(shape(&line.key) + &at(line.key)))
        .left("kernel", |line| Some(line.key.kernel))
        .left("cache", |line| {
            (!all_cold).then(|| stored_name(line.key.conditions.cache))
        })
        .right("threads", |line| {
            line.key.conditions.threads.filter(|_| sweeps)
        })
        .right("batch", |line| batched.then_some(line.key.conditions.batch));
    with_change(table, ["old", "new"], Line::change).left("verdict", |line| Some(line.verdict()))
}

fn verdict(comparison: &Comparison, title: &str) -> Section {
    let mut counts = grouped(&comparison.lines, |line| line.verdict());
    counts.sort_by_key(|(verdict, lines)| (lines[0].change().map(|c| c.verdict), *verdict));
    let count = |(verdict, lines): &(_, Vec<_>)| format!("{} {verdict}", lines.len());
    let all = counted(comparison.lines.len(), "line");
    let mut section = Section::new(title);
    section.text(format!("{all}: {}.", counts.iter().map(count).join(", ")));
    let faults = comparison.lines.iter().filter_map(|line| {
        let (row, when) = match line.difference {
            Difference::Broken(row) => (row, "was ok and is now"),
            Difference::StillBroken(row) => (row, "is still"),
            _ => return None,
        };
        let (status, reason) = (row.outcome.status(), row.outcome.note());
        Some(format!(
            "{} on {} ({}){} {when} {status}: {reason}",
            row.kernel_name(),
            row.subject.name(),
            row.type_name,
            units::at(row.conditions.scenario()),
        ))
    });
    section.short_list(distinct(faults), 10);
    let is_open = |line: &Line| matches!(line.verdict(), "unclear" | "unconfirmed");
    if comparison.lines.iter().any(is_open) {
        section.text(
            "Some lines have no verdict. qgemv ab can settle them, by timing two builds in turns.",
        );
    }
    section
}

/// Describes the `keys` that only one run has, in a line for each set of kernels that ran the same shapes.
fn unmatched(side: &str, keys: &[Key]) -> impl Iterator<Item = String> {
    let kernels = grouped(keys, |key| key.kernel).into_iter();
    let shapes = kernels.map(|(kernel, keys)| (kernel, keys.into_iter().map(label).collect_vec()));
    let sets = grouped(shapes, |(_, shapes)| shapes.clone());
    sets.into_iter().map(move |(shapes, kernels)| {
        let kernels: Vec<_> = kernels.iter().map(|(kernel, _)| kernel).collect();
        let (kernels, shapes) = (some_of(&kernels, 6), some_of(&shapes, 4));
        format!("Only the {side} run has {kernels} on {shapes}")
    })
}

/// Describes some of what a run measured, for the error that two runs have nothing in common.
pub fn inventory(side: &str, keys: &[Key]) -> String {
    unmatched(side, keys)
        .next()
        .unwrap_or(format!("The {side} run has no measured rows"))
}

fn label(key: &Key) -> String {
    let is_token = matches!(key.kind, SubjectKind::Token | SubjectKind::Decode);
    let size = cell(key.bytes.filter(|_| is_token), |n| format!(" of {n} bytes"));
    let hot = when(key.conditions.cache == Cache::Hot, " hot");
    let threads = units::threads(" at ", key.conditions.threads);
    let batch = units::at(key.conditions.scenario());
    let (type_name, shape) = (key.type_name, shape(key));
    let label = format!("{type_name} {shape}{size}{hot}{threads}{batch}");
    label.trim_start().to_owned()
}

fn shape(key: &Key) -> String {
    match key.kind {
        SubjectKind::Tensor => cell(key.dimensions, |size| size.to_string()),
        SubjectKind::Token => "token".into(),
        SubjectKind::Decode => "decode".into(),
        SubjectKind::Overhead(overhead) => stored_name(overhead).into(),
    }
}
