//! The few SVG shapes that charts are made of. Colours come from classes, so that one drawing
//! serves both themes.

use itertools::Itertools;

use super::axis::Axis;
use crate::output::markup::{element, escape, leaf};
use crate::output::terminal::wrapped;
use crate::support::printable;

pub const LIGHT: &str = include_str!("light.css");
pub const DARK: &str = include_str!("dark.css");

/// A generous mean width of a character, for laying out text without a font.
pub const CHAR_WIDTH: f64 = 6.9;
pub const MARGIN: f64 = 20.0;
const WIDE: f64 = 920.0;
/// The width that is left for a chart on a screen of 390 px.
const NARROW: f64 = 368.0;
pub const LINE_HEIGHT: f64 = 18.0;

pub type Point = (f64, f64);

#[derive(Clone, Copy)]
pub enum Anchor {
    Start,
    Middle,
    End,
}

/// A finished drawing.
pub struct Chart {
    wide: Canvas,
    /// The chart laid out for a phone.
    narrow: Canvas,
}

impl Chart {
    /// The SVG of both layouts, for a page that has the style sheets and shows the layout that fits.
    pub fn inline(&self) -> String {
        self.wide.svg("chart wide", "") + &self.narrow.svg("chart narrow", "")
    }

    /// A file that brings its own style sheets.
    pub fn file(&self) -> String {
        let dark = format!("@media (prefers-color-scheme: dark) {{\n{DARK}}}\n");
        let style = element("style", &format!("\n{LIGHT}{dark}"));
        self.wide.svg("chart", &style) + "\n"
    }
}

pub struct Canvas {
    title: String,
    subtitle: String,
    body: String,
    pub width: f64,
    /// The y at which the content drawn so far ends.
    pub top: f64,
}

impl Canvas {
    pub fn new(title: &str, subtitle: &str) -> Self {
        Self::of_width(WIDE, title, subtitle)
    }

    fn of_width(width: f64, title: &str, subtitle: &str) -> Self {
        let mut canvas = Self {
            title: title.into(),
            subtitle: subtitle.into(),
            body: String::new(),
            width,
            top: 16.0,
        };
        canvas.paragraph("title", title, 1.3);
        canvas.paragraph("muted", subtitle, 1.0);
        canvas
    }

    /// Draws the wide and the narrow layout with `paint`, which returns the height that it used.
    pub fn draw(mut self, paint: impl Fn(&mut Self) -> f64) -> Chart {
        let mut narrow = Self::of_width(NARROW, &self.title, &self.subtitle);
        self.top = paint(&mut self);
        narrow.top = paint(&mut narrow);
        Chart { wide: self, narrow }
    }

    pub fn is_narrow(&self) -> bool {
        self.width < WIDE
    }

    /// The lines into which `text` wraps, at `scale` times the usual size.
    pub fn lines(&self, text: &str, scale: f64) -> Vec<String> {
        let room = (self.width - 2.0 * MARGIN) / scale;
        let lines = wrapped(text, (room / CHAR_WIDTH) as usize, "");
        lines.iter().map(|line| clipped(line, room)).collect()
    }

    /// Adds wrapped text below what is there.
    pub fn paragraph(&mut self, class: &str, text: &str, scale: f64) {
        for line in self.lines(text, scale) {
            self.text(class, (MARGIN, self.top + 9.0), Anchor::Start, &line);
            self.top += LINE_HEIGHT + 8.0 * (scale - 1.0);
        }
    }

    /// Lays out a legend below the heading. `swatch` draws the sample of item `index` at a point.
    pub fn legend(&mut self, names: &[&str], swatch: impl Fn(&mut Self, usize, Point)) {
        let mut x = MARGIN;
        for (index, name) in names.iter().enumerate() {
            let name = clipped(name, self.width - 2.0 * MARGIN - 20.0);
            let width = text_width(&name) + 42.0;
            if x + width > self.width && x > MARGIN {
                (x, self.top) = (MARGIN, self.top + LINE_HEIGHT);
            }
            swatch(self, index, (x + 10.0, self.top + 8.0));
            self.text("", (x + 26.0, self.top + 8.0), Anchor::Start, &name);
            x += width;
        }
        if !names.is_empty() {
            self.top += LINE_HEIGHT + 6.0;
        }
    }

    /// Draws the grid lines, ticks and title of a horizontal axis, under the area between two corners.
    pub fn x_axis(&mut self, axis: &Axis, title: &str, (left, top): Point, (right, bottom): Point) {
        for (tick, label) in axis.ticks() {
            let x = left + axis.share(tick) * (right - left);
            self.line("grid", &[(x, top), (x, bottom)]);
            self.text("muted", (x, bottom + 14.0), Anchor::Middle, &label);
        }
        self.line("axis", &[(left, bottom), (right, bottom)]);
        let middle = left.midpoint(right);
        self.text("muted", (middle, bottom + 34.0), Anchor::Middle, title);
    }

    /// Text whose middle is at height `y`.
    pub fn text(&mut self, class: &str, (x, y): Point, anchor: Anchor, text: &str) {
        let anchor = match anchor {
            Anchor::Start => "",
            Anchor::Middle => r#" text-anchor="middle""#,
            Anchor::End => r#" text-anchor="end""#,
        };
        let y = y + 4.0;
        let tag = format!(r#"text class="{class}" x="{x:.1}" y="{y:.1}"{anchor}"#);
        self.push(leaf(&tag, text));
    }

    /// Text that reads upwards.
    pub fn upright_text(&mut self, (x, y): Point, text: &str) {
        let place = format!(r#"transform="translate({x:.1} {y:.1}) rotate(-90)""#);
        let tag = format!(r#"text class="muted" text-anchor="middle" {place}"#);
        self.push(leaf(&tag, text));
    }

    pub fn line(&mut self, class: &str, points: &[Point]) {
        let point = |(x, y): &Point| format!("{x:.1},{y:.1}");
        let points = points.iter().map(point).join(" ");
        self.push(format!(r#"<polyline class="{class}" points="{points}"/>"#));
    }

    /// `paint` is an attribute: a class or a fill.
    pub fn rect(&mut self, paint: &str, (x, y): Point, (width, height): Point, tip: &str) {
        let size = format!(r#"width="{:.1}" height="{height:.1}""#, width.max(0.0));
        let tag = format!(r#"rect {paint} x="{x:.1}" y="{y:.1}" {size}"#);
        self.shape(&tag, tip);
    }

    /// A disc, square, triangle or diamond, so that colour is never the only difference.
    pub fn marker(&mut self, class: &str, kind: usize, (x, y): Point, tip: &str) {
        const OUTLINES: [&str; 4] = [
            "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0",
            "m-3-3h6v6h-6z",
            "m0-4l4 7h-8z",
            "m0-4.5l4 4.5l-4 4.5l-4-4.5z",
        ];
        let outline = OUTLINES[kind % OUTLINES.len()];
        let tag = format!(r#"path class="{class}" d="M{x:.1} {y:.1}{outline}""#);
        self.shape(&tag, tip);
    }

    fn shape(&mut self, tag: &str, tip: &str) {
        // The narrow layout is for touch screens, which show no tooltips.
        self.push(if tip.is_empty() || self.is_narrow() {
            format!("<{tag}/>")
        } else {
            element(tag, &leaf("title", tip))
        });
    }

    fn push(&mut self, markup: String) {
        self.body.extend([&markup, "\n"]);
    }

    fn svg(&self, class: &str, style: &str) -> String {
        let (width, height) = (self.width, self.top);
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" class="{class}" role="img" aria-label="{}" width="{width:.0}" height="{height:.0}" viewBox="0 0 {width:.0} {height:.0}">{style}<rect class="paper" width="100%" height="100%" rx="10"/>
{}</svg>"#,
            escape(&self.title),
            self.body,
        )
    }
}

pub fn text_width(text: &str) -> f64 {
    printable(text).chars().count() as f64 * CHAR_WIDTH
}

pub fn widest(texts: impl Iterator<Item = impl AsRef<str>>) -> f64 {
    let widths = texts.map(|text| text_width(text.as_ref()));
    widths.fold(0.0, f64::max)
}

/// As much of `text` as fits in `width`. The middle is left out, since names that are alike differ
/// at one end.
pub fn clipped(text: &str, width: f64) -> String {
    let text = printable(text);
    if text_width(&text) <= width + 0.1 {
        return text;
    }
    let kept = ((width / CHAR_WIDTH) as usize).saturating_sub(1);
    let end = text.chars().skip(text.chars().count() - kept / 2);
    let start = text.chars().take(kept.div_ceil(2));
    start.chain(['…']).chain(end).collect()
}
