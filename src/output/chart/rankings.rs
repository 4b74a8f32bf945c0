//! The bar charts.

use super::bars::{self, Bar, Group, Ink, at_and_above_roof};
use super::canvas::{Canvas, Chart};
use super::{legend_of, sheet};
use crate::output::analysis::{
    Analysis, Headline, RoleTime, Total, grouped, is_faulty, pj_per_byte,
};
use crate::output::summary::kernels::remark;
use crate::output::summary::token::{milliseconds, tokens_per_second};
use crate::output::summary::{causes, cell, conditions, doubt};
use crate::output::units::{bytes, counted, figure, percent, threads};
use crate::record::Kernel;
use itertools::Itertools;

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
            let fastest = replay
                .fastest(fuses, |_| true)
                .map(|(result, _)| result.kernel);
            let bars = results.iter().filter_map(|result| {
                let total = result.total?;
                let rate = cell(result.tokens_per_second(), |_| {
                    format!("{} tok/s", tokens_per_second(result))
                });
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
            let launches = if fuses {
                "fused launches"
            } else {
                "a launch per tensor"
            };
            groups.push((format!("{}: {launches}", replay.type_name), bars.collect()));
        }
    }
    let title = "The token replay: bare products, without attention or the KV cache";
    against_roof(analysis, title, groups)
}

/// The roles ranked by the time that each build loses on them, from the last, and the best kernels.
pub fn times(analysis: &Analysis) -> Vec<(String, Chart)> {
    let mut roles = RoleTime::all(analysis);
    let mut charts = vec![("best kernel".to_owned(), time(analysis, &roles, None))];
    for (index, &label) in analysis.builds.iter().enumerate() {
        let lost = |role: &RoleTime| role.builds[index].map_or(f64::MIN, |total| total.lost_us());
        roles.sort_by(|a, b| lost(b).total_cmp(&lost(a)));
        charts.push((label.to_owned(), time(analysis, &roles, Some(label))));
    }
    let drawn = charts.into_iter().rev();
    drawn
        .filter_map(|(name, chart)| Some((name, chart?)))
        .collect()
}

/// Each role's first bar is that of the build `leader`, or of the best kernels.
fn time(analysis: &Analysis, roles: &[RoleTime], leader: Option<&str>) -> Option<Chart> {
    // Only a model's tensors add up to a token.
    analysis.coverage.as_ref()?;
    let bar = |label: &str, total: Total, lost: Ink, strong: bool| Bar {
        label: label.into(),
        parts: at_and_above_roof(total, AT_ROOF, lost),
        value: format!(
            "{} ms · {} lost",
            figure(total.us / 1e3),
            figure(total.lost_us() / 1e3)
        ),
        tip: format!(
            "{}, {}% of roof",
            counted(total.count, "tensor"),
            percent(total.pct_roof())
        ),
        strong,
    };
    let mut bars = Vec::new();
    for role in roles {
        let builds = analysis.builds.iter().zip(&role.builds);
        let builds =
            builds.filter_map(|(&label, &total)| Some((Some(label), total?, LOST_BY_GGML)));
        let mut own = Vec::from_iter([(None, role.best, LOST)].into_iter().chain(builds));
        own.sort_by_key(|&(build, ..)| build != leader);
        for (index, (build, total, lost)) in own.into_iter().enumerate() {
            bars.push(match index {
                0 => bar(&role.role, total, lost, !analysis.builds.is_empty()),
                _ => bar(build.unwrap_or("best kernel"), total, lost, false),
            });
        }
    }
    let unit = "ms, summed over the measured tensors";
    let canvas = sheet(analysis, "Where a token's time goes");
    bars::draw(canvas, unit, vec![(String::new(), bars)], None)
}

pub fn energy(analysis: &Analysis) -> Option<Chart> {
    let metered = grouped(causes::metered(analysis), |(shape, row)| {
        format!("{} {shape}", row.type_name)
    });
    let groups = metered.into_iter().map(|(heading, rows)| {
        let bars = rows.into_iter().filter_map(|(_, row)| {
            let (energy, pj) = (row.timing()?.energy?, pj_per_byte(row)?);
            let idle = pj * (energy.idle_watts / energy.watts).min(1.0);
            let value = format!("{} pJ/byte · {} W", figure(pj), figure(energy.watts));
            let kernel = analysis.kernel(row)?;
            let mut bar = kernel_bar(kernel, is_faulty(analysis.run, kernel), pj - idle, value);
            bar.parts.insert(0, (Ink::Grey("idle power"), idle));
            Some(bar)
        });
        (heading, bars.collect())
    });
    let unit = "pJ per weight byte, whole card";
    let canvas = sheet(analysis, "Energy for each byte read");
    bars::draw(canvas, unit, groups.collect(), None)
}

/// The readers, for a run that measured nothing else.
pub fn roof(analysis: &Analysis) -> Option<Chart> {
    let run = Some(analysis.run).filter(|run| run.command == "roof")?;
    let groups = run.roofs.iter().map(|roof| {
        let bars = roof.readers.iter().map(|reader| {
            let [low, high] = [reader.gbps_low, reader.gbps_high].map(figure);
            Bar {
                label: reader.name.clone(),
                parts: vec![(Ink::Colour(0, "streaming read"), reader.gbps)],
                value: format!("{} GB/s", figure(reader.gbps)),
                tip: format!("{low} to {high} GB/s"),
                strong: reader.gbps == roof.read_gbps,
            }
        });
        (threads("", roof.threads), bars.collect())
    });
    let pin = run
        .device
        .pin_gbps
        .map(|pin| (pin, format!("pin rate, {} GB/s", figure(pin))));
    let canvas = Canvas::new("The roof is the fastest reader", &run.device.name);
    bars::draw(canvas, "GB/s", groups.collect(), pin)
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
    let rate = match analysis.roof_range() {
        Some((low, high)) => format!(", {} to {} GB/s", figure(low), figure(high)),
        None => cell(analysis.roof(), |roof| {
            format!(", {} GB/s", figure(roof.read_gbps))
        }),
    };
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
    parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .join(" · ")
}
