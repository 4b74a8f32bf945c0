//! The verdict of `ab`, and its table for a pull request. A "line" is one `Pairing`: the base and
//! the new build timed on the same work. A row of the table holds lines that differ only in batch.

mod verdict;

use std::collections::BTreeSet;

use itertools::{Itertools, chain};

use super::document::Section;
use super::units::{self, duration, figure, some_of};
use super::{Table, markdown};
use crate::record::{Answer, Pairing, Pairings, Part, Peer, Run, Scenario, Variant, Verdict};
use crate::support::{distinct, grouped, printable};

/// If there are at most this many rows, the table also shows the rows that did not change.
const FEW_ROWS: usize = 10;

/// Rows with no verdict get a place in the table only while it has fewer rows than this.
const MOST_ROWS: usize = 14;

/// The most commands that one list shows. The CSV has each failing line's command.
const MOST_COMMANDS: usize = 6;

/// A row's name, and its line for each batch.
type Row<'a> = (String, Vec<&'a Pairing>);

/// Renders the verdict, the table and the follow-up commands as Markdown.
pub fn render(run: &Run, pairings: &Pairings) -> String {
    let mut text = markdown::render(&[summary(run, pairings)]);
    let mut add = |intro: &str, commands: Vec<&String>| {
        if !commands.is_empty() {
            let commands = commands
                .iter()
                .take(MOST_COMMANDS)
                .map(|own| printable(own));
            text += &format!("\n{intro}\n\n    {}\n", commands.format("\n    "));
        }
    };
    let commands = |answer: Answer| {
        let lines =
            (pairings.lines.iter()).filter(|line| line.answer(pairings.thresholds) == answer);
        let firsts = lines
            .filter(|line| line.repeat.is_some())
            .unique_by(|line| name(line, pairings));
        distinct(firsts.flat_map(|line| &line.repeat))
    };
    add("To repeat what failed:", commands(Answer::Regression));
    add(
        "The base fails these cases too, so they are no regression:",
        pairings.both_fail.iter().map(|own| &own.1).collect(),
    );
    add(
        "Some lines could not be compared, for the reasons above. Remove the cause, or leave them \
         out with --only or --type. To repeat them:",
        commands(Answer::CannotTell),
    );
    add(
        "To settle the comparisons that have no verdict, give them more time, on a quiet machine. A larger \
         --precision needs less:",
        pairings.next.iter().collect(),
    );
    text
}

fn summary(run: &Run, pairings: &Pairings) -> Section {
    let mut section = Section::new(verdict::first_line(pairings));
    section.text(setting(run));
    let mut rows = grouped(&pairings.lines, |line| name(line, pairings));
    rows.sort_by_key(|(_, lines)| {
        (
            is_bypassed(lines[0], pairings),
            lines[0].part().max(Part::Experts),
        )
    });
    let (skipped, rows): (Vec<Row>, Vec<Row>) =
        (rows.into_iter()).partition(|(_, lines)| lines.iter().all(|line| line.is_skipped()));

    let is_plain = |line: &&Pairing| verdict_of(line) == Some(Verdict::Same) || line.is_skipped();
    let has_news = |line: &&Pairing| {
        line.exclusion.is_some() && !line.is_skipped()
            || matches!(verdict_of(line), Some(Verdict::Slower | Verdict::Faster))
    };
    let mut room =
        MOST_ROWS.saturating_sub(rows.iter().filter(|row| row.1.iter().any(has_news)).count());
    let mut shown = Vec::new();
    let [mut same, mut unclear, mut unreached]: [Vec<_>; 3] = Default::default();
    for row @ (name, lines) in &rows {
        if rows.len() <= FEW_ROWS || lines.iter().any(has_news) || !lines[0].part().is_product() {
            shown.push(row);
        } else if lines.iter().all(is_plain) {
            same.push(name);
        } else if lines.iter().all(|line| line.change.is_none()) {
            unreached.push(name);
        } else if room > 0 {
            room -= 1;
            shown.push(row);
        } else {
            unclear.push(name);
        }
    }
    if !shown.is_empty() {
        let batches = BTreeSet::from_iter(pairings.lines.iter().map(|line| line.batch));
        let batches = batches.into_iter().map(|n| (n, format!("batch {n}")));
        let table = Table::of(shown).left("what", |(name, _)| Some(name));
        section.table(table.across(batches, |(_, lines), batch| {
            Some(cell(lines.iter().find(|line| line.batch == batch)?))
        }));
        section.text(
            "A cell has the base's time and the new build's, then the change of the time with its \
             99% interval, and last the new build's share of the memory roof. A type's time is the \
             sum over one tensor of each shape.",
        );
    }
    let folded = |what: &str, names: &[&String]| {
        (!names.is_empty()).then(|| format!("{what}: {}", some_of(names, usize::MAX)))
    };
    let within = format!("The same within {}%", pairings.thresholds.precision_pct);
    let why = skipped
        .first()
        .and_then(|(_, lines)| lines[0].exclusion.as_ref());
    let skipped = folded("Skipped", &Vec::from_iter(skipped.iter().map(|row| &row.0)));
    section.short_list(rows.iter().filter_map(fault), 3);
    section.list(chain!(
        folded(&within, &same),
        folded("No verdict in the time given", &unclear),
        folded("Neither checked nor timed, for lack of time", &unreached),
        skipped
            .zip(why)
            .map(|(list, why)| format!("{list} (the first: {})", why.note)),
    ));
    section.short_list(run.warnings.iter().map(|w| format!("Warning: {w}")), 3);
    section
}

fn verdict_of(line: &Pairing) -> Option<Verdict> {
    Some(line.change?.verdict)
}

/// Whether `line` times a plain kernel that llama.cpp runs only with `--no-repack`, because it
/// repacks these weights on this CPU.
fn is_bypassed(line: &Pairing, pairings: &Pairings) -> bool {
    let repacks = |other: &Pairing| {
        other.variant == Variant::Repacked
            && (&other.type_name, &other.subject) == (&line.type_name, &line.subject)
            && !other.is_skipped()
    };
    line.variant == Variant::Plain && pairings.lines.iter().any(repacks)
}

/// What a line's row in the table is called.
fn name(line: &Pairing, pairings: &Pairings) -> String {
    let at = units::at_any_batch(line.scenario());
    let what = match line.part() {
        Part::Dense => line.type_name.clone(),
        Part::Experts => format!("{} experts", line.type_name),
        Part::Attention | Part::State => format!("{}{at}", line.subject),
        Part::Decode => format!("real decode{at}"),
        Part::Prompt => format!(
            "pp512{}",
            units::at(Scenario {
                draft: 1,
                ..line.scenario()
            })
        ),
    };
    match line.variant {
        Variant::Repacked => format!("{what} repacked"),
        _ if is_bypassed(line, pairings) => format!("{what} without repacking"),
        _ => what,
    }
}

fn setting(run: &Run) -> String {
    let roof = run.roofs.first();
    let threads = units::threads(", ", roof.and_then(|roof| roof.threads));
    let gbps = roof.map_or(String::new(), |r| {
        format!(", roof {} GB/s{}", figure(r.read_gbps), units::basis(r))
    });
    let build = |peer: &Peer| {
        let version = peer.commit.as_deref().or(peer.version.as_deref());
        let env = peer.env.iter().map(|own| format!(" with {own}")).join("");
        format!(
            "{} {}{env}",
            peer.label,
            version.unwrap_or("of no known commit")
        )
    };
    let (device, builds) = (&run.device.name, run.peers.iter().map(build).join(", "));
    let model = run.model.as_ref().map_or(String::new(), |model| {
        let whose = units::whose_weights(model.weights);
        let is_dense =
            |line: &Pairing| matches!(line.part(), Part::Dense | Part::Decode | Part::Prompt);
        let others = units::when(
            !run.paired_lines().all(is_dense),
            " A part that it lacks is timed on another model's shapes.",
        );
        format!(" Shapes of {}, {whose} weights.{others}", model.name)
    });
    format!("{device}{threads}{gbps}. Builds: {builds}.{model}")
}

fn cell(line: &Pairing) -> String {
    match (&line.exclusion, line.change.zip(line.pct_roof())) {
        (Some(own), _) if own.lacks_memory() => "no memory".into(),
        (Some(own), _) if own.blames_new() => own.status.to_uppercase(),
        (Some(own), _) if own.is_fault() => format!("base {}", own.status),
        (Some(own), _) => own.status.clone(),
        (None, None) => "not reached".into(),
        (None, Some((change, pct_roof))) => {
            let word = match change.verdict {
                Verdict::Same => String::new(),
                verdict => format!(" {}", units::stored_name(verdict)),
            };
            let (pct, margin) = (change.pct, change.margin_pct());
            let [base, new] = [change.base_us, change.new_us].map(duration);
            let last = match line.part() {
                Part::Prompt => {
                    format!("{} tok/s", figure(1e6 * line.draft as f64 / change.new_us))
                }
                _ => format!("{pct_roof:.0}% of roof"),
            };
            format!("{base} to {new}, {pct:+.1} ±{margin:.1}%{word}, {last}")
        }
    }
}

fn fault((name, lines): &Row) -> Option<String> {
    lines.iter().find_map(|line| {
        let own = line.exclusion.as_ref().filter(|_| !line.is_skipped())?;
        let whose = if own.is_new { &line.new } else { &line.base };
        let (batch, status, note) = (line.batch, &own.status, &own.note);
        Some(format!("{name}, batch {batch}: {whose} {status}, {note}"))
    })
}
