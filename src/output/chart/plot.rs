//! Points and lines over two axes.

use itertools::Itertools;

use super::axis::{Axis, Scale};
use super::canvas::{Anchor, Canvas, Chart, MARGIN, Point, text_width};

/// How many `c0`, `c1`, ... classes the style sheets have.
const COLOURS: usize = 6;

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// The number in `Line`, `Dashed` and `Dots` selects the colour and the marker.
    Line(usize),
    Dashed(usize),
    Dots(usize),
    /// A grey dotted line to measure the others by.
    Reference,
    Roof,
}

struct Curve {
    name: String,
    style: Style,
    /// The points with their tooltips, in order of x.
    points: Vec<(Point, String)>,
}

pub struct Plot<'a> {
    x: (&'a str, Scale),
    y: (&'a str, Scale),
    curves: Vec<Curve>,
    /// Text beside some points.
    pub labels: Vec<(Point, String)>,
    /// Values of x that get a vertical line, and what each stands for.
    pub marks: Vec<(f64, String)>,
}

/// Draws `plots` one below another. `None` if there is nothing to draw.
pub fn draw(mut plots: Vec<Plot>, canvas: Canvas, height: f64) -> Option<Chart> {
    plots.retain(|plot| !plot.curves.is_empty());
    plots.first()?;
    Some(canvas.draw(|canvas| {
        plots.iter().for_each(|plot| plot.paint(canvas, height));
        canvas.top + 8.0
    }))
}

impl<'a> Plot<'a> {
    /// Each axis has a title and a scale.
    pub fn new(x: (&'a str, Scale), y: (&'a str, Scale)) -> Self {
        let (curves, labels, marks) = Default::default();
        Self {
            x,
            y,
            curves,
            labels,
            marks,
        }
    }

    /// Adds a point to the curve of this name, unless an axis has no place for it.
    pub fn add(&mut self, name: &str, style: Style, (x, y): Point, tip: String) {
        if !self.x.1.holds(x) || !self.y.1.holds(y) {
            return;
        }
        let (name, points) = (name.to_owned(), vec![((x, y), tip)]);
        match self.curves.iter_mut().find(|curve| curve.name == name) {
            None => self.curves.push(Curve {
                name,
                style,
                points,
            }),
            Some(curve) => {
                let place = curve.points.partition_point(|(own, _)| own.0 <= x);
                curve.points.splice(place..place, points);
            }
        }
    }

    /// Adds the roof as a line across the whole x axis, which is widened to include the values in `reach`.
    pub fn add_roof(&mut self, name: &str, reach: &[f64], height: impl Fn(f64) -> f64) {
        let xs = self
            .points()
            .map(|point| point.0)
            .chain(reach.iter().copied());
        let (low, high) = Axis::over(xs, self.x.1, 12).ends();
        for x in [low, high] {
            self.add(name, Style::Roof, (x, height(x)), String::new());
        }
    }

    pub fn draw(self, canvas: Canvas, height: f64) -> Option<Chart> {
        draw(vec![self], canvas, height)
    }

    fn points(&self) -> impl Iterator<Item = Point> {
        (self.curves.iter()).flat_map(|curve| curve.points.iter().map(|own| own.0))
    }

    fn paint(&self, canvas: &mut Canvas, height: f64) {
        let names = Vec::from_iter(self.curves.iter().map(|curve| &*curve.name));
        canvas.legend(&names, |canvas, index, (x, y)| {
            let style = self.curves[index].style;
            style.line(canvas, &[(x - 10.0, y), (x + 10.0, y)]);
            style.marker(canvas, (x, y), "");
        });

        let (left, right) = (MARGIN + 54.0, canvas.width - MARGIN - 10.0);
        let (top, bottom) = (canvas.top + 12.0, canvas.top + 12.0 + height);
        let (xs, ys): (Vec<_>, Vec<_>) = self.points().unzip();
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
        // Lines are drawn last to first, so that the first lies on top. Later sets of dots lie on top.
        let is_dots = |curve: &&Curve| matches!(curve.style, Style::Dots(_));
        let lines = self.curves.iter().rev().filter(|curve| !is_dots(curve));
        for curve in lines.chain(self.curves.iter().filter(is_dots)) {
            let placed = Vec::from_iter(curve.points.iter().map(|own| place(own.0)));
            curve.style.line(canvas, &placed);
            for (&point, (_, tip)) in placed.iter().zip(&curve.points) {
                curve.style.marker(canvas, point, tip);
            }
        }
        // A label stands right or left of its point, where it covers no dot and no earlier label.
        let dots = self
            .curves
            .iter()
            .filter(is_dots)
            .flat_map(|own| &own.points);
        let mut taken = Vec::from_iter(
            dots.map(|own| place(own.0))
                .map(|(x, y)| (x - 4.0, x + 4.0, y)),
        );
        for (point, label) in &self.labels {
            let ((x, y), width) = (place(*point), text_width(label));
            let is_clear = |&start: &f64| {
                let misses = |&(from, to, at): &(f64, f64, f64)| {
                    to < start || start + width < from || (at - y).abs() > 14.0
                };
                start > left && start + width < canvas.width && taken.iter().all(misses)
            };
            if let Some(start) = [x + 9.0, x - 9.0 - width].into_iter().find(is_clear) {
                match start > x {
                    true => canvas.text("halo", (start, y), Anchor::Start, label),
                    false => canvas.text("halo", (start + width, y), Anchor::End, label),
                }
                taken.push((start, start + width, y));
            }
        }
        canvas.top = bottom + 46.0;
        let marks = (self.marks.iter()).filter(|(at, _)| (0.0..=1.0).contains(&across.share(*at)));
        let mut names = Vec::new();
        for (at, name) in marks.sorted_by(|a, b| a.0.total_cmp(&b.0)) {
            canvas.line("axis dashed", &[(x(*at), top), (x(*at), bottom)]);
            names.push(&**name);
        }
        // Below the plot, the names cover no curve.
        if !names.is_empty() {
            canvas.paragraph(
                "muted",
                &format!("The dashed lines mark {}.", names.join("; ")),
                1.0,
            );
        }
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
