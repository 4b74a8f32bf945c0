//! The heat map: % of roof, layer by role.

use std::collections::HashMap;

use super::canvas::{Anchor, Canvas, Chart, MARGIN, Point, text_width, widest};
use super::{Choices, sheet};
use crate::output::analysis::{Analysis, BEST_KERNEL, DecodedToken, distinct};
use crate::output::units::{figure, percent};
use crate::record::Row;

const CELL_HEIGHT: f64 = 24.0;
/// The width that a number needs. Layers that do not fit side by side continue in a band below.
const LEAST_CELL_WIDTH: f64 = 21.0;

/// Evenly spaced stops of a scale that rises steadily in lightness, so that it reads without
/// colour vision.
const STOPS: [[f64; 3]; 5] = [
    [68.0, 1.0, 84.0],
    [59.0, 82.0, 139.0],
    [33.0, 145.0, 140.0],
    [94.0, 201.0, 98.0],
    [253.0, 231.0, 37.0],
];

/// The named heat maps: the user's code, the best kernels, and then each kernel alone. All have the
/// same cells and the same scale. For real decode there is instead a map for each build, last
/// first, whose cells are that build's launches, fused or not.
pub fn maps(analysis: &Analysis) -> Choices {
    if !analysis.decodes.is_empty() {
        let map = |token: &DecodedToken| {
            let chart = Grid::of(analysis, &token.gemvs).draw(token.build(), &token.gemvs)?;
            Some((token.build().to_owned(), chart))
        };
        return analysis.decodes.iter().rev().filter_map(map).collect();
    }
    let beside = |at: &&Analysis| at.conditions.batch == analysis.conditions.batch;
    let all = Vec::from_iter(analysis.each_scenario().filter(beside));
    let kernels = analysis.cold.0.iter().enumerate().map(|(index, entry)| {
        let flag = if entry.faulty { " (faulty)" } else { "" };
        let rows = all.iter().flat_map(|at| at.cold.0[index].timings.rows());
        (format!("{}{flag}", entry.kernel.name), rows.collect())
    });
    let (whose, rows) = (analysis.focus().0, analysis.with_mixers(|at| at.focus().1));
    let best = (whose != BEST_KERNEL).then(|| (BEST_KERNEL, analysis.with_mixers(|at| &at.shapes)));
    let mixes = [(whose, rows)].into_iter().chain(best);
    let choices = mixes
        .map(|(name, rows)| (format!("{name}, by shape"), rows))
        .chain(kernels);
    let is_shown = |row: &&Row| {
        row.conditions.kv.is_none() || row.conditions.batch == analysis.conditions.batch
    };
    let tensors = analysis
        .run
        .rows
        .iter()
        .filter(|row| row.is_tensor())
        .filter(is_shown);
    let grid = Grid::of(analysis, &Vec::from_iter(tensors));
    choices
        .filter_map(|(name, rows)| Some((name.clone(), grid.draw(&name, &rows)?)))
        .collect()
}

struct Grid<'a> {
    analysis: &'a Analysis<'a>,
    /// Each role, and whether it belongs to a layer. A role that does not, like the head, gets one
    /// wide cell.
    roles: Vec<(String, bool)>,
    layers: Vec<u32>,
}

impl<'a> Grid<'a> {
    fn of(analysis: &'a Analysis, rows: &[&Row]) -> Self {
        let rows = rows.iter();
        let mut layers = distinct(rows.clone().filter_map(|row| row.subject.layer()));
        layers.sort_unstable();
        Self {
            analysis,
            roles: distinct(rows.map(|row| (analysis.role(row), row.subject.layer().is_some()))),
            layers,
        }
    }

    fn draw(&self, kernel: &str, rows: &[&Row]) -> Option<Chart> {
        let place = |row: &Row| (self.analysis.role(row), row.subject.layer());
        let cells: HashMap<_, _> = rows.iter().map(|&row| (place(row), row)).collect();
        self.layers.first()?;
        let cell = |role: &String, layer| cells.get(&(role.clone(), layer)).copied();
        let timed = rows.iter().filter_map(|&row| Some((row, row.pct_roof()?)));
        let worst = timed.min_by(|a, b| a.1.total_cmp(&b.1))?.0;
        let title = format!("% of roof by layer and role: {kernel}");
        Some(sheet(self.analysis, &title).draw(|canvas| self.paint(canvas, worst, cell)))
    }

    fn paint<'r>(
        &self,
        canvas: &mut Canvas,
        worst: &Row,
        cell: impl Fn(&String, Option<u32>) -> Option<&'r Row>,
    ) -> f64 {
        let labels = widest(self.roles.iter().map(|(role, _)| role));
        let labels = labels.min(canvas.width * 0.3).min(180.0);
        let left = MARGIN + labels + 8.0;
        let room = canvas.width - MARGIN - left;
        let bands = self
            .layers
            .len()
            .div_ceil((room / LEAST_CELL_WIDTH) as usize);
        let columns = self.layers.len().div_ceil(bands);
        let width = (room / columns as f64).min(90.0);
        let line = |canvas: &mut Canvas, role: &String, layers: &[Option<u32>], width: f64| {
            // The name of a fused launch may need a line of its own.
            if text_width(role) > labels {
                canvas.paragraph("", role, 1.0);
            } else {
                let label = (left - 8.0, canvas.top + CELL_HEIGHT / 2.0);
                canvas.text("", label, Anchor::End, role);
            }
            for (column, &layer) in layers.iter().enumerate() {
                let at = (left + column as f64 * width, canvas.top);
                let (row, size) = (cell(role, layer), (width - 1.0, CELL_HEIGHT - 1.0));
                paint_cell(canvas, row, at, size);
                if row.is_some_and(|row| std::ptr::eq(row, worst)) {
                    canvas.rect(
                        r#"class="worst""#,
                        (at.0 + 1.0, at.1 + 1.0),
                        (size.0 - 2.0, size.1 - 2.0),
                        "",
                    );
                }
            }
            canvas.top += CELL_HEIGHT;
        };
        let roles = |in_layers| self.roles.iter().filter(move |role| role.1 == in_layers);
        for band in self.layers.chunks(columns) {
            let y = canvas.top + 14.0;
            canvas.text("muted", (left - 8.0, y), Anchor::End, "layer");
            for (column, layer) in band.iter().enumerate() {
                let x = left + (column as f64 + 0.5) * width;
                canvas.text("muted", (x, y), Anchor::Middle, &layer.to_string());
            }
            canvas.top += 24.0;
            let layers: Vec<_> = band.iter().copied().map(Some).collect();
            roles(true).for_each(|(role, _)| line(canvas, role, &layers, width));
        }
        canvas.top += 4.0;
        roles(false).for_each(|(role, _)| line(canvas, role, &[None], width * columns as f64));

        let (x, y) = (|pct: u8| left + 2.0 * f64::from(pct), canvas.top + 14.0);
        for pct in (0..100).step_by(5) {
            canvas.rect(&fill(f64::from(pct) + 2.5), (x(pct), y), (10.5, 10.0), "");
        }
        for pct in (0..=100).step_by(25) {
            let label = pct.to_string();
            canvas.text("muted", (x(pct), y + 22.0), Anchor::Middle, &label);
        }
        canvas.text("muted", (left - 8.0, y + 5.0), Anchor::End, "% roof");
        canvas.top = y + 34.0;
        let key = format!(
            "The outlined cell, {}, is the furthest from the roof.",
            worst.subject.name()
        );
        canvas.paragraph("muted", &(key + " A grey cell has no time."), 1.0);
        canvas.top + 14.0
    }
}

fn paint_cell(canvas: &mut Canvas, row: Option<&Row>, (x, y): Point, size: Point) {
    let timed = row.and_then(|row| Some((row, row.pct_roof()?, row.timing()?)));
    let Some((row, pct, timing)) = timed else {
        return canvas.rect(r#"class="blank""#, (x, y), size, "no time");
    };
    let (tensor, kernel) = (row.subject.name(), row.kernel_name());
    let (share, us) = (percent(pct), figure(timing.us));
    let tip = format!("{tensor}, {kernel}: {share}%, {us} us");
    canvas.rect(&fill(pct), (x, y), size, &tip);
    let class = if pct < 48.0 { "on-dark" } else { "on-light" };
    let middle = (x + size.0 / 2.0, y + size.1 / 2.0);
    // The style sheet centres these numbers. An attribute on each would make a large page far larger.
    canvas.text(class, middle, Anchor::Start, &format!("{pct:.0}"));
}

fn fill(pct: f64) -> String {
    let along = (pct / 100.0).clamp(0.0, 1.0) * (STOPS.len() - 1) as f64;
    let index = (along as usize).min(STOPS.len() - 2);
    let [red, green, blue] = [0, 1, 2].map(|channel| {
        let (from, to) = (STOPS[index][channel], STOPS[index + 1][channel]);
        (from + (to - from) * (along - index as f64)).round() as u8
    });
    format!(r##"fill="#{red:02x}{green:02x}{blue:02x}""##)
}
