//! Real decode: each build's token, its logits, and where its time goes.

use itertools::{Itertools, chain};

use super::{LOSSES_SHOWN, builds, doubt, tensors, titled};
use crate::output::Table;
use crate::output::analysis::{Analysis, DecodedToken, PartTotal, Total};
use crate::output::document::{Detail, Section};
use crate::output::units::{
    self, bytes, duration, figure, milliseconds, percent, ratio, share, when, with_depth,
};
use crate::record::{Agreement, DeviceKind, LogitsCheck, Profile, UNTOLD};

/// The part `other` is broken down by operation if it takes at least this fraction of a token.
const LARGE: f64 = 0.03;

pub fn sections(analysis: &Analysis, detail: Detail) -> Vec<Option<Section>> {
    let full = detail == Detail::Full;
    let mut sections = vec![logits(analysis).filter(|_| detail > Detail::Short)];
    sections.extend(
        analysis
            .each_scenario()
            .skip(1)
            .filter(|_| full)
            .map(logits),
    );
    let last = (analysis.decodes.iter()).rposition(|own| own.total.is_some());
    for (index, token) in analysis.decodes.iter().enumerate() {
        sections.push(parts(analysis, token).filter(|_| full || Some(index) == last));
        sections.push(tensors::layer_grid(analysis, token.build(), &token.gemvs).filter(|_| full));
    }
    sections
}

/// Says for each build that has a time, last first, how far it is from the roof and why.
pub fn answers(analysis: &Analysis) -> Vec<String> {
    let answer = |token: &DecodedToken| {
        if token.row.outcome.note().starts_with(UNTOLD) {
            return Some(format!("{}: {}.", token.build(), token.row.outcome.note()));
        }
        let total = token.total?;
        let (build, pct) = (token.build(), percent(total.pct_roof()));
        let own = speed(analysis, total.us) + &units::at(analysis.conditions.scenario());
        let mut text = format!("{build} takes {own}, which is {pct}% of the roof.");
        if let Some(us) = token.us_with_gemvs_at_roof() {
            let parts = token.losses().take(LOSSES_SHOWN);
            let losses = parts.map(PartTotal::loss).join(", ");
            text += &format!(" Against the roof it loses {losses}. With every GEMV at the roof");
            text += &format!(" it would take {}.", speed(analysis, us));
        }
        Some(text + when(total.is_busy(), super::BUSY))
    };
    analysis.decodes.iter().rev().filter_map(answer).collect()
}

fn speed(analysis: &Analysis, us: f64) -> String {
    let step = match (analysis.conditions.batch, analysis.conditions.draft) {
        (1, 1) => "a token".into(),
        (batch, 1) => format!("a batch of {batch}"),
        (batch, draft) => format!("a step of {} tokens", batch * draft),
    };
    let rate = figure(analysis.tokens_per_second(us));
    format!("{} ms {step} ({rate} tok/s)", milliseconds(us))
}

/// Every build's token, or its step in each scenario if the run has several.
pub fn tokens(analysis: &Analysis) -> Option<Section> {
    let all = analysis.all_decodes();
    let (first, whole) = (all.clone()).find_map(|(_, own)| Some((own.build(), own.total?)))?;
    let is_sweep = !analysis.larger.is_empty();
    let pair = |token: &DecodedToken| {
        let key = (first, token.build(), token.row.conditions.scenario());
        let mut lines = analysis.run.paired_lines();
        lines.find(|line| (&*line.base, &*line.new, line.scenario()) == key)
    };
    let name = |at: &Analysis| when(is_sweep, &with_depth(at.conditions.scenario())).to_owned();
    let rate = |at: &Analysis, own: Total| figure(at.tokens_per_second(own.us));
    let cost = |own| Some(format!("{:.2}", analysis.step_cost(own)?));
    let versus = |at: &Analysis, own: &DecodedToken| {
        let Some(change) = pair(own).and_then(|line| line.change) else {
            let speed = at.decoded(first)?.us / own.total?.us;
            return (own.build() != first).then(|| ratio(speed));
        };
        let speed = change.base_us / change.new_us;
        Some(format!("{speed:.2}x ±{:.1}%", change.margin_pct() * speed))
    };
    let remark = |own: &DecodedToken| match (own.total, pair(own).map(builds::verdict)) {
        (None, _) => own.row.outcome.status().into(),
        _ if own.is_disturbed() => "busy".into(),
        (total, verdict) => chain(verdict, doubt(total).as_deref()).join(", "),
    };
    let table = Table::of(all.clone())
        .group("at", |(at, _)| name(at))
        .left("build", |(_, own)| Some(own.build()))
        .right("ms", |(_, own)| Some(milliseconds(own.total?.us)))
        .right("tok/s", |(at, own)| Some(rate(at, own.total?)))
        .right("% roof", |(_, own)| Some(percent(own.total?.pct_roof())))
        .right("in tokens", |(_, own)| cost(own))
        .right(&format!("vs {first}"), |(at, own)| versus(at, own))
        .left("", |(_, own)| Some(remark(own)));
    let section = match is_sweep {
        true => Section::new("A step of real decode in each scenario"),
        false => titled(analysis, "The token"),
    };
    let mut section = section.with_table(table)?;
    section.text(format!(
        "The first row reads {} of weights, KV cache and recurrent state, which take {} ms at the roof.",
        bytes(whole.bytes),
        milliseconds(whole.roof_us)
    ));
    if (all.clone()).any(|(_, own)| cost(own).is_some()) {
        section.text(
            "\"In tokens\" is what a step costs in steps without a draft, of the same build and batch. Speculation \
             pays if a step yields more tokens than that. tok/s counts every token of a draft.",
        );
    }
    Some(section)
}

pub fn logits(analysis: &Analysis) -> Option<Section> {
    type Line = (&'static str, fn(LogitsCheck) -> Option<String>);
    fn small(value: f64) -> String {
        format!("{value:.2e}")
    }
    fn top1(own: Agreement) -> String {
        format!("{:.0}%", 100.0 * own.top1)
    }
    const LINES: [Line; 12] = [
        ("NMSE of the control", |own| Some(small(own.control))),
        ("NMSE vs CPU", |own| own.cpu.map(small)),
        ("NMSE after a rollback", |own| own.rolled_back.map(small)),
        ("NMSE as a server", |own| own.served.map(small)),
        ("NMSE vs node by node", |own| own.vetted.map(small)),
        ("NMSE vs first build", |own| own.first.map(small)),
        ("NMSE vs first, at the end", |own| {
            own.first_at_end.map(small)
        }),
        ("KL divergence vs CPU", |own| Some(small(own.with_cpu?.kl))),
        ("KL divergence vs first", |own| {
            Some(small(own.with_first?.kl))
        }),
        ("same top token as CPU", |own| own.with_cpu.map(top1)),
        ("same top token as first", |own| own.with_first.map(top1)),
        ("nodes compared with f64", |own| {
            own.vetted.map(|_| own.vetted_nodes.to_string())
        }),
    ];
    let checks = analysis.decodes.iter().filter_map(|token| token.record);
    let known =
        (LINES.iter()).filter(|(_, show)| checks.clone().any(|own| show(own.logits).is_some()));
    let builds = checks.clone().map(|own| (own.logits, &own.build));
    let table = Table::of(known).left("", |(name, _)| Some(name));
    let table = table.across(builds, |(_, show), logits| show(logits));
    let mut section = titled(analysis, "The logits").with_table(table)?;
    section.text("The control shows how far rounding alone moves this model's logits.");
    let checks = checks.filter(|record| record.logits.kv_rows);
    let builds = checks.map(|record| &record.build).join(", ");
    if !builds.is_empty() {
        section.text(format!("In the check as a server, attention read the shared cache through kv_rows in: {builds}."));
    }
    Some(section)
}

pub fn parts(analysis: &Analysis, token: &DecodedToken) -> Option<Section> {
    let (whole, profile) = (token.total?, token.record?.profile.as_ref()?);
    token.parts.first()?;
    let tenths = |us: f64| Some(format!("{us:.1}"));
    let count = |part: &PartTotal| part.overhead.is_none().then_some(part.total.count);
    let reading = |part: &PartTotal| Some(part.total).filter(|total| total.bytes > 0);
    let table = Table::of(&token.parts)
        .left("part", |part| Some(part.role))
        .left("type", |part| Some(part.type_name))
        .right("n", count)
        .right("us each", |part| {
            Some(figure(part.total.us / count(part)? as f64))
        })
        .right("us", |part| tenths(part.total.us))
        .right("at roof", |part| tenths(reading(part)?.roof_us))
        .right("lost", |part| tenths(part.total.lost_us()))
        .right("% roof", |part| Some(percent(reading(part)?.pct_roof())))
        .right("% token", |part| tenths(100.0 * part.total.us / whole.us));
    let mut section = titled(analysis, &format!("Where {}'s token goes", token.build()));
    section.table(table);
    section.text(method(analysis.run.device.kind, profile, whole.us));
    let is_patched = profile.operations.iter().any(|own| own.patched);
    let listed = (profile.operations.iter())
        .filter(|own| !own.patched && (is_patched || own.part == "other"));
    let sum: f64 = listed.clone().map(|own| own.us).sum();
    let table = Table::of(listed)
        .left("operation", |own| Some(&own.name))
        .left("part", |own| is_patched.then_some(&own.part))
        .right("n", |own| Some(own.steps))
        .right("us", |own| tenths(own.us))
        .right("% token", |own| tenths(100.0 * own.us / whole.us));
    let what = match is_patched {
        true => "The patch leaves to llama.cpp",
        false => "The part \"other\" is",
    };
    if is_patched && sum == 0.0 {
        section.text("The patch leaves no launch to llama.cpp.");
    } else if is_patched || sum >= LARGE * whole.us {
        section.text(format!("{what} {}, by operation:", duration(sum)));
        section.table(table);
    }
    Some(section)
}

fn method(device: DeviceKind, profile: &Profile, token_us: f64) -> String {
    let (steps, traced) = (profile.steps, percent(100.0 * profile.traced_us / token_us));
    let tied = share(profile.tied_bytes, profile.weight_bytes);
    let source = match device {
        DeviceKind::Cpu => format!("stopping the graph {steps} times"),
        _ => format!("tracing {steps} kernel launches, which read {tied} of the weight bytes"),
    };
    let fit = match profile.scale {
        1.0 => "and host is the rest".into(),
        scale => format!("so they are scaled by {scale:.3}"),
    };
    format!("The parts come from {source}. They took {traced}% of the token's time, {fit}.")
}
