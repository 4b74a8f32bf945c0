//! Points and lines over two axes.

use super::axis::{Axis, Scale};
use super::canvas::{Anchor, Canvas, Chart, MARGIN, Point, text_width};

/// How many `c0`, `c1`, ... classes the style sheets have.
const COLOURS: usize = 6;

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// Each of these three takes the number of a colour and a marker.
    Line(usize),
    Dashed(usize),
    Dots(usize),
    /// A grey dotted line to measure the others by.
    Reference,
    Roof,
}

pub struct Curve {
    name: String,
    style: Style,
    /// Each with its tooltip.
    points: Vec<(Point, String)>,
}

pub struct Plot<'a> {
    pub x: (&'a str, Scale),
    pub y: (&'a str, Scale),
    pub curves: Vec<Curve>,
    /// Text beside some points.
    pub labels: Vec<(Point, String)>,
    /// Values of x that get a vertical line, and its text.
    pub marks: Vec<(f64, String)>,
}

/// Draws `plots` one below another. `None` if there is nothing to draw.
pub fn draw(mut plots: Vec<Plot>, canvas: Canvas, height: f64) -> Option<Chart> {
    plots.iter_mut().for_each(Plot::keep_drawable);
    plots.retain(|plot| !plot.curves.is_empty());
    plots.first()?;
    Some(canvas.draw(|canvas| {
        plots.iter().for_each(|plot| plot.paint(canvas, height));
        canvas.top + 8.0
    }))
}

impl Curve {
    pub fn new(name: &str, style: Style, points: impl Iterator<Item = (Point, String)>) -> Self {
        let (name, points) = (name.into(), points.collect());
        Self {
            name,
            style,
            points,
        }
    }
}

impl<'a> Plot<'a> {
    /// A plot with no labels or marks.
    pub fn new(x: (&'a str, Scale), y: (&'a str, Scale), curves: Vec<Curve>) -> Self {
        let (labels, marks) = (Vec::new(), Vec::new());
        Self {
            x,
            y,
            curves,
            labels,
            marks,
        }
    }

    pub fn draw(self, canvas: Canvas, height: f64) -> Option<Chart> {
        draw(vec![self], canvas, height)
    }

    fn keep_drawable(&mut self) {
        for curve in &mut self.curves {
            curve
                .points
                .retain(|((x, y), _)| self.x.1.holds(*x) && self.y.1.holds(*y));
            curve.points.sort_by(|(a, _), (b, _)| a.0.total_cmp(&b.0));
        }
        self.curves.retain(|curve| !curve.points.is_empty());
    }

    fn paint(&self, canvas: &mut Canvas, height: f64) {
        let names: Vec<_> = self
            .curves
            .iter()
            .map(|curve| curve.name.as_str())
            .collect();
        canvas.legend(&names, |canvas, index, (x, y)| {
            let style = self.curves[index].style;
            style.line(canvas, &[(x - 10.0, y), (x + 10.0, y)]);
            style.marker(canvas, (x, y), "");
        });

        let (left, right) = (MARGIN + 54.0, canvas.width - MARGIN - 10.0);
        let (top, bottom) = (canvas.top + 12.0, canvas.top + 12.0 + height);
        let points = self.curves.iter().flat_map(|curve| &curve.points);
        let (xs, ys): (Vec<_>, Vec<_>) = points.map(|(point, _)| *point).unzip();
        let across = Axis::over(xs, self.x.1, ((right - left) / 62.0) as usize);
        let up = Axis::over(ys, self.y.1, (height / 36.0) as usize);
        let x = |value| left + across.share(value) * (right - left);
        let y = |value| bottom - up.share(value) * height;
        for (tick, label) in up.ticks() {
            canvas.line("grid", &[(left, y(tick)), (right, y(tick))]);
            canvas.text("muted", (left - 8.0, y(tick)), Anchor::End, &label);
        }
        canvas.x_axis(&across, self.x.0, (left, top), (right, bottom));
        canvas.line("axis", &[(left, top), (left, bottom)]);
        canvas.upright_text((MARGIN + 2.0, (top + bottom) / 2.0), self.y.0);

        let place = |(a, b): Point| (x(a), y(b));
        // The first line is drawn over the others. With dots the later, fewer ones are.
        let is_dots = |curve: &&Curve| matches!(curve.style, Style::Dots(_));
        let lines = self.curves.iter().rev().filter(|curve| !is_dots(curve));
        for curve in lines.chain(self.curves.iter().filter(is_dots)) {
            let placed: Vec<_> = curve
                .points
                .iter()
                .map(|(point, _)| place(*point))
                .collect();
            curve.style.line(canvas, &placed);
            for (&point, (_, tip)) in placed.iter().zip(&curve.points) {
                curve.style.marker(canvas, point, tip);
            }
        }
        let beside = |canvas: &mut Canvas, class, (x, y): Point, text: &str| match x
            + 9.0
            + text_width(text)
            < canvas.width
        {
            true => canvas.text(class, (x + 9.0, y), Anchor::Start, text),
            false => {
                let end = (x - 9.0).max(left + text_width(text));
                canvas.text(class, (end, y), Anchor::End, text);
            }
        };
        let (low, high) = across.ends();
        let marks = self
            .marks
            .iter()
            .filter(|(at, _)| (low..=high).contains(at));
        for (at, _) in marks.clone() {
            canvas.line("axis dashed", &[(x(*at), top), (x(*at), bottom)]);
        }
        for (index, (at, text)) in marks.enumerate() {
            let y = top + 8.0 + 15.0 * index as f64;
            beside(canvas, "muted halo", (x(*at), y), text);
        }
        let mut taken: Vec<Point> = Vec::new();
        for (point, label) in &self.labels {
            let (x, y) = place(*point);
            let is_clear = |at: &Point| (at.0 - x).abs() > 110.0 || (at.1 - y).abs() > 12.0;
            if taken.iter().all(is_clear) {
                beside(canvas, "halo", (x, y), label);
                taken.push((x, y));
            }
        }
        canvas.top = bottom + 46.0;
    }
}

impl Style {
    fn line(self, canvas: &mut Canvas, points: &[Point]) {
        let class = match self {
            Self::Line(number) => format!("curve c{}", number % COLOURS),
            Self::Dashed(number) => format!("curve dashed c{}", number % COLOURS),
            Self::Dots(_) => return,
            Self::Reference => "curve dotted grey".into(),
            Self::Roof => "roof".into(),
        };
        canvas.line(&class, points);
    }

    fn marker(self, canvas: &mut Canvas, point: Point, tip: &str) {
        let (class, kind) = match self {
            Self::Line(number) | Self::Dots(number) => (format!("c{}", number % COLOURS), number),
            Self::Dashed(number) => (format!("hollow c{}", number % COLOURS), number),
            Self::Reference => ("hollow grey".into(), 0),
            Self::Roof => return,
        };
        canvas.marker(&class, kind, point, tip);
    }
}
