//! Real decode: where each build's token goes, and one layer of it in time.

use itertools::Itertools;

use super::axis::Scale;
use super::bars::{self, Bar, Ink, at_and_above_roof};
use super::canvas::{Canvas, Chart};
use super::plot::{self, Plot, Style};
use super::sheet;
use crate::output::analysis::{Analysis, DecodedToken, Total, grouped};
use crate::output::summary::cell;
use crate::output::units::{self, figure, milliseconds};
use crate::record::{Event, KvCache, Overhead, Scenario, Subject};

const AT_ROOF: Ink = Ink::Grey("GEMVs at the roof");
const GEMVS: Ink = Ink::Colour(0, "GEMVs");
const OVERLAPPED: Ink = Ink::Grey("overlaps the launch before");

fn ink(overhead: Overhead) -> Ink {
    match overhead {
        Overhead::Quantize => Ink::Colour(4, "quantizing x"),
        Overhead::Norm => Ink::Colour(2, "norms"),
        Overhead::Attention | Overhead::State => Ink::Colour(1, "attention and recurrent state"),
        Overhead::Rope | Overhead::CacheWrite | Overhead::Other | Overhead::Untied => {
            Ink::Colour(3, "rope, cache writes and the rest")
        }
        Overhead::Idle | Overhead::Host => Ink::Colour(5, "idle, or on the host"),
    }
}

/// Draws where the token's time goes, with a bar for each build.
pub fn parts(analysis: &Analysis) -> Option<Chart> {
    let bar = |token: &DecodedToken| {
        let gemvs = Total::of(token.gemvs.iter().copied())?;
        let mut parts = at_and_above_roof(gemvs, AT_ROOF, Ink::Colour(0, "GEMVs above it"));
        let mut tips = vec![format!("GEMVs {}", figure(gemvs.us / 1e3))];
        for part in &token.parts {
            if let Some(overhead) = part.overhead {
                parts.push((ink(overhead), part.total.us / 1e3));
                tips.push(format!("{} {}", part.role, figure(part.total.us / 1e3)));
            }
        }
        Some(Bar {
            label: token.build().into(),
            parts,
            value: format!("{} ms", milliseconds(token.total?.us)),
            tip: tips.join(", "),
            strong: false,
        })
    };
    let bars = analysis.decodes.iter().filter_map(bar).collect();
    let canvas = sheet(analysis, "Where the token goes");
    bars::draw(canvas, "ms a token", vec![(String::new(), bars)], None)
}

/// tok/s and the share of the roof against the depth.
pub fn depths(analysis: &Analysis) -> Option<Chart> {
    let split = |at: Scenario| {
        let own = at.kv.filter(|_| at.draft == 1)?;
        let kv = Some(KvCache { depth: 0, ..own });
        Some((own.depth, Scenario { kv, ..at }))
    };
    let plot = |y| Plot::new(("tokens in the cache", Scale::Linear), (y, Scale::Linear));
    let plots = vec![
        filled(plot("tok/s"), analysis, split, |at, own| {
            at.tokens_per_second(own.us)
        }),
        filled(plot("% of roof"), analysis, split, |_, own| own.pct_roof()),
    ];
    plot::draw(
        plots,
        Canvas::new("What depth costs", &analysis.name),
        180.0,
    )
}

/// Plots the time of a step against the number of draft tokens in it.
pub fn drafts(analysis: &Analysis) -> Option<Chart> {
    let split = |at: Scenario| (!at.is_prompt()).then_some((at.draft, Scenario { draft: 1, ..at }));
    let x = ("tokens of a sequence in a step", Scale::Log2);
    let plot = Plot::new(x, ("ms a step", Scale::Linear));
    let plot = filled(plot, analysis, split, |_, total| total.us / 1e3);
    plot.draw(Canvas::new("What a draft costs", &analysis.name), 240.0)
}

/// Adds the real decode results to `plot`. `split` divides a scenario into its x value and the
/// rest. There is a curve for each build and each distinct rest.
fn filled<'a>(
    mut plot: Plot<'a>,
    analysis: &Analysis,
    split: impl Fn(Scenario) -> Option<(usize, Scenario)>,
    y: impl Fn(&Analysis, Total) -> f64,
) -> Plot<'a> {
    let tokens = analysis.all_decodes();
    let points = tokens.filter_map(|(at, token)| {
        let (x, rest) = split(at.conditions.scenario())?;
        Some((
            token.build().to_owned() + &units::at(rest),
            x,
            y(at, token.total?),
        ))
    });
    let curves = grouped(points, |own| own.0.clone()).into_iter();
    for (index, (_, points)) in curves.filter(|own| own.1.len() > 1).enumerate() {
        for (name, x, y) in points {
            plot.add(
                &name,
                Style::Line(index),
                (x as f64, y),
                format!("{x}: {}", figure(y)),
            );
        }
    }
    plot
}

/// One layer's launches in each build, over one axis of time.
pub fn timeline(analysis: &Analysis) -> Option<Chart> {
    let bar = |event: &Event| {
        let own = match Subject::named(&event.name) {
            Some(Subject::Overhead(overhead)) => ink(overhead),
            _ => GEMVS,
        };
        let overlap = event.end_us - event.charged_us - event.start_us;
        let mut parts = vec![
            (Ink::Gap, event.start_us),
            (OVERLAPPED, overlap),
            (own, event.charged_us),
        ];
        parts.retain(|&(ink, _)| ink != OVERLAPPED || event.kernel.is_some());
        // All launches are of one layer, so the labels leave out the `blk.N.` prefix.
        let names = event
            .name
            .split('+')
            .map(|name| name.trim_end_matches(".weight"));
        let kernel = cell(event.kernel.as_ref(), |kernel| format!("{kernel}: "));
        Bar {
            label: names
                .filter_map(|name| name.splitn(3, '.').last())
                .join("+"),
            parts,
            value: format!("{} µs", figure(event.charged_us)),
            tip: format!("{kernel}{:.1} to {:.1} µs", event.start_us, event.end_us),
            strong: false,
        }
    };
    let quiet = analysis.decodes.iter().filter(|own| !own.is_disturbed());
    let groups = quiet.filter_map(|token| {
        let events = &token.record?.profile.as_ref()?.timeline;
        Some((token.build().into(), events.iter().map(bar).collect()))
    });
    let canvas = sheet(analysis, "One layer in time");
    bars::draw(canvas, "µs, as traced", groups.collect(), None)
}
