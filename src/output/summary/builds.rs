//! Later ggml builds against the first.

use super::titled;
use crate::compare::{Change, Verdict};
use crate::output::Table;
use crate::output::analysis::Analysis;
use crate::output::document::{Detail, Section};
use crate::output::units::{figure, ratio};
use crate::record::Variant;

/// An interval's upper end grows exponentially with noise. From here on it would only be digits.
const WIDEST_PERCENT: f64 = 1000.0;

pub fn build_changes(analysis: &Analysis, detail: Detail) -> Option<Section> {
    let first = analysis.builds.first()?;
    let mut section = titled(analysis, &format!("Builds against {first}"));
    for pair in &analysis.build_changes {
        let label = pair.label;
        let mut table = Table::default()
            .left(["type"])
            .right(["shape".into(), format!("{first} us"), format!("{label} us")])
            .right(["speed", "time", "interval"])
            .left([label]);
        for (type_name, shape, change) in &pair.lines {
            if detail <= Detail::Short && change.verdict == Verdict::Same && shape != "token" {
                continue;
            }
            let [old, new, time, interval, verdict] = change_cells(change);
            let speed = ratio(change.old_us / change.new_us);
            let verdict = if pair.faulty { "FAULTY" } else { &verdict };
            table.push([
                type_name, &**shape, &old, &new, &speed, &time, &interval, verdict,
            ]);
        }
        match pair.variant {
            Variant::Plain => {}
            Variant::Repacked => section.text("Repacked, where each build does so:"),
            Variant::Fused => section.text("Both fused:"),
        }
        section.table(table);
    }
    section.filled()
}

/// The old time, the new, the change, its interval and the verdict.
pub fn change_cells(change: &Change) -> [String; 5] {
    let interval = match change.verdict {
        Verdict::Unclear if change.high >= WIDEST_PERCENT => "too wide".into(),
        _ if change.high >= WIDEST_PERCENT => format!("{:+.1} or more", change.low),
        _ => format!("{:+.1}..{:+.1}", change.low, change.high),
    };
    [
        figure(change.old_us),
        figure(change.new_us),
        format!("{:+.1}%", change.percent()),
        interval,
        change.verdict.name().into(),
    ]
}
