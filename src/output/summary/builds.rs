//! Compares later ggml builds with the first build, and likewise the user's kernels with their baseline.

use super::titled;
use crate::output::Table;
use crate::output::analysis::{Analysis, is_faulty};
use crate::output::document::{Detail, Section};
use crate::output::units::{counted, figure, stored_name};
use crate::record::{Change, Kernel, Pairing, Variant, Verdict};
use crate::support::grouped;

/// An interval's upper end grows exponentially with noise. From this value on, it is not worth printing.
const WIDEST_PERCENT: f64 = 1000.0;

pub fn pairings(analysis: &Analysis, detail: Detail) -> Option<Section> {
    let (run, at) = (analysis.run, analysis.conditions);
    let lines = run.paired_lines();
    let lines = lines.filter(|line| (line.batch, line.threads) == (at.batch, at.threads));
    let lines = lines.filter(|line| line.kv.is_none() || line.scenario() == at.scenario());
    let lines =
        lines.filter_map(|line| Some((run.kernel(&line.base)?, run.kernel(&line.new)?, line)));
    let by_baseline = grouped(lines, |(base, ..)| &base.name);
    let label = |kernel: &Kernel| kernel.build.as_ref().unwrap_or(&kernel.name).clone();
    let first = by_baseline.first()?.1[0].0;
    let what = first.build.as_ref().map_or("Kernels", |_| "Builds");
    let mut section = titled(analysis, &format!("{what} against {}", label(first)));
    let faulty = Vec::from_iter(run.kernels.iter().filter(|kernel| is_faulty(run, kernel)));
    let mut hidden = 0;
    for (_, lines) in by_baseline {
        let base = lines[0].0;
        let (same, shown): (Vec<_>, Vec<_>) = lines.into_iter().partition(|(.., line)| {
            detail <= Detail::Short && line.subject.contains('x') && verdict(line) == "same"
        });
        hidden += same.len();
        match base.variant {
            _ if shown.is_empty() => {}
            Variant::Repacked if base.build.is_some() => section.text("On repacked weights:"),
            Variant::Fused => section.text("With fused launches:"),
            _ => {}
        }
        let table = Table::of(shown)
            .left("", |(_, new, _)| Some(label(new)))
            .left("type", |(.., line)| Some(&line.type_name))
            .right("shape", |(.., line)| Some(&line.subject));
        let table = with_change(table, [&label(base), "new"], |(.., line)| line.change);
        section.table(table.left("verdict", |(_, new, line)| {
            let is_faulty =
                line.change.is_some() && (faulty.contains(&base) || faulty.contains(&new));
            Some(if is_faulty { "FAULTY" } else { verdict(line) })
        }));
    }
    if hidden > 0 {
        section.text(format!(
            "Not shown: {} with no change.",
            counted(hidden, "comparison")
        ));
    }
    section.filled()
}

/// A line's verdict, or the reason that it has none.
pub fn verdict(line: &Pairing) -> &str {
    let reason = line
        .exclusion
        .as_ref()
        .map_or("not reached", |own| &own.status);
    line.change.map_or(reason, |own| stored_name(own.verdict))
}

/// Adds columns for the two sides' times, and for the change of the time with its interval.
pub fn with_change<T: Copy>(
    table: Table<T>,
    [base, new]: [&str; 2],
    change: impl Fn(T) -> Option<Change>,
) -> Table<T> {
    table
        .right(&format!("{base} us"), |own| {
            Some(figure(change(own)?.base_us))
        })
        .right(&format!("{new} us"), |own| {
            Some(figure(change(own)?.new_us))
        })
        .right("change", |own| Some(format!("{:+.1}%", change(own)?.pct)))
        .right("interval", |own| change(own).map(interval))
}

fn interval(change: Change) -> String {
    match change.verdict {
        Verdict::Unclear if change.pct_high >= WIDEST_PERCENT => "too wide".into(),
        _ if change.pct_high >= WIDEST_PERCENT => format!("{:+.1} or more", change.pct_low),
        _ => format!("{:+.1}..{:+.1}", change.pct_low, change.pct_high),
    }
}
