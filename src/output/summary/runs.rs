//! Several runs, each against its own roof.

use super::device::{subject, title};
use super::setting;
use crate::output::Table;
use crate::output::analysis::{Analysis, Headline};
use crate::output::document::Section;
use crate::output::units::{at_batches, bytes, figure, milliseconds, percent, ratio, when};

/// The headline of each of several runs.
pub fn side_by_side(analyses: &[Analysis]) -> Option<Section> {
    let mut section = Section::new("Each run against its own roof, in GB/s");
    let (mut legend, mut lines) = (Vec::new(), Vec::new());
    for (number, analysis) in (1..).zip(analyses) {
        let (run, setting) = (analysis.run, setting(analysis));
        let title = title(run).replacen(&subject(run), &analysis.name, 1);
        let batch = at_batches([analysis.conditions.batch]);
        let interrupted = when(run.interrupted, ", interrupted");
        let setting = setting.trim_end_matches(", generated weights");
        legend.push(format!("{number}: {title} ({setting}){batch}{interrupted}"));
        legend.extend((run.warnings.iter()).map(|own| format!("Warning in {number}: {own}")));
        let headlines = Headline::all(analysis);
        if headlines.is_empty() {
            legend.push(format!("{number}: {}", super::answer::roof(analysis)));
        }
        for headline in headlines {
            // In real decode the baseline is the build that was named first, which is the last entry.
            let mut entries = headline.entries.clone();
            if !analysis.decodes.is_empty() {
                entries.reverse();
            }
            let base = entries.get(1).map(|_| entries[0].total.us);
            let size = bytes(entries[0].total.bytes);
            let what = format!("{}, {size}", headline.subject(analysis));
            lines.extend((entries.iter()).map(|&own| (number, what.clone(), own, base)));
        }
    }
    let table = Table::of(&lines)
        .right("run", |(number, ..)| Some(number))
        .right("roof", |(.., own, _)| Some(figure(own.total.roof_gbps())))
        .left("measured", |(_, what, ..)| Some(what))
        .left("kernel", |(.., own, _)| Some(&own.kernel.name))
        .right("ms", |(.., own, _)| Some(milliseconds(own.total.us)))
        .right("% roof", |(.., own, _)| Some(percent(own.total.pct_roof())))
        .right("speed", |&(.., own, base)| {
            Some(ratio(base? / own.total.us))
        });
    section.list(legend);
    section.with_table(table)
}
