//! The top of the page: the answer, before the evidence.

use crate::output::analysis::{Analysis, Standing, Verdict};
use crate::output::chart::party;
use crate::output::markup::{element, leaf};
use crate::output::summary::token::{CAVEAT, milliseconds};
use crate::output::summary::{cell, conditions, device, noise};
use crate::output::units::{self, bytes, counted, figure, percent};

/// Beyond this many types, the ladder tells the rest.
const SHOWN: usize = 3;

pub fn render(analysis: &Analysis) -> String {
    let run = analysis.run;
    let weights = run
        .model
        .as_ref()
        .map(|model| format!("{} weights", units::weights(model.weights)));
    let badges = weights
        .into_iter()
        .chain(run.interrupted.then(|| "interrupted".into()));
    let badges: String = badges
        .map(|badge| leaf(r#"span class="badge""#, &badge))
        .collect();
    let mut markup = leaf("h1", &device::subject(run)) + &element("p", &badges);
    let verdicts = Verdict::all(analysis);
    for verdict in verdicts.iter().take(SHOWN) {
        markup += &leaf(r#"p class="lead""#, &sentence(verdict));
        let mut tiles = vec![roof_tile(analysis, Some(verdict)), at_roof_tile(verdict)];
        tiles.extend(
            verdict
                .standings
                .iter()
                .map(|standing| kernel_tile(verdict, standing)),
        );
        markup += &element(r#"div class="tiles""#, &tiles.concat());
        markup += &leaf(r#"p class="note""#, &scope(analysis, verdict));
    }
    if verdicts.is_empty() {
        markup += &element(r#"div class="tiles""#, &roof_tile(analysis, None));
    }
    element(r#"header class="verdict""#, &markup)
}

fn sentence(verdict: &Verdict) -> String {
    let Standing { kernel, total } = verdict.leader();
    let who = if kernel.origin.is_ours() {
        "Our best kernel"
    } else {
        &kernel.name
    };
    let what = match (verdict.of_token, verdict.type_name) {
        (true, "mixed") => "a token's weights".into(),
        (true, name) => format!("a {name} token's weights"),
        (false, name) => format!("the {name} tensors"),
    };
    let part = if verdict.share.is_some_and(|share| share < 1.0) {
        "part of "
    } else {
        ""
    };
    let ratios = verdict.rivals().map(|(build, ratio)| {
        format!(
            ", {ratio:.2} times the speed of llama.cpp ({})",
            build.kernel.name
        )
    });
    let fused = cell(verdict.fused, |ratio| {
        format!(" With launches fused on both sides it is {ratio:.2} times.")
    });
    format!(
        "{who} reads {part}{what} at {}% of the roof{}.{fused}",
        percent(total.pct_roof()),
        ratios.collect::<String>()
    )
}

fn scope(analysis: &Analysis, verdict: &Verdict) -> String {
    let total = verdict.leader().total;
    let size = format!("{} ({})", bytes(total.bytes), conditions(analysis));
    match verdict.share {
        _ if !verdict.of_token => format!(
            "The sum over {} timed one by one, {size}.",
            counted(total.count, "tensor")
        ),
        Some(1.0) => format!("The whole token, {size}. {CAVEAT}"),
        Some(share) => format!(
            "{}% of a token's bytes, {size}; ~ is scaled from that to all of them. {CAVEAT}",
            percent((100.0 * share).min(99.9))
        ),
        None => format!("The replayed tensors, {size}. {CAVEAT}"),
    }
}

/// With a verdict, the roof that its rows were held to.
fn roof_tile(analysis: &Analysis, verdict: Option<&Verdict>) -> String {
    cell(analysis.roof(), |roof| {
        let pin = cell(analysis.run.device.pin_gbps, |pin| {
            format!(" · pin {}", figure(pin))
        });
        let detail = format!("copy {}{pin}", figure(roof.copy_gbps));
        let read = verdict.map_or(roof.read_gbps, |verdict| verdict.leader().total.roof_gbps());
        let label = match verdict.and(analysis.roof_range()) {
            Some(_) => "Memory roof, beside these rows",
            None => "Memory roof",
        };
        tile(label, (&figure(read), "GB/s"), &detail, "")
    })
}

fn at_roof_tile(verdict: &Verdict) -> String {
    let us = verdict.leader().total.roof_us;
    let label = if verdict.share == Some(1.0) {
        "Token at the roof"
    } else {
        "At the roof"
    };
    let (value, unit) = time(verdict, us);
    tile(
        label,
        (&value, unit),
        &format!("100%{}", rate(verdict, us)),
        &meter("", 100.0),
    )
}

fn kernel_tile(verdict: &Verdict, Standing { kernel, total }: &Standing) -> String {
    let (colour, party) = party(kernel.origin);
    let (value, unit) = time(verdict, total.us);
    let noise = cell(noise(Some(*total)), |noise| format!(" · {noise}"));
    let detail = format!(
        "{}%{}{noise}",
        percent(total.pct_roof()),
        rate(verdict, total.us)
    );
    let meter = meter(&format!("c{colour}"), total.pct_roof());
    tile(
        &format!("{party}: {}", kernel.name),
        (&value, unit),
        &detail,
        &meter,
    )
}

fn time(verdict: &Verdict, us: f64) -> (String, &'static str) {
    if verdict.of_token || us >= 1e3 {
        (milliseconds(us), "ms")
    } else {
        (figure(us), "µs")
    }
}

fn rate(verdict: &Verdict, us: f64) -> String {
    match verdict.share {
        Some(share) => format!(
            " · {}{} tok/s",
            if share < 1.0 { "~" } else { "" },
            figure(1e6 * share / us)
        ),
        None => " of roof".into(),
    }
}

fn tile(label: &str, (value, unit): (&str, &str), detail: &str, meter: &str) -> String {
    let figure = element(
        r#"div class="figure""#,
        &(leaf("b", value) + " " + &leaf("span", unit)),
    );
    let parts = [
        leaf(r#"div class="label""#, label),
        figure,
        leaf(r#"div class="note""#, detail),
        meter.into(),
    ];
    element(r#"div class="tile""#, &parts.concat())
}

fn meter(class: &str, pct: f64) -> String {
    let fill = element(
        &format!(r#"i class="{class}" style="width:{:.1}%""#, pct.min(100.0)),
        "",
    );
    element(r#"div class="meter""#, &fill)
}
