//! Horizontal bars, in groups, over one axis.

use super::axis::{Axis, Scale};
use super::canvas::{Anchor, Canvas, Chart, LINE_HEIGHT, MARGIN, clipped, text_width, widest};
use crate::output::analysis::{Total, distinct};

const PITCH: f64 = 22.0;
const STACKED_PITCH: f64 = 33.0;
const THICKNESS: f64 = 15.0;

/// A colour, and its name in the legend.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Ink {
    Colour(usize, &'static str),
    Grey(&'static str),
    Faulty,
    /// Empty room, with no entry in the legend.
    Gap,
}

impl Ink {
    fn name(self) -> &'static str {
        match self {
            Self::Colour(_, name) | Self::Grey(name) => name,
            Self::Faulty => "wrong or failed somewhere",
            Self::Gap => "",
        }
    }

    fn paint(self) -> String {
        match self {
            Self::Colour(number, _) => format!(r#"class="c{number}""#),
            Self::Grey(_) => r#"class="grey""#.into(),
            Self::Faulty => r#"class="hollow grey""#.into(),
            Self::Gap => r#"fill="none""#.into(),
        }
    }
}

pub struct Bar {
    pub label: String,
    /// The bar's segments, laid end to end.
    pub parts: Vec<(Ink, f64)>,
    /// Shown in a column to the right.
    pub value: String,
    pub tip: String,
    pub strong: bool,
}

/// The parts of a bar for a time in ms: what the roof allows, and what is lost above it.
pub fn at_and_above_roof(total: Total, at_roof: Ink, lost: Ink) -> Vec<(Ink, f64)> {
    vec![
        (at_roof, total.roof_us.min(total.us) / 1e3),
        (lost, total.lost_us().max(0.0) / 1e3),
    ]
}

/// Bars under a heading, which may be empty.
pub type Group = (String, Vec<Bar>);

/// A line across all the bars, and its label.
type Line = (f64, String);

/// `None` if there is nothing to draw.
pub fn draw(canvas: Canvas, unit: &str, groups: Vec<Group>, roof: Option<Line>) -> Option<Chart> {
    let chart = Bars { unit, groups, roof };
    chart.bars().next()?;
    Some(canvas.draw(|canvas| chart.paint(canvas)))
}

struct Bars<'a> {
    unit: &'a str,
    groups: Vec<Group>,
    roof: Option<Line>,
}

impl Bars<'_> {
    fn bars(&self) -> impl Iterator<Item = &Bar> {
        self.groups.iter().flat_map(|(_, bars)| bars)
    }

    /// A bar's label and value stand beside it, or where the canvas is narrow, above it.
    fn paint(&self, canvas: &mut Canvas) -> f64 {
        let parts = self.bars().flat_map(|bar| &bar.parts);
        let inks = distinct(parts.map(|own| own.0).filter(|&ink| ink != Ink::Gap));
        let names = Vec::from_iter(inks.iter().map(|ink| ink.name()));
        canvas.legend(&names, |canvas, index, (x, y)| {
            canvas.rect(&inks[index].paint(), (x - 9.0, y - 5.0), (18.0, 10.0), "");
        });
        let labels = widest(self.bars().map(|bar| &bar.label)).min(300.0);
        let values = widest(self.bars().map(|bar| &bar.value)).min(340.0);
        let (stacked, edge) = (canvas.is_narrow(), canvas.width - MARGIN);
        let (left, right, pitch) = match stacked {
            true => (MARGIN, edge, STACKED_PITCH),
            false => (MARGIN + labels + 12.0, edge - values - 14.0, PITCH),
        };
        let lengths = self
            .bars()
            .map(|bar| bar.parts.iter().map(|(_, length)| length).sum());
        let roof = self.roof.iter().map(|(value, _)| *value);
        let axis = Axis::over(
            lengths.chain(roof),
            Scale::Linear,
            if stacked { 6 } else { 8 },
        );
        let x = |value| left + axis.share(value) * (right - left);

        let top = canvas.top + if self.roof.is_some() { 16.0 } else { 4.0 };
        let headings = self.groups.iter().map(|(heading, _)| heading);
        let headings = headings.filter(|heading| !heading.is_empty());
        let lines = headings.flat_map(|text| canvas.lines(text, 1.0)).count();
        let bottom = top + self.bars().count() as f64 * pitch + lines as f64 * LINE_HEIGHT + 4.0;
        canvas.x_axis(&axis, self.unit, (left, top), (right, bottom));
        if let Some((value, label)) = &self.roof {
            canvas.line("roof", &[(x(*value), top), (x(*value), bottom)]);
            let middle = x(*value).min(edge - text_width(label) / 2.0);
            canvas.text("strong", (middle, top - 10.0), Anchor::Middle, label);
        }

        canvas.top = top;
        for (heading, bars) in &self.groups {
            if !heading.is_empty() {
                canvas.paragraph("strong halo", heading, 1.0);
            }
            for bar in bars {
                let class = if bar.strong { "strong halo" } else { "halo" };
                let y = canvas.top + PITCH / 2.0;
                let (bar_top, thickness) = if stacked {
                    let room = (right - left - 6.0) * if bar.strong { 0.93 } else { 1.0 };
                    let value = clipped(&bar.value, room - text_width(&bar.label).min(room * 0.3));
                    let label = clipped(&bar.label, room - text_width(&value));
                    canvas.text(class, (left, y), Anchor::Start, &label);
                    canvas.text(class, (right - 6.0, y), Anchor::End, &value);
                    (y + 9.0, 10.0)
                } else {
                    let (label, value) = (clipped(&bar.label, labels), clipped(&bar.value, values));
                    canvas.text(class, (left - 8.0, y), Anchor::End, &label);
                    canvas.text(class, (right + 14.0, y), Anchor::Start, &value);
                    (y - THICKNESS / 2.0, THICKNESS)
                };
                let mut start = 0.0;
                for &(ink, length) in &bar.parts {
                    let size = (x(start + length) - x(start), thickness);
                    canvas.rect(&ink.paint(), (x(start), bar_top), size, &bar.tip);
                    start += length;
                }
                canvas.top += pitch;
            }
        }
        bottom + 54.0
    }
}
