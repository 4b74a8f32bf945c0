//! Kernel against kernel, thread count against thread count, and type against type.

use super::{cell, doubt, has_room, titled, versus_cells, versus_headings};
use crate::output::Table;
use crate::output::analysis::{Analysis, Ladder, LadderRow, ThreadSweep, distinct};
use crate::output::document::{Detail, Section};
use crate::output::units::{bytes, counted, figure, percent, ratio, when};
use itertools::{Itertools, chain};

/// From this % of the roof up, a kernel that more threads do not help is held by the memory.
const AT_THE_ROOF: f64 = 80.0;

pub fn ladder(analysis: &Analysis, detail: Detail) -> Option<Section> {
    let mut table = Table::default()
        .left(["type", "kernel"])
        .right(["GB/s", "% roof", "gain"])
        .right(versus_headings(analysis))
        .right(["hot GB/s"])
        .left([""]);
    for ladder in &analysis.ladders {
        let speed = |rung: &LadderRow| {
            rung.cold
                .filter(|_| !rung.faulty)
                .map(|t| (t.count, t.gbps()))
        };
        let shown = ladder.rungs.iter().filter(|rung| {
            let mut alike = (ladder.rungs.iter()).filter(|r| r.kernel.origin == rung.kernel.origin);
            has_room(rung.kernel, detail) || alike.all(|other| speed(other) <= speed(rung))
        });
        for (index, rung) in shown.enumerate() {
            let cells = [
                when(index == 0, ladder.type_name).into(),
                rung.kernel.name.clone(),
                cell(rung.cold, |total| figure(total.gbps())),
                cell(rung.cold, |total| percent(total.pct_roof())),
                cell(rung.gain, ratio),
            ];
            let hot = cell(rung.hot, |total| figure(total.gbps()));
            let last = [hot, remark(ladder, rung)];
            table.push(chain!(cells, versus_cells(&rung.versus), last));
        }
    }
    let mut section = titled(analysis, "Ladder");
    section.table(table);
    let baselines = analysis.ladders.iter().filter_map(|ladder| ladder.baseline);
    match distinct(baselines.map(|kernel| &kernel.name))[..] {
        [] => {}
        [name] => section.text(format!("Total bytes over total time; gain is over {name}.")),
        _ => section.text("Total bytes over total time; gain is over each type's first kernel."),
    }
    section.filled()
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

pub fn sweep(analysis: &Analysis) -> Option<Section> {
    let mut table = Table::default()
        .left(["type"])
        .right(["threads"])
        .left(["best kernel"])
        .right(["GB/s", "roof GB/s", "% roof", "scaling"]);
    for sweep in &analysis.sweeps {
        for (index, step) in sweep.steps.iter().enumerate() {
            let total = step.total;
            table.push([
                when(index == 0, sweep.type_name).into(),
                step.threads.to_string(),
                step.kernel.name.clone(),
                figure(total.gbps()),
                figure(total.roof_gbps()),
                percent(total.pct_roof()),
                ratio(total.gbps() / sweep.steps[0].total.gbps()),
            ]);
        }
    }
    let what = when(analysis.sweeps.first()?.of_token, " token replay");
    let batch = cell(analysis.named_batch(), |batch| format!("batch {batch}, "));
    let weights = when(analysis.is_generated(), ", generated weights");
    let mut section = Section::new(format!("Threads ({batch}cold{what}{weights})"));
    section.table(table);
    section.with_list(analysis.sweeps.iter().map(sweep_verdict))
}

fn sweep_verdict(sweep: &ThreadSweep) -> String {
    let name = sweep.type_name;
    let last = &sweep.steps[sweep.steps.len() - 1];
    let at_the_roof = last.total.pct_roof() >= AT_THE_ROOF;
    let Some(knee) = sweep.knee() else {
        let cause = match at_the_roof {
            true => "and is near the roof of that many threads",
            false => "so the cores are the limit throughout",
        };
        return format!("{name}: the last step still gains, {cause}.");
    };
    let cause = match at_the_roof {
        true => "memory is the limit",
        false => "more of them do not help, though the roof is not reached",
    };
    format!(
        "{name}: the cores stop being the limit at {}; from there {cause}.",
        counted(knee.threads, "thread")
    )
}

pub fn type_ranking(analysis: &Analysis) -> Option<Section> {
    let entries = &analysis.type_ranking;
    let [(winner, won), (second, next), ..] = entries[..] else {
        return None;
    };
    let mut table = Table::default()
        .left(["type"])
        .right(["bytes", "us", "% roof", "time"]);
    for (name, total) in entries {
        table.push([
            *name,
            &bytes(total.bytes),
            &figure(total.us),
            &percent(total.pct_roof()),
            &ratio(total.us / won.us),
        ]);
    }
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
