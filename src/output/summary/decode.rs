//! Real decode: each build's token, its logits, and where its time goes.

use itertools::Itertools;

use super::token::milliseconds;
use super::{LOSSES_SHOWN, builds, cell, doubt, tensors, titled};
use crate::output::Table;
use crate::output::analysis::{Analysis, DecodedToken, PartTotal};
use crate::output::document::{Detail, Section};
use crate::output::units::{bytes, duration, figure, percent, ratio, share};
use crate::record::{DeviceKind, Profile};

pub fn sections(analysis: &Analysis, detail: Detail) -> Vec<Option<Section>> {
    let full = detail == Detail::Full;
    let logits = logits(analysis).filter(|_| detail > Detail::Short);
    let mut sections = vec![tokens(analysis), builds::pairings(analysis, detail), logits];
    let last = analysis
        .decodes
        .iter()
        .rposition(|token| token.total.is_some());
    for (index, token) in analysis.decodes.iter().enumerate() {
        sections.push(parts(analysis, token).filter(|_| full || Some(index) == last));
        sections.push(tensors::layer_grid(analysis, token.build(), &token.gemvs).filter(|_| full));
    }
    sections
}

/// For each build that has a time, from the last: how far it is from the roof, and why.
pub fn answers(analysis: &Analysis) -> Vec<String> {
    let answer = |token: &DecodedToken| {
        let total = token.total?;
        let mut text = format!(
            "{}: {}, {}% of the roof.",
            token.build(),
            speed(analysis, total.us),
            percent(total.pct_roof())
        );
        let loss = |part: &&PartTotal| {
            let shape = cell(part.dimensions, |size| {
                format!(" {} {size}", part.type_name)
            });
            format!("{}{shape} {}", part.role, duration(part.total.lost_us()))
        };
        if let Some(us) = token.us_with_gemvs_at_roof() {
            let losses = token
                .losses()
                .iter()
                .take(LOSSES_SHOWN)
                .map(loss)
                .join(", ");
            let speed = speed(analysis, us);
            text += &format!(" Largest losses: {losses}. With every GEMV at the roof: {speed}.");
        }
        Some(text)
    };
    analysis.decodes.iter().rev().filter_map(answer).collect()
}

fn speed(analysis: &Analysis, us: f64) -> String {
    let batch = analysis.conditions.batch;
    let step = match batch {
        1 => "a token".into(),
        _ => format!("a batch of {batch}"),
    };
    let rate = figure(analysis.tokens_per_second(us));
    format!("{} ms {step} ({rate} tok/s)", milliseconds(us))
}

fn tokens(analysis: &Analysis) -> Option<Section> {
    let mut timed = analysis.decodes.iter();
    let first = timed.find_map(|token| Some((token.build(), token.total?)))?;
    let mut table = Table::default()
        .left(["build"])
        .right(["ms", "interval", "tok/s", "% roof"])
        .right([format!("vs {}", first.0)])
        .left([""]);
    for token in &analysis.decodes {
        let Some((total, timing)) = token.total.zip(token.row.timing()) else {
            let status = token.row.outcome.status();
            table.push([token.build(), "", "", "", "", "", status]);
            continue;
        };
        let speed = (token.build() != first.0).then_some(first.1.us / total.us);
        let [low, high] = [timing.us_low, timing.us_high].map(milliseconds);
        table.push([
            token.build().into(),
            milliseconds(total.us),
            format!("{low}-{high}"),
            figure(analysis.tokens_per_second(total.us)),
            percent(total.pct_roof()),
            cell(speed, ratio),
            doubt(token.total).unwrap_or_default(),
        ]);
    }
    let mut section = titled(analysis, "The token").with_table(table)?;
    section.text(format!(
        "Timed without tracing. It reads {} of weights and KV cache, which take {} ms at the roof.",
        bytes(first.1.bytes),
        milliseconds(first.1.roof_us)
    ));
    Some(section)
}

pub fn logits(analysis: &Analysis) -> Option<Section> {
    let mut table = Table::default().left(["build"]).right([
        "vs CPU",
        "as a server",
        "vs first",
        "at the end",
        "control",
    ]);
    for token in &analysis.decodes {
        if let Some(check) = token.record.map(|record| record.logits) {
            let figures = [
                check.cpu,
                check.served,
                check.first,
                check.first_at_end,
                Some(check.control),
            ];
            let figures = figures.map(|nmse| cell(nmse, |nmse| format!("{nmse:.2e}")));
            table.push([token.build().to_owned()].into_iter().chain(figures));
        }
    }
    let mut section = Section::new("NMSE of the logits").with_table(table)?;
    section.text("The control is the CPU back end against itself, with noise in every GEMV.");
    let checks = analysis.decodes.iter().filter_map(|token| token.record);
    let checks = checks.filter(|record| record.logits.kv_rows);
    let builds = checks.map(|record| &record.build).join(", ");
    if !builds.is_empty() {
        section.text(format!("As a server, attention used kv_rows in: {builds}."));
    }
    Some(section)
}

pub fn parts(analysis: &Analysis, token: &DecodedToken) -> Option<Section> {
    let (whole, profile) = (token.total?, token.record?.profile.as_ref()?);
    let mut table = Table::default()
        .left(["part", "type"])
        .right(["n", "us each", "us", "at roof", "lost", "% roof", "% token"]);
    for part in &token.parts {
        let total = part.total;
        let of_gemvs = Some(total).filter(|_| part.overhead.is_none());
        let reading = Some(total).filter(|total| total.bytes > 0);
        table.push([
            part.role.into(),
            part.type_name.into(),
            cell(of_gemvs, |total| total.count.to_string()),
            cell(of_gemvs, |total| figure(total.us / total.count as f64)),
            format!("{:.1}", total.us),
            cell(reading, |total| format!("{:.1}", total.roof_us)),
            format!("{:.1}", total.lost_us()),
            cell(reading, |total| percent(total.pct_roof())),
            percent(100.0 * total.us / whole.us),
        ]);
    }
    let mut section = titled(analysis, &format!("Where {}'s token goes", token.build()));
    section.table(table);
    section.text(method(analysis.run.device.kind, profile, whole.us));
    Some(section)
}

fn method(device: DeviceKind, profile: &Profile, token_us: f64) -> String {
    let (steps, tied) = (
        profile.steps,
        share(profile.tied_bytes, profile.weight_bytes),
    );
    let traced = format!(
        "{} ms, {}% of the untraced token",
        milliseconds(profile.traced_us),
        percent(100.0 * profile.traced_us / token_us)
    );
    let fit = match profile.scale {
        1.0 => "host is the rest".into(),
        scale => format!("the parts are scaled by {scale:.3} to add up to it"),
    };
    match device {
        DeviceKind::Cpu => format!(
            "With the eval callback stopping {steps} times, a token took {traced}; {fit}. A GEMV \
             includes quantizing its x."
        ),
        _ => format!(
            "{steps} launches, tied to {tied} of the weight bytes. Each is charged from the end of \
             the one before, or its own start if later, to its own end. Traced, they took \
             {traced}; {fit}."
        ),
    }
}
