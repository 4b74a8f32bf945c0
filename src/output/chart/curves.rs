//! The charts with two axes.

use super::axis::{Axis, Scale};
use super::canvas::{Canvas, Chart, Point, clipped};
use super::plot::{self, Curve, Plot, Style};
use super::{legend_of, sheet};
use crate::output::analysis::{Analysis, Total, distinct, grouped};
use crate::output::summary::{self, cell, device};
use crate::output::units::{binary_bytes, figure, percent};
use crate::record::{Probe, Run};

const HEIGHT: f64 = 290.0;

/// The roofline spans at least these, from f32 weights to two-bit ones, so that runs look alike.
const INTENSITIES: [f64; 2] = [0.5, 10.0];

pub fn size(analysis: &Analysis) -> Option<Chart> {
    let bytes = |total: Total| total.bytes as f64 / total.count as f64;
    let point = |what: String, total: Total| {
        (
            (bytes(total), total.pct_roof()),
            format!("{what}: {}%", percent(total.pct_roof())),
        )
    };
    let mut curves = Vec::new();
    for (type_name, shapes) in grouped(&analysis.shapes, |shape| shape.type_name) {
        let best = shapes.iter().map(|shape| {
            point(
                format!("{}, {}", shape.name, shape.kernel.name),
                shape.total,
            )
        });
        curves.push(Curve::new(
            &format!("{type_name}, best kernel"),
            Style::Line(curves.len()),
            best,
        ));
        for (index, label) in analysis.builds.iter().enumerate() {
            let points = shapes.iter().filter_map(|shape| {
                Some(point(
                    format!("{}, {label}", shape.name),
                    shape.builds[index]?,
                ))
            });
            curves.push(Curve::new(
                &format!("{type_name}, {label}"),
                Style::Dashed(curves.len()),
                points,
            ));
        }
    }
    let read_only = analysis.shapes.iter().filter_map(|shape| {
        let total = Total {
            us: shape.total.read_us?,
            ..shape.total
        };
        Some(point(
            format!("{} {}, read only", shape.type_name, shape.name),
            total,
        ))
    });
    curves.push(Curve::new(
        "a kernel that only reads",
        Style::Reference,
        read_only,
    ));
    analysis.shapes.first()?;
    let (low, high) = Axis::over(
        analysis.shapes.iter().map(|shape| bytes(shape.total)),
        Scale::Bytes,
        12,
    )
    .ends();
    curves.push(roof_line("roof", [(low, 100.0), (high, 100.0)]));
    let plot = Plot::new(
        ("weight bytes of one GEMV", Scale::Bytes),
        ("% of roof", Scale::Linear),
        curves,
    );
    plot.draw(sheet(analysis, "What size costs"), HEIGHT)
}

pub fn roofline(analysis: &Analysis) -> Option<Chart> {
    let place = |total: Total| (total.flop / total.bytes as f64, total.flop / total.us / 1e3);
    let ladders = analysis.each_batch().flat_map(|at| {
        let batch = cell(at.named_batch(), |batch| format!(" at batch {batch}"));
        (at.ladders.iter()).map(move |ladder| (format!("{}{batch}", ladder.type_name), ladder))
    });
    let rungs = ladders.flat_map(|(name, ladder)| {
        let right = ladder.rungs.iter().filter(|rung| !rung.faulty);
        right.filter_map(move |rung| Some((name.clone(), rung, rung.cold?)))
    });
    let rungs: Vec<_> = rungs.collect();
    let roof = rungs.first()?.2.roof_gbps();
    let mut curves: Vec<_> = grouped(&rungs, |(_, rung, _)| legend_of(rung.kernel.origin))
        .into_iter()
        .map(|((colour, name), rungs)| {
            let points = rungs.iter().map(|(type_name, rung, total)| {
                let tip = format!(
                    "{type_name}, {}: {} GFLOP/s, {}% of roof",
                    rung.kernel.name,
                    figure(place(*total).1),
                    percent(total.pct_roof())
                );
                (place(*total), tip)
            });
            Curve::new(name, Style::Dots(colour), points)
        })
        .collect();
    let intensities = rungs.iter().map(|(.., total)| place(*total).0);
    let (low, high) = Axis::over(intensities.chain(INTENSITIES), Scale::Log10, 12).ends();
    curves.push(roof_line(
        &format!("roof beside these rows, {} GB/s", figure(roof)),
        [low, high].map(|x| (x, x * roof)),
    ));
    let named = rungs
        .iter()
        .filter(|(_, rung, _)| rung.best || rung.gain == Some(1.0) || rung.kernel.build.is_some());
    let mut named: Vec<_> = named.collect();
    named.sort_by_key(|(_, rung, _)| !rung.best);
    let labels = named.iter().map(|(type_name, rung, total)| {
        (
            place(*total),
            clipped(&format!("{type_name} {}", rung.kernel.name), 170.0),
        )
    });
    let plot = Plot {
        x: ("arithmetic intensity, FLOP per weight byte", Scale::Log10),
        y: ("GFLOP/s", Scale::Log10),
        curves,
        labels: labels.collect(),
        marks: Vec::new(),
    };
    plot.draw(across_batches(analysis, "Roofline"), HEIGHT)
}

pub fn batches(analysis: &Analysis) -> Option<Chart> {
    let series = summary::batches::series(analysis);
    let mut curves = Vec::new();
    for (index, ((subject, owner), points)) in series.iter().enumerate() {
        let is_build = points.first()?.1.kernel.build.is_some();
        let style = if is_build { Style::Dashed } else { Style::Line };
        let points = points.iter().map(|(batch, entry)| {
            let pct = entry.total.pct_roof();
            (
                (*batch as f64, pct),
                format!("{} at batch {batch}: {}%", entry.kernel.name, percent(pct)),
            )
        });
        curves.push(Curve::new(
            &format!("{subject}, {owner}"),
            style(index),
            points,
        ));
    }
    let ends = [analysis, analysis.larger.last()?].map(|at| (at.conditions.batch as f64, 100.0));
    curves.push(roof_line("roof", ends));
    let plot = Plot::new(("batch", Scale::Log2), ("% of roof", Scale::Linear), curves);
    plot.draw(across_batches(analysis, "What a batch costs"), HEIGHT)
}

fn across_batches(analysis: &Analysis, title: &str) -> Canvas {
    match analysis.larger.is_empty() {
        true => sheet(analysis, title),
        false => Canvas::new(
            title,
            &format!("{} ({})", analysis.name, summary::setting(analysis)),
        ),
    }
}

pub fn threads(analysis: &Analysis) -> Option<Chart> {
    let run = analysis.run;
    if distinct(run.roofs.iter().filter_map(|roof| roof.threads)).len() < 2 {
        return None;
    }
    let sweeps = analysis.sweeps.iter().enumerate().map(|(index, sweep)| {
        let points = sweep.steps.iter().map(|step| {
            let gbps = step.total.gbps();
            (
                (step.threads as f64, gbps),
                format!("{}: {} GB/s", step.kernel.name, figure(gbps)),
            )
        });
        Curve::new(
            &format!("{}, best kernel", sweep.type_name),
            Style::Line(index),
            points,
        )
    });
    let roofs = run.roofs.iter().filter_map(|roof| {
        // The roof measured beside the rows, where there are any.
        let mut steps = analysis.sweeps.iter().flat_map(|sweep| &sweep.steps);
        let step = steps.find(|step| Some(step.threads) == roof.threads);
        Some((
            roof.threads? as f64,
            step.map_or(roof.read_gbps, |step| step.total.roof_gbps()),
        ))
    });
    let curves = sweeps.chain([roof_line("roof", roofs)]).collect();
    let plot = Plot::new(("threads", Scale::Log2), ("GB/s", Scale::Linear), curves);
    plot.draw(
        Canvas::new("What more cores bring", &device::title(run)),
        HEIGHT,
    )
}

/// A panel for each unit that the curves are in. Findings in the unit of x are marked on it.
pub fn probe(run: &Run, probe: &Probe) -> Option<Chart> {
    fn unit(label: &str) -> Option<&str> {
        Some(label.rsplit_once(", ")?.1)
    }
    let in_bytes = unit(&probe.x_label) == Some("bytes");
    let scale = match probe.log_x {
        true if in_bytes => Scale::Bytes,
        true => Scale::Log2,
        false => Scale::Linear,
    };
    let steps = (probe.findings.iter()).filter(|finding| in_bytes && finding.unit == "bytes");
    let marks = steps.map(|step| {
        (
            step.value,
            format!("{}: {}", step.name, binary_bytes(step.value)),
        )
    });
    let panels = grouped(probe.series.iter().enumerate(), |(_, series)| {
        unit(&series.name).filter(|unit| probe.y_label.contains(unit))
    });
    let height = if panels.len() > 1 { 110.0 } else { 220.0 };
    let plots = panels.into_iter().map(|(unit, series)| {
        let curves = series.into_iter().map(|(index, series)| {
            let points = series.points.iter();
            let points = points.map(|&(x, y)| ((x, y), format!("{x}: {}", figure(y))));
            Curve::new(&series.name, Style::Line(index), points)
        });
        Plot {
            x: (&probe.x_label, scale),
            y: (unit.unwrap_or(&probe.y_label), Scale::Linear),
            curves: curves.collect(),
            labels: Vec::new(),
            marks: marks.clone().collect(),
        }
    });
    plot::draw(
        plots.collect(),
        Canvas::new(&probe.title, &run.device.name),
        height,
    )
}

fn roof_line(name: &str, points: impl IntoIterator<Item = Point>) -> Curve {
    let points = points.into_iter().map(|point| (point, String::new()));
    Curve::new(name, Style::Roof, points)
}
