//! The top of the page: the answer, before the evidence.

use itertools::chain;

use crate::output::analysis::{Analysis, Headline, KernelTotal};
use crate::output::markup::{div, element, leaf, leaves};
use crate::output::summary::{answer, cell, conditions, decode, doubt, token};
use crate::output::units::{self, bytes, counted, duration, figure, legend_of, percent, when};

const LEAD: &str = r#"p class="lead""#;

pub fn render(analysis: &Analysis) -> String {
    let run = analysis.run;
    let weights =
        (run.model.iter()).map(|own| format!("{} weights", units::whose_weights(own.weights)));
    let badges = chain(weights, run.interrupted.then(|| "interrupted".into()));
    let badges = leaves(r#"span class="badge""#, badges);
    let mut markup = leaf("h1", &analysis.name) + &element("p", &badges);
    markup += &leaves(LEAD, decode::answers(analysis));
    let headlines = Headline::all(analysis);
    for headline in headlines.iter().take(answer::TYPES_SHOWN) {
        let total = headline.leader().total;
        let caveat = match headline.of_token {
            _ if !analysis.decodes.is_empty() => {
                "That is the weights, the KV cache and any recurrent state.".into()
            }
            true => token::caveat(analysis),
            false => format!(
                "That is the sum over {}, timed one by one.",
                counted(total.count, "tensor")
            ),
        };
        if analysis.decodes.is_empty() {
            markup += &leaf(LEAD, &answer::sentence(analysis, headline));
        }
        let tiles = headline
            .entries
            .iter()
            .map(|own| kernel_tile(analysis, headline, own));
        let label = format!(
            "Memory roof{}",
            cell(analysis.roof(), |own| units::basis(own).into())
        );
        let at_roof = format!("would take {}", speed(analysis, headline, total.roof_us));
        let roof = tile(
            &label,
            (&figure(total.roof_gbps()), "GB/s"),
            &at_roof,
            ("", 100.0),
        );
        markup += &div("tiles", &(String::from_iter(tiles) + &roof));
        let scope = format!(
            "Each kernel reads {} ({}). {caveat}",
            bytes(total.bytes),
            conditions(analysis)
        );
        markup += &leaf(r#"p class="note""#, &scope);
    }
    if headlines.is_empty() {
        markup += &leaf(LEAD, &answer::roof(analysis));
    }
    markup += &div("losses", &super::blocks(&answer::losses(analysis)));
    element(r#"header class="verdict""#, &markup)
}

fn kernel_tile(analysis: &Analysis, headline: &Headline, entry: &KernelTotal) -> String {
    let KernelTotal { kernel, total } = *entry;
    let (colour, owner) = legend_of(kernel.origin);
    let label = format!("{owner}: {}", kernel.name);
    let doubt = cell(doubt(Some(total)), |doubt| format!(" · {doubt}"));
    let (detail, pct) = (
        speed(analysis, headline, total.us) + &doubt,
        total.pct_roof(),
    );
    tile(
        &label,
        (&percent(pct), "% of roof"),
        &detail,
        (&format!("c{colour}"), pct),
    )
}

/// `1.231 ms · 812 tok/s`.
fn speed(analysis: &Analysis, headline: &Headline, us: f64) -> String {
    let about = when(headline.share != Some(1.0), "~");
    let rate = headline.tokens_per_second(analysis, us);
    duration(us) + &cell(rate, |rate| format!(" · {about}{} tok/s", figure(rate)))
}

/// A tile with one large figure, and below it a meter filled to `pct` in the colour of `class`.
fn tile(
    label: &str,
    (value, unit): (&str, &str),
    detail: &str,
    (class, pct): (&str, f64),
) -> String {
    let fill = format!(r#"i class="{class}" style="width:{:.1}%""#, pct.min(100.0));
    let parts = [
        leaf(r#"div class="label""#, label),
        div("figure", &(leaf("b", value) + " " + &leaf("span", unit))),
        leaf(r#"div class="note""#, detail),
        div("meter", &element(&fill, "")),
    ];
    div("tile", &parts.concat())
}
