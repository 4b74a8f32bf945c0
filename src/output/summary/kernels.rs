//! Kernel against kernel, and type against type.

use super::{doubt, has_room, titled, versus};
use crate::output::Table;
use crate::output::analysis::{Analysis, Ladder, LadderRow, nested};
use crate::output::document::{Detail, Section};
use crate::output::units::{bytes, counted, figure, percent, ratio};
use itertools::{Itertools, chain};

pub fn ladder(analysis: &Analysis, detail: Detail) -> Option<Section> {
    let speed = |rung: &LadderRow| {
        rung.cold
            .filter(|_| !rung.faulty)
            .map(|t| (t.count, t.gbps()))
    };
    let all = nested(&analysis.ladders, |own| &own.rungs);
    let shown = all.into_iter().filter(|(ladder, rung)| {
        let mut alike = (ladder.rungs.iter()).filter(|r| r.kernel.origin == rung.kernel.origin);
        has_room(rung.kernel, detail) || alike.all(|other| speed(other) <= speed(rung))
    });
    let table = Table::of(shown)
        .group("type", |(ladder, _)| ladder.type_name.into())
        .left("kernel", |(_, rung)| Some(&rung.kernel.name))
        .right("GB/s", |(_, rung)| Some(figure(rung.cold?.gbps())))
        .right("% roof", |(_, rung)| Some(percent(rung.cold?.pct_roof())))
        .right("gain", |(_, rung)| rung.gain.map(ratio))
        .across(versus(analysis), |(_, rung), n| rung.versus[n].map(ratio))
        .right("hot GB/s", |(_, rung)| Some(figure(rung.hot?.gbps())))
        .left("", |(ladder, rung)| Some(remark(ladder, rung)));
    let mut section = titled(analysis, "Ladder").with_table(table)?;
    section.text("Gain is the speed against the first kernel that ran.");
    Some(section)
}

/// What a reader must know before trusting a rung's figures.
pub fn remark(ladder: &Ladder, rung: &LadderRow) -> String {
    let partial = rung.cold.filter(|total| total.count < ladder.tensors);
    let mut remarks = chain!(
        rung.best.then(|| "best".into()),
        rung.faulty.then(|| "FAULTY".into()),
        rung.kernel
            .converts_to
            .as_ref()
            .map(|to| format!("{to} bytes")),
        doubt(rung.cold),
        partial.map(|total| format!("{}/{} tensors", total.count, ladder.tensors)),
    );
    remarks.join(", ")
}

pub fn type_ranking(analysis: &Analysis) -> Option<Section> {
    let entries = &analysis.type_ranking;
    let [(winner, won), (second, next), ..] = entries[..] else {
        return None;
    };
    let table = Table::of(entries)
        .left("type", |(name, _)| Some(name))
        .right("bytes", |(_, total)| Some(bytes(total.bytes)))
        .right("us", |(_, total)| Some(figure(total.us)))
        .right("% roof", |(_, total)| Some(percent(total.pct_roof())))
        .right("time", |(_, total)| Some(ratio(total.us / won.us)));
    let mut section = titled(analysis, "Types on the same weights").with_table(table)?;
    let verdict = match next.us - won.us > won.margin_us + next.margin_us {
        true => format!("{winner} wins: it"),
        false => format!("Too close to call within the noise: {winner}"),
    };
    section.text(format!(
        "{verdict} takes {:.1}% less time than {second}, over the {} timed in every type, each under its best kernel.",
        100.0 * (1.0 - won.us / next.us),
        counted(won.count, "tensor"),
    ));
    Some(section)
}

pub fn ideas(analysis: &Analysis) -> Option<Section> {
    let kernels = analysis.run.kernels.iter();
    let mut section = Section::new("What each kernel does");
    section.list(kernels.map(|kernel| format!("{}: {}", kernel.name, kernel.about)));
    section.filled().filter(|_| !analysis.ladders.is_empty())
}
