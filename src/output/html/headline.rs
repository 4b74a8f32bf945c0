//! The top of the page: the answer, before the evidence.

use crate::output::analysis::{Analysis, Headline, KernelTotal};
use crate::output::markup::{div, element, leaf};
use crate::output::summary::token::{CAVEAT, milliseconds};
use crate::output::summary::{answer, cell, conditions, doubt};
use crate::output::units::{self, bytes, counted, figure, legend_of, percent};
use crate::record::ModelInfo;

pub fn render(analysis: &Analysis) -> String {
    let run = analysis.run;
    let weights = run
        .model
        .as_ref()
        .map(|model| format!("{} weights", units::whose_weights(model.weights)));
    let badges = weights
        .into_iter()
        .chain(run.interrupted.then(|| "interrupted".into()));
    let badges: String = badges
        .map(|badge| leaf(r#"span class="badge""#, &badge))
        .collect();
    let mut markup = leaf("h1", &analysis.name) + &element("p", &badges);
    let headlines = Headline::all(analysis);
    for headline in headlines.iter().take(answer::TYPES_SHOWN) {
        let sentences = answer::sentences(analysis, headline);
        markup.extend(sentences.iter().map(|text| leaf(r#"p class="lead""#, text)));
        let kernels = headline.entries.iter();
        let mut tiles: Vec<_> = kernels
            .map(|entry| kernel_tile(analysis, headline, entry))
            .collect();
        tiles.extend([
            at_roof_tile(analysis, headline),
            roof_tile(analysis, Some(headline)),
        ]);
        markup += &div("tiles", &tiles.concat());
        markup += &leaf(r#"p class="note""#, &scope(analysis, headline));
    }
    if headlines.is_empty() {
        markup += &leaf(r#"p class="lead""#, &answer::roof(analysis));
        markup += &div("tiles", &roof_tile(analysis, None));
    }
    markup += &div("losses", &super::blocks(&answer::losses(analysis)));
    element(r#"header class="verdict""#, &markup)
}

fn scope(analysis: &Analysis, headline: &Headline) -> String {
    let total = headline.leader().total;
    let size = format!("{} ({})", bytes(total.bytes), conditions(analysis));
    match headline.share {
        _ if !headline.of_token => format!(
            "The sum over {} timed one by one, {size}.",
            counted(total.count, "tensor")
        ),
        _ if !analysis.decodes.is_empty() => format!("Weights and KV cache, {size}."),
        Some(1.0) => format!("The whole token, {size}. {CAVEAT}"),
        Some(share) => format!(
            "{}% of a token's bytes, {size}; ~ is scaled from that to all of them. {CAVEAT}",
            percent((100.0 * share).min(99.9))
        ),
        None => match analysis.run.model.as_ref().and_then(ModelInfo::slice) {
            Some(slice) => format!("Part of a token: {slice}, {size}. {CAVEAT}"),
            None => format!("The replayed tensors, {size}. {CAVEAT}"),
        },
    }
}

/// With a headline, the roof that its rows were held to.
fn roof_tile(analysis: &Analysis, headline: Option<&Headline>) -> String {
    cell(analysis.roof(), |roof| {
        let pin = cell(analysis.run.device.pin_gbps, |pin| {
            format!(" · pin {}", figure(pin))
        });
        let detail = format!("copy {}{pin}", figure(roof.copy_gbps));
        let read = headline.map_or(roof.read_gbps, |headline| {
            headline.leader().total.roof_gbps()
        });
        let label = match headline.and(analysis.roof_range()) {
            Some(_) => "Memory roof, beside these rows",
            None => "Memory roof",
        };
        let label = format!("{label}{}", crate::output::units::basis(roof));
        tile(&label, (&figure(read), "GB/s"), &detail, "")
    })
}

fn at_roof_tile(analysis: &Analysis, headline: &Headline) -> String {
    let us = headline.leader().total.roof_us;
    let label = if headline.share == Some(1.0) {
        "Token at the roof"
    } else {
        "At the roof"
    };
    let (value, unit) = time(headline, us);
    tile(
        label,
        ("100", "% of roof"),
        &format!("{value} {unit}{}", rate(analysis, headline, us)),
        &meter("", 100.0),
    )
}

fn kernel_tile(
    analysis: &Analysis,
    headline: &Headline,
    KernelTotal { kernel, total }: &KernelTotal,
) -> String {
    let (colour, owner) = legend_of(kernel.origin);
    let (value, unit) = time(headline, total.us);
    let doubt = cell(doubt(Some(*total)), |doubt| format!(" · {doubt}"));
    let detail = format!(
        "{value} {unit}{}{doubt}",
        rate(analysis, headline, total.us)
    );
    let meter = meter(&format!("c{colour}"), total.pct_roof());
    tile(
        &format!("{owner}: {}", kernel.name),
        (&percent(total.pct_roof()), "% of roof"),
        &detail,
        &meter,
    )
}

fn time(headline: &Headline, us: f64) -> (String, &'static str) {
    if headline.of_token || us >= 1e3 {
        (milliseconds(us), "ms")
    } else {
        (figure(us), "µs")
    }
}

fn rate(analysis: &Analysis, headline: &Headline, us: f64) -> String {
    let about = if headline.share == Some(1.0) { "" } else { "~" };
    cell(headline.tokens_per_second(analysis, us), |rate| {
        format!(" · {about}{} tok/s", figure(rate))
    })
}

fn tile(label: &str, (value, unit): (&str, &str), detail: &str, meter: &str) -> String {
    let figure = div("figure", &(leaf("b", value) + " " + &leaf("span", unit)));
    let parts = [
        leaf(r#"div class="label""#, label),
        figure,
        leaf(r#"div class="note""#, detail),
        meter.into(),
    ];
    div("tile", &parts.concat())
}

fn meter(class: &str, pct: f64) -> String {
    let fill = element(
        &format!(r#"i class="{class}" style="width:{:.1}%""#, pct.min(100.0)),
        "",
    );
    div("meter", &fill)
}
