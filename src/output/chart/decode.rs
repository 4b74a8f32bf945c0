//! Real decode: where each build's token goes, and one layer of it in time.

use super::axis::{Axis, Scale};
use super::bars::{self, Bar, Ink, at_and_above_roof, legend};
use super::canvas::{Anchor, Canvas, Chart, MARGIN, clipped, widest};
use super::sheet;
use crate::output::analysis::{Analysis, DecodedToken, Total};
use crate::output::summary::cell;
use crate::output::summary::token::milliseconds;
use crate::output::units::figure;
use crate::record::{Event, Overhead, Subject};

const AT_ROOF: Ink = Ink::Grey("GEMVs at the roof");
const GEMVS: Ink = Ink::Colour(0, "GEMVs");
const PITCH: f64 = 18.0;

fn ink(overhead: Overhead) -> Ink {
    match overhead {
        Overhead::Quantize => Ink::Colour(4, "quantizing x"),
        Overhead::Norm => Ink::Colour(2, "norms"),
        Overhead::Attention => Ink::Colour(1, "attention"),
        Overhead::Rope | Overhead::CacheWrite | Overhead::Other | Overhead::Untied => {
            Ink::Colour(3, "rope, cache writes and the rest")
        }
        Overhead::Idle | Overhead::Host => Ink::Colour(5, "idle, or on the host"),
    }
}

/// A bar for each build.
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

/// One for each build, the last first, all on one scale.
pub fn timelines(analysis: &Analysis) -> Vec<Chart> {
    let traced = analysis.decodes.iter().rev().filter_map(|token| {
        let events = &token.record?.profile.as_ref()?.timeline;
        (!events.is_empty()).then_some((token.build(), events))
    });
    let ends = traced.clone().flat_map(|(_, events)| events);
    let end_us = ends.map(|event| event.end_us).fold(0.0, f64::max);
    traced
        .map(|(build, events)| {
            let canvas = sheet(analysis, &format!("One layer in time: {build}"));
            canvas.draw(|canvas| timeline(canvas, events, end_us))
        })
        .collect()
}

fn timeline(canvas: &mut Canvas, events: &[Event], end_us: f64) -> f64 {
    const OVERLAPPED: Ink = Ink::Grey("overlaps the launch before");
    let ink_of = |event: &Event| match Subject::named(&event.name) {
        Some(Subject::Overhead(overhead)) => ink(overhead),
        _ => GEMVS,
    };
    let label = |event: &Event| event.name.replace(".weight", "");
    let overlaps = events.iter().any(|event| event.kernel.is_some());
    let inks = events.iter().map(ink_of);
    legend(canvas, inks.chain(overlaps.then_some(OVERLAPPED)));

    let labels = widest(events.iter().map(label)).min(canvas.width / 3.0);
    let (left, right) = (MARGIN + labels + 12.0, canvas.width - MARGIN - 70.0);
    let axis = Axis::over([end_us], Scale::Linear, ((right - left) / 40.0) as usize);
    let x = |us: f64| left + axis.share(us) * (right - left);
    let top = canvas.top + 4.0;
    let bottom = top + events.len() as f64 * PITCH + 4.0;
    canvas.x_axis(&axis, "µs, as traced", (left, top), (right, bottom));
    for (index, event) in events.iter().enumerate() {
        let y = top + (index as f64 + 0.5) * PITCH;
        let name = clipped(&label(event), labels);
        canvas.text("", (left - 8.0, y), Anchor::End, &name);
        let kernel = cell(event.kernel.as_ref(), |kernel| format!("{kernel}: "));
        let tip = format!("{kernel}{:.1} to {:.1} µs", event.start_us, event.end_us);
        let charged_from = event.end_us - event.charged_us;
        for (ink, from, to) in [
            (OVERLAPPED, event.start_us, charged_from),
            (ink_of(event), charged_from, event.end_us),
        ] {
            let size = (x(to) - x(from), 12.0);
            canvas.rect(&ink.paint(), (x(from), y - 6.0), size, &tip);
        }
        let charged = format!("{} µs", figure(event.charged_us));
        canvas.text("", (right + 14.0, y), Anchor::Start, &charged);
    }
    bottom + 54.0
}
