//! The bar charts.

use super::bars::{self, Bar, Group, Ink, at_and_above_roof};
use super::canvas::{Canvas, Chart};
use super::{legend_of, sheet};
use crate::output::analysis::{Analysis, BEST_KERNEL, Headline, Timings, Total, grouped};
use crate::output::summary::kernels::remark;
use crate::output::summary::token::tokens_per_second;
use crate::output::summary::{cell, conditions, doubt};
use crate::output::units::{bytes, counted, figure, milliseconds, percent, when};
use crate::record::Kernel;
use itertools::{Itertools, chain};

const AT_ROOF: Ink = Ink::Grey("time at the roof");
const LOST: Ink = Ink::Colour(0, "lost above it, best kernel");
const LOST_BY_GGML: Ink = Ink::Colour(1, "lost above it, llama.cpp");

pub fn ladder(analysis: &Analysis) -> Option<Chart> {
    let groups = analysis.ladders.iter().map(|ladder| {
        let bars = ladder.rungs.iter().filter_map(|rung| {
            let total = rung.cold?;
            let value = joined([rate(total), remark(ladder, rung)]);
            Some(Bar {
                strong: rung.best,
                ..kernel_bar(rung.kernel, rung.faulty, total.pct_roof(), value)
            })
        });
        let (tensors, size) = (counted(ladder.tensors, "tensor"), bytes(ladder.bytes));
        let heading = format!("{}: {tensors}, {size}", ladder.type_name);
        (heading, bars.collect())
    });
    against_roof(analysis, "The ladder against the roof", groups.collect())
}

pub fn token(analysis: &Analysis) -> Option<Chart> {
    let mut groups = Vec::new();
    for replay in &analysis.replays {
        for (fuses, results) in grouped(&replay.results, |result| result.kernel.fuses()) {
            // Each fused rung does more work than the one before it, so only an unfused kernel can win.
            let fastest = replay.fastest(false, |_| true).map(|own| own.0.kernel);
            let bars = results.iter().filter_map(|result| {
                let total = result.total?;
                let rate = cell(tokens_per_second(result), |rate| rate + " tok/s");
                let value = joined([
                    format!("{}%", percent(total.pct_roof())),
                    format!("{} ms", milliseconds(total.us)),
                    rate,
                    doubt(result.total).unwrap_or_default(),
                ]);
                let bar = kernel_bar(result.kernel, result.faulty, total.pct_roof(), value);
                Some(Bar {
                    strong: fastest == Some(result.kernel),
                    ..bar
                })
            });
            let heading = replay.type_name.to_owned() + when(fuses, ", with fused launches");
            groups.push((heading, bars.collect()));
        }
    }
    against_roof(analysis, "The token replay against the roof", groups)
}

/// Ranks the roles of a model's tensors by the time that the summary's kernel loses on them. Each
/// role also has bars for the best kernels and the other builds, if they ran all of its tensors.
pub fn time(analysis: &Analysis) -> Option<Chart> {
    analysis.coverage.as_ref()?;
    let (whose, shapes) = analysis.focus();
    let build = |&label| (label, analysis.cold.build(label), LOST_BY_GGML);
    let builds = analysis.builds.iter().map(build);
    let ours = analysis.rows_of(&analysis.shapes).into_iter();
    let ours = ours.filter(|row| analysis.kernel(row).is_some_and(|own| own.build.is_none()));
    let mut others = Vec::from_iter(builds.chain([(BEST_KERNEL, Timings::of(ours), LOST)]));
    let ink = [LOST, LOST_BY_GGML][usize::from(analysis.builds.contains(&whose))];
    others.retain(|own| own.0 != whose);
    let bar = |label: &str, total: Total, lost: Ink| Bar {
        label: label.into(),
        parts: at_and_above_roof(total, AT_ROOF, lost),
        value: format!(
            "{} ms · {} lost",
            figure(total.us / 1e3),
            figure(total.lost_us() / 1e3)
        ),
        tip: format!("{}% of roof", percent(total.pct_roof())),
        strong: false,
    };
    let roles = grouped(analysis.rows_of(shapes), |row| analysis.role(row)).into_iter();
    let roles =
        roles.filter_map(|(role, rows)| Some((role, Total::of(rows.clone())?, Timings::of(rows))));
    let ranked = roles.sorted_by(|a, b| b.1.lost_us().total_cmp(&a.1.lost_us()));
    let groups = ranked.map(|(role, total, timings)| {
        let beside = others.iter().filter_map(|(label, theirs, ink)| {
            let same = Total::of(timings.shared(theirs).1).filter(|own| own.count == total.count);
            Some(bar(label, same?, *ink))
        });
        (role, chain([bar(whose, total, ink)], beside).collect())
    });
    let canvas = sheet(analysis, "Where a token's time goes");
    bars::draw(
        canvas,
        "ms, summed over the measured tensors",
        groups.collect(),
        None,
    )
}

/// Several runs, each against its own roof.
pub fn devices(analyses: &[Analysis]) -> Option<Chart> {
    let mut groups = Vec::new();
    for analysis in analyses {
        for headline in Headline::all(analysis) {
            let bars = headline.entries.iter().map(|entry| {
                let total = entry.total;
                let value = format!("{} of {}", rate(total), figure(total.roof_gbps()));
                kernel_bar(entry.kernel, false, total.pct_roof(), value)
            });
            let (name, subject) = (&analysis.name, headline.subject(analysis));
            let heading = format!("{name}: {subject} ({})", conditions(analysis));
            groups.push((heading, bars.collect()));
        }
    }
    let canvas = Canvas::new("Side by side", "Each run against the roof that it measured");
    let roof = Some((100.0, "roof".into()));
    bars::draw(canvas, "% of the run's own roof", groups, roof)
}

fn against_roof(analysis: &Analysis, title: &str, groups: Vec<Group>) -> Option<Chart> {
    let steady = analysis.roof().filter(|_| analysis.roof_range().is_none());
    let rate = cell(steady, |roof| format!(", {} GB/s", figure(roof.read_gbps)));
    let roof = Some((100.0, format!("roof{rate}")));
    bars::draw(sheet(analysis, title), "% of roof", groups, roof)
}

fn kernel_bar(kernel: &Kernel, faulty: bool, length: f64, value: String) -> Bar {
    let (colour, name) = legend_of(kernel.origin);
    let ink = if faulty {
        Ink::Faulty
    } else {
        Ink::Colour(colour, name)
    };
    Bar {
        label: kernel.name.clone(),
        parts: vec![(ink, length)],
        value,
        tip: kernel.about.clone(),
        strong: false,
    }
}

fn rate(total: Total) -> String {
    let (share, gbps) = (percent(total.pct_roof()), figure(total.gbps()));
    format!("{share}% · {gbps} GB/s")
}

fn joined(parts: impl IntoIterator<Item = String>) -> String {
    (parts.into_iter().filter(|own| !own.is_empty())).join(" · ")
}
