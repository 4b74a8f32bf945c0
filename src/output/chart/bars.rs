//! Horizontal bars, in groups, over one axis.

use super::axis::{Axis, Scale};
use super::canvas::{Anchor, Canvas, Chart, MARGIN, clipped, text_width};
use crate::output::analysis::distinct;

const PITCH: f64 = 22.0;
const THICKNESS: f64 = 15.0;

/// A colour, and its name in the legend.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Ink {
    Colour(usize, &'static str),
    Grey(&'static str),
    Faulty,
}

impl Ink {
    pub fn name(self) -> &'static str {
        match self {
            Self::Colour(_, name) | Self::Grey(name) => name,
            Self::Faulty => "wrong or failed somewhere",
        }
    }

    pub fn paint(self) -> String {
        match self {
            Self::Colour(number, _) => format!(r#"class="c{number}""#),
            Self::Grey(_) => r#"class="grey""#.into(),
            Self::Faulty => r#"class="hollow grey""#.into(),
        }
    }
}

pub struct Bar {
    pub label: String,
    /// Laid end to end.
    pub parts: Vec<(Ink, f64)>,
    /// Shown in a column to the right.
    pub value: String,
    pub tip: String,
    pub strong: bool,
}

pub struct Bars<'a> {
    pub unit: &'a str,
    /// Each with a heading, which may be empty.
    pub groups: Vec<(String, Vec<Bar>)>,
    /// A line across all the bars, and its label.
    pub roof: Option<(f64, String)>,
}

impl Bars<'_> {
    /// `None` if there is nothing to draw.
    pub fn draw(self, mut canvas: Canvas) -> Option<Chart> {
        let bars: Vec<_> = self.groups.iter().flat_map(|(_, bars)| bars).collect();
        bars.first()?;
        let inks = distinct(bars.iter().flat_map(|bar| &bar.parts).map(|(ink, _)| *ink));
        let names: Vec<_> = inks.iter().map(|ink| ink.name()).collect();
        canvas.legend(&names, |canvas, index, (x, y)| {
            canvas.rect(&inks[index].paint(), (x - 9.0, y - 5.0), (18.0, 10.0), "");
        });

        let widest = |text: fn(&Bar) -> &str, most: f64| {
            bars.iter()
                .map(|bar| text_width(text(bar)))
                .fold(0.0, f64::max)
                .min(most)
        };
        let (labels, values) = (
            widest(|bar| &bar.label, 200.0),
            widest(|bar| &bar.value, 340.0),
        );
        let (left, right) = (
            MARGIN + labels + 12.0,
            canvas.width - MARGIN - values - 14.0,
        );
        let lengths = bars
            .iter()
            .map(|bar| bar.parts.iter().map(|(_, length)| length).sum());
        let roof = self.roof.iter().map(|(value, _)| *value);
        let axis = Axis::over(lengths.chain(roof), Scale::Linear, 8);
        let x = |value| left + axis.share(value) * (right - left);

        let top = canvas.top + if self.roof.is_some() { 16.0 } else { 4.0 };
        let headings = self
            .groups
            .iter()
            .filter(|(heading, _)| !heading.is_empty())
            .count();
        let bottom = top + (bars.len() + headings) as f64 * PITCH + 4.0;
        for (tick, label) in axis.ticks() {
            canvas.line("grid", &[(x(tick), top), (x(tick), bottom)]);
            canvas.text("muted", (x(tick), bottom + 14.0), Anchor::Middle, &label);
        }
        canvas.line("axis", &[(left, bottom), (right, bottom)]);
        canvas.text(
            "muted",
            ((left + right) / 2.0, bottom + 34.0),
            Anchor::Middle,
            self.unit,
        );

        let mut y = top + PITCH / 2.0;
        for (heading, bars) in &self.groups {
            if !heading.is_empty() {
                let heading = clipped(heading, canvas.width * 0.85);
                canvas.text("strong halo", (MARGIN, y + 2.0), Anchor::Start, &heading);
                y += PITCH;
            }
            for bar in bars {
                let class = if bar.strong { "strong" } else { "" };
                canvas.text(
                    class,
                    (left - 8.0, y),
                    Anchor::End,
                    &clipped(&bar.label, labels),
                );
                let mut start = 0.0;
                for &(ink, length) in &bar.parts {
                    let size = (x(start + length) - x(start), THICKNESS);
                    canvas.rect(
                        &ink.paint(),
                        (x(start), y - THICKNESS / 2.0),
                        size,
                        &bar.tip,
                    );
                    start += length;
                }
                canvas.text(
                    class,
                    (right + 14.0, y),
                    Anchor::Start,
                    &clipped(&bar.value, values),
                );
                y += PITCH;
            }
        }
        if let Some((value, label)) = &self.roof {
            canvas.line("roof", &[(x(*value), top), (x(*value), bottom)]);
            canvas.text("strong", (x(*value), top - 10.0), Anchor::Middle, label);
        }
        Some(canvas.finish(bottom + 54.0))
    }
}
