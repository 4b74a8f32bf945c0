//! The lines that open every summary: how far from the roof, and where the most time is lost.

use super::{BUSY, LOSSES_SHOWN, cell, decode, device, doubt};
use crate::output::Table;
use crate::output::analysis::{Analysis, Headline, KernelTotal, ShapeResult, distinct, is_faulty};
use crate::output::document::Section;
use crate::output::units::{basis, duration, figure, percent, some_of, stored_name, when};
use crate::record::{Kernel, Origin};

/// The opening has a sentence for at most this many types. The table of the ladder has them all.
pub const TYPES_SHOWN: usize = 3;

pub fn opening(analysis: &Analysis) -> Section {
    let run = analysis.run;
    let mut section = Section::new(device::title(run));
    if run.interrupted {
        section.text("INTERRUPTED: these figures cover only what was measured before the stop.");
    }
    let faulty = run.kernels.iter().filter(|kernel| is_faulty(run, kernel));
    let faulty = Vec::from_iter(faulty.map(|kernel| &kernel.name));
    if !faulty.is_empty() {
        let names = some_of(&faulty, 6);
        section.text(format!("FAULTY, and left out of this answer: {names}."));
    }
    let headlines = Headline::all(analysis);
    let about = headlines
        .iter()
        .take(TYPES_SHOWN)
        .map(|own| sentence(analysis, own));
    match analysis.decodes.is_empty() {
        true => about.for_each(|text| section.text(text)),
        false => section.list(decode::answers(analysis)),
    }
    if headlines.is_empty() {
        section.text(roof(analysis));
    }
    section.blocks.extend(losses(analysis).blocks);
    section
}

/// The answer of a run that timed no GEMV.
pub fn roof(analysis: &Analysis) -> String {
    let roof = cell(analysis.roof(), |roof| {
        let pin = cell(analysis.run.device.pin_gbps, |pin| {
            let share = percent(100.0 * roof.read_gbps / pin);
            format!(", {share}% of the memory's pin rate")
        });
        let (read, basis) = (figure(roof.read_gbps), basis(roof));
        format!("The roof is {read} GB/s{basis}{pin}.")
    });
    match &*analysis.run.command {
        "roof" | "probe" => roof,
        _ if (analysis.run.rows.iter()).any(|row| row.outcome.is_fault()) => {
            format!("No kernel was both right and timed. {roof}")
        }
        _ => format!("No kernel was timed. {roof}"),
    }
}

/// How far the leading kernel is from the roof, and how the others compare with it.
pub fn sentence(analysis: &Analysis, headline: &Headline) -> String {
    let name = |kernel: &Kernel| match kernel.origin {
        Origin::Best => format!(
            "qgemv's \"{}\", its fastest kernel for each shape,",
            kernel.name
        ),
        origin if origin.is_ours() => format!("qgemv's \"{}\"", kernel.name),
        _ => kernel.name.clone(),
    };
    let KernelTotal { kernel, total } = headline.leader();
    let is_part = headline.share != Some(1.0);
    let part = when(is_part, "part of ");
    let has = |role| {
        let mut shapes = analysis.shapes.iter();
        shapes.any(|own| (own.type_name, own.typical.subject.role()) == (headline.type_name, role))
    };
    let (read, each) = match analysis.conditions.kv {
        None => ("weights", "tensors"),
        Some(_) if has("state") => ("weights and cache", "recurrent states"),
        Some(_) if has("vectors") => ("weights and cache", "weights of norms"),
        Some(_) => ("weights and cache", "KV caches"),
    };
    let what = match (headline.of_token, headline.type_name) {
        (true, "mixed") => format!("{part}a token's {read}"),
        (true, name) => format!("{part}a {name} token's {read}"),
        (false, name) => format!("the {name} {each}"),
    };
    let mut text = format!(
        "{} reads {what} at {}% of the roof{}{}, in {}",
        name(kernel),
        percent(total.pct_roof()),
        cell(analysis.named_batch(), |batch| format!(" at batch {batch}")),
        cell(doubt(Some(*total)), |doubt| format!(" ({doubt})")),
        duration(total.us),
    );
    text += &cell(headline.tokens_per_second(analysis, total.us), |rate| {
        let about = when(is_part, "~");
        format!(", which would allow {about}{} tok/s", figure(rate))
    });
    for other in &headline.entries[1..] {
        let pct = percent(other.total.pct_roof());
        text += &format!(". {} reaches {pct}%", name(other.kernel));
        // A ratio of two builds needs its interval, so it is left to the table that compares builds.
        if other.kernel.build.is_none() {
            text += &format!(", {:.2} times as fast", total.us / other.total.us);
        }
    }
    text += &cell(headline.fused, |ratio| {
        format!(" ({ratio:.2} if both fuse their launches)")
    });
    text + "." + when(headline.entries.iter().any(|own| own.total.is_busy()), BUSY)
}

/// The shapes that lose the most time, and what the run did not measure.
pub fn losses(analysis: &Analysis) -> Section {
    let (whose, shapes) = analysis.focus();
    let mut shapes = Vec::from_iter(shapes.iter().filter(|shape| shape.total.lost_us() > 0.0));
    shapes.sort_by(|a, b| b.total.lost_us().total_cmp(&a.total.lost_us()));
    let roles = |shape: &ShapeResult| {
        let rows = analysis.rows_of([shape]).into_iter();
        let roles = distinct(rows.map(|row| row.subject.role()));
        Some(some_of(&roles, 4)).filter(|roles| *roles != shape.name)
    };
    let table = Table::of(shapes.iter().copied().take(LOSSES_SHOWN))
        .left("tensors", roles)
        .left("type", |shape| Some(shape.type_name))
        .right("shape", |shape| Some(&shape.name))
        .right("take", |shape| Some(duration(shape.total.us)))
        .right("lose", |shape| Some(duration(shape.total.lost_us())))
        .left("limit", |shape| Some(stored_name(shape.diagnosis()?.limit)));
    let mut section = Section::new("");
    if !shapes.is_empty() {
        section.text(format!(
            "Where {whose} loses the most time against the roof:"
        ));
        section.table(table);
    } else if analysis.run.command == "token" && !analysis.replays.is_empty() {
        section.text("To see which tensors lose the time, run qgemv model.");
    }
    if analysis.builds.is_empty() && analysis.run.model.is_some() {
        section.text("llama.cpp was not measured. To measure it too, add --ggml BUILD_DIR.");
    }
    section
}
