//! The heat map: % of roof, layer by role.

use std::collections::HashMap;

use super::canvas::{Anchor, Chart, MARGIN, clipped, text_width};
use super::sheet;
use crate::output::analysis::{Analysis, DecodedToken, distinct};
use crate::output::units::{figure, percent};
use crate::record::Row;

const CELL_HEIGHT: f64 = 26.0;

/// Evenly spaced stops of a scale that rises steadily in lightness, so that it reads without
/// colour vision.
const STOPS: [[f64; 3]; 5] = [
    [68.0, 1.0, 84.0],
    [59.0, 82.0, 139.0],
    [33.0, 145.0, 140.0],
    [94.0, 201.0, 98.0],
    [253.0, 231.0, 37.0],
];

/// The map of the best kernel for each shape, then one for each kernel, under their names. All
/// have the same cells and the same scale. In real decode each build has a map, the last first, with
/// the launches that it fuses.
pub fn maps(analysis: &Analysis) -> Vec<(String, Chart)> {
    if !analysis.decodes.is_empty() {
        let map = |token: &DecodedToken| {
            let chart = Grid::of(analysis, &token.gemvs).draw(token.build(), &token.gemvs)?;
            Some((token.build().to_owned(), chart))
        };
        return analysis.decodes.iter().rev().filter_map(map).collect();
    }
    let kernels = analysis.cold.0.iter().map(|entry| {
        let flag = if entry.faulty { " (faulty)" } else { "" };
        (
            format!("{}{flag}", entry.kernel.name),
            entry.timings.rows().collect(),
        )
    });
    let choices = [("best for each shape".to_owned(), analysis.best_rows())]
        .into_iter()
        .chain(kernels);
    let tensors = analysis.run.rows.iter().filter(|row| row.is_tensor());
    let grid = Grid::of(analysis, &Vec::from_iter(tensors));
    choices
        .filter_map(|(name, rows)| Some((name.clone(), grid.draw(&name, &rows)?)))
        .collect()
}

struct Grid<'a> {
    analysis: &'a Analysis<'a>,
    /// Each with whether it is in the layers. One that is not, as the head, has a single wide cell.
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
        if cells.is_empty() || self.layers.is_empty() {
            return None;
        }
        let mut canvas = sheet(
            self.analysis,
            &format!("% of roof by layer and role: {kernel}"),
        );
        let labels = self
            .roles
            .iter()
            .map(|(role, _)| text_width(role))
            .fold(0.0, f64::max)
            .min(180.0);
        let (left, top) = (MARGIN + labels + 10.0, canvas.top + 4.0);
        let width = ((canvas.width - MARGIN - left) / self.layers.len() as f64).min(90.0);
        for (line, (role, layered)) in self.roles.iter().enumerate() {
            let y = top + line as f64 * CELL_HEIGHT;
            let middle = y + CELL_HEIGHT / 2.0;
            canvas.text(
                "",
                (left - 8.0, middle),
                Anchor::End,
                &clipped(role, labels),
            );
            let (layers, width) = match layered {
                true => (self.layers.iter().copied().map(Some).collect(), width),
                false => (vec![None], width * self.layers.len() as f64),
            };
            for (column, layer) in layers.into_iter().enumerate() {
                let x = left + column as f64 * width;
                let size = (width - 1.0, CELL_HEIGHT - 1.0);
                let row = cells.get(&(role.clone(), layer));
                let Some((row, pct, timing)) =
                    row.and_then(|row| Some((row, row.pct_roof()?, row.timing()?)))
                else {
                    canvas.rect(r#"class="blank""#, (x, y), size, "no time");
                    continue;
                };
                let tip = format!(
                    "{}, {}: {}%, {} us",
                    row.subject.name(),
                    row.kernel_name(),
                    percent(pct),
                    figure(timing.us)
                );
                canvas.rect(&fill(pct), (x, y), size, &tip);
                if width >= 20.0 {
                    let class = if pct < 48.0 { "on-dark" } else { "on-light" };
                    canvas.text(
                        class,
                        (x + size.0 / 2.0, middle - 1.0),
                        Anchor::Middle,
                        &format!("{pct:.0}"),
                    );
                }
            }
        }
        let bottom = top + self.roles.len() as f64 * CELL_HEIGHT;
        canvas.text("muted", (left - 8.0, bottom + 12.0), Anchor::End, "layer");
        for (column, layer) in self
            .layers
            .iter()
            .enumerate()
            .step_by((30.0 / width).ceil() as usize)
        {
            let x = left + (column as f64 + 0.5) * width;
            canvas.text(
                "muted",
                (x, bottom + 12.0),
                Anchor::Middle,
                &layer.to_string(),
            );
        }
        let x = |pct: u8| left + 3.0 * f64::from(pct);
        for pct in (0..100).step_by(5) {
            canvas.rect(
                &fill(f64::from(pct) + 2.5),
                (x(pct), bottom + 34.0),
                (15.5, 10.0),
                "",
            );
        }
        for pct in (0..=100).step_by(25) {
            canvas.text(
                "muted",
                (x(pct), bottom + 56.0),
                Anchor::Middle,
                &pct.to_string(),
            );
        }
        canvas.text(
            "muted",
            (x(104), bottom + 39.0),
            Anchor::Start,
            "% of roof; grey cells have no time",
        );
        Some(canvas.finish(bottom + 76.0))
    }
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
