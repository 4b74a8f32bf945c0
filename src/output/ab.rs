//! The verdict of `ab`, and its table for a pull request.

use std::collections::BTreeSet;

use itertools::{Itertools, chain};

use super::Table;
use super::document::Section;
use super::units::{self, counted, figure, some_of};
use crate::record::{Answer, Exclusion, Pairing, Pairings, Peer, Run, Variant, Verdict};
use crate::support::{UNBUILT, distinct, grouped};

/// With no more rows than this, those that did not change are shown too.
const FEW_ROWS: usize = 4;

/// Rows with no verdict stand in the table only as long as it has fewer than this.
const MOST_ROWS: usize = 14;

/// The lines of one type and variant, by batch.
type Row<'a> = (String, Vec<&'a Pairing>);

pub fn summary(run: &Run, pairings: &Pairings) -> Section {
    let mut section = Section::new(verdict(pairings));
    section.text(setting(run));
    let rows = grouped(&pairings.lines, |line| name(line));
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
        if rows.len() <= FEW_ROWS || lines.iter().any(has_news) || lines[0].subject == "decode" {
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
        section.table(table(&shown, pairings));
        section.text(
            "Each cell has the change in time, half its 99% interval, and the new build's % of the \
             roof. A verdict of faster or slower allows for the number of lines.",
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

fn name(line: &Pairing) -> String {
    match line.variant {
        _ if line.subject == "decode" => "real decode".into(),
        Variant::Repacked => format!("{} repacked", line.type_name),
        _ => line.type_name.clone(),
    }
}

fn verdict(pairings: &Pairings) -> String {
    let compared = Vec::from_iter(pairings.lines.iter().filter(|line| !line.is_skipped()));
    let those = |is: &dyn Fn(&Pairing) -> bool| {
        Vec::from_iter(compared.iter().copied().filter(|line| is(line)))
    };
    let names = |lines: &[&Pairing]| some_of(&distinct(lines.iter().map(|line| name(line))), 3);
    let moved = |verdict: Verdict| {
        let lines = those(&|line| verdict_of(line) == Some(verdict));
        let changes = lines.iter().filter_map(|line| Some(line.change?.pct));
        let most = changes.max_by(|a, b| a.abs().total_cmp(&b.abs()))?;
        let bound = if lines.len() > 1 { "up to " } else { "" };
        let (word, names) = (units::stored_name(verdict), names(&lines));
        Some(format!("{word} in {names} ({bound}{most:+.1}% time)"))
    };
    let excluded = |what: &str, is_fault: bool, is_unbuilt: bool| {
        let is = |own: &Exclusion| {
            own.is_new && (own.is_fault(), own.note.contains(UNBUILT)) == (is_fault, is_unbuilt)
        };
        let lines = those(&|line| line.exclusion.as_ref().is_some_and(is));
        (!lines.is_empty()).then(|| format!("{what} {}", names(&lines)))
    };
    let open = those(&|line| line.answer(pairings.thresholds) == Answer::CannotTell).len();
    let of_all = counted(compared.len(), "line");
    let findings = Vec::from_iter(chain!(
        excluded("wrong in", true, false),
        excluded("only the base runs", false, false),
        excluded("qgemv could not check", false, true),
        moved(Verdict::Slower),
        moved(Verdict::Faster),
        (open > 0).then(|| format!("no verdict on {open} of {of_all}")),
    ));
    let limit = pairings.thresholds.fail_slower_pct;
    let answer = match pairings.answer() {
        Some(Answer::Regression) => "Regression".into(),
        Some(Answer::NoRegression) if limit > 0.0 => format!("No regression beyond {limit}%"),
        Some(Answer::NoRegression) => "No regression".into(),
        Some(Answer::CannotTell) => "Could not tell".into(),
        None => return "Nothing could be compared".into(),
    };
    match findings.is_empty() {
        true => format!("{answer}: right, and no change in {of_all}"),
        false => format!("{answer}: {}", findings.join("; ")),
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
        format!("{} {}", peer.label, version.unwrap_or("of no known commit"))
    };
    let (device, builds) = (&run.device.name, run.peers.iter().map(build).join(", "));
    let model = run.model.as_ref().map_or(String::new(), |model| {
        let whose = units::whose_weights(model.weights);
        format!(" Shapes of {}, {whose} weights.", model.name)
    });
    format!("{device}{threads}{gbps}. Builds: {builds}.{model}")
}

fn table(rows: &[&Row], pairings: &Pairings) -> Table {
    let batches = BTreeSet::from_iter(pairings.lines.iter().map(|line| line.batch));
    let headings = batches.iter().map(|batch| format!("batch {batch}"));
    let mut table = Table::default().left(["type"]).right(headings);
    for (name, lines) in rows {
        let at = |&batch: &usize| lines.iter().find(|line| line.batch == batch);
        let cells = batches.iter().map(at);
        let cells = cells.map(|line| line.map_or(String::new(), |line| cell(line)));
        table.push(chain([name.clone()], cells));
    }
    table
}

fn cell(line: &Pairing) -> String {
    match (&line.exclusion, line.change.zip(line.pct_roof())) {
        (Some(own), _) if own.is_fault() && own.is_new => own.status.to_uppercase(),
        (Some(own), _) if own.is_fault() => format!("base {}", own.status),
        (Some(own), _) => own.status.clone(),
        (None, None) => "not reached".into(),
        (None, Some((change, pct_roof))) => {
            let word = match change.verdict {
                Verdict::Same => String::new(),
                verdict => format!(" {}", units::stored_name(verdict)),
            };
            let (pct, margin) = (change.pct, change.margin_pct());
            format!("{pct:+.1} ±{margin:.1}%{word}, {pct_roof:.0}%")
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
