//! The charts with two axes.

use itertools::Itertools;

use super::axis::Scale;
use super::canvas::{Canvas, Chart, clipped};
use super::plot::{self, Plot, Style};
use super::{Choices, legend_of, sheet};
use crate::output::analysis::{Analysis, KernelTotal, Series, ShapeResult, Total, grouped, nested};
use crate::output::summary::{cell, probes, setting};
use crate::output::units::{figure, percent};
use crate::record::{Finding, Probe, Run};

const HEIGHT: f64 = 290.0;
const OF_ROOF: (&str, Scale) = ("% of roof", Scale::Linear);

/// The roofline's x axis spans at least these intensities, those of f32 and of two-bit weights, so
/// that the charts of different runs look alike.
const INTENSITIES: [f64; 2] = [0.5, 8.0];

/// The first build has llama.cpp's colour, as in every other chart.
fn style_of_build(index: usize) -> Style {
    Style::Dashed([1, 5, 3, 4][index % 4])
}

/// Plots % of roof against tensor size. Each type gets a chart, since many curves cannot be told apart.
pub fn size(analysis: &Analysis) -> Choices {
    let chart = |(type_name, shapes): (&str, Vec<&ShapeResult>)| {
        let mut plot = Plot::new(("weight bytes of one GEMV", Scale::Bytes), OF_ROOF);
        for shape in shapes {
            let mut add = |name: &str, style, total: Total| {
                let (x, pct) = (total.bytes as f64 / total.count as f64, total.pct_roof());
                let tip = format!("{}, {name}: {}%", shape.name, percent(pct));
                plot.add(name, style, (x, pct), tip);
            };
            if shape.kernel.build.is_none() {
                add("best kernel", Style::Line(0), shape.total);
            }
            for (index, label) in analysis.builds.iter().enumerate() {
                if let Some(total) = shape.by_kernel.build(label).total() {
                    add(label, style_of_build(index), total);
                }
            }
            if let Some(us) = shape.total.read_us {
                add(
                    "only reading",
                    Style::Reference,
                    Total { us, ..shape.total },
                );
            }
        }
        plot.add_roof("roof", &[], |_| 100.0);
        let canvas = sheet(analysis, &format!("What size costs: {type_name}"));
        Some((type_name.to_owned(), plot.draw(canvas, HEIGHT)?))
    };
    let types = grouped(&analysis.shapes, |shape| shape.type_name);
    types.into_iter().filter_map(chart).collect()
}

pub fn roofline(analysis: &Analysis) -> Option<Chart> {
    let x = ("arithmetic intensity, FLOP per weight byte", Scale::Log2);
    let (mut plot, mut roof) = (Plot::new(x, ("GFLOP/s", Scale::Log2)), None);
    for at in analysis.each_batch() {
        let batch = cell(at.named_batch(), |batch| format!(" at batch {batch}"));
        let rungs = nested(&at.ladders, |own| &own.rungs);
        for (ladder, rung) in rungs.into_iter().sorted_by_key(|(_, rung)| !rung.best) {
            let Some(total) = rung.cold.filter(|_| !rung.faulty) else {
                continue;
            };
            let point = (total.flop / total.bytes as f64, total.flop / total.us / 1e3);
            let name = format!("{}{batch}, {}", ladder.type_name, rung.kernel.name);
            let (rate, pct) = (figure(point.1), percent(total.pct_roof()));
            let (colour, origin) = legend_of(rung.kernel.origin);
            let tip = format!("{name}: {rate} GFLOP/s, {pct}% of roof");
            plot.add(origin, Style::Dots(colour), point, tip);
            let is_named = rung.gain == Some(1.0) || rung.kernel.build.is_some();
            if rung.best || is_named && batch.is_empty() {
                plot.labels.push((point, clipped(&name, 190.0)));
            }
            roof.get_or_insert(total.roof_gbps());
        }
    }
    let (roof, name) = (roof?, format!("roof, {} GB/s", figure(roof?)));
    plot.add_roof(&name, &INTENSITIES, |x| x * roof);
    plot.draw(across_batches(analysis, "Roofline"), HEIGHT)
}

pub fn batches(analysis: &Analysis) -> Choices {
    let plot = || Plot::new(("batch", Scale::Log2), OF_ROOF);
    let canvas = |work: &str| across_batches(analysis, &format!("What a batch costs: {work}"));
    sweeps(analysis, analysis.by_batch(), plot, canvas, Total::pct_roof)
}

pub fn threads(analysis: &Analysis) -> Choices {
    let plot = || Plot::new(("threads", Scale::Log2), ("GB/s", Scale::Linear));
    let canvas =
        |work: &str| Canvas::new(&format!("What more cores bring: {work}"), &analysis.name);
    sweeps(analysis, analysis.by_threads(), plot, canvas, Total::gbps)
}

/// A chart for each piece of work, with a curve for each owner of kernels and one for the roof.
fn sweeps(
    analysis: &Analysis,
    all: Vec<Series>,
    plot: impl Fn() -> Plot<'static>,
    canvas: impl Fn(&str) -> Canvas,
    y: fn(&Total) -> f64,
) -> Choices {
    let chart = |(work, sides): (String, Vec<Series>)| {
        let mut plot = plot();
        for (side, &(x, KernelTotal { kernel, total })) in nested(&sides, |own| &own.points) {
            let build = analysis.builds.iter().position(|label| kernel.is_in(label));
            let style = build.map_or(Style::Line(legend_of(kernel.origin).0), style_of_build);
            let pct = percent(total.pct_roof());
            let tip = format!("{} at {x}: {pct}% of roof", kernel.name);
            plot.add(side.owner, style, (x as f64, y(&total)), tip);
        }
        for &(x, KernelTotal { mut total, .. }) in &sides[0].points {
            total.us = total.roof_us;
            plot.add("roof", Style::Roof, (x as f64, y(&total)), String::new());
        }
        plot.draw(canvas(&work), HEIGHT).map(|chart| (work, chart))
    };
    let works = grouped(all, |own| own.work.clone());
    works.into_iter().filter_map(chart).collect()
}

fn across_batches(analysis: &Analysis, title: &str) -> Canvas {
    Canvas::new(title, &format!("{} ({})", analysis.name, setting(analysis)))
}

/// Plots a probe's curves, in one panel per unit. If x is in bytes, findings in bytes are marked on it.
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
    let panels = grouped(probe.series.iter().enumerate(), |(_, series)| {
        unit(&series.name).filter(|unit| probe.y_label.contains(unit))
    });
    let height = if panels.len() > 1 { 110.0 } else { 220.0 };
    let plots = panels.into_iter().map(|(unit, all)| {
        let y = (unit.unwrap_or(&probe.y_label), Scale::Linear);
        let mut plot = Plot::new((&probe.x_label, scale), y);
        for (index, series) in all {
            for &(x, y) in &series.points {
                let tip = format!("{x}: {}", figure(y));
                plot.add(&series.name, Style::Line(index), (x, y), tip);
            }
        }
        let name = |own: &Finding| format!("{}: {}", own.name, probes::reading(own));
        plot.marks = steps.clone().map(|own| (own.value, name(own))).collect();
        plot
    });
    let canvas = Canvas::new(&probe.title, &run.device.name);
    plot::draw(plots.collect(), canvas, height)
}
